"""Metrics of scores against labels, with intervals from a bootstrap over groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
from scipy.sparse import coo_array

THRESHOLD = 0.5
RESAMPLE_COUNT = 1000
CALIBRATION_BIN_COUNT = 10
MAX_BOOTSTRAP_LEVELS = 1024
"""With more distinct scores, the bootstrap merges adjacent ones. The point estimates stay exact."""
GROUPS_PER_BLOCK = 256
METRICS = {
    "auc": "AUC",
    "ap": "AP",
    "eer": "EER",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "f1": "F1",
    "tpr_at_1_fpr": "TPR at 1% FPR",
    "tpr_at_5_fpr": "TPR at 5% FPR",
    "calibration_error": "calibration error",
}

MIN_REAL_VIDEOS = {"tpr_at_1_fpr": 100, "tpr_at_5_fpr": 20}
"""With fewer, one false positive already exceeds the FPR limit. More frames of the same videos do not help."""
MIN_GROUPS_PER_CLASS = 10
"""With fewer, the interval from a bootstrap over groups is too narrow."""


class UnavailableMetric(TypedDict):
    figure: str
    needs: int | None
    reason: str


def find_unavailable_rates(real_video_count: int) -> list[UnavailableMetric]:
    return [
        UnavailableMetric(
            figure=name,
            needs=min_count,
            reason=f"{METRICS[name]} needs {min_count} real videos, not {real_video_count}",
        )
        for name, min_count in MIN_REAL_VIDEOS.items()
        if real_video_count < min_count
    ]


def find_unavailable_intervals(labels: np.ndarray, groups: np.ndarray) -> list[UnavailableMetric]:
    group_count = min((len(np.unique(groups[labels == label])) for label in np.unique(labels)), default=0)
    if group_count >= MIN_GROUPS_PER_CLASS:
        return []
    reason = f"an interval needs {MIN_GROUPS_PER_CLASS} groups of each class, not {group_count}"
    return [UnavailableMetric(figure="intervals", needs=MIN_GROUPS_PER_CLASS, reason=reason)]


def drop_zero_width_intervals(metrics: dict[str, Any]) -> dict[str, Any]:
    """Mark zero-width intervals as unavailable: at a perfect score they show only that the sample had no errors."""
    zero_width = [
        name for name in METRICS if (interval := metrics[f"{name}_interval"]) and interval[1] - interval[0] < 1e-9
    ]
    reason = "a metric that is the same in every resample, such as a perfect score, needs more groups for an interval"
    unavailable = [UnavailableMetric(figure=f"{name}_interval", needs=None, reason=reason) for name in zero_width]
    return metrics | {f"{name}_interval": None for name in zero_width} | {"withheld": metrics["withheld"] + unavailable}


def _assign_calibration_bins(scores: np.ndarray) -> np.ndarray:
    return np.minimum(scores * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)


def _compute_positive_rates(counts: np.ndarray) -> np.ndarray:
    """Return the fraction of a class predicted fake, from 0 to 1, as the threshold descends through the levels."""
    return np.pad(counts.cumsum(1), ((0, 0), (1, 0))) / counts.sum(1, keepdims=True)


@np.errstate(invalid="ignore", divide="ignore")
def _compute_metrics(levels: np.ndarray, reals: np.ndarray, fakes: np.ndarray) -> dict[str, np.ndarray]:
    """Compute each metric for each row of `reals` and `fakes`, the item counts at the descending scores `levels`."""
    real_count, fake_count = reals.sum(1), fakes.sum(1)
    true_positives, false_positives = fakes @ (levels >= THRESHOLD), reals @ (levels >= THRESHOLD)
    fpr, tpr = _compute_positive_rates(reals), _compute_positive_rates(fakes)
    nan_if_one_class = np.where(real_count * fake_count > 0, 1, np.nan)
    precision = np.nan_to_num(fakes.cumsum(1) / (reals + fakes).cumsum(1))
    # The fraction of each ROC curve segment that precedes the equal error point.
    fraction_before_eer = np.nan_to_num((1 - fpr - tpr)[:, :-1] / np.diff(fpr + tpr)).clip(0, 1)
    bins = np.flatnonzero(np.diff(_assign_calibration_bins(levels), prepend=-1))
    overconfidence = np.add.reduceat((reals + fakes) * levels - fakes, bins, 1)
    return {
        "auc": np.trapezoid(tpr, fpr),
        "ap": nan_if_one_class * (precision * np.diff(tpr)).sum(1),
        "eer": nan_if_one_class * (fraction_before_eer * np.diff(fpr)).sum(1),
        "accuracy": (true_positives + real_count - false_positives) / (real_count + fake_count),
        "balanced_accuracy": (true_positives / fake_count + 1 - false_positives / real_count) / 2,
        "f1": 2 * true_positives / (true_positives + false_positives + fake_count),
        **{f"tpr_at_{limit}_fpr": nan_if_one_class * np.where(fpr <= limit / 100, tpr, 0).max(1) for limit in (1, 5)},
        "calibration_error": np.abs(overconfidence).sum(1) / (real_count + fake_count),
    }


def compute_interval(resampled: np.ndarray) -> list[float] | None:
    """Return the 95% percentile interval of the finite values in `resampled`, or None if there are none."""
    finite = resampled[np.isfinite(resampled)]
    return np.percentile(finite, [2.5, 97.5]).tolist() if len(finite) else None


def to_finite_float(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


@dataclass(frozen=True)
class LabeledScores:
    """Frames or videos, each with its label, its probability of being fake, and its group."""

    labels: np.ndarray
    scores: np.ndarray
    groups: np.ndarray
    videos: np.ndarray | None = None
    """Each frame's video ID. None if each item is a video."""

    def __getitem__(self, index: np.ndarray) -> "LabeledScores":
        videos = None if self.videos is None else self.videos[index]
        return LabeledScores(self.labels[index], self.scores[index], self.groups[index], videos)

    @property
    def real_video_count(self) -> int:
        is_real = self.labels == 0
        return int(is_real.sum()) if self.videos is None else len(np.unique(self.videos[is_real]))

    def aggregate_by_video(self, videos: np.ndarray) -> "LabeledScores":
        """Return one item per ID in `videos`, whose score is the mean over its frames."""
        _, first_indices, video = np.unique(videos, return_index=True, return_inverse=True)
        return LabeledScores(
            self.labels[first_indices], np.bincount(video, self.scores) / np.bincount(video), self.groups[first_indices]
        )

    @cached_property
    def _ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct scores in descending order, and each item's index into them."""
        negated, rank = np.unique(-self.scores, return_inverse=True)
        return -negated, rank

    def _count_per_level(self) -> np.ndarray:
        levels, rank = self._ranking
        return np.bincount(2 * rank + self.labels, minlength=2 * len(levels)).reshape(-1, 2).T[:, None].astype(float)

    def compute_metrics(self) -> dict[str, float]:
        """Return each metric, or NaN where it is undefined."""
        return {
            name: float(values[0])
            for name, values in _compute_metrics(self._ranking[0], *self._count_per_level()).items()
        }

    def compute_available_metrics(self) -> dict[str, float]:
        """Return each metric, or NaN where it is undefined or there are too few real videos."""
        return self.compute_metrics() | {
            unavailable["figure"]: np.nan for unavailable in find_unavailable_rates(self.real_video_count)
        }

    @np.errstate(invalid="ignore")
    def compute_roc(self) -> list[np.ndarray]:
        """Return the false positive rates and the true positive rates."""
        return [_compute_positive_rates(counts)[0] for counts in self._count_per_level()]

    def bootstrap_metrics(self) -> dict[str, np.ndarray]:
        return _compute_metrics(*self.bootstrap_counts())

    def bootstrap_counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the descending score levels, and the real and fake counts per Poisson bootstrap resample and level.

        A group's weights depend only on its ID, so any two results on the same groups are paired.
        """
        levels, rank = self._ranking
        if len(levels) > MAX_BOOTSTRAP_LEVELS:
            merged_levels = np.arange(len(levels)) * MAX_BOOTSTRAP_LEVELS // len(levels) - _assign_calibration_bins(
                levels
            )
            rank = np.unique(merged_levels, return_inverse=True)[1][rank]
            levels = np.bincount(rank, self.scores) / np.bincount(rank)
        unique_groups, group = np.unique(self.groups, return_inverse=True)
        shape = len(unique_groups), 2 * len(levels)
        table = coo_array((np.ones(len(group)), (group, 2 * rank + self.labels)), shape).tocsr()
        counts = np.zeros((shape[1], RESAMPLE_COUNT))
        blocks, offsets = np.divmod(unique_groups, GROUPS_PER_BLOCK)
        for block in np.unique(blocks) if len(unique_groups) > 1 else ():
            members = slice(*np.searchsorted(blocks, [block, block + 1]))
            weights = np.random.default_rng(block).poisson(size=(offsets[members].max() + 1, RESAMPLE_COUNT))
            counts += table[members].T @ weights[offsets[members]].astype(float)
        return levels, counts[0::2].T, counts[1::2].T

    def summarize_metrics(self) -> dict[str, Any]:
        """Return each metric and its `<metric>_interval`, or None if unavailable; `withheld` lists the reasons."""
        summary: dict[str, Any] = {"count": len(self.labels), "groups": len(np.unique(self.groups))}
        too_few_groups = find_unavailable_intervals(self.labels, self.groups)
        resampled = None if too_few_groups else self.bootstrap_metrics()
        for name, value in self.compute_available_metrics().items():
            interval = compute_interval(resampled[name]) if resampled and np.isfinite(value) else None
            summary |= {name: to_finite_float(value), f"{name}_interval": interval}
        return drop_zero_width_intervals(
            summary | {"withheld": find_unavailable_rates(self.real_video_count) + too_few_groups}
        )


def describe_unavailable_metrics(summaries: Iterable[Mapping[str, Any]]) -> str:
    """Return one sentence with the distinct reasons for unavailable metrics in `summaries`, or an empty string."""
    reasons: dict[tuple[str, int | None], str] = {}
    for unavailable in (unavailable for summary in summaries for unavailable in summary["withheld"]):
        reasons.setdefault(
            (unavailable["figure"] if unavailable["needs"] else "", unavailable["needs"]), unavailable["reason"]
        )
    return f"Unavailable: {'; '.join(reasons.values())}." if reasons else ""
