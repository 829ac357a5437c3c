import pytest
import torch

from supcon_mpl.engine.backend import prepare_for_inference
from supcon_mpl.methods.ost import MetaTaskLoss, OstSettings
from supcon_mpl.methods.ost_inner_step import compute_adapted_logits
from supcon_mpl.models.detector import ModelSpec
from supcon_mpl.models.heads import CosineHead
from supcon_mpl.training.trainer import train
from support.runs import MODULE, read_metric_records, start_ranks, wait_for_processes
from support.steps import create_tiny_detector

LABELS = torch.tensor([0, 1, 0, 1])


def create_task_loss(cosine, **method):
    detector = create_tiny_detector(0)
    del detector.encoder[-1]  # its cast to float32
    detector.classifier = CosineHead(16) if cosine else detector.classifier
    return MetaTaskLoss(detector, OstSettings(inner_lr=0.002 if cosine else 0.1, **method)).double()


def compute_directional_derivatives(network):
    """Return the loss's derivative along a random direction, from autograd and from finite differences."""
    images = torch.randn(4, 3, 8, 8, dtype=torch.double)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    direction, losses = [torch.randn_like(weight) for weight in weights], []
    gradients = torch.autograd.grad(network(images, LABELS), weights)
    for step in (1e-6, -2e-6):
        for weight, component in zip(weights, direction, strict=True):
            weight.data += step * component
        losses.append(network(images, LABELS).item())
    return sum((g * d).sum().item() for g, d in zip(gradients, direction, strict=True)), (losses[0] - losses[1]) / 2e-6


@pytest.mark.parametrize(("cosine", "steps"), [(False, 1), (True, 1), (True, 3)])
def test_the_meta_gradient_matches_finite_differences(cosine, steps):
    analytic, numerical = compute_directional_derivatives(create_task_loss(cosine, inner_steps=steps))
    assert analytic == pytest.approx(numerical, rel=1e-5)
    first_order, numerical = compute_directional_derivatives(
        create_task_loss(cosine, inner_steps=steps, second_order=False)
    )
    assert first_order != pytest.approx(numerical, rel=1e-2)


def test_cpu_kernels_give_the_same_meta_gradient():
    gradients = []
    for use_cpu_kernels in (False, True):
        torch.manual_seed(0)
        detector = ModelSpec("test_resnet", 32).build()
        for name, weight in detector.named_parameters():
            weight.data += 0.5 * ("bn" in name)  # some start at zero, which would hide their branch
        if use_cpu_kernels:
            prepare_for_inference(detector, 32, torch.device("cpu"))
        MetaTaskLoss(detector, OstSettings(inner_lr=1e-4))(255 * torch.rand(4, 3, 32, 32), LABELS).backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in detector.encoder.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


@pytest.mark.parametrize("limit", [0.01, 0.05])
def test_limited_step_removes_that_fraction_of_the_loss(limit):
    detector, images = create_tiny_detector(0).eval(), torch.randn(4, 3, 8, 8)
    before, after = (
        detector.classifier.compute_loss(
            compute_adapted_logits(detector, images, LABELS, images, lr, 1, limit=limit), LABELS
        ).item()
        for lr in (0, 1e6)
    )
    assert 1 - after / before == pytest.approx(limit, rel=0.2)


def test_am_softmax_subtracts_its_margin_from_the_true_class():
    classifier = CosineHead(2)
    classifier.weight.data = 7 * torch.eye(2)
    loss = classifier.compute_loss(classifier(torch.tensor([[3.0, 4.0]])), torch.tensor([1]))
    assert loss.item() == pytest.approx(torch.tensor(30 * (0.6 - (0.8 - 0.45))).exp().log1p().item())


@pytest.mark.parametrize(
    "network",
    [
        ["model.backbone=legacy_xception", "model.size=96"],
        ["model.backbone=test_vit", "model.size=32", "model.tune=norms"],
    ],
)
def test_the_recipe_trains(toy_config, tmp_path, network):
    overrides = "pretrain.steps=0", "train.steps=1", "finetune.steps=0", "batch.labeled=2", "batch.unlabeled=0"
    train(toy_config(*overrides, *network, "validation.samples=4", recipe="ost"), tmp_path)
    assert read_metric_records(tmp_path)[0]["query_loss"] > 0


def test_on_two_ranks_with_zero(toy_settings, tmp_path):
    overrides = "pretrain.steps=0", "train.steps=2", "finetune.steps=0", "batch.labeled=4", "batch.unlabeled=0"
    wait_for_processes(
        start_ranks([*MODULE, "train", "ost", *toy_settings, *overrides, "runtime.zero=2", "--out", tmp_path], 2)
    )
    assert [record["skipped"] for record in read_metric_records(tmp_path)] == [0, 0]
