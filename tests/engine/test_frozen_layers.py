import pytest
import torch

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import ModelConfig
from supcon_mpl.engine.backend import Backend
from supcon_mpl.models.blocks import compute_block_output, list_blocks, skip_blocks
from supcon_mpl.models.detector import ModelSpec
from supcon_mpl.models.tuning import prepare_tuning
from supcon_mpl.training.trainer import train
from support.runs import assert_same_weights, load_run_weights, read_metric_records, train_until
from support.steps import create_step_runner

VIT = "model.backbone=test_vit", "model.size=32", "model.frozen_blocks=4", "runtime.precision=bf16"


def create_frozen_detector(backbone="test_vit", blocks=4, tune="norms", seed=0):
    torch.manual_seed(seed)
    detector = ModelSpec(backbone, 32).build()
    prepare_tuning(detector, ModelConfig(tune=tune, frozen_blocks=blocks))
    return detector


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext", "vit_small_patch16_dinov3"]
)
def test_frozen_blocks_never_change_and_the_rest_can_start_from_their_output(backbone):
    detector, images = create_frozen_detector(backbone, 2, "all").train(), 255 * torch.rand(4, 3, 32, 32)
    last_frozen, first_trainable = detector.frozen_blocks[-1], list_blocks(detector.encoder.backbone)[2]
    frozen_output = compute_block_output(last_frozen, detector.encoder, images)
    assert not frozen_output.requires_grad
    assert first_trainable.training
    assert all(weight.requires_grad for weight in first_trainable.parameters())
    detector(images / 2)  # would update any BatchNorm still in training mode
    expected = detector.eval()(images)
    with skip_blocks(detector.frozen_blocks, frozen_output):
        assert torch.equal(detector(images), expected)
    assert not torch.equal(detector(images / 2), expected)


def test_frozen_blocks_above_the_block_count_is_rejected():
    with pytest.raises(UserError, match="has 6 blocks"):
        create_frozen_detector(blocks=7)


def test_equal_frozen_weights_are_shared_in_16_bits_and_saved_in_float32(toy_config, distributed):
    teacher, student, unrelated = (create_frozen_detector(seed=seed) for seed in (0, 0, 1))
    expected = [{name: t.clone() for name, t in network.state_dict().items()} for network in (student, unrelated)]
    Backend(toy_config(*VIT), distributed).prepare_models([teacher, student, unrelated])
    teacher_block, student_block, unrelated_block = (
        network.encoder.backbone.blocks[5] for network in (teacher, student, unrelated)
    )
    assert teacher_block.mlp.fc1.weight is student_block.mlp.fc1.weight is not unrelated_block.mlp.fc1.weight
    assert teacher_block.mlp.fc1.weight.dtype == torch.bfloat16
    assert teacher_block.norm1.weight is not student_block.norm1.weight
    stored = [{name: t.cpu() for name, t in network.state_dict().items()} for network in (student, unrelated)]
    assert_same_weights(stored, expected)


def test_exact_inference_runs_frozen_blocks_once(toy_config, distributed):
    detector, output_dtypes = create_frozen_detector(), []
    backend = Backend(toy_config(*VIT, "runtime.cuda_graphs=false"), distributed)
    images = 255 * torch.rand(4, 3, 32, 32)
    expected = detector.eval()(images)
    backend.prepare_models([detector])
    for index in (0, 5):
        detector.encoder.backbone.blocks[index].attn.register_forward_hook(
            lambda *call: output_dtypes.append(call[2].dtype)
        )
    logits = backend.exact_inference(detector)(images.to(distributed.device))
    assert torch.equal(logits(), logits())
    assert output_dtypes == [torch.bfloat16, torch.float32, torch.float32]
    torch.testing.assert_close(logits().cpu(), expected, atol=0.05, rtol=0)


def test_a_run_with_frozen_blocks_resumes_exactly_and_logs_its_costs(toy_config, tmp_path):
    config = toy_config(*VIT, "model.tune=lora", "method.student_from_teacher=true", "optimizer.average=0.5")
    train(config, tmp_path / "uninterrupted")
    train_until(config, tmp_path / "resumed", "train", 3)
    train(config, tmp_path / "resumed")
    assert_same_weights(load_run_weights(tmp_path / "resumed"), load_run_weights(tmp_path / "uninterrupted"))
    for record in read_metric_records(tmp_path / "resumed"):
        assert record["gradient_norm"] > 0
        assert record["share_of_matmul"] > 0
        assert 0.001 < record["peak_memory_gb"] < 100


def test_step_flop_count_matches_the_documented_formula(toy_config, distributed):
    config = toy_config("model.backbone=resnet18", "model.size=32", "runtime.overlap=false")
    runner, _ = create_step_runner(config, distributed)
    metrics = runner.train_step()
    resnet18_flops_at_32_px = 2 * 37.02e6
    assert runner.backend.flop_count == pytest.approx((9 * 8 + 7 * 16) * resnet18_flops_at_32_px, rel=1e-3)
    first_moment = runner.backend.engines["student"].state_dict()["exp_avg"]
    assert metrics["gradient_norm"].item() == pytest.approx(10 * first_moment.double().norm().item(), rel=1e-3)


def test_compiled_blocks_and_plain_layers_match_the_cpu_kernel_losses(toy_config, distributed):
    losses = []
    for setting in ("runtime.compile=true", "runtime.cpu_kernels=false", "runtime.cpu_kernels=true"):
        config = toy_config(*VIT, "runtime.precision=fp32", "method.name=supervised", setting)
        runner, networks = create_step_runner(config, distributed)
        losses.append([runner.train_step()["cross_entropy"].item() for _ in range(3)])
        assert ("forward" in vars(networks["student"].encoder.backbone.blocks[0])) == ("compile" in setting)
    assert losses[0] == pytest.approx(losses[2], rel=1e-3)
    assert losses[1] == pytest.approx(losses[2], rel=1e-3)
