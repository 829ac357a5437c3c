"""Ridge regression from second moments, whose size is independent of the number of faces."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.engine.kernels.linear import linear

FOLD_COUNT = 4
MIN_STD_FRACTION = 1e-4
"""The lower bound on a feature's std, relative to the mean std, so that a nearly constant one is not amplified."""


def assign_group_folds(groups: np.ndarray, seed: int, fold_count: int = FOLD_COUNT) -> np.ndarray:
    """Return a fold index for each sample, with all samples of a group in the same fold."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(unique_groups))[group_indices] % fold_count


@dataclass(frozen=True)
class LinearClassifier:
    weights: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias

    def scale_by(self, factor: float) -> "LinearClassifier":
        return LinearClassifier(factor * self.weights, factor * self.bias)


@dataclass(frozen=True)
class Whitening:
    """A transform that decorrelates features, up to the ridge. After it, the best classifier is a mean difference."""

    mean: Tensor
    factor: Tensor
    """The Cholesky factor of the penalized covariance."""

    def whiten_features(self, features: Tensor) -> Tensor:
        rows = (features - self.mean).reshape(-1, len(self.mean))
        return torch.linalg.solve_triangular(self.factor.T, rows, upper=True, left=False).reshape(features.shape)

    def whiten_weights(self, classifier: LinearClassifier) -> Tensor:
        return self.factor.T @ classifier.weights

    def create_classifier(self, direction: Tensor, origin: Tensor) -> LinearClassifier:
        """Return the classifier of raw features that has `direction` and `origin` in whitened space."""
        weights = torch.linalg.solve_triangular(self.factor.T, direction[:, None], upper=True)[:, 0]
        return LinearClassifier(weights, -self.mean @ weights - origin @ direction)


@dataclass(frozen=True)
class WeightedMoments:
    """Weighted sums of the outer products of [features - origin, target, 1]. They can be added and subtracted."""

    products: Tensor
    origin: Tensor
    """Any point near the features. With an origin of 0, float32 cancellation would lose their variance."""

    @classmethod
    def from_features(cls, features: Tensor, targets: Tensor, weights: Tensor, origin: Tensor) -> "WeightedMoments":
        rows = torch.column_stack([features - origin, targets, torch.ones_like(targets)])
        return cls(linear(rows.T, rows.T * weights), origin)

    @classmethod
    def from_covariance(cls, mean: Tensor, covariance: Tensor, total_weight: float) -> "WeightedMoments":
        """Return the moments of features with this `mean` and `covariance`, whose targets are 0."""
        return cls(total_weight * torch.block_diag(covariance, torch.tensor([[0.0, 0.0], [0.0, 1.0]])), mean)

    def __add__(self, other: "WeightedMoments") -> "WeightedMoments":
        return WeightedMoments(self.products + other.products, self.origin)

    def __sub__(self, other: "WeightedMoments") -> "WeightedMoments":
        return WeightedMoments(self.products - other.products, self.origin)

    @property
    def total_weight(self) -> float:
        return self.products[-1, -1].item()

    @property
    def mean(self) -> Tensor:
        return self.origin + self._means[:-1]

    @property
    def std(self) -> Tensor:
        variances = self.products.diagonal()[:-2] / self.total_weight - self._means[:-1].square()
        std = variances.clamp(min=0).sqrt()
        return std.clamp(min=MIN_STD_FRACTION * std.mean().item() or 1)

    @property
    def _means(self) -> Tensor:
        return self.products[-1, :-1] / self.total_weight

    def compute_covariance(self) -> Tensor:
        """Return the covariance matrix of the features and the target, which is the last row and column."""
        return self.products[:-1, :-1] / self.total_weight - torch.outer(self._means, self._means)

    def compute_whitening(self, ridge: float) -> Whitening:
        """Return the whitening transform for `ridge`, the penalty on the weights of standardized features."""
        penalized = self.compute_covariance()[:-1, :-1]
        penalized.diagonal().add_(ridge * self.std.square())
        return Whitening(self.mean, torch.linalg.cholesky(penalized))

    def fit_ridge(self, ridge: float) -> LinearClassifier:
        target_covariance = self.products[-2, :-2] / self.total_weight - self._means[-1] * self._means[:-1]
        weights = torch.cholesky_solve(target_covariance[:, None], self.compute_whitening(ridge).factor)[:, 0]
        return LinearClassifier(weights, self._means[-1] - self.mean @ weights)

    def compute_correlation_and_std(self, classifier: LinearClassifier) -> tuple[float, float]:
        """Return the correlation of the scores with the targets (NaN if either is constant), and the scores' std."""
        if self.total_weight <= 0:
            return np.nan, np.nan
        covariance = self.compute_covariance()
        std = (classifier.weights @ covariance[:-1, :-1] @ classifier.weights).sqrt()
        std_product = std * covariance[-1, -1].sqrt()
        correlation = (
            (classifier.weights @ covariance[:-1, -1] / std_product).item() if covariance[-1, -1] > 1e-4 else np.nan
        )
        return correlation, std.item()
