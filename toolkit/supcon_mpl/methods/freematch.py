"""FreeMatch (Wang et al. 2023): FixMatch with thresholds that follow the network's confidence, and a fairness term."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from supcon_mpl.config.schema import MethodSettings, UnitInterval
from supcon_mpl.methods.base import Tools
from supcon_mpl.methods.fixmatch import FixMatch
from supcon_mpl.models.detector import Detector


class FreeMatchSettings(MethodSettings):
    unlabeled_weight: NonNegativeFloat = Field(default=1, description="The weight of the loss on pseudo labels.")
    fairness_weight: NonNegativeFloat = Field(default=0.01, description="The weight of the fairness term.")
    threshold_decay: UnitInterval = Field(
        default=0.999, description="The decay of the moving averages that set the thresholds."
    )


class FreeMatch(FixMatch):
    Settings = FreeMatchSettings

    def __init__(self, settings: MethodSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools, detector)
        for name, shape in (("confidence", ()), ("probabilities", (2,)), ("histogram", (2,))):
            self.state[name] = torch.full(shape, 0.5, device=tools.device)

    def compute_thresholds(self, probabilities: Tensor) -> Tensor:
        statistics = {
            "confidence": probabilities.amax(1),
            "probabilities": probabilities,
            "histogram": _compute_one_hot_predictions(probabilities),
        }
        for name, values in statistics.items():
            average, mean = self.state[name], self.tools.mean(values.mean(0))
            average.lerp_(torch.where(mean.isfinite(), mean, average), 1 - self.settings.threshold_decay)
        return self.state["confidence"] * self.state["probabilities"] / self.state["probabilities"].max()

    def compute_penalty(self, strong_logits: Tensor, accepted: Tensor) -> Tensor:
        probabilities = self.tools.gather(strong_logits.softmax(1) * accepted[:, None])
        predictions = self.tools.gather(_compute_one_hot_predictions(strong_logits) * accepted[:, None])
        expected = _normalize_by_histogram(self.state["probabilities"], self.state["histogram"])
        actual = _normalize_by_histogram(probabilities.sum(0), predictions.sum(0))
        return self.settings.fairness_weight * (expected * (actual + 1e-12).log()).sum()


def _compute_one_hot_predictions(scores: Tensor) -> Tensor:
    fake = scores.argmax(1)
    return torch.stack([1 - fake, fake], 1).float()


def _normalize_by_histogram(probabilities: Tensor, histogram: Tensor) -> Tensor:
    """Return the paper's SumNorm of `probabilities / histogram`. A class that is never predicted gets 0."""
    ratios = probabilities * torch.where(histogram > 0, 1 / histogram, 0)
    return ratios / ratios.sum().clamp(min=1e-12)
