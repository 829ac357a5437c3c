"""Helpers that start toy runs and read their output."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from processes import MODULE as MODULE
from processes import find_free_port, read_metric_records
from processes import wait_until as wait_until
from supcon_mpl.adaptation.pool_training import train_recipe
from supcon_mpl.common.errors import StoppedBySignal
from supcon_mpl.tracking.metrics_log import MetricsLog

TOY = [
    "model.backbone=test_resnet", "model.pretrained=false", "model.size=40", "batch.labeled=8",
    "batch.unlabeled=16", "pretrain.steps=6", "train.steps=6", "finetune.steps=6", "method.threshold=0.5",
    "optimizer.lr=0.001", "log.every=1", "checkpoint.every=4", "runtime.precision=fp32", "deterministic=true",
]  # fmt: skip
SCRIPTS_DIRECTORY = Path(sys.executable).parent


def load_run_weights(run):
    return load_file(run / "model" / "model.safetensors")


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def read_logged_steps(run):
    return [(record["stage"], record["step"]) for record in read_metric_records(run)]


def create_cpu_environment(**variables):
    path = f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    base = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PATH": path}
    return os.environ | base | {name: str(value) for name, value in variables.items()}


def start_process(command, **options):
    options.setdefault("env", create_cpu_environment())
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def start_ranks(command, world_size, **environment):
    """Start `world_size` processes with a launcher's environment variables, so that a test can signal any rank."""
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "WORLD_SIZE": world_size}
    return [
        start_process(command, env=create_cpu_environment(RANK=rank, LOCAL_RANK=rank, **rendezvous, **environment))
        for rank in range(world_size)
    ]


def wait_for_processes(processes, expected_status=0, timeout=240):
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [expected_status] * len(processes), "\n".join(outputs)
    return outputs


def train_until(config, output_directory, stage, step, signal_number=signal.SIGTERM):
    """Train, and send `signal_number` to this process just before `step` of `stage`, so the run stops after it."""
    log_metrics = MetricsLog.log_metrics

    def log_and_signal(metrics_log, *record):
        log_metrics(metrics_log, *record)
        if record[:2] == (stage, step - 1):
            os.kill(os.getpid(), signal_number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricsLog, "log_metrics", log_and_signal)
        with pytest.raises(StoppedBySignal, match=f"after step {step} of {stage}"):
            train_recipe(config, output_directory)
