"""Baseline methods, compared with their papers' equations in plain PyTorch."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from support.runs import assert_same_weights
from support.steps import LR, THRESHOLD, StepHarness, copy_state_dict, create_random_batches, create_tiny_detector
from support.transcription import step_optimizer

STEPS, DECAY, FAIRNESS_WEIGHT = 6, 0.7, 0.5


def run_forward_passes(network, step):
    labeled, unlabeled = create_random_batches(step, views=1).values()
    weak = network.eval()(unlabeled.weak).softmax(1).detach()
    logits = network.train()(torch.cat([labeled.weak, unlabeled.views[:, 0]]))
    return F.cross_entropy(logits[: len(labeled)], labeled.labels), weak, logits[len(labeled) :]


def train_fixmatch(network, adam):
    for step in range(STEPS):
        supervised, q, strong = run_forward_passes(network, step)
        mask = q.max(1).values >= THRESHOLD
        step_optimizer(adam, supervised + 2 * (mask * F.cross_entropy(strong, q.argmax(1), reduction="none")).mean())


def train_freematch(network, adam):
    tau, p, h = 0.5, torch.full((2,), 0.5), torch.full((2,), 0.5)
    for step in range(STEPS):
        supervised, q, strong = run_forward_passes(network, step)
        tau = DECAY * tau + (1 - DECAY) * q.max(1).values.mean()
        p = DECAY * p + (1 - DECAY) * q.mean(0)
        h = DECAY * h + (1 - DECAY) * q.argmax(1).bincount(minlength=2) / len(q)
        mask = q.max(1).values >= (p / p.max() * tau)[q.argmax(1)]
        consistency = (mask * F.cross_entropy(strong, q.argmax(1), reduction="none")).mean()
        p_bar, h_bar = strong.softmax(1)[mask].mean(0), strong.argmax(1)[mask].bincount(minlength=2)
        ratio = (p_bar / h_bar.clamp(min=1)) * (h_bar > 0)
        fairness = ((p / h) / (p / h).sum() * (ratio / ratio.sum() + 1e-12).log()).sum()
        step_optimizer(adam, supervised + 2 * consistency + FAIRNESS_WEIGHT * fairness)


@pytest.mark.parametrize(("name", "train_reference"), [("fixmatch", train_fixmatch), ("freematch", train_freematch)])
def test_step_matches_reference_implementation(name, train_reference):
    network = create_tiny_detector(0)
    train_reference(network, torch.optim.Adam(network.parameters(), LR))
    settings = {"method.name": name, "method.unlabeled_weight": 2}
    harness = StepHarness(
        settings | {"method.threshold_decay": DECAY, "method.fairness_weight": FAIRNESS_WEIGHT}
    ).run_steps(STEPS)
    assert any(0 < step["accepted"] < 1 for step in harness.history)
    assert_same_weights(harness.get_weights(), [copy_state_dict(network)], 3e-6)


def test_tolerance_detects_a_missing_fairness_term():
    settings = {"method.name": "freematch", "method.threshold_decay": DECAY}
    with_fairness, without_fairness = (
        StepHarness(settings | {"method.fairness_weight": w}).run_steps(STEPS).get_weights()[0]
        for w in (FAIRNESS_WEIGHT, 0)
    )
    assert (with_fairness["classifier.weight"] - without_fairness["classifier.weight"]).abs().max() > 3e-5


def create_labeled_views(step):
    batch = create_random_batches(step, views=1)["labeled"]
    return batch.views[:, 0], batch.labels


def test_gend_is_cross_entropy_with_alignment_and_uniformity():
    network = create_tiny_detector(0)
    adam = torch.optim.Adam(network.parameters(), LR)
    for images, labels in map(create_labeled_views, range(STEPS)):
        features = network.encoder(images)
        squared_distances, same_class = (
            torch.pdist(F.normalize(features)).square(),
            torch.pdist(labels[:, None].float()) == 0,
        )
        regularization = 0.1 * squared_distances[same_class].mean() + 0.5 * (-2 * squared_distances).exp().mean().log()
        step_optimizer(adam, F.cross_entropy(network.classifier(features), labels) + regularization)
    assert_same_weights(
        StepHarness({"method.name": "gend"}).run_steps(STEPS).get_weights()[0], copy_state_dict(network), 1e-4
    )


@pytest.mark.parametrize("zero", [0, 2])
def test_sam_with_sgd_uses_the_gradient_at_the_perturbed_weights(zero):
    network = create_tiny_detector(0)
    weights = [*network.encoder.parameters(), *network.classifier.parameters()]
    sgd = torch.optim.SGD(weights, LR, momentum=0.9)
    for images, labels in map(create_labeled_views, range(STEPS)):
        original_weights = parameters_to_vector(weights).detach()
        ascent = parameters_to_vector(torch.autograd.grad(F.cross_entropy(network(images), labels), weights))
        vector_to_parameters(original_weights + 0.05 * ascent / ascent.norm(), weights)
        sgd.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        vector_to_parameters(original_weights, weights)
        sgd.step()
    harness = StepHarness({"method.name": "sam", "optimizer.name": "sgd", "runtime.zero": zero}).run_steps(STEPS)
    assert_same_weights(harness.get_weights()[0], copy_state_dict(network), 1e-5)
