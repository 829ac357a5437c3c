"""A closed-form head, with its ridge penalty selected by group-wise cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.encoders import FeatureStandardizer
from supcon_mpl.models.heads import MixtureHead
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.mixture import LinearMixture, assign_classifiers, fit_mixture
from supcon_mpl.probing.ridge import FOLD_COUNT, LinearClassifier, WeightedMoments, assign_group_folds

RIDGE_CANDIDATES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
DEFAULT_RIDGE = 1.0
"""Used when there are too few groups for cross-validation."""
FEATURE_NORM = 4
"""The norm of standardized features.

Adam's step size is the same for every weight, so with a larger norm, a learning rate that suits the backbone would
destabilize the head.
"""
MAX_CORRELATION = 0.9
"""The limit on the held-out correlation. The log odds scale diverges as the correlation approaches 1."""


@dataclass(frozen=True)
class FittedProbe:
    head: LinearClassifier | LinearMixture
    """Maps raw features to the log odds of fake, for equal class priors."""
    ridge: float
    mean: Tensor
    std: Tensor

    @torch.no_grad()
    def copy_into(self, head_network: Detector) -> None:
        """Copy the standardization and the classifier into `head_network`, which takes raw features."""
        if isinstance(head_network.encoder, FeatureStandardizer):
            head_network.encoder.centre.copy_(self.mean)
            head_network.encoder.scale.copy_(FEATURE_NORM / len(self.std) ** 0.5 / self.std)
        set_head(head_network, self.head)


def convert_to_head_input(head_network: Detector, classifiers: LinearClassifier) -> tuple[Tensor, Tensor]:
    """Return the weight rows and the bias that apply `classifiers` of raw features to the classifier's input."""
    if isinstance(head_network.encoder, FeatureStandardizer):
        return classifiers.weights.t() / head_network.encoder.scale, classifiers(head_network.encoder.centre)
    return classifiers.weights.t(), classifiers.bias


@torch.no_grad()
def set_head(head_network: Detector, head: LinearClassifier | LinearMixture) -> None:
    """Replace the classifier of `head_network`, and with it any updates from `adapt`."""
    weights, bias = convert_to_head_input(head_network, head.classifiers if isinstance(head, LinearMixture) else head)
    if isinstance(head, LinearMixture):
        assert isinstance(head_network.classifier, MixtureHead)
        head_network.classifier.load_components(weights, bias, head.gain)
    else:
        class_factors = torch.tensor([-0.5, 0.5])
        head_network.classifier.load_state_dict(
            {"weight": class_factors[:, None] * weights, "bias": class_factors * bias}
        )


class _ProbeStatistics:
    """The sufficient statistics of the labeled faces, whose size is independent of the number of faces."""

    def __init__(self, samples: Samples, view_count: int, seed: int, width: int) -> None:
        labels = torch.from_numpy(samples.get_column("label").astype(int))
        self._targets, self._weights = 2.0 * labels - 1, (0.5 / view_count / labels.bincount())[labels]
        self._folds = assign_group_folds(samples.get_group_ids(), seed)
        self._classifier_indices = torch.from_numpy(assign_classifiers(samples))
        self._fake_counts = view_count * self._classifier_indices[self._classifier_indices >= 0].bincount()
        self._moments: dict[int | None, WeightedMoments] = {}
        """By fold index. The key None holds the moments of the real faces."""
        self.fake_means = torch.zeros(len(self._fake_counts), width)

    def add_features(self, indices: np.ndarray, features: Tensor) -> None:
        origin = self.real_moments.origin if self._moments else features.mean(0)
        classifier_indices, folds = self._classifier_indices[indices], torch.from_numpy(self._folds[indices])
        for key, mask in [*((fold, folds == fold) for fold in range(FOLD_COUNT)), (None, classifier_indices < 0)]:
            moments = WeightedMoments.from_features(
                features[mask], self._targets[indices][mask], self._weights[indices][mask], origin
            )
            self._moments[key] = self._moments[key] + moments if key in self._moments else moments
        is_fake = classifier_indices >= 0
        self.fake_means.index_add_(
            0, classifier_indices[is_fake], features[is_fake] / self._fake_counts[classifier_indices[is_fake], None]
        )

    @property
    def fold_moments(self) -> list[WeightedMoments]:
        return [self._moments[fold] for fold in range(FOLD_COUNT)]

    @property
    def real_moments(self) -> WeightedMoments:
        return self._moments[None]


def fit_probe(
    cache: FeatureCache,
    samples: Samples,
    view_count: int,
    ridge: float | None,
    seed: int,
    distributed: DistributedContext,
) -> FittedProbe:
    """Fit a probe on `samples`. Every rank must call this: the ranks divide the backbone passes, the main cost."""
    statistics = _ProbeStatistics(samples, view_count, seed, cache.width)
    for view in range(view_count):
        for indices, features in cache.iterate_chunks(samples, view):
            if distributed.is_main:
                statistics.add_features(indices, features)

    def fit_head() -> FittedProbe:
        classifier, selected_ridge = cross_validate_ridge(
            statistics.fold_moments, [ridge] if ridge else RIDGE_CANDIDATES
        )
        total, real_moments, fake_means = (
            reduce(add, statistics.fold_moments),
            statistics.real_moments,
            statistics.fake_means,
        )
        head: LinearClassifier | LinearMixture = classifier
        if isinstance(cache.detector.classifier, MixtureHead):
            head = fit_mixture(
                classifier,
                total.compute_whitening(selected_ridge),
                real_moments,
                real_moments.mean,
                fake_means,
                torch.ones(len(fake_means)) / len(fake_means),
            )
        return FittedProbe(head, selected_ridge, total.mean, total.std)

    return distributed.run_on_rank_zero(fit_head)


def cross_validate_ridge(
    fold_moments: Sequence[WeightedMoments], ridges: Sequence[float]
) -> tuple[LinearClassifier, float]:
    """Return the classifier fitted on all folds, and its penalty.

    The penalty is the largest of `ridges` within one standard error of the best, since it generalizes best to other
    data.
    """
    total = reduce(add, fold_moments)
    splits = [(total - fold, fold) for fold in fold_moments if 0 < fold.total_weight < 0.99 * total.total_weight]
    results = np.array(
        [
            [fold.compute_correlation_and_std(training_folds.fit_ridge(ridge)) for ridge in ridges]
            for training_folds, fold in splits
        ]
    )
    results = results[np.isfinite(results).all((1, 2))] if splits else results
    if len(results) < 2:
        ridge = ridges[0] if len(ridges) == 1 else DEFAULT_RIDGE
        correlation, std = np.nan_to_num(total.compute_correlation_and_std(total.fit_ridge(ridge)))
    else:
        correlations = results[..., 0]
        best_index = correlations.mean(0).argmax()
        standard_error = correlations[:, best_index].std(ddof=1) / np.sqrt(len(results))
        selected_index = np.flatnonzero(correlations.mean(0) >= correlations[:, best_index].mean() - standard_error)[-1]
        ridge, (correlation, std) = ridges[selected_index], results[:, selected_index].mean(0)
    return total.fit_ridge(ridge).scale_by(compute_log_odds_scale(correlation, std)), ridge


def compute_log_odds_scale(correlation: float, std: float) -> float:
    """Return the log odds per unit of a score whose two classes are Gaussian with equal variance."""
    correlation = float(np.clip(correlation, 0.05, MAX_CORRELATION))
    return 2 * correlation / (1 - correlation**2) / float(std or 1)
