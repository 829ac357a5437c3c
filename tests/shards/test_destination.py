"""`shard` and `inspect` modify only the files that they wrote, and a launcher's ranks build one set."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from faceshards.build import PartsPending, ShardOptions, build
from faceshards.errors import UserError
from faceshards.filesystem.outputs import MARKER_DIRECTORY
from faceshards.ranks import count_usable_cores, get_rank_gpu_indices, get_rank_options
from faceshards.shardset import ShardSet
from shards.shard_media import make_texture, save_image, write_texture_images
from supcon_mpl.cli import main

CROPPED_OPTIONS = ShardOptions(size=32, cropped=True, workers=1)
OVERWRITE_OPTIONS = replace(CROPPED_OPTIONS, overwrite=True, split="test")
USER_FILENAMES = [
    *("notes.txt", "train-1.tar", "train-00007.tar", "test-00000.idx", "samples.npy", "manifest.json", "skipped.json"),
    *("unfinished/thesis.tex", "unfinished/log.jsonl", "unfinished/lock", "sheets/real.png", "sheets/budget.csv"),
]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_texture_images(tmp_path_factory.mktemp("images"), 3)


def write_user_files(output_directory, names):
    user_files = [output_directory / name for name in names if not (output_directory / name).exists()]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user content\n")
    return user_files


@settings(max_examples=20)
@given(st.lists(st.sampled_from(USER_FILENAMES), max_size=1), st.sets(st.sampled_from(USER_FILENAMES)))
def test_user_files_are_never_modified(image_directory, tmp_path_factory, before, after):
    output_directory, user_files = tmp_path_factory.mktemp("out"), []
    for names, options in (
        (before, CROPPED_OPTIONS),
        (after, OVERWRITE_OPTIONS),
        ((), replace(OVERWRITE_OPTIONS, split="val")),
    ):
        user_files += write_user_files(output_directory, sorted(names))
        with suppress(UserError):
            build(image_directory, output_directory, options)
            main(["inspect", str(output_directory)])
        assert all(path.read_text() == "user content\n" for path in user_files)


@pytest.mark.parametrize("has_marker", [True, False])
def test_overwrite_replaces_only_the_set_and_its_contact_sheets(image_directory, tmp_path, has_marker):
    build(image_directory, tmp_path, CROPPED_OPTIONS)
    main(["inspect", str(tmp_path)])
    if not has_marker:
        shutil.rmtree(tmp_path / MARKER_DIRECTORY)
    write_user_files(tmp_path, user_filenames := ["train-1.tar", "sheets/budget.csv", "unfinished/thesis.tex"])
    build(image_directory, tmp_path, OVERWRITE_OPTIONS)
    remaining_files = {str(path.relative_to(tmp_path)) for path in [*tmp_path.glob("*.tar"), *tmp_path.glob("[su]*/*")]}
    assert remaining_files == {"test-00000.tar", *user_filenames}


def test_previous_set_is_intact_if_new_set_cannot_be_written(image_directory, tmp_path):
    fingerprint = build(image_directory, tmp_path, replace(CROPPED_OPTIONS, split="train")).manifest.fingerprint
    write_user_files(tmp_path, ["test-00000.tar"])
    with pytest.raises(UserError, match="did not write"):
        build(image_directory, tmp_path, OVERWRITE_OPTIONS)
    assert ShardSet(tmp_path).manifest.fingerprint == fingerprint


def test_ranks_in_separate_processes_build_one_set(image_directory, tmp_path):
    output_directory = tmp_path / "out"
    build(image_directory, output_directory, OVERWRITE_OPTIONS)
    command = [sys.executable, "-m", "supcon_mpl", "shard", image_directory]
    command += ["--out", output_directory, "--cropped", "--size", "32"]
    ranks = [
        subprocess.Popen([*command, "--overwrite"], env=os.environ | env, stdout=subprocess.PIPE, text=True)
        for env in ({"RANK": "0", "WORLD_SIZE": "2"}, {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"})
    ]
    assert sorted("6 faces" in rank.communicate(timeout=120)[0] for rank in ranks) == [False, True]
    assert [rank.returncode for rank in ranks] == [0, 0] and not (output_directory / "unfinished").exists()
    assert (
        ShardSet(output_directory).manifest.fingerprint
        == build(image_directory, tmp_path / "alone", CROPPED_OPTIONS).manifest.fingerprint
    )


@pytest.mark.parametrize("overwrite", [False, True])
def test_part_started_after_completion_changes_nothing(tmp_path, overwrite):
    source, output_directory = write_texture_images(tmp_path / "in", 1), tmp_path / "out"
    options = replace(CROPPED_OPTIONS, overwrite=overwrite)
    with pytest.raises(PartsPending, match="1 inputs remain"):
        build(source, output_directory, replace(options, part=(1, 3)))
    build(source, output_directory, replace(options, part=(2, 3)))
    for part in (3, 1):
        with pytest.raises(PartsPending, match="has been written"):
            build(source, output_directory, replace(options, part=(part, 3)))
    assert not (output_directory / "unfinished").exists()
    save_image(source / "real/new.png", make_texture(99))
    with pytest.raises(PartsPending if overwrite else UserError, match=r"inputs remain|already contains"):
        build(source, output_directory, replace(options, part=(1, 3)))


def test_only_the_cli_reads_launcher_variables(image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(build(image_directory, tmp_path / "api", CROPPED_OPTIONS).samples) == 6
    main(["shard", str(image_directory), "--out", str(tmp_path / "complete"), "--cropped", "--part", "1/1"])
    assert len(ShardSet(tmp_path / "complete").samples) == 6
    main(["shard", str(image_directory), "--out", str(tmp_path / "half"), "--cropped"])
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(tmp_path / "half")


@pytest.mark.parametrize(
    ("env", "part", "node_part"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=2", (6, 8), (2, 4)),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_SIZE=2", (2, 2), (2, 2)),
        ("SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=8 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=3(x2),2", (7, 8), (1, 2)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (1, 1), (1, 1)),
    ],
)
def test_rank_options_set_part_and_worker_count(env, part, node_part):
    options = get_rank_options(ShardOptions(), dict(assignment.split("=") for assignment in env.split()))
    assert (options.part, options.node_part) == (part, node_part)
    assert (options.workers or count_usable_cores()) == max(1, count_usable_cores() // node_part[1])


def test_gpus_are_divided_among_local_ranks():
    assert [get_rank_gpu_indices(4, (part, 2)) for part in (1, 2)] == [(0, 2), (1, 3)]
    assert [get_rank_gpu_indices(2, (part, 4)) for part in (1, 2, 3, 4)] == [(0,), (1,), (0,), (1,)]
    assert get_rank_gpu_indices(1, (3, 4)) == (0,) and get_rank_gpu_indices(0, (1, 2)) == ()
