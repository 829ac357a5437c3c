"""The rows that a pool's analysis works on: one per video."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from torch import Tensor

from faceshards.shardset import UNLABELED
from supcon_mpl.probing.ridge import LinearClassifier


@dataclass(frozen=True)
class PoolVideos:
    """The videos of a pool, and the trusted real videos from its source."""

    features: Tensor
    """[videos, width], whitened."""
    margins: np.ndarray
    """Under the head before this pool."""
    groups: np.ndarray
    is_trusted: np.ndarray
    labels: np.ndarray
    """REAL for trusted videos, and UNLABELED where the label is unknown."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "PoolVideos":
        return PoolVideos(*(getattr(self, field.name)[index] for field in fields(self)))

    def apply_labels(self, fake_probabilities: np.ndarray) -> np.ndarray:
        return np.where(self.labels == UNLABELED, fake_probabilities, self.labels)


@dataclass(frozen=True)
class WeightedFeatures:
    """Whitened feature rows, each with a weight, a group and a fold."""

    features: Tensor
    weights: np.ndarray
    groups: np.ndarray
    folds: np.ndarray


@dataclass(frozen=True)
class PoolScore:
    """A score of the form `slope * margin + classifier(whitened features)`."""

    slope: float
    classifier: LinearClassifier
    held_out: np.ndarray
    """For each of the `PoolVideos`, this score as fitted without the video's group."""

    def compute_scores(self, margins: np.ndarray, features: Tensor) -> np.ndarray:
        return self.slope * margins + self.classifier(features).numpy()

    def transform_linearly(self, factor: float, offset: float = 0) -> "PoolScore":
        classifier = LinearClassifier(factor * self.classifier.weights, factor * self.classifier.bias + offset)
        return PoolScore(factor * self.slope, classifier, factor * self.held_out + offset)

    def standardize(self) -> "PoolScore":
        factor = 1 / (self.held_out.std().item() or 1)
        return self.transform_linearly(factor, -factor * self.held_out.mean().item())

    def __add__(self, other: "PoolScore") -> "PoolScore":
        classifier = LinearClassifier(
            self.classifier.weights + other.classifier.weights, self.classifier.bias + other.classifier.bias
        )
        return PoolScore(self.slope + other.slope, classifier, self.held_out + other.held_out)

    @classmethod
    def from_margins(cls, videos: PoolVideos) -> "PoolScore":
        """Return the score that equals the old margin."""
        zeros = videos.features.new_zeros(videos.features.shape[1])
        return cls(1.0, LinearClassifier(zeros, zeros[0]), videos.margins)
