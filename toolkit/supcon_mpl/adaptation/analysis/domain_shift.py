"""Estimate how far subsets of the pool are from real faces. A forgery shifts a few features, and a camera all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.adaptation.analysis.fake_fraction import count_effective_groups
from supcon_mpl.adaptation.analysis.matching import match_real_videos
from supcon_mpl.adaptation.analysis.video_features import PoolVideos
from supcon_mpl.models.statistics import ClassSample

MAX_REAL_SHIFT, MAX_FAKE_SHIFT = 0.2, 0.48
"""Mean feature shifts, in units of the labeled faces' std. Face swaps cause 0.1 to 0.25, other cameras over 0.5."""
MIN_SHIFT_SIMILARITY = 0.3
"""The cosine similarity from which a shift counts as similar to that of the known fakes."""


class WeightedMean(NamedTuple):
    mean: Tensor
    variance: float
    """Relative to that of one face."""

    @classmethod
    def from_rows(cls, features: Tensor, weights: np.ndarray, groups: np.ndarray) -> "WeightedMean":
        weights = (weights + 1e-12) / (weights + 1e-12).sum()
        return cls(torch.from_numpy(weights).float() @ features, 1 / count_effective_groups(groups, weights))


class ShiftEstimator:
    def __init__(self, known_shift: Tensor, to_standard: Tensor) -> None:
        """Store the inputs. `to_standard` maps whitened features to raw ones, in units of the labeled faces' std."""
        self._to_standard, self._known_shift = to_standard, to_standard @ known_shift

    def find_distant_parts(
        self, videos: PoolVideos, fake_probabilities: np.ndarray, real_classes: Sequence[ClassSample]
    ) -> tuple[bool, bool]:
        """Return whether the predicted reals, and the predicted fakes, are as far from `real_classes` as a camera."""
        real_part, fake_part = (
            WeightedMean.from_rows(videos.features, weights, videos.groups)
            for weights in (1 - fake_probabilities, fake_probabilities)
        )
        matched = match_real_videos(real_classes, real_part.mean)
        origin = WeightedMean.from_rows(matched.features, matched.weights, matched.groups)
        return self._is_distant(real_part, origin, MAX_REAL_SHIFT), self._is_distant(fake_part, origin, MAX_FAKE_SHIFT)

    def _is_distant(self, part: WeightedMean, origin: WeightedMean, max_shift: float) -> bool:
        difference = self._to_standard @ (part.mean - origin.mean)
        squared_shift = difference.square().mean().item() - part.variance - origin.variance
        similarity = torch.cosine_similarity(difference, self._known_shift, 0).item()
        return squared_shift > max_shift**2 and similarity < MIN_SHIFT_SIMILARITY
