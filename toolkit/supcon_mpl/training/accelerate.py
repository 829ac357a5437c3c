"""Apply the settings of `accelerate launch`, which DeepSpeed does not read."""

import os
from collections.abc import Mapping
from typing import Any

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Config
from supcon_mpl.config.yaml_files import flatten_dict
from supcon_mpl.training.configuration import override_config

ACCELERATE_SETTINGS = {
    "ACCELERATE_MIXED_PRECISION": "runtime.precision",
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "runtime.zero",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "batch.accumulation",
    "ACCELERATE_GRADIENT_CLIPPING": "optimizer.clip",
}
ACCELERATE_UNSUPPORTED = {
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "deepspeed_config_file (DeepSpeed's JSON is generated from the recipe)",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "offload_optimizer_device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "offload_param_device",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_DYNAMO_BACKEND": "dynamo_backend",
}


def apply_accelerate_settings(config: Config, env: Mapping[str, str] = os.environ) -> Config:
    for variable, feature in ACCELERATE_UNSUPPORTED.items():
        if env.get(variable, "no").lower() not in ("no", "none", "false"):
            raise UserError(f"accelerate's config enables {feature}, which is not supported; remove it from its config")
    overrides: dict[str, Any] = {
        key: "fp32" if env[variable] == "no" else env[variable]
        for variable, key in ACCELERATE_SETTINGS.items()
        if env.get(variable, "auto").lower() not in ("auto", "none")
    }
    try:
        merged_config = override_config(config, overrides)
    except UserError as error:
        raise UserError(f"accelerate's config has a {error}") from error
    recipe_values, merged_values = flatten_dict(config.model_dump()), flatten_dict(merged_config.model_dump())
    for key in overrides:
        if recipe_values[key] not in (None, "auto", merged_values[key]):
            raise UserError(
                f"{key} is {recipe_values[key]} in the recipe but {merged_values[key]} "
                "in accelerate's config or flags; set both to the same value, or remove it from the recipe"
            )
    return merged_config
