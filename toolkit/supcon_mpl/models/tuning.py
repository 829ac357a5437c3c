"""Selection of the trainable backbone weights. The rest need no gradient, optimizer state or communication."""

from collections.abc import Mapping

from timm.layers import RmsNorm
from torch import Tensor, nn

from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.config import schema as settings
from supcon_mpl.models.blocks import freeze_through_block, list_blocks
from supcon_mpl.models.detector import Detector

NORM_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.RMSNorm, RmsNorm)
LORA_BASE_KEY, LORA_DOWN_KEY, LORA_UP_KEY = ".base_layer.", ".lora_A.default.", ".lora_B.default."


def prepare_tuning(detector: Detector, model_settings: settings.ModelConfig) -> None:
    """Apply the checkpointing, freezing and LoRA of `model_settings` to `detector`, in place."""
    backbone = detector.encoder.get_submodule("backbone")
    if model_settings.checkpointing:
        try:
            backbone.set_grad_checkpointing()
        except AssertionError as error:
            raise UserError(
                f"{model_settings.backbone} has no activation checkpointing ({describe_error(error)}); "
                "unset model.checkpointing"
            ) from error
    blocks = list_blocks(backbone)
    if model_settings.frozen_blocks > len(blocks):
        raise UserError(
            f"{model_settings.backbone} has {len(blocks)} blocks, "
            f"but model.frozen_blocks={model_settings.frozen_blocks}; set model.frozen_blocks to {len(blocks)} or less"
        )
    frozen_blocks = blocks[: model_settings.frozen_blocks]
    if frozen_blocks:
        freeze_through_block(backbone, frozen_blocks[-1])
    detector.frozen_blocks = frozen_blocks[: min(getattr(detector.encoder, "readout_blocks", [len(blocks)]))]
    if model_settings.tune == "norms":
        for layer in backbone.modules():
            if not isinstance(layer, NORM_LAYERS):
                for weight in layer.parameters(recurse=False):
                    weight.requires_grad_(False)
    elif model_settings.tune == "lora":
        _add_lora(backbone, model_settings)


def _add_lora(backbone: nn.Module, model_settings: settings.ModelConfig) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds

    modules = backbone.named_modules()
    layer_names = [name for name, layer in modules if isinstance(layer, nn.Linear) and layer.weight.requires_grad]
    if not layer_names:
        raise UserError(
            f"{model_settings.backbone} has no unfrozen linear layers for LoRA; use a ViT, or model.tune=norms"
        )
    for layer in backbone.modules():
        if hasattr(layer, "qkv_bias_separate"):  # else EVA and DINOv3 read the layer's weight and never call it
            vars(layer)["qkv_bias_separate"] = True
    config = LoraConfig(r=model_settings.lora_rank, lora_alpha=model_settings.lora_rank, target_modules=layer_names)
    inject_adapter_in_model(config, backbone)


def merge_lora_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` with any LoRA factors merged into their layers, under the keys of a plain backbone."""
    merged_weights = {}
    for name, tensor in weights.items():
        if name.endswith(f"{LORA_BASE_KEY}weight"):
            tensor = tensor + (
                weights[name.replace(LORA_BASE_KEY, LORA_UP_KEY)] @ weights[name.replace(LORA_BASE_KEY, LORA_DOWN_KEY)]
            ).to(tensor.device)
        if LORA_DOWN_KEY not in name and LORA_UP_KEY not in name:
            merged_weights[name.replace(LORA_BASE_KEY, ".")] = tensor
    return merged_weights
