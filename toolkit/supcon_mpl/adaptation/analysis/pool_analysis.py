"""Decide, by comparison with remembered real videos, whether a pool has learnable fakes, and which they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from faceshards.shardset import UNLABELED
from faceshards.store.manifest import FAKE
from supcon_mpl.adaptation.analysis.cross_fitting import CrossFittedScorer
from supcon_mpl.adaptation.analysis.domain_shift import ShiftEstimator
from supcon_mpl.adaptation.analysis.fake_fraction import REPORTING_STANDARD_ERRORS
from supcon_mpl.adaptation.analysis.matching import match_real_videos
from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos, WeightedFeatures
from supcon_mpl.models.statistics import FOLD_COUNT, ClassSample
from supcon_mpl.probing.feature_cache import PLAIN_VIEW
from supcon_mpl.probing.ridge import assign_group_folds

MIN_GROUPS = 8
MIN_Z_SCORE = 4.0
"""The significance threshold. Pools of only real faces reach a z-score of 1.5 on average, and up to 3.5."""
MAX_FAKE_FRACTION = 0.85


class PoolVerdict(StrEnum):
    FAKES = "fakes"
    NOTHING = "nothing"
    TOO_FEW = "too few"
    ALL_DIFFERS = "all differs"
    PART_DIFFERS = "part differs"
    OTHER_CAMERA = "other camera"
    HARMS = "harms"
    WORSE = "worse"


@dataclass(frozen=True)
class PoolAnalysis:
    verdict: PoolVerdict
    fake_probabilities: np.ndarray
    """For each video, the probability that it differs from the real ones."""
    fake_fraction: float | None = None
    score: PoolScore | None = None
    """This and `fake_fraction` are set only if the verdict is FAKES."""


def analyze_pool(
    videos: PoolVideos, classes: Sequence[ClassSample], fold_shifts: Tensor, shift_estimator: ShiftEstimator, seed: int
) -> PoolAnalysis:
    """Compare `videos` with the reference videos among `classes`, which the model remembers."""
    references = [sample for sample in classes if sample.info.is_reference]
    reference_count = sum(len(sample.features) for sample in references)
    if min(len(np.unique(videos.groups[~videos.is_trusted])), reference_count) < MIN_GROUPS:
        return PoolAnalysis(PoolVerdict.TOO_FEW, videos.apply_labels(np.zeros(len(videos))))
    folds = assign_group_folds(videos.groups, seed, FOLD_COUNT)
    pool = WeightedFeatures(videos.features, np.ones(len(videos)), videos.groups, folds)
    matched = match_real_videos(references, videos.features.mean(0))
    scorer = CrossFittedScorer(fold_shifts, matched, pool, _get_drift_sets(classes), videos.labels)
    scores = scorer.compute_scores()
    fake_fraction = scores.reference.estimate_fake_fraction(scores.pool)
    predicted = expit(scores.reference.compute_log_odds(scores.pool, fake_fraction))
    analysis = PoolAnalysis(PoolVerdict.NOTHING, videos.apply_labels(predicted))
    if scores.reference.compute_z_score(scores.pool, pool.groups) < MIN_Z_SCORE or not fake_fraction:
        return analysis
    is_real_part_distant, is_fake_part_distant = shift_estimator.find_distant_parts(
        videos, analysis.fake_probabilities, references
    )
    confirmations = videos.labels[(videos.labels != UNLABELED) & (predicted > 0.5)] == FAKE
    # Beyond a simple majority, so that one label decides nothing.
    label_majority = np.sign(np.trunc((2 * confirmations.sum() - len(confirmations)) / 3))
    if is_real_part_distant or (fake_fraction > MAX_FAKE_FRACTION and label_majority <= 0):
        return replace(analysis, verdict=PoolVerdict.ALL_DIFFERS)
    if label_majority < 0:
        return replace(analysis, verdict=PoolVerdict.OTHER_CAMERA)
    if is_fake_part_distant and label_majority == 0:
        return replace(analysis, verdict=PoolVerdict.PART_DIFFERS)
    classifier, held_out = scorer.fit_classifier(analysis.fake_probabilities)
    fake_fraction = scores.reference.estimate_fake_fraction(scores.pool[~videos.is_trusted], REPORTING_STANDARD_ERRORS)
    return PoolAnalysis(
        PoolVerdict.FAKES, analysis.fake_probabilities, fake_fraction, PoolScore(0.0, classifier, held_out)
    )


def _get_drift_sets(classes: Sequence[ClassSample]) -> list[WeightedFeatures]:
    """Return the labeled data's training and validation real videos, or nothing if either is missing."""
    drift_sets = []
    for is_reference in (True, False):
        samples = [
            sample
            for sample in classes
            if (sample.info.pool_number, sample.info.is_fake, sample.info.is_reference) == (0, False, is_reference)
        ]
        if not samples:
            return []
        folds = torch.cat([sample.folds for sample in samples]).numpy()
        features = torch.cat([sample.features[:, PLAIN_VIEW] for sample in samples])
        drift_sets.append(
            WeightedFeatures(
                features, np.ones(len(folds)), np.arange(len(folds)) // samples[0].info.videos_per_group, folds
            )
        )
    return drift_sets
