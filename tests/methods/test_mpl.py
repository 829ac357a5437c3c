import pytest
import torch

from supcon_mpl.methods.pseudo_labels import PseudoLabelSettings, compute_pseudo_labels
from support import transcription
from support.runs import assert_same_weights
from support.steps import LR, THRESHOLD, StepHarness, copy_state_dict, create_random_batches, create_tiny_detector


def test_step_matches_reference_implementation():
    teacher, student = create_tiny_detector(0), create_tiny_detector(1)
    batches = (create_random_batches(step, views=1) for step in range(6))
    h = transcription.train_mpl(teacher, student, batches, LR, THRESHOLD, ramp=4)
    harness = StepHarness({"method.name": "mpl", "method.uda_ramp": 4}).run_steps(6)
    assert all(0 < step["accepted"] < 1 for step in harness.history)
    assert [step["h"] for step in harness.history] == pytest.approx(h, abs=5e-6)
    assert_same_weights(harness.get_weights(), [copy_state_dict(teacher), copy_state_dict(student)], 3e-6)

    printed = StepHarness({"method.name": "mpl", "method.uda_ramp": 4, "method.feedback": "printed"}).run_steps(6)
    assert (printed.get_weights()[0]["encoder.0.weight"] - teacher.encoder[0].weight).abs().max() > 1e-5


@pytest.mark.parametrize("fraction", [0.25, 0.5, 0.8])
def test_alignment_gives_the_configured_fake_fraction_despite_teacher_bias(fraction):
    logits = torch.randn(20, 2, generator=torch.Generator().manual_seed(0)) + torch.tensor([30, 0])
    settings = PseudoLabelSettings(fake_share=fraction, threshold=0)
    pseudo = compute_pseudo_labels(logits, torch.zeros(20), settings, StepHarness().backend)
    assert pseudo.metrics["pseudo_fake_share"].item() == pytest.approx(fraction)
    assert pseudo.labels[logits.diff()[:, 0].argsort()].diff().min() == 0


def test_skipping_rejected_images_changes_only_batchnorm_statistics():
    skipping, unskipped = (
        StepHarness({"method.skip_rejected": skip, "method.threshold": 0.95}, batchnorm=False).run_steps()
        for skip in (True, False)
    )
    assert min(step["accepted"] for step in unskipped.history) < 0.8
    assert_same_weights(skipping.get_weights(), unskipped.get_weights(), 1e-5)
