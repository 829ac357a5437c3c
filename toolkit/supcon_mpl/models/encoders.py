"""Encoders, which map RGB images with values from 0 to 255 to features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from supcon_mpl.common.errors import UserError


class GaussianPooling(NamedTuple):
    """Gaussian patch weights around a point on the crop's vertical axis. Coordinates run from -1 to 1."""

    center_y: float
    std_y: float
    std_x: float

    def compute_weights(self, grid_size: int) -> Tensor:
        """Return weights of shape [grid_size * grid_size, 1] that sum to 1."""
        centers = (torch.arange(grid_size) + 0.5) * 2 / grid_size - 1
        rows, columns = centers - self.center_y, centers * (self.std_y / self.std_x)
        return (-(rows.square()[:, None] + columns.square()) / (2 * self.std_y**2)).flatten().softmax(0)[:, None]


GAUSSIAN_POOLINGS = {
    "centre": GaussianPooling(0, 0.4, 0.4),
    "eyes": GaussianPooling(-0.25, 0.25, 0.5),
    "mouth": GaussianPooling(0.55, 0.25, 0.3),
}
"""Wide enough for both a tight crop and one with the default margin."""


class Encoder(nn.Module):
    """An encoder that returns the backbone's pooled output."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.standardise: nn.Module = nn.Identity()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        return self.standardise(self._extract_features(images.contiguous(memory_format=torch.channels_last)).float())

    def _extract_features(self, images: Tensor) -> Tensor:
        return self.backbone(images)


class FeatureStandardizer(nn.Module):
    """Per-feature standardization. It is the identity until a probe sets the statistics."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.scale


class BlockEncoder(Encoder):
    """A ViT with readouts at several blocks, numbered from 1. The blocks after the last readout are pruned.

    The last blocks of a foundation model encode identity and content; forgery artifacts are in earlier blocks.
    """

    def __init__(self, backbone: Any, mean: Sequence[float], std: Sequence[float], readouts: Sequence[str]) -> None:
        super().__init__(backbone, mean, std)
        self._readouts = [(pooling, int(block)) for pooling, block in (name.split("-") for name in readouts)]
        self.readout_blocks = sorted({block for _, block in self._readouts})
        if not getattr(backbone, "num_prefix_tokens", 0) or not hasattr(backbone, "prune_intermediate_layers"):
            raise UserError(
                f"only a ViT with a class token supports model.readouts=[{','.join(readouts)}]; set model.readouts=[]"
            )
        if self.readout_blocks[-1] > len(backbone.blocks):
            raise UserError(
                f"model.readouts names block {self.readout_blocks[-1]}, but the backbone has {len(backbone.blocks)} "
                "blocks; name an earlier block"
            )
        backbone.prune_intermediate_layers([self.readout_blocks[-1] - 1], prune_norm=True)
        self.standardise = FeatureStandardizer(backbone.embed_dim * len(readouts))
        for name in sorted(GAUSSIAN_POOLINGS.keys() & {pooling for pooling, _ in self._readouts}):
            self.register_buffer(
                f"{name}_weights", GAUSSIAN_POOLINGS[name].compute_weights(backbone.patch_embed.grid_size[0])
            )

    def _extract_features(self, images: Tensor) -> Tensor:
        outputs = self.backbone.forward_intermediates(
            images, [block - 1 for block in self.readout_blocks], return_prefix_tokens=True, output_fmt="NLC",
            intermediates_only=True,
        )  # fmt: skip
        tokens = {
            block: list(map(_normalize_tokens, block_output))
            for block, block_output in zip(self.readout_blocks, outputs, strict=True)
        }
        return torch.cat([self._pool_tokens(pooling, *tokens[block]) for pooling, block in self._readouts], 1)

    def _pool_tokens(self, pooling: str, patches: Tensor, prefix: Tensor) -> Tensor:
        if pooling == "class":
            return prefix[:, 0]
        return patches.mean(1) if pooling == "mean" else (patches * self.get_buffer(f"{pooling}_weights")).sum(1)


def _normalize_tokens(tokens: Tensor) -> Tensor:
    """Normalize each token: a few have 100 times the norm of the rest, and would dominate the mean."""
    return F.layer_norm(tokens.float(), tokens.shape[-1:])
