"""Attention as plain matmuls: on a CPU in 16 bits the fused kernel is slower, and its backward pass much slower."""

from torch import nn


def use_plain_attention(network: nn.Module) -> None:
    """Disable timm's `fused_attn` flag on every layer of `network`, in place."""
    for layer in network.modules():
        if getattr(layer, "fused_attn", False):
            vars(layer)["fused_attn"] = False
