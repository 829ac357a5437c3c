"""Correct a score by a ridge regression of what it leaves unexplained of the labels."""

import numpy as np
import torch
from torch import Tensor

from faceshards.shardset import UNLABELED
from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.adaptation.analysis.group_ridge import GroupRidge, compute_rms_norm
from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos
from supcon_mpl.probing.ridge import LinearClassifier

PENALTIES = (0.3, 3.0)
"""For features with a mean squared norm of 1."""
KNOWN_DIRECTION_WEIGHT = 0.17
"""The relative norm of extra features along the known generators' directions, which few labels suffice to reweight."""
MIN_SLOPE = 0.1
"""In labels per std of the score. Labels of one class, or of only the highest scores, say little about the slope."""


def fit_residual(videos: PoolVideos, score: PoolScore, generator_shifts: Tensor) -> PoolScore:
    """Return `score` plus a residual, with the penalty that has the lowest leave-one-group-out error."""
    # Labeled fakes alone are set against the rest of the pool, most of which is real.
    is_used = (videos.labels != UNLABELED) | (videos.labels != REAL).all()
    targets = (videos.labels[is_used] == FAKE).astype(float)
    score = score.standardize()
    slope = np.cov(score.held_out[is_used], targets, bias=True)[0, 1] / (score.held_out[is_used].var() or 1)
    score = score.transform_linearly(max(MIN_SLOPE, slope))
    residuals = targets - score.held_out[is_used]
    residuals -= residuals.mean()

    mean, directions = videos.features.mean(0), torch.linalg.qr(generator_shifts.T).Q
    centered = videos.features - mean
    scale = 1 / compute_rms_norm(centered)
    directions = directions * KNOWN_DIRECTION_WEIGHT / compute_rms_norm(centered @ directions)
    features = torch.cat([centered[is_used] * scale, centered[is_used] @ directions], 1)
    fits = (GroupRidge(features, videos.groups[is_used], penalty).fit_targets(residuals) for penalty in PENALTIES)
    fit = min(fits, key=lambda fit: fit.squared_error)
    weights = fit.weights[: len(mean)] * scale + directions @ fit.weights[len(mean) :]
    classifier = LinearClassifier(weights, -mean @ weights)
    held_out = classifier(videos.features).double().numpy()
    held_out[is_used] = fit.held_out
    return score + PoolScore(0.0, classifier, held_out)
