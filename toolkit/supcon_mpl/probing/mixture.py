"""One linear classifier per generator, combined by logsumexp.

Generators leave different artifacts, which a single linear classifier would average out.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from faceshards.store.manifest import FAKE
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.probing.ridge import LinearClassifier, WeightedMoments, Whitening

MAX_GENERATORS, MIN_GROUPS_PER_GENERATOR = 48, 5
MIN_VARIANCE_FRACTION = 1e-3
"""Relative to the variance over all faces. A few real faces may have no variance along a classifier's direction."""


@dataclass(frozen=True)
class LinearMixture:
    classifiers: LinearClassifier
    """One weight column per classifier."""
    gain: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return self.gain * self.classifiers(features).logsumexp(-1)


def assign_classifiers(samples: Samples) -> np.ndarray:
    """Return each fake's classifier index, and -1 for other samples. The rarest generators share one classifier."""
    names, domains = samples.get_domains()
    is_fake = samples.get_column("label") == FAKE
    generators = np.unique(np.char.lower(names), return_inverse=True)[1][domains[is_fake]]
    group_counts = np.bincount(np.unique(np.c_[generators, samples.get_group_ids()[is_fake]], axis=0)[:, 0])
    most_frequent = np.argsort(-group_counts, kind="stable")[: MAX_GENERATORS - 1]
    has_classifier = np.isin(generators, most_frequent[group_counts[most_frequent] >= MIN_GROUPS_PER_GENERATOR])
    classifier_indices = np.full(len(is_fake), -1)
    classifier_indices[is_fake] = np.unique(np.where(has_classifier, generators, -1), return_inverse=True)[1]
    return classifier_indices


def fit_mixture(
    pooled: LinearClassifier,
    whitening: Whitening,
    real_moments: WeightedMoments,
    real_mean: Tensor,
    fake_means: Tensor,
    priors: Tensor,
) -> LinearMixture:
    """Fit one classifier from `real_mean` to each of `fake_means`, all with equal variance on real faces.

    `pooled` is the single classifier for all fakes. It sets the scale and offset of the log odds, so that with one
    generator the mixture equals it.
    """
    weights = torch.column_stack([pooled.weights, torch.cholesky_solve((fake_means - real_mean).T, whitening.factor)])
    variances = (weights * (real_moments.compute_covariance()[:-1, :-1] @ weights)).sum(0)
    min_variances = MIN_VARIANCE_FRACTION * (whitening.factor.T @ weights).square().sum(0)
    stds = variances.maximum(min_variances).sqrt().clamp(min=1e-6)
    gain, weights = stds[0], (weights / stds)[:, 1:]
    return LinearMixture(LinearClassifier(weights, priors.log() - real_mean @ weights + pooled(real_mean) / gain), gain)
