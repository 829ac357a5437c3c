"""No command changes a file that it did not write."""

import random
import shutil
from pathlib import Path

import pytest
import yaml

from supcon_mpl.cli import main
from supcon_mpl.evaluation.evaluate import evaluate
from support.runs import TOY

SHORT_RUN = ["pretrain.steps=1", "train.steps=1", "finetune.steps=1", "checkpoint.every=1", "data.reader=opencv"]
LOOKALIKE_NAMES = [
    "notes.txt", ".lock", ".experiment", ".comparison", ".model.old/a", ".model.draft/a", ".hidden/a", "train-1.tar",
    "unfinished/a.jsonl", "sheets/user.png", "a-12345678-test.npz", "9-train-000000009/a", "1-train-000000000/a",
]  # fmt: skip


def get_exit_status(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as error:
        return error.code
    return 0


def create_user_files(output_directory, names, rng):
    user_files = {}
    for path in (output_directory / name for name in names):
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            user_files[path] = rng.choice([b"", b"{}", b"[]", b"seed: 1\n", rng.randbytes(200)])
            path.write_bytes(user_files[path])
    return user_files


def assert_unchanged(user_files):
    assert {path: path.read_bytes() for path in user_files if path.is_file()} == user_files


@pytest.fixture(scope="module")
def commands(toy_videos, toy_shards, toy_settings, toy_run, tmp_path_factory):
    """Return, by command, its arguments up to the output directory, and those that make a rerun write again."""
    parent_directory = tmp_path_factory.mktemp("commands")
    run = shutil.copytree(toy_run, parent_directory / "run")
    evaluate(run, toy_shards.location)
    for name in ("real/0000.mp4", "fake/swap/0000_swap.mp4"):
        (parent_directory / "videos" / name).parent.mkdir(parents=True)
        shutil.copy(toy_videos / name, parent_directory / "videos" / name)
    dataset = {"shards": "faces"}
    protocol = {"shards": {"faces": toy_shards.location}, "methods": {"supervised": None}, "seeds": 0}
    (parent_directory / "p.yaml").write_text(
        yaml.safe_dump(protocol | {"cases": {"a": {"labeled": dataset}}, "tests": {"b": dataset}})
    )
    one_frame = ["--frames", "1"]
    return {
        "shard": (
            ["shard", parent_directory / "videos", *one_frame, "--size", "64", "--workers", "1", "--out"],
            ["--overwrite"],
        ),
        "train": (["train", "supcon-mpl", *toy_settings, *SHORT_RUN, "--out"], ["finetune.steps=4"]),
        "experiment": (["experiment", parent_directory / "p.yaml", *TOY, *SHORT_RUN, "--out"], ["split=val"]),
        "compare": (["compare", run, "--out"], []),
        "export": (["export", run, "--out"], []),
        "files": (["files", "recipes", "--out"], []),
        "predict": (["predict", run, parent_directory / "videos/real", *one_frame, "--pictures"], []),
    }


@pytest.mark.parametrize("command", ["shard", "train", "experiment", "compare", "export", "files", "predict"])
def test_random_user_files_are_never_changed(commands, command, tmp_path):
    (arguments, rerun_arguments), rng, output_directory = commands[command], random.Random(command), tmp_path / "out"
    assert get_exit_status(*arguments, output_directory) == 0
    written = sorted(path.relative_to(output_directory) for path in output_directory.rglob("*"))
    files = [name for name in written if (output_directory / name).is_file() and ".supcon-mpl" not in name.parts]

    directories = [Path(), *(name for name in written if (output_directory / name).is_dir())]
    user_files = create_user_files(
        output_directory,
        [directory / name for directory in directories for name in rng.sample(LOOKALIKE_NAMES, 5)],
        rng,
    )
    assert get_exit_status(*arguments, output_directory, *rerun_arguments) == (2 if command == "export" else 0)
    assert_unchanged(user_files)

    for attempt in range(1 if command == "predict" else 12):
        output_directory = tmp_path / f"before-{attempt}"
        user_files = create_user_files(
            output_directory, [*rng.sample(files, min(3, len(files))), *rng.sample(LOOKALIKE_NAMES, 4)], rng
        )
        assert get_exit_status(*arguments, output_directory, *rerun_arguments) in (0, 2)
        assert_unchanged(user_files)


def test_evaluate_preserves_user_files_among_score_files(toy_run, toy_shards, tmp_path):
    first, second = (shutil.copytree(toy_run / "model", tmp_path / name) for name in ("first", "second"))
    table = Path(evaluate(first, toy_shards.location)["scores"])
    rng = random.Random(0)
    user_files = create_user_files(first / "evaluations", LOOKALIKE_NAMES, rng) | create_user_files(
        second / "evaluations", [table.name], rng
    )
    user_files |= create_user_files(tmp_path, ["mlflow.json", "evaluations.jsonl"], rng)
    assert evaluate(first, toy_shards.location)["scores"] == str(table)
    assert evaluate(second, toy_shards.location)["scores"] is None
    assert_unchanged(user_files)


@pytest.mark.parametrize("names", [["SYNTHETIC.txt", "real/0000.mp4"], ["holiday.mp4"]])
def test_demo_does_not_overwrite_user_videos(tmp_path, names):
    user_files = create_user_files(tmp_path / "synthetic-videos", names, random.Random(0))
    assert get_exit_status("demo", "--people", "10", "--out", tmp_path) == 2
    assert_unchanged(user_files)


@pytest.mark.parametrize("lookalike", [".lock", "mlflow.json"])
def test_file_names_alone_do_not_identify_a_run_directory(commands, toy_run, tmp_path, lookalike):
    shutil.copy(toy_run / "config.yaml", tmp_path)
    user_files = create_user_files(tmp_path, [lookalike], random.Random(0))
    user_files[tmp_path / "config.yaml"] = (toy_run / "config.yaml").read_bytes()
    for command in ("train", "experiment"):
        get_exit_status(*commands[command][0], tmp_path)
        assert_unchanged(user_files)


@pytest.mark.parametrize("command", ["train", "experiment", "compare", "files", "demo"])
def test_error_names_an_output_directory_that_cannot_be_created(commands, command, tmp_path, capsys):
    (tmp_path / "file").touch()
    arguments = commands[command][0] if command in commands else ["demo", "--out"]
    assert get_exit_status(*arguments, tmp_path / "file" / "out") == 2
    assert str(tmp_path / "file") in capsys.readouterr().err
