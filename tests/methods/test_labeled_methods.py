import pytest
import torch
from torch.nn import functional as F

from support.runs import assert_same_weights
from support.steps import LR, STEPS, StepHarness, copy_state_dict, create_random_batches, create_tiny_detector
from support.transcription import compute_mean_supcon


def compute_supervised_loss(detector, views, labels):
    return F.cross_entropy(detector(views), labels)


def compute_supcon_loss(detector, views, labels):
    features = detector.encoder(views)
    classifier_loss = F.cross_entropy(detector.classifier(features.detach()), labels)
    return compute_mean_supcon(detector.projection(features), labels) + classifier_loss


@pytest.mark.parametrize(
    ("name", "loss", "views"), [("supervised", compute_supervised_loss, 1), ("supcon", compute_supcon_loss, 2)]
)
def test_step_matches_plain_pytorch(name, loss, views):
    detector = create_tiny_detector(0)
    adam = torch.optim.Adam(detector.parameters(), LR)
    for step in range(STEPS):
        batch = create_random_batches(step, views=views)["labeled"]
        adam.zero_grad()
        loss(detector, batch.views.flatten(0, 1), batch.labels.repeat_interleave(views)).backward()
        adam.step()
    assert_same_weights(StepHarness({"method.name": name}).run_steps().get_weights(), [copy_state_dict(detector)], 3e-6)
