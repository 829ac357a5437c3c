"""Classification at a threshold: confusion matrices, error rates and per-video decisions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from supcon_mpl.evaluation.metrics import LabeledScores, compute_interval, find_unavailable_intervals, to_finite_float
from supcon_mpl.evaluation.predictions import Predictions
from supcon_mpl.models.store import DEFAULT_THRESHOLD, DecisionThreshold

FALSE_ALARM, MISS = "false alarm", "miss"
RATE_NAMES = "false_alarms", "caught"
"""The JSON keys of the false positive rate and the true positive rate."""


def summarize_decisions(predictions: Predictions, fitted_threshold: DecisionThreshold | None) -> dict[str, Any]:
    threshold = fitted_threshold.value if fitted_threshold else DEFAULT_THRESHOLD
    true_positive_rates = {}
    for domain in predictions.get_generators():
        fakes = predictions[(predictions.faces["domain"] == domain) & (predictions.faces["label"] == 1)].get_scores(
            "video"
        )
        true_positive_rates[str(predictions.domains[domain])] = float((fakes.scores >= threshold).mean())
    return {
        "threshold": threshold,
        "fitted": fitted_threshold.model_dump() if fitted_threshold else None,
        "frame": None
        if predictions.by_video.any()
        else compute_threshold_metrics(predictions.get_scores("frame"), threshold),
        "video": compute_threshold_metrics(predictions.get_scores("video"), threshold),
        "caught_by_domain": true_positive_rates,
    }


@np.errstate(invalid="ignore")
def compute_threshold_metrics(scores: LabeledScores, threshold: float) -> dict[str, Any]:
    """Return the confusion matrix and the false and true positive rates at `threshold`."""
    predicted_fake = scores.scores >= threshold
    matrix = np.bincount(2 * scores.labels + predicted_fake, minlength=4).reshape(2, 2)
    confusion_keys = ("real_called_real", "real_called_fake", "fake_called_real", "fake_called_fake")
    metrics: dict[str, Any] = {"confusion": dict(zip(confusion_keys, matrix.ravel().tolist(), strict=True))}
    levels, *resampled = replace(scores, scores=predicted_fake.astype(float)).bootstrap_counts()
    for name, row, counts in zip(RATE_NAMES, matrix, resampled, strict=True):
        # A rate of 0 or 1 is the same in every resample, so its interval would have zero width.
        has_interval = row.all() and not find_unavailable_intervals(scores.labels, scores.groups)
        metrics[name] = to_finite_float(row[1] / row.sum())
        metrics[f"{name}_interval"] = compute_interval(counts @ levels / counts.sum(1)) if has_interval else None
    return metrics


class VideoDecision(NamedTuple):
    video: int
    name: str
    domain: str
    label: int
    frames: int
    score: float
    error: str
    """`FALSE_ALARM`, `MISS`, or empty if the decision is correct."""
    worst_face: int
    """The ID of the face whose score is furthest from the label."""

    def to_row(self) -> dict[str, Any]:
        return {"video": self.name} | {key: getattr(self, key) for key in DECISION_COLUMNS[1:]}


DECISION_COLUMNS = ("video", "domain", "label", "frames", "score", "error")


def classify_videos(predictions: Predictions, threshold: float) -> Iterator[VideoDecision]:
    """Yield a decision per video: errors first, then by descending distance between score and label."""
    faces, videos, names = predictions.faces, predictions.get_scores("video"), predictions.get_video_names()
    worst_first = faces[np.argsort(-np.abs(faces["score"] - faces["label"]), kind="stable")]
    _, first_indices, frame_counts = np.unique(worst_first["video"], return_index=True, return_counts=True)
    is_correct = (videos.scores >= threshold) == videos.labels
    order = np.lexsort((-np.abs(videos.scores - videos.labels), is_correct))
    worst_faces, domains = worst_first[first_indices[order]], predictions.domains.tolist()
    columns = [worst_faces[name] for name in ("video", "domain", "label", "face")]
    columns += [frame_counts[order], videos.scores[order], is_correct[order]]
    for video, domain, label, face, frame_count, score, correct in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        error = "" if correct else (FALSE_ALARM, MISS)[label]
        yield VideoDecision(video, names.get(video, ""), domains[domain], label, frame_count, score, error, face)
