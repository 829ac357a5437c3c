"""An optimization for ViTs with class-token pooling: the last block's MLP need not process the patch tokens."""

from functools import partial
from typing import Any

from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


def skip_unused_tokens(network: nn.Module) -> None:
    """Patch `network` in place. This saves 5% of the compute of a 12-block ViT, and the features are unchanged."""
    for vit in network.modules():
        if type(vit) is VisionTransformer and vit.global_pool == "token" and type(vit.blocks[-1]) is Block:
            vars(vit.blocks[-1])["forward"] = partial(_forward_class_token, vit.blocks[-1])


def _forward_class_token(block: Any, tokens: Tensor) -> Tensor:
    token = tokens[:, :1] + block.drop_path1(block.ls1(block.attn(block.norm1(tokens))[:, :1]))
    return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))
