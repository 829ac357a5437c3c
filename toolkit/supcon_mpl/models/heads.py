"""Classifier heads, which map an encoder's features to the logits of real and fake."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from faceshards.plugins import resolve_class
from supcon_mpl.models.updates import HeadUpdates


class Head(nn.Module, ABC):
    """A classifier in float32, always: thresholds and the teacher's feedback depend on small logit differences."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.updates = HeadUpdates()

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.updates(self.logits(features), features)

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Map [images, width] to [images, 2]."""

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss that OST minimizes."""
        return F.cross_entropy(logits, labels)


class LinearHead(Head):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        layer = nn.Linear(width, 2)
        self.weight, self.bias = layer.weight, layer.bias

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class SphericalHead(LinearHead):
    """A linear head on L2-normalized features, as in GenD."""

    def logits(self, features: Tensor) -> Tensor:
        return super().logits(F.normalize(features))


class MixtureHead(Head):
    """A logsumexp over linear classifiers. The closed-form fit uses one linear classifier per generator."""

    COMPONENT_COUNT, UNUSED_BIAS = 64, -1e4

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.weight = nn.Linear(width, self.COMPONENT_COUNT, bias=False).weight
        self.bias = nn.Parameter(torch.full((self.COMPONENT_COUNT,), -math.log(self.COMPONENT_COUNT)))
        self.gain = nn.Parameter(torch.ones(1))

    def logits(self, features: Tensor) -> Tensor:
        half_log_odds = self.gain * F.linear(features, self.weight, self.bias).logsumexp(1, keepdim=True) / 2
        return torch.cat([-half_log_odds, half_log_odds], 1)

    def load_components(self, weight: Tensor, bias: Tensor, gain: Tensor) -> None:
        unused_count = self.COMPONENT_COUNT - len(bias)
        weight, bias = F.pad(weight, (0, 0, 0, unused_count)), F.pad(bias, (0, unused_count), value=self.UNUSED_BIAS)
        self.load_state_dict({"weight": weight, "bias": bias, "gain": gain.reshape(1)})


class CosineHead(Head):
    """A cosine classifier with the AM-Softmax loss (Wang et al. 2018), at OST's scale and margin."""

    SCALE, MARGIN = 30, 0.45

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.weight = nn.Linear(width, 2, bias=False).weight

    def logits(self, features: Tensor) -> Tensor:
        return self.SCALE * F.linear(F.normalize(features), F.normalize(self.weight))

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits - self.SCALE * self.MARGIN * torch.stack([1 - labels, labels], 1), labels)


HEADS: dict[str, type[Head]] = {
    "linear": LinearHead,
    "mixture": MixtureHead,
    "spherical": SphericalHead,
    "cosine": CosineHead,
}
CLOSED_FORM_HEADS = "linear", "mixture"


def find_head(name: str) -> type[Head]:
    return resolve_class(name, Head, HEADS, "model.classifier")
