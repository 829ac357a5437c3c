"""Learn the fakes of a new source: pseudo-label the pool, and refit a residual to those labels.

Each pseudo label comes from a fit without its group. The pool's own labels are not read, so they can check the result.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.special import expit
from torch import Tensor

from supcon_mpl.adaptation.analysis.fake_fraction import REPORTING_STANDARD_ERRORS, ReferenceScores
from supcon_mpl.adaptation.analysis.group_ridge import GroupRidge, compute_rms_norm
from supcon_mpl.adaptation.analysis.pool_analysis import PoolAnalysis, PoolVerdict
from supcon_mpl.adaptation.analysis.reweighting import MAX_Z_SCORE, reweight_by_skewness, split_directions
from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos
from supcon_mpl.engine.kernels.linear import linear
from supcon_mpl.probing.ridge import FOLD_COUNT, LinearClassifier, Whitening, assign_group_folds

PENALTY, ROUND_COUNT = 1.0, 4
SCORE_SLOPE, LOG_ODDS_PER_STD = 0.15, 2.5
"""The initial score's weight in labels per std, and the steepness of the soft labels."""
MIN_Z_SCORE = 1.64
"""One-sided, at 5%. The residual's weight rises from 0 at this z-score to 1 at twice that."""
INITIAL_FAKE_FRACTION, MIN_FAKE_FRACTION, MAX_FAKE_FRACTION = 0.3, 0.02, 0.5
UNVERIFIED_FAKE_FRACTION = 0.2
"""Without trusted videos, this fraction of the pool is labeled fake."""
REAL_SKEWNESS, MAX_UNVERIFIED_WEIGHT = 0.25, 0.5
"""That pool may have no fakes, so its residual is weighted by how far the margins' skewness exceeds that of reals."""
SOURCE_COVARIANCE_WEIGHT = 0.3


class _ResidualFitter:
    def __init__(self, videos: PoolVideos) -> None:
        self._mean = videos.features.mean(0)
        self._scale = 1 / compute_rms_norm(videos.features - self._mean)
        self._ridge = GroupRidge((videos.features - self._mean) * self._scale, videos.groups, PENALTY)

    def fit_residual(self, targets: np.ndarray) -> PoolScore:
        fit = self._ridge.fit_targets(targets)
        weights = fit.weights * self._scale
        return PoolScore(0.0, LinearClassifier(weights, -self._mean @ weights), fit.held_out)


def train_without_reference(videos: PoolVideos, generator_shifts: Tensor, whitening: Whitening) -> PoolScore:
    """Return a score for a source of which no real video is known. `whitening` is that of the inputs."""
    fitter, margin = _ResidualFitter(videos), PoolScore.from_margins(videos)

    def self_train(score: PoolScore, directions: Tensor, weight: float) -> PoolScore:
        base = reweight_by_skewness(videos, score, split_directions(directions, whitening))
        base = base.transform_linearly(SCORE_SLOPE)
        scores = base.held_out
        for _ in range(ROUND_COUNT):
            threshold = np.quantile(scores, 1 - UNVERIFIED_FAKE_FRACTION)
            targets = expit(LOG_ODDS_PER_STD * (scores - threshold) / (scores.std() or 1))
            residual = fitter.fit_residual(targets - base.held_out)
            scores = base.held_out + residual.held_out
        return base + residual.transform_linearly(weight)

    first_scores = self_train(margin, generator_shifts.T, 1).held_out
    directions = _whiten_directions(generator_shifts.T, videos.features[first_scores <= np.median(first_scores)])
    # The margin's linear part along the generators' directions moves with them.
    centered = (videos.features - videos.features.mean(0)) @ generator_shifts.T
    coefficients = torch.from_numpy(nnls(centered.double().numpy(), videos.margins - videos.margins.mean())[0]).float()
    classifier = LinearClassifier((directions - generator_shifts.T) @ coefficients, torch.zeros(()))
    correction = PoolScore(0.0, classifier, classifier(videos.features).double().numpy())
    skewness = (margin.standardize().held_out.clip(-MAX_Z_SCORE, MAX_Z_SCORE) ** 3).mean()
    return self_train(
        margin + correction, directions, float(np.clip(skewness - REAL_SKEWNESS, 0, MAX_UNVERIFIED_WEIGHT))
    )


def _whiten_directions(directions: Tensor, likely_reals: Tensor) -> Tensor:
    """Turn `directions` away from the variance of `likely_reals`, which is a property of their source."""
    rows = (likely_reals - likely_reals.mean(0)) * (SOURCE_COVARIANCE_WEIGHT / len(likely_reals)) ** 0.5
    gram = linear(rows, rows) + torch.eye(len(rows))
    whitened = directions - rows.T @ torch.linalg.solve(gram, rows @ directions)
    return whitened * directions.square().sum(0) / (directions * whitened).sum(0).clamp(min=1e-12)


def train_against_trusted(videos: PoolVideos, initial_score: PoolScore) -> PoolAnalysis | None:
    """Return the pool's fakes and a score for them, or None if the pool does not differ from the trusted videos."""
    fitter, base = _ResidualFitter(videos), initial_score.standardize().transform_linearly(SCORE_SLOPE)
    in_pool = ~videos.is_trusted

    def get_reference(scores: np.ndarray, is_trusted: np.ndarray) -> ReferenceScores:
        return ReferenceScores(scores[is_trusted], np.ones(is_trusted.sum()), videos.groups[is_trusted])

    def self_train(is_trusted: np.ndarray, round_count: int = ROUND_COUNT) -> tuple[PoolScore, np.ndarray]:
        targets = ~is_trusted * (INITIAL_FAKE_FRACTION + base.held_out - base.held_out[~is_trusted].mean())
        for _ in range(round_count):
            residual = fitter.fit_residual(targets - base.held_out)
            scores = base.held_out + residual.held_out
            reference = get_reference(scores, is_trusted)
            fraction = np.clip(
                reference.estimate_fake_fraction(scores[~is_trusted]), MIN_FAKE_FRACTION, MAX_FAKE_FRACTION
            )
            threshold = np.quantile(scores[~is_trusted], 1 - fraction)
            targets = ~is_trusted * expit(LOG_ODDS_PER_STD * (scores - threshold) / reference.std)
        return residual, targets

    first_scores = base.held_out + self_train(videos.is_trusted, 1)[0].held_out  # no pseudo label is behind these
    z_score = get_reference(first_scores, videos.is_trusted).compute_z_score(
        first_scores[in_pool], videos.groups[in_pool]
    )
    if z_score <= MIN_Z_SCORE:
        return None
    residual, targets = self_train(videos.is_trusted)
    # A trusted video lowers its own score through its neighbors' pseudo labels, so it is scored as part of the pool.
    held_out, folds = residual.held_out.copy(), assign_group_folds(videos.groups[videos.is_trusted], 0)
    for fold in range(FOLD_COUNT):
        is_trusted = videos.is_trusted.copy()
        is_trusted[videos.is_trusted] = folds != fold
        is_held_out = videos.is_trusted & ~is_trusted
        held_out[is_held_out] = self_train(is_trusted)[0].held_out[is_held_out]
    score = base + replace(residual, held_out=held_out).transform_linearly(min(1, z_score / MIN_Z_SCORE - 1))
    reference = get_reference(score.held_out, videos.is_trusted)
    fake_fraction = reference.estimate_fake_fraction(score.held_out[in_pool], REPORTING_STANDARD_ERRORS)
    return PoolAnalysis(PoolVerdict.FAKES, videos.apply_labels(targets), fake_fraction, score)
