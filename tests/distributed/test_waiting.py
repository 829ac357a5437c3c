"""Waiting for work on rank 0 that exceeds the collective timeout; the Slurm script; the CUDA 12 install."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from support.runs import create_cpu_environment, start_ranks, wait_for_processes

SLOW_RANK_ZERO_SCRIPT = """
import sys, time
from pathlib import Path
from supcon_mpl.cli import main
from supcon_mpl.experiments import experiment
from supcon_mpl.distributed.context import init_distributed
from datetime import timedelta

distributed = init_distributed()
distributed._timeout = 1
distributed._host_group.set_timeout(timedelta(seconds=1))
assert distributed.run_on_rank_zero(lambda: time.sleep(2.5) or "weights") == "weights"
distributed._host_group.set_timeout(timedelta(seconds=300))

done = Path(sys.argv[1])
experiment.add_results = lambda *_: time.sleep(2) or done.touch()
main(sys.argv[2:])
assert done.exists(), "this rank exited before the report was written"
"""


def test_the_other_ranks_wait_for_rank_0s_downloads_and_report(toy_shards, toy_settings, tmp_path):
    settings = [setting for setting in toy_settings if not setting.startswith("data.")]
    arguments = [
        "experiment",
        "demo",
        f"shards.faces={toy_shards.location}",
        "methods=[supervised]",
        "seeds=[0]",
        *settings,
    ]
    wait_for_processes(
        start_ranks(
            [sys.executable, "-c", SLOW_RANK_ZERO_SCRIPT, tmp_path / "done", *arguments, "--out", tmp_path / "out"], 2
        )
    )


@pytest.mark.parametrize(("slurm_variables", "expected"), [({"SLURM_CPUS_PER_TASK": 6}, "6"), ({}, "unset")])
def test_the_batch_script_forwards_cpus_per_task_to_srun(pytestconfig, tmp_path, slurm_variables, expected):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "${SRUN_CPUS_PER_TASK-unset}"\n')
    (tmp_path / "srun").chmod(0o755)
    environment = create_cpu_environment(**slurm_variables)
    environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
    script = pytestconfig.rootpath / "launchers/train.sbatch"
    assert subprocess.check_output(["bash", script, "supcon-mpl"], env=environment, text=True).strip() == expected


@pytest.mark.parametrize("source", ["make", "docs"])
def test_cuda_12_install_requests_a_torch_release_with_v100_kernels(pytestconfig, tmp_path, source):
    """Run `make install CUDA=cu12`, or the manual's command, with a fake `uv` that logs its arguments."""
    root, log_path = pytestconfig.rootpath, tmp_path / "uv.log"
    (tmp_path / "uv").write_text(f'#!/bin/sh\necho "$@" >> "{log_path}"\n')
    (tmp_path / "uv").chmod(0o755)
    if source == "make":
        command = ["make", "-C", root, "install", "CUDA=cu12", f"VENV={tmp_path}"]
    else:
        (script,) = re.findall(
            r"^uv pip install --torch-backend .*", (root / "docs/clusters.md").read_text(), re.MULTILINE
        )
        command = ["sh", "-c", script]
    subprocess.run(command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, cwd=tmp_path, check=True)

    installs = [line.split() for line in log_path.read_text().splitlines() if line.startswith("pip install")]
    torch_install, *later_installs = installs
    assert torch_install[torch_install.index("--torch-backend") + 1] == "cu126"
    assert [arguments[-1] for arguments in later_installs] == ([".[cu12,dev]"] if source == "make" else [])
    (version,) = [argument.removeprefix("torch==") for argument in torch_install if argument.startswith("torch==")]

    # The cu12 extra must keep that release, and must not allow an upgrade to one without a CUDA 12.6 build.
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = map(Requirement, [*project["dependencies"], *extras["train"], *extras["cu12"]])
    specifiers = [requirement.specifier for requirement in requirements if requirement.name == "torch"]
    assert [v for v in (version, "2.15.0", "2.16.0") if all(v in specifier for specifier in specifiers)] == [version]
