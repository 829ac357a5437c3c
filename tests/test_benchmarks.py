"""Tests that the benchmarks run and compare equal work. None asserts a speed."""

import json
import subprocess
import sys
import time

import psutil
import pytest
import torch

from baselines import BaselineTrainer
from contenders import BASELINES, Workload, _build_network
from each_test import run_test
from kernel_profile import classify_kernel
from run import add_ratios
from supcon_mpl.cli import main
from support.runs import create_cpu_environment, start_process, wait_for_processes, wait_until

VIT = {"model.backbone": "test_vit", "model.size": 32, "batch.labeled": 4, "batch.unlabeled": 4}


@pytest.mark.parametrize("method", ["supcon-mpl", "supcon", "supervised"])
def test_baseline_and_toolkit_train_the_same_weights_of_a_partly_frozen_vit(toy_shards, method):
    settings = VIT | {"method.name": method, "model.tune": "norms", "model.frozen_blocks": 3}
    config = Workload(toy_shards.location, 1, settings).build_row_config("tuned")
    baseline = BaselineTrainer(toy_shards, config, core_count=1, **BASELINES["tuned-no-loader"])
    before = {name: weight.clone() for name, weight in baseline.student.encoder.named_parameters()}
    baseline.train_step()
    changed = {
        name for name, weight in baseline.student.encoder.named_parameters() if not torch.equal(before[name], weight)
    }
    assert changed == {
        name for name, w in _build_network(config).encoder.backbone.named_parameters() if w.requires_grad
    }


def test_ratio_is_relative_to_the_fastest_baseline():
    speeds = {"tuned": 10, "compiled": 20, "ours": 30}
    rows = [{"model": "m", "ranks": 1, "name": name, "images_per_second": speed} for name, speed in speeds.items()]
    add_ratios(rows)
    assert [row["times_fastest_baseline"] for row in rows] == [0.5, 1, 1.5]


def test_bundled_benchmarks_import_outside_the_checkout(tmp_path):
    main(["files", "benchmarks", "--out", str(tmp_path)])
    names = [path.stem for path in (tmp_path / "benchmarks").glob("*.py")]
    assert "mlflow_outage" in names
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    subprocess.run(command, cwd=tmp_path / "benchmarks", env=create_cpu_environment(), check=True)


SAMPLE_TESTS = """
import pathlib, signal, subprocess, time
import pytest

def test_hangs():
    pathlib.Path("child.pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # as in a hung CUDA call, no handler runs
    time.sleep(600)

def test_fails(): assert 0
def test_passes(): pass
def test_skips(): pytest.skip()
"""


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_test_kills_a_hung_test_with_its_children_and_runs_the_others(pytestconfig, tmp_path):
    (tmp_path / "test_some.py").write_text(SAMPLE_TESTS)
    script = pytestconfig.rootpath / "benchmarks/each_test.py"
    command = [sys.executable, script, tmp_path, "--out", tmp_path, "--each", "6", "--all", "100"]
    assert subprocess.run(command, env=create_cpu_environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)).returncode == 1
    outcomes = {line.split()[1]: line.split()[0] for line in (tmp_path / "tests.txt").read_text().splitlines()}
    expected = {"hangs": "HUNG", "fails": "FAILED", "passes": "passed", "skips": "skipped"}
    assert outcomes == {f"test_some.py::test_{name}": outcome for name, outcome in expected.items()}
    assert "Stack of MainThread" in (tmp_path / "test-00.txt").read_text()  # from --each, and not from --all
    wait_until(lambda: has_exited(int((tmp_path / "child.pid").read_text())), timeout=10)


def test_each_test_deadline_ends_a_hung_import_and_starts_no_further_test(tmp_path):
    (tmp_path / "test_some.py").write_text("import time\ntime.sleep(600)\n")
    deadline = time.monotonic() + 2
    outcomes = [run_test(tmp_path, "test_some.py", tmp_path / "log.txt", 600, deadline) for _ in range(2)]
    assert outcomes == ["HUNG", "NOT RUN"]


def test_gpu_script_dry_run_executes_every_row(pytestconfig, toy_shards, tmp_path):
    command = [pytestconfig.rootpath / "benchmarks/gpu.sh", "--dry-run", tmp_path]
    wait_for_processes([start_process(command, env=create_cpu_environment(SHARDS=toy_shards.location))], timeout=600)
    (output_directory,) = tmp_path.iterdir()
    assert (output_directory / "tests.txt").read_text().startswith("passed")
    training, scoring = (
        json.loads((output_directory / f"{name}.json").read_text())["rows"] for name in ("training", "scoring")
    )
    assert (len(training), len(scoring)) == (7, 4)
    assert all(row["images_per_second"] > 0 for row in training + scoring)
    assert training[1]["kernel_milliseconds"]["convolution"] > 0
    assert all("times_fastest_baseline" in row for row in scoring)


def test_failed_row_does_not_stop_other_rows(pytestconfig, toy_shards, tmp_path):
    command = [sys.executable, pytestconfig.rootpath / "benchmarks/run.py", "--shards", toy_shards.location]
    command += ["--models", "no_such_backbone:32", "test_resnet:32", "--only", "tuned-evaluation", "--steps", "1"]
    wait_for_processes(
        [start_process([*command, "--labeled", "4", "--unlabeled", "4", "--json", tmp_path / "rows.json"])],
        expected_status=1,
    )
    result = json.loads((tmp_path / "rows.json").read_text())
    assert [row["model"] for row in result["rows"]] == ["test_resnet:32"]
    assert "no_such_backbone" in result["failed_rows"][0]["error"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_wgrad_implicit_gemm_bf16", "convolution"),
        ("nvjet_tst_128x64", "matrix product"),
        ("triton_poi_fused_convolution_relu_0", "compiled"),
        ("aten::native_batch_norm_backward", "normalization"),
        ("aten::relu", "elementwise and other"),
    ],
)
def test_kernel_names_map_to_kinds(name, kind):
    assert classify_kernel(name) == kind
