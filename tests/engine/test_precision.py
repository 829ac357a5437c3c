import pytest
import torch

from supcon_mpl.engine.backend import prepare_for_inference
from supcon_mpl.engine.loss_scaling import INITIAL_SCALE, LossScale
from support.steps import StepHarness, create_random_batches, create_tiny_detector


def simulate_loss_scale(steps, overflows):
    scale, min_scale = LossScale(torch.device("cpu")), INITIAL_SCALE
    for step in range(steps):
        scale.update(torch.tensor(overflows(step)))
        min_scale = min(min_scale, scale.value.item())
    return min_scale, scale.value.item()


def test_the_loss_scale_has_a_minimum_and_recovers_when_one_step_in_20_overflows():
    assert simulate_loss_scale(200, lambda step: True) == (1, 1)
    assert simulate_loss_scale(4000, lambda step: step % 20 == 0)[0] == 64
    assert simulate_loss_scale(2000, lambda step: False)[1] == 4 * INITIAL_SCALE


@pytest.mark.parametrize("method", ["supcon-mpl", "mpl"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_h_has_float32_accuracy_at_any_precision(precision, method):
    harness = StepHarness({"runtime.precision": precision, "method.name": method}, lr=1e-4, batchnorm=False)
    student = create_tiny_detector(1, batchnorm=False).double().eval()
    for step in range(3):
        labeled, losses = create_random_batches(step, views=harness.method.streams["labeled"].augmented)["labeled"], []
        for weights in (harness.get_weights()[1], harness.run_steps(1).get_weights()[1]):
            student.load_state_dict(weights)
            logits = student.classifier(student.encoder[:-1](labeled.plain.double()))
            losses.append(torch.nn.functional.cross_entropy(logits, labeled.labels).item())
        assert harness.history[-1]["h"] == pytest.approx(losses[0] - losses[1], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    "initialize", [StepHarness, lambda: prepare_for_inference(create_tiny_detector(0), 8, torch.device("cpu"))]
)
def test_float32_is_never_tf32(initialize):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    initialize()
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
