"""Tests that need a GPU. On a machine with one, the other single-process tests also run on it.

`benchmarks/gpu.sh` starts a process per test, so the tests are few and broad. The slowest come first.
Without a GPU each is a dry run: toy sizes, a fake CUDA API and no compilation.
"""

import csv
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from supcon_mpl import OstOptions, evaluate, predict
from supcon_mpl.adaptation.pool_training import train_recipe
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.loading.loader import FaceLoader, read_faces
from supcon_mpl.data.loading.readers import choose_reader
from supcon_mpl.engine.cuda_graphs import GraphedFunction, GraphRecorder
from supcon_mpl.engine.deepspeed_engine import import_deepspeed
from supcon_mpl.methods.registry import METHODS
from support.fake_cuda import install_fake_cuda
from support.runs import assert_same_weights, load_run_weights, read_metric_records
from support.steps import StepHarness, create_step_runner, run_cases_on_two_ranks
from support.streams import get_all_samples

HAS_GPU = torch.cuda.is_available()
PAPER_SETTINGS = [
    "model.backbone=resnet50",
    "model.size=64",
    "batch.labeled=64",
    "batch.unlabeled=448",
    "method.threshold=0",
]
if not HAS_GPU:
    PAPER_SETTINGS = ["method.threshold=0"]
GPU_SETTINGS = ["runtime.precision=auto", "deterministic=false", "runtime.compile=false"]
MAIN_STAGE_ONLY = ["pretrain.steps=0", "finetune.steps=0", f"train.steps={6 if HAS_GPU else 2}"]
VIT = ["model.backbone=test_vit", "model.size=32"]


@pytest.fixture(autouse=True)
def assert_no_fallback(capsys):
    yield
    stderr = capsys.readouterr().err
    assert "without a CUDA graph" not in stderr
    assert "failed its check" not in stderr


@pytest.fixture
def cuda_api(monkeypatch, distributed):
    if not HAS_GPU:
        import_deepspeed("cpu")
        install_fake_cuda(monkeypatch, distributed)


def assert_trained(run_directory):
    assert not all(record["skipped"] for record in read_metric_records(run_directory) if record["stage"] != "pool")
    assert all(tensor.isfinite().all() for tensor in load_run_weights(run_directory).values())


def test_two_ranks_equal_one(tmp_path, distributed):
    """Use NCCL if there are two GPUs. Otherwise the ranks share one, like Slurm tasks that each see a single GPU."""
    cases = {
        "graphs": {"runtime.gradient_dtype": "fp32"},
        "zero 2": {"runtime.gradient_dtype": "fp32", "runtime.zero": 2},
        "synchronized BatchNorm": {"runtime.gradient_dtype": "fp32", "model.sync_batchnorm": True},
    }
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    results = run_cases_on_two_ranks(
        cases, tmp_path, CUDA_VISIBLE_DEVICES=visible_devices, DS_ACCELERATOR=distributed.device.type
    )
    for case, result in results.items():
        assert_same_weights(
            result["weights"], StepHarness(batchnorm="BatchNorm" in case).run_steps().get_weights(), 2e-5
        )


def test_compiled_blocks_give_the_eager_losses(toy_config, distributed):
    if not distributed.profile.compile:
        pytest.skip("Triton does not support this GPU")
    losses = []
    for enabled in ("true", "false"):
        with torch.compiler.set_stance("default" if HAS_GPU else "force_eager"):
            config = toy_config(*GPU_SETTINGS, *VIT, "method.name=supcon", f"runtime.compile={enabled}")
            runner, _ = create_step_runner(config, distributed)
            losses.append([runner.train_step()["supcon"].item() for _ in range(3)])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_two_streams_and_graphs_equal_the_sequential_eager_step_at_the_papers_size(toy_config, distributed, cuda_api):
    """Use kernels long enough for the streams to run concurrently. The loader is busy during every capture."""
    final_weights = []
    for enabled in ("true", "false"):
        settings = f"runtime.overlap={enabled}", f"runtime.cuda_graphs={enabled}", "runtime.precision=auto"
        config = toy_config(*PAPER_SETTINGS, *settings, "train.steps=12", "data.cache_gb=0")
        runner, networks = create_step_runner(config, distributed)
        feedback = torch.stack([runner.train_step()["h"] for _ in range(12)])
        assert feedback.any()
        final_weights.append([network.state_dict() for network in networks.values()])
    assert_same_weights(*final_weights)


def test_every_method_trains_on_a_set_that_is_not_cached(toy_config, tmp_path):
    for method in METHODS:
        settings = f"method.name={method}", "method.threshold=0.51", "data.cache_gb=0", *MAIN_STAGE_ONLY
        if METHODS[method].analyzes_pool:
            settings += ("pool.reveal=20",)  # without labels, it finds nothing to train on in this pool
        train_recipe(toy_config(*GPU_SETTINGS, *settings, "data.forgeries=0.5", "data.degrade=0.5"), tmp_path / method)
        assert_trained(tmp_path / method)


def test_lora_frozen_blocks_averages_and_other_backbones_train(toy_config, tmp_path):
    cases = [
        [*VIT, "model.tune=lora", "model.frozen_blocks=3", "optimizer.average=0.5"],
        [*VIT, "model.tune=norms", "model.checkpointing=true", "runtime.precision=fp16", "runtime.zero=2"],
        ["model.backbone=test_efficientnet", "method.skip_rejected=true", "optimizer.average=0.5"],
        ["model.backbone=test_convnext"],
    ]
    for index, settings in enumerate(cases):
        train_recipe(toy_config(*GPU_SETTINGS, *MAIN_STAGE_ONLY, *settings), tmp_path / str(index))
        assert_trained(tmp_path / str(index))


def test_predict_agrees_with_evaluate_with_and_without_ost(trained_run, toy_shards, toy_videos):
    for ost in (None, OstOptions()):
        with Path(evaluate(trained_run, toy_shards.location, ost=ost)["scores"]).open() as scores_file:
            rows = list(csv.DictReader(scores_file))
        (prediction,) = predict(trained_run, toy_videos / rows[0]["video"], ost=ost)
        expected = np.mean([float(row["score"]) for row in rows if row["video"] == rows[0]["video"]])
        assert prediction.fake_probability == pytest.approx(expected, abs=0.005)


def test_graphs_equal_the_eager_step_exactly(cuda_api):
    for settings in ({}, {"runtime.precision": "fp16", "batch.accumulation": 2}, {"method.skip_rejected": True}):
        graphed, eager = (
            StepHarness(settings | {"runtime.cuda_graphs": graphs}).run_steps() for graphs in (True, False)
        )
        assert graphed.history == eager.history
        assert_same_weights(graphed.get_weights(), eager.get_weights())


def test_a_step_never_synchronizes_with_the_gpu(toy_config, distributed, cuda_api):
    for settings in (["runtime.precision=auto"], ["runtime.precision=fp16", "runtime.zero=1"]):
        runner, _ = create_step_runner(toy_config(*GPU_SETTINGS, *settings, "train.steps=99"), distributed)
        for _ in range(60 if HAS_GPU else 1):  # until every face is cached: the loader thread does synchronize
            runner.train_step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            metrics = [runner.train_step() for _ in range(30 if HAS_GPU else 1)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert metrics[-1]["teacher_supcon"].isfinite()


def test_dali_crop_on_the_gpu_matches_opencv(toy_shards, distributed):
    pytest.importorskip("nvidia.dali")
    samples = replace(get_all_samples(toy_shards), windows=np.array([[0.125, 0.25, 0.75, 0.875]]))
    reader = choose_reader(DataConfig(decoder="gpu" if HAS_GPU else "cpu"), 32, distributed, samples)
    (faces,) = FaceLoader(32, distributed.device, 1).iter_batches(reader, samples, [np.arange(len(samples))])
    assert (faces.cpu().float() - read_faces(samples, 32)).abs().mean((1, 2, 3)).max() < 2


def test_an_uncapturable_pass_runs_eagerly(capsys, distributed, cuda_api):
    calls = []

    def scale_by_call_count(values):
        calls.append(None)
        return values * len(calls)

    for function in (scale_by_call_count, lambda values: values * values.max().item()):
        result = GraphedFunction(function, GraphRecorder(lambda: None))(
            torch.full((4,), 3.0, device=distributed.device)
        )
        assert result.tolist() == [9] * 4
        assert "without a CUDA graph" in capsys.readouterr().err
        assert torch.rand(2, device=distributed.device).isfinite().all()
        assert GraphedFunction(torch.neg, GraphRecorder(lambda: None))(result).tolist() == [-9] * 4
