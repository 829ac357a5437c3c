import math

import pytest
import torch

from support import transcription
from support.runs import assert_same_weights
from support.steps import (
    LR,
    STEPS,
    THRESHOLD,
    StepHarness,
    copy_state_dict,
    create_random_batches,
    create_tiny_detector,
)


@pytest.mark.parametrize(("feedback", "sign"), [("descent", 1), ("printed", -1), ("none", 0)])
def test_step_matches_reference_implementation(feedback, sign):
    teacher, student = create_tiny_detector(0), create_tiny_detector(1)
    h = transcription.train_supcon_mpl(teacher, student, map(create_random_batches, range(6)), LR, THRESHOLD, sign)
    harness = StepHarness({"method.feedback": feedback}).run_steps(6)
    assert all(0 < step["accepted"] < 1 for step in harness.history)
    assert [step["h"] for step in harness.history] == pytest.approx(h, abs=5e-6)
    assert_same_weights(harness.get_weights(), [copy_state_dict(teacher), copy_state_dict(student)], 3e-6)


def test_tolerance_detects_the_wrong_feedback_sign():
    descent, printed = (
        StepHarness({"method.feedback": sign}).run_steps(6).get_weights()[0] for sign in ("descent", "printed")
    )
    assert (descent["classifier.weight"] - printed["classifier.weight"]).abs().max() > 1e-5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_overlapped_equals_sequential_exactly(precision):
    overlapped, sequential = (
        StepHarness({"runtime.overlap": overlap, "runtime.precision": precision}, dropout=0.2).run_steps()
        for overlap in (True, False)
    )
    assert overlapped.history == sequential.history
    assert any(step["h"] for step in overlapped.history)
    assert_same_weights(overlapped.get_weights(), sequential.get_weights())


def test_a_learning_rate_of_zero_gives_no_feedback():
    history = StepHarness(lr=0, dropout=0.2).run_steps().history
    assert all(step["accepted"] > 0 for step in history)
    assert [step["h"] for step in history] == [0] * STEPS


def test_student_is_unchanged_despite_momentum_when_nothing_is_accepted():
    harness = StepHarness().run_steps()
    teacher, student = harness.get_weights()
    harness.method.settings = harness.method.settings.model_copy(update={"threshold": 1.0})
    harness.run_steps(1)
    assert (harness.history[-1]["accepted"], harness.history[-1]["h"]) == (0, 0)
    assert_same_weights(harness.get_weights()[1], student)
    assert not torch.equal(harness.get_weights()[0]["classifier.weight"], teacher["classifier.weight"])
    assert harness.backend.engines["student"].state_dict()["step"] == STEPS


@pytest.mark.parametrize(("precision", "zero"), [("fp32", 0), ("fp16", 0), ("bf16", 1), ("fp32", 2)])
def test_a_non_finite_loss_reaches_neither_weights_nor_statistics_nor_optimizer(precision, zero):
    harness = StepHarness({"runtime.precision": precision, "runtime.zero": zero}).run_steps()
    student, engine = harness.get_weights()[1], harness.backend.engines["student"]
    before = {name: tensor.clone() for name, tensor in engine.state_dict().items()}
    harness.run_steps(1, corrupt_batches=lambda batches: batches["unlabeled"].views[0].fill_(math.inf))
    after = engine.state_dict()
    assert harness.history[-1]["h"] == 0
    assert_same_weights(harness.get_weights()[1], student)
    assert all(torch.equal(before[name], after[name]) for name in ("step", "exp_avg", "exp_avg_sq"))
    if precision == "fp16":
        assert after["scale"] == before["scale"] / 2
    assert harness.run_steps(1).history[-1]["h"] != 0


def test_accumulation_measures_h_across_one_update_of_all_micro_batches():
    """SupCon's negatives differ under accumulation; the classifier's gradient, with a fixed encoder, does not."""
    single_batch, accumulated = (StepHarness({"batch.accumulation": count}, batchnorm=False) for count in (1, 2))
    initial_state = copy_state_dict(accumulated.networks[1])
    for harness in (single_batch, accumulated):
        harness.run_steps(1)
    assert accumulated.backend.engines["student"].state_dict()["step"] == 1
    assert accumulated.history[0]["student_cross_entropy"] == pytest.approx(
        single_batch.history[0]["student_cross_entropy"]
    )
    moments = [
        harness.backend.engines["student"].state_dict()["exp_avg"][-34:] for harness in (single_batch, accumulated)
    ]
    torch.testing.assert_close(*moments)

    labeled, losses = create_random_batches(0)["labeled"], []
    for state in (initial_state, accumulated.get_weights()[1]):
        student = create_tiny_detector(1, batchnorm=False).eval()
        student.load_state_dict(state)
        losses.append(torch.nn.functional.cross_entropy(student(labeled.plain), labeled.labels).item())
    assert accumulated.history[0]["h"] == pytest.approx(losses[0] - losses[1], abs=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_acts_on_the_unscaled_gradient(precision):
    harness = StepHarness({"optimizer.clip": 0.01, "runtime.precision": precision}).run_steps(1)
    first_moment = harness.backend.engines["student"].state_dict()["exp_avg"]
    assert first_moment.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_sampled_labels_follow_the_teachers_probabilities():
    harness = StepHarness({"method.pseudo_labels": "sampled", "method.threshold": 0})
    unlabeled = create_random_batches(0)["unlabeled"]
    fake = create_tiny_detector(0).eval()(unlabeled.plain).softmax(1)[:, 1]
    fake_fraction = harness.run_steps(1).history[0]["pseudo_fake_share"]
    assert fake_fraction == pytest.approx((unlabeled.chance < fake).float().mean().item())
    assert fake_fraction != pytest.approx((fake > 0.5).float().mean().item())
