"""A timm encoder with a projection for contrastive learning and a classifier."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.models.backbones import ZeroInitMode, create_backbone
from supcon_mpl.models.encoders import BlockEncoder, Encoder
from supcon_mpl.models.heads import find_head

EMBEDDING_WIDTH = 128
BLOCK_ENCODER_HIDDEN_WIDTH = 512
"""Concatenated block features are so wide that a square layer would be as large as a ViT block."""


class Projection(nn.Sequential):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__(nn.Linear(width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, EMBEDDING_WIDTH))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(super().forward(features).float(), dim=1)


class Detector(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, classifier: str = "linear") -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.projection = Projection(width, BLOCK_ENCODER_HIDDEN_WIDTH if isinstance(encoder, BlockEncoder) else width)
        self.classifier = find_head(classifier)(width)
        self.frozen_blocks: list[nn.Module] = []
        """The encoder's first blocks, if all weights up to them are frozen and only the last one's output is used."""

    @property
    def device(self) -> torch.device:
        return next(self.projection.parameters()).device

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of real and fake."""
        return self.classifier(self.encoder(images))

    def get_head(self) -> "Detector":
        """Return a detector whose input is the backbone's raw features. It shares all other layers with this one."""
        head = copy(self)
        head._modules = self._modules | {"encoder": self.encoder.standardise}
        head.frozen_blocks = []
        return head

    def with_head(self, head: "Detector") -> "Detector":
        """Return a detector that shares this one's backbone and all the layers of `head`."""
        detector, encoder = copy(head), copy(self.encoder)
        encoder._modules = self.encoder._modules | {"standardise": head.encoder}
        detector._modules = head._modules | {"encoder": encoder}
        return detector


@dataclass(frozen=True)
class ModelSpec:
    """The specification of a detector's architecture, without its weights."""

    backbone: str
    size: int
    classifier: str = "linear"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for `timm.create_model`."""
    readouts: tuple[str, ...] = ()

    def build_uninitialized(self) -> Detector:
        """Build the detector without random initialization, for weights to be loaded into."""
        with ZeroInitMode():
            return self.build()

    def build(self, weights_source: str | Path | None = None) -> Detector:
        """Build the detector with the backbone weights of `weights_source`: a file, a timm name, or None for random."""
        network = create_backbone(self.backbone, self.arguments, self.size, weights_source)
        data_config = timm.data.resolve_model_data_config(network)
        if self.readouts:
            width = len(self.readouts) * getattr(network, "embed_dim", 0)
            return Detector(
                BlockEncoder(network, data_config["mean"], data_config["std"], self.readouts), width, self.classifier
            )
        encoder = Encoder(network, data_config["mean"], data_config["std"])
        try:
            with torch.no_grad():
                width = encoder.eval()(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            native_size = data_config["input_size"][-1]
            raise UserError(
                f"{self.backbone} cannot take {self.size} px images ({describe_error(error)}); "
                f"try model.size={native_size}"
            ) from error
        return Detector(encoder, width, self.classifier).train()
