import pytest
import torch
from safetensors.torch import load_file

from supcon_mpl.common.errors import UserError
from supcon_mpl.config import schema as settings
from supcon_mpl.models.detector import ModelSpec
from supcon_mpl.models.tuning import merge_lora_weights, prepare_tuning
from supcon_mpl.training.trainer import train
from support.runs import assert_same_weights, load_run_weights, train_until

VIT = "model.backbone=test_vit", "model.size=32"


def test_frozen_weights_are_unchanged_and_have_no_optimizer_state(toy_config, tmp_path):
    train(toy_config(*VIT, "model.tune=norms"), tmp_path)
    before, after = load_file(tmp_path / "stages/train/model.safetensors"), load_run_weights(tmp_path)
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed == {name for name in after if "norm" in name or not name.startswith("encoder")}
    state = load_file(max(tmp_path.glob("checkpoints/*/state.safetensors")))
    assert len(state["engines/network/exp_avg"]) == sum(after[name].numel() for name in changed)


def test_lora_resumes_exactly_and_is_stored_as_a_plain_backbone(toy_config, tmp_path):
    config = toy_config(*VIT, "model.tune=lora", "optimizer.average=0.5", "method.student_from_teacher=true")
    train(config, tmp_path / "uninterrupted")
    for stop in (("pretrain", 6), ("train", 3), ("finetune", 2)):
        train_until(config, tmp_path / "resumed", *stop)
    train(config, tmp_path / "resumed")
    assert_same_weights(load_run_weights(tmp_path / "resumed"), load_run_weights(tmp_path / "uninterrupted"))
    assert load_run_weights(tmp_path / "resumed").keys() == ModelSpec("test_vit", 32).build().state_dict().keys()


@pytest.mark.parametrize(
    "backbone", ["vit_base_patch32_clip_224", "vit_small_patch14_dinov2", "vit_small_patch16_dinov3_qkvb"]
)
def test_every_lora_factor_learns_and_merging_keeps_the_output(backbone):
    torch.manual_seed(0)
    detector, images = ModelSpec(backbone, 64).build(), 255 * torch.rand(2, 3, 64, 64)
    prepare_tuning(detector, settings.ModelConfig(tune="lora", checkpointing=True))
    lora_factors = [weight for weight in detector.encoder.parameters() if weight.requires_grad]
    for weight in lora_factors:
        torch.nn.init.normal_(weight, std=0.05)
    detector(images).square().sum().backward()
    assert len(lora_factors) == 12 * 4 * 2
    assert all(weight.grad.any() for weight in lora_factors)
    merged_detector = ModelSpec(backbone, 64).build()
    merged_detector.load_state_dict(merge_lora_weights(detector.state_dict()))
    torch.testing.assert_close(merged_detector(images), detector(images), atol=1e-4, rtol=1e-4)


def test_activation_checkpointing_changes_no_weight(toy_config, tmp_path):
    for enabled in ("true", "false"):
        train(toy_config(*VIT, "model.tune=norms", f"model.checkpointing={enabled}"), tmp_path / enabled)
    assert_same_weights(load_run_weights(tmp_path / "true"), load_run_weights(tmp_path / "false"), 1e-6)


def test_lora_needs_linear_layers(toy_config, tmp_path):
    with pytest.raises(UserError, match="no unfrozen linear layers"):
        train(toy_config("model.tune=lora"), tmp_path)
