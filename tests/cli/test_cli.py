import subprocess
import sys

import pytest

from supcon_mpl.cli import main
from support.runs import MODULE, create_cpu_environment, find_free_port, start_process, start_ranks, wait_for_processes


def get_usage_error(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert exit_info.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("method.treshold=0.9", "did you mean 'method.threshold'?"),
        ("data.labeled=nowhere", "create them with `supcon-mpl shard"),
        ("data.labeled=", "add data.labeled=SHARDS"),
        ("model.backbone=resnet-18", "did you mean model.backbone=resnet18?"),
        ("method.name=mixmatch", "set method.name to supervised"),
        ("model.init=nowhere", "no trained model"),
    ],
)
def test_user_error_prints_one_line_with_its_remedy(toy_settings, tmp_path, capsys, setting, expected):
    assert expected in get_usage_error(capsys, "train", "supcon-mpl", *toy_settings, "--out", tmp_path, setting)
    assert not (tmp_path / "config.yaml").exists()


def test_training_on_one_class_is_rejected(real_shards, toy_settings, tmp_path, capsys):
    line = get_usage_error(
        capsys, "train", "supcon", *toy_settings, f"data.labeled={real_shards.location}", "--out", tmp_path
    )
    assert "has no fake faces" in line
    assert "data.forgeries=1" in line


def test_bundled_files_are_listed_and_copied_without_overwriting(tmp_path, capsys):
    main(["files"])
    assert {"configs/recipes/ost.yaml", "launchers/train.sbatch"} <= set(capsys.readouterr().out.split())
    main(["files", "launchers", "supcon", "--out", str(tmp_path)])
    assert [path.name for path in (tmp_path / "configs").rglob("*.yaml")] == ["supcon.yaml"]
    (tmp_path / "launchers/hostfile").write_text("user content")
    assert "exists, and differs" in get_usage_error(capsys, "files", "hostfile", "--out", tmp_path)
    assert (tmp_path / "launchers/hostfile").read_text() == "user content"


def test_failed_weight_download_suggests_pretrained_false(toy_settings, tmp_path):
    command = [
        *MODULE,
        "train",
        "supcon-mpl",
        *toy_settings,
        "model.pretrained=true",
        "--out",
        tmp_path / "run",
    ]
    (output,) = wait_for_processes(
        [start_process(command, env=create_cpu_environment(HF_HUB_OFFLINE=1, HF_HOME=tmp_path))], expected_status=2
    )
    (line,) = output.splitlines()
    assert "model.pretrained=false" in line


def test_parser_imports_nothing_slow_and_telemetry_is_off():
    script = (
        "import os, sys; from supcon_mpl.cli import build_parser; parser = build_parser(); parser.format_help();"
        "parser.parse_args(['train', 'supcon', '--out', 'run']);"
        "print({'torch', 'numpy', 'mlflow', 'pydantic'} & set(sys.modules), os.environ['MLFLOW_DISABLE_TELEMETRY'])"
    )
    env = create_cpu_environment(MLFLOW_DISABLE_TELEMETRY="false")
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=env) == "set() true\n"


def test_doctor_on_two_ranks(toy_shards):
    lines = wait_for_processes(start_ranks([*MODULE, "doctor", toy_shards.location], 2))[0].splitlines()
    checks = ["device", "ranks", "DeepSpeed", "DALI", "shards", "MLflow"]
    assert [line.split()[:2] for line in lines] == [["ok", check] for check in checks]
    assert "Gb/s" in lines[1]


def test_doctor_names_the_remedy_for_each_failure(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", str(tmp_path / "none"), f"tracking.uri=http://127.0.0.1:{find_free_port()}"])
    shards, mlflow = (line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL"))
    assert "supcon-mpl shard" in shards
    assert "--allowed-hosts" in mlflow
