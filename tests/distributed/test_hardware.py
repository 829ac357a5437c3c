import pytest

from supcon_mpl.common.errors import UserError
from supcon_mpl.distributed.hardware import check_build, load_profile
from supcon_mpl.engine.backend import Backend
from supcon_mpl.training.accelerate import apply_accelerate_settings
from supcon_mpl.training.configuration import build_config


@pytest.mark.parametrize(
    ("device_name", "name", "precision"),
    [
        ("Tesla V100-SXM2-32GB", "v100", "fp16"),
        ("NVIDIA GeForce RTX 3090", "rtx3090", "bf16"),
        ("NVIDIA H100 80GB HBM3", "gpu", "auto"),
        ("CPU", "cpu", "auto"),
    ],
)
def test_the_device_name_selects_the_profile(device_name, name, precision):
    profile = load_profile("auto", device_name)
    assert (profile.name, profile.precision) == (name, precision)
    assert ("NCCL_P2P_DISABLE" in profile.environment) == (name == "rtx3090")


def test_the_default_build_is_rejected_on_a_v100_with_an_install_hint():
    cuda13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"]
    check_build("RTX 3090", (8, 6), cuda13)
    check_build("V100", (7, 0), ["sm_50", "sm_70", "sm_86"])
    with pytest.raises(UserError, match="CUDA=cu12"):
        check_build("V100", (7, 0), cuda13)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime.gradient_dtype": "fp16", "runtime.precision": "fp32"}, "underflow"),
    ],
)
def test_invalid_precision_settings_are_rejected(distributed, settings, message):
    with pytest.raises(UserError, match=message):
        Backend(build_config(settings), distributed)


def test_accelerate_settings_are_applied():
    env = {
        "ACCELERATE_MIXED_PRECISION": "no",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4",
        "ACCELERATE_GRADIENT_CLIPPING": "1.0",
        "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "none",
        "ACCELERATE_DYNAMO_BACKEND": "NO",
    }
    config = apply_accelerate_settings(build_config({"runtime.zero": 2}), env)
    assert (config.runtime.precision, config.runtime.zero) == ("fp32", 2)
    assert (config.batch.accumulation, config.optimizer.clip) == (4, 1)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MIXED_PRECISION", "fp16", "bf16 in the recipe but fp16 in accelerate"),
        ("MIXED_PRECISION", "fp8", "runtime.precision"),
        ("DEEPSPEED_ZERO_STAGE", "2", "0 in the recipe but 2"),
        ("DEEPSPEED_ZERO_STAGE", "3", "runtime.zero"),
        ("DEEPSPEED_CONFIG_FILE", "ds.json", "deepspeed_config_file"),
        ("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu", "offload"),
    ],
)
def test_conflicting_or_unsupported_accelerate_settings_are_rejected(variable, value, message):
    config = build_config({"runtime.precision": "bf16", "runtime.zero": 0})
    with pytest.raises(UserError, match=message):
        apply_accelerate_settings(config, {f"ACCELERATE_{variable}": value})
