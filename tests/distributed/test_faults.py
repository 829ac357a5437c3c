import os
import re
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from supcon_mpl.common.errors import UserError
from supcon_mpl.training.trainer import train
from support.runs import (
    MODULE,
    assert_same_weights,
    load_run_weights,
    read_logged_steps,
    start_ranks,
    wait_for_processes,
    wait_until,
)


def wait_for_stage(output_directory, stage, ranks):
    wait_until(
        lambda: (stage, 1) in read_logged_steps(output_directory) or any(rank.poll() is not None for rank in ranks)
    )


def test_a_signal_to_either_rank_in_any_stage_checkpoints_and_resumes_exactly(two_rank_run, train_arguments, tmp_path):
    command = [*MODULE, *train_arguments(tmp_path)]
    for stage, rank, signal_number in (
        ("pretrain", 1, signal.SIGTERM),
        ("train", 0, signal.SIGUSR1),
        ("finetune", 1, signal.SIGINT),
    ):
        ranks = start_ranks(command, 2)
        wait_for_stage(tmp_path, stage, ranks)
        ranks[rank].send_signal(signal_number)
        (step,) = {
            re.search(rf"stopped after step (\d+) of {stage}", output)[1]
            for output in wait_for_processes(ranks, os.EX_TEMPFAIL)
        }
        assert max(tmp_path.glob("checkpoints/*")).name.endswith(f"{stage}-{int(step):09d}")
    wait_for_processes(start_ranks(command, 2))
    assert_same_weights(load_run_weights(tmp_path), load_run_weights(two_rank_run))
    assert read_logged_steps(tmp_path) == read_logged_steps(two_rank_run)


def test_checkpoints_keep_each_ranks_statistics_and_the_model_their_mean(two_rank_run):
    state = load_file(max(two_rank_run.glob("checkpoints/*")) / "state.safetensors")
    name = "encoder.backbone.bn1.running_mean"
    first, second = (state[f"statistics/{rank}/student/{name}"] for rank in range(2))
    assert not torch.equal(first, second)
    torch.testing.assert_close(load_run_weights(two_rank_run)[name], (first + second) / 2)


def test_one_rank_resumes_as_two_under_zero_and_two_as_one(toy_config, train_arguments, tmp_path):
    """Without BatchNorm, the number of ranks changes only rounding."""
    settings = "model.backbone=test_convnext", "pretrain.steps=0", "finetune.steps=0", "optimizer.lr=1e-4"
    train(toy_config(*settings, "train.steps=9"), tmp_path / "uninterrupted")
    train(toy_config(*settings, "train.steps=3"), tmp_path / "run")
    arguments = train_arguments(tmp_path / "run", *settings, "train.steps=6", "runtime.zero=1")
    assert "Resuming after step 3" in wait_for_processes(start_ranks([*MODULE, *arguments], 2))[0]
    train(toy_config(*settings, "train.steps=9"), tmp_path / "run")
    resumed, uninterrupted = (
        torch.cat([t.flatten() for t in load_run_weights(tmp_path / run).values()]) for run in ("run", "uninterrupted")
    )
    assert (resumed - uninterrupted).abs().quantile(0.99) < 2e-6  # a step moves a weight by up to 1e-4


def test_a_concurrent_run_is_rejected_and_a_killed_rank_ends_the_run(toy_config, train_arguments, tmp_path):
    ranks = start_ranks([*MODULE, *train_arguments(tmp_path, "pretrain.steps=100000")], 2)
    try:
        wait_for_stage(tmp_path, "pretrain", ranks)
        with pytest.raises(UserError, match="another process"):
            train(toy_config("pretrain.steps=100000"), tmp_path)
    finally:
        ranks[1].kill()
    (output,) = wait_for_processes(ranks[:1], expected_status=1, timeout=60)  # far below the collective timeout
    assert "lost contact with another rank" in output
    assert "Traceback" not in output


def test_a_failed_checkpoint_write_keeps_the_previous_checkpoints(toy_run, toy_config, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    config, previous_checkpoints = toy_config("finetune.steps=9"), sorted(run.glob("checkpoints/*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((previous_checkpoints[-1] / "state.safetensors").stat().st_size // 2, limits[1])
    )
    try:
        with pytest.raises(UserError, match="free disk space"):
            train(config, run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted((run / "checkpoints").iterdir()) == previous_checkpoints
    train(config, run)
    assert read_logged_steps(run)[-1] == ("finetune", 9)
