"""Significance tests on validation results: whether a model is better than chance, or worse than a baseline."""

import math

import numpy as np
from scipy.special import ndtr

from supcon_mpl.models.store import SignificanceTest, StoredModel

SIGNIFICANCE_LEVEL = 0.05
PERMUTATION_COUNT = 2000
MIN_VIDEO_COUNT = 8
"""With fewer videos, a perfect ranking often occurs by chance: with probability 1/20 for three of each class."""
TOLERATED_AUC_DROP = 0.02
"""The validation AUC that a student may lose in exchange for detecting a new generator."""
MAX_AUC_DROP = 0.1
"""A larger drop counts as significant regardless of the standard error."""


def run_permutation_test(margins: np.ndarray, labels: np.ndarray, videos: np.ndarray) -> SignificanceTest:
    """Test the ranks of `margins` against chance. Permute labels per video, since its frames are not independent."""
    from scipy.stats import permutation_test, rankdata  # slow to import, and `predict` does not need it

    _, first_indices, video = np.unique(videos, return_index=True, return_inverse=True)
    ranks = np.bincount(video, rankdata(margins)) / np.bincount(video)
    reals, fakes = ranks[labels[first_indices] == 0], ranks[labels[first_indices] == 1]
    if min(len(reals), len(fakes)) < 2:
        return SignificanceTest(real_videos=len(reals), fake_videos=len(fakes), p_value=1)
    test = permutation_test(
        (fakes, reals), lambda fake, real, axis: fake.mean(axis), vectorized=True, n_resamples=PERMUTATION_COUNT,
        batch=100, alternative="greater", random_state=0,
    )  # fmt: skip
    return SignificanceTest(real_videos=len(reals), fake_videos=len(fakes), p_value=test.pvalue)


def get_significance_test(model: StoredModel) -> SignificanceTest | None:
    auc = model.settings.val_auc
    return None if auc is None else model.settings.evidence or _estimate_significance(auc, model.seen_groups.validated)


def get_undecided_reason(model: StoredModel) -> str | None:
    """Return why `model` cannot give verdicts, or None if its validation AUC is significantly above chance."""
    auc, evidence = model.settings.val_auc, get_significance_test(model)
    if auc is None or evidence is None:
        return "its validation faces did not include both classes"
    video_counts = f"{evidence.real_videos:,} real and {evidence.fake_videos:,} fake videos"
    if model.settings.evidence is None:
        video_counts = f"about {evidence.real_videos + evidence.fake_videos:,} videos"
    if not _has_enough_videos(evidence):
        return (
            f"its validation AUC of {auc:.3f} is based on {video_counts}, "
            f"but the test requires {MIN_VIDEO_COUNT} videos or more, with at least 2 of each class"
        )
    if evidence.p_value >= SIGNIFICANCE_LEVEL:
        return f"its validation AUC of {auc:.3f} on {video_counts} is not significant (p = {evidence.p_value:.2f})"
    return None


def is_significantly_worse(auc: float, baseline_auc: float, evidence: SignificanceTest) -> bool:
    """Compare `auc` with `baseline_auc`, both measured on the validation videos that `evidence` counts."""
    if not _has_enough_videos(evidence) or baseline_auc <= 0.5 + MAX_AUC_DROP:
        return False
    noise = 2 * _compute_auc_standard_error(baseline_auc, evidence.real_videos, evidence.fake_videos)
    return baseline_auc - auc > min(MAX_AUC_DROP, max(TOLERATED_AUC_DROP, noise))


def _has_enough_videos(evidence: SignificanceTest) -> bool:
    counts = evidence.real_videos, evidence.fake_videos
    return sum(counts) >= MIN_VIDEO_COUNT and min(counts) >= 2


def _estimate_significance(auc: float, identities: np.ndarray) -> SignificanceTest:
    """Estimate the evidence for a model of release 0.1.0, which stored only the AUC, groups and file hashes.

    Each group counts as at most one pair of a real and a fake video.
    """
    pair_count = min(len(np.unique(identities["group"])), int(np.count_nonzero(identities["identity"])) // 2)
    p_value = ndtr((0.5 - auc) / _compute_auc_standard_error(0.5, pair_count, pair_count)) if pair_count else 1
    return SignificanceTest(real_videos=pair_count, fake_videos=pair_count, p_value=p_value)


def _compute_auc_standard_error(auc: float, real_count: int, fake_count: int) -> float:
    """Return the standard error of `auc` according to Hanley and McNeil (1982)."""
    fake_covariance, real_covariance = auc / (2 - auc) - auc**2, 2 * auc**2 / (1 + auc) - auc**2
    return math.sqrt(
        max(0, auc * (1 - auc) + (fake_count - 1) * fake_covariance + (real_count - 1) * real_covariance)
        / (real_count * fake_count)
    )
