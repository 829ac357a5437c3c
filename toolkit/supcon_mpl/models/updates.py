"""The updates that `adapt` appends to a head. Each acts on the margin of the ones before it, which it never alters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class HeadUpdate:
    """A score for one pool, and a gate that limits it to faces like those of the pool's source."""

    weight: Tensor
    """[2, width]: the gate's log odds, and the linear part of the pool's score."""
    bias: Tensor
    coefficients: Tensor
    """The old margin's slope in the pool's score, a temperature, and a shift.

    The pool's score joins the old margin in a soft maximum at that temperature, or replaces it if that is 0.
    """

    def update_margins(self, margins: Tensor, features: Tensor) -> Tensor:
        return combine_margins(margins, features @ self.weight.T + self.bias, self.coefficients)


def combine_margins(margins: Tensor, outputs: Tensor, coefficients: Tensor) -> Tensor:
    """Return the updated `margins`. `outputs` is [images, 2], from the weight and bias of a `HeadUpdate`."""
    slope, temperature, shift = coefficients.unbind()
    pool_scores = slope * margins + outputs[:, 1]
    soft_maximum = temperature * (torch.stack([margins, pool_scores]) / temperature.clamp(min=1e-6)).logsumexp(0)
    combined = torch.where(temperature > 0, soft_maximum, pool_scores) + shift
    return margins + outputs[:, 0].sigmoid() * (combined - margins)


class HeadUpdates(nn.Module):
    """A sequence of updates. While it is empty it has no buffers, and `load_state_dict` sets its length."""

    BUFFER_NAMES = "weight", "bias", "coefficients"

    def __init__(self) -> None:
        super().__init__()
        self.set_updates([])
        self.register_load_state_dict_pre_hook(_resize_buffers)

    def list_updates(self) -> list[HeadUpdate]:
        buffers = list(self.buffers())
        return [HeadUpdate(*tensors) for tensors in zip(*buffers, strict=True)]

    def set_updates(self, updates: list[HeadUpdate]) -> None:
        for name in self.BUFFER_NAMES:
            self.register_buffer(name, torch.stack([getattr(update, name) for update in updates]) if updates else None)

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        if not (updates := self.list_updates()):
            return logits
        margins = logits[:, 1] - logits[:, 0]
        for update in updates:
            margins = update.update_margins(margins, features)
        return torch.stack([-margins, margins], 1) / 2


def _resize_buffers(module: HeadUpdates, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in module.BUFFER_NAMES:
        current, loaded = getattr(module, name), state_dict.get(prefix + name)
        if current is None or loaded is None or current.shape != loaded.shape:
            module.register_buffer(name, None if loaded is None else torch.empty_like(loaded, dtype=torch.float32))
