"""GPU constraints, checked on the real training step with a fake CUDA API."""

import gc
import os
import time

import pytest
import torch
from torch import nn

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import RuntimeConfig
from supcon_mpl.data.loading.jpegs import JpegSource
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.engine.cuda_graphs import GraphedFunction, GraphedModule, GraphRecorder
from supcon_mpl.engine.deepspeed_engine import import_deepspeed
from supcon_mpl.models.detector import ModelSpec
from support.fake_cuda import install_fake_cuda, record_events
from support.runs import assert_same_weights
from support.steps import StepHarness, create_step_runner, create_tiny_detector

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu covers this on a real GPU")


@pytest.fixture
def fake_gpu(monkeypatch, distributed, capsys):
    import_deepspeed("cpu")
    yield install_fake_cuda(monkeypatch, distributed)
    assert "without a CUDA graph" not in capsys.readouterr().err


def create_recorder():
    return GraphRecorder(drain=lambda: None)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"runtime.precision": "fp16", "batch.accumulation": 2},
        {"method.name": "mpl", "runtime.zero": 2},
        {"method.skip_rejected": True, "method.threshold": 0.9},
    ],
)
def test_graphs_equal_the_eager_step_exactly(fake_gpu, settings):
    graphed, eager = (
        StepHarness(settings | {"runtime.cuda_graphs": use_graphs}, dropout=0.2).run_steps()
        for use_graphs in (True, False)
    )
    assert len(fake_gpu.graphs) >= 6
    assert graphed.history == eager.history
    assert_same_weights(graphed.get_weights(), eager.get_weights())


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext"])
def test_a_backward_pass_in_segments_gives_the_same_gradients(fake_gpu, backbone):
    network, images = ModelSpec(backbone, 32).build(), 255 * torch.rand(4, 3, 32, 32)
    gradients = []
    for module in (network, GraphedModule(network, create_recorder(), segment_elements=5000)):
        network.zero_grad()
        module(images).square().sum().backward()
        gradients.append([weight.grad for weight in network.parameters()])
    assert len(fake_gpu.graphs) > 3
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_shared_weight_gets_its_total_gradient(fake_gpu):
    layer, inputs = nn.Linear(4, 4), torch.rand(2, 4)
    network = nn.Sequential(layer, nn.Tanh(), layer)
    actual, expected = (
        torch.autograd.grad(module(inputs).sum(), layer.weight)
        for module in (GraphedModule(network, create_recorder(), 1), network)
    )
    torch.testing.assert_close(actual, expected)


def test_a_second_forward_before_the_backward_overwrites_nothing(fake_gpu):
    network, (first, second) = create_tiny_detector(0, batchnorm=False), torch.randn(2, 4, 3, 8, 8)
    graphed, gradients = GraphedModule(network, create_recorder(), 200), []
    graphed(second)  # its outputs are dropped, so the graph is free again
    for module in (network, graphed):
        network.zero_grad()
        outputs = module(first), module(second)
        (outputs[0].square().sum() + outputs[1].sin().sum()).backward()
        gradients.append([weight.grad for weight in network.parameters()])
    assert ["Segment" in output.grad_fn.name() for output in outputs] == [True, False]
    torch.testing.assert_close(*gradients)


def test_a_second_backward_raises(fake_gpu):
    loss = GraphedModule(create_tiny_detector(0), create_recorder(), 200)(torch.randn(4, 3, 8, 8)).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only one backward"):
        loss.backward()


def test_out_of_memory_during_capture_propagates(fake_gpu):
    def raise_out_of_memory():
        try:
            raise torch.OutOfMemoryError
        finally:
            raise RuntimeError("the capture was invalidated")

    fake_gpu.during_capture = raise_out_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        GraphedFunction(torch.neg, create_recorder())(torch.ones(2))


def test_an_uncapturable_pass_runs_eagerly(fake_gpu, capsys):
    function = GraphedFunction(lambda values: values * values.max().item(), create_recorder())
    assert [function(torch.full((1,), value)).item() for value in (3.0, 4.0)] == [9, 16]
    assert "without a CUDA graph" in capsys.readouterr().err


def test_error_names_the_setting_when_every_capture_fails(fake_gpu):
    def raise_cuda_error():
        raise RuntimeError("CUDA error")

    fake_gpu.during_capture = raise_cuda_error
    with pytest.raises(UserError, match="cuda_graphs=false"):
        GraphedFunction(torch.neg, create_recorder())(torch.ones(2))


def test_loader_and_gc_are_idle_during_a_capture(fake_gpu, toy_config, distributed, monkeypatch):
    active_reads, capture_states, read = [], [], JpegSource.read_rows

    def read_slowly(jpegs, rows):
        active_reads.append(None)
        time.sleep(0.3)
        return active_reads.pop() or read(jpegs, rows)

    monkeypatch.setattr(JpegSource, "read_rows", read_slowly)
    fake_gpu.during_capture = lambda: capture_states.append((len(active_reads), gc.isenabled()))
    runner, _ = create_step_runner(toy_config("data.cache_gb=0"), distributed)
    runner.train_step()
    assert len(capture_states) >= 8
    assert set(capture_states) == {(0, False)}
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("settings", "expected_read_count"),
    [
        (["data.cache_gb=0", "data.forgeries=0.5", "data.degrade=0.5", "runtime.precision=fp16"], 0),
        (["model.backbone=test_vit", "model.size=32", "model.frozen_blocks=3", "model.tune=lora"], 0),
        (["method.name=mpl", "runtime.zero=1", "optimizer.clip=1"], 0),
        (["method.skip_rejected=true", "batch.accumulation=2"], 1),
    ],
)
def test_a_step_with_its_loader_reads_from_the_device_at_most_once(
    fake_gpu, toy_config, distributed, settings, expected_read_count
):
    runner, _ = create_step_runner(toy_config(*settings, "method.threshold=0"), distributed)
    runner.train_step()
    events = []
    with record_events(events):
        runner.train_step()
    assert len([event for event in events if event[0] == "host read"]) == expected_read_count


def test_partial_batches_use_four_pass_sizes(fake_gpu):
    backend = StepHarness().backend
    sizes = [backend.choose_pass_size(required_count, 896) for required_count in range(897)]
    assert sorted(set(sizes)) == [224, 448, 672, 896]
    assert all(0 <= size - required_count <= 224 for required_count, size in enumerate(sizes))


def test_deepspeed_uses_device_0_when_one_gpu_is_visible(distributed, monkeypatch):
    device_indices = []
    monkeypatch.setattr(import_deepspeed("cpu").accelerator.get_accelerator(), "set_device", device_indices.append)
    monkeypatch.setenv("LOCAL_RANK", "3")
    StepHarness()
    assert set(device_indices) == {0}
    assert os.environ["LOCAL_RANK"] == "3"


def test_an_outdated_driver_raises_instead_of_falling_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"cannot use.*CUDA=cu12"):
        DistributedContext(RuntimeConfig())
