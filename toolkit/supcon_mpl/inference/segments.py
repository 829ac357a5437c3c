"""Temporal localization of fake segments in one person's scores.

The first pass scores evenly spaced frames and proposes segments. The second pass refines their boundaries, and can
lower a segment's score but never raise it. A bound on the first pass therefore also bounds the verdict.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

MIN_SEGMENT_SECONDS = 1.0
MAX_EFFECTIVE_SECONDS = 2.5
"""A segment's evidence grows with its duration up to this limit, since a detector's errors last as long as a pose."""
MAX_FRAME_MARGIN = 2.0
"""The limit on one frame's distance from the threshold, in logits."""
TRANSITION_COST = 0.25
"""The cost of each segment boundary, in logits times seconds."""
BASELINE_MAD_COUNT = 3.0
"""A person's baseline is this many median absolute deviations above their median logit."""
MAX_PENALTY_OFFSET = 1.0
"""The limit on the reduction of a segment's penalty for exceeding the baseline, in logits."""
MAX_GAP_SECONDS = 1.0
"""A segment cannot span a longer interval in which its face is not detected."""
MIN_STEP_SECONDS, MAX_FRAMES_PER_BOUNDARY, INTERIOR_FRAME_COUNT = 0.2, 8, 4


class ScoreSeries(NamedTuple):
    seconds: np.ndarray
    probabilities: np.ndarray


class CandidateSegment(NamedTuple):
    start: float
    end: float
    score: float
    """The mean fake probability, after the multiple-comparison penalty."""
    baseline_logit: float
    """The upper end of the typical range of the person's logits."""

    def contains_times(self, seconds: np.ndarray) -> np.ndarray:
        return (self.start <= seconds) & (seconds <= self.end)


@dataclass(frozen=True)
class FirstPass:
    step_seconds: float
    """The mean interval between sampled frames."""
    face_count: int
    """The number of faces scored, over all people who can affect the verdict."""

    @classmethod
    def from_times(cls, seconds: np.ndarray, face_count: int) -> "FirstPass":
        return cls(max(float(np.ptp(seconds)) / max(1, len(seconds) - 1), 1e-3), face_count)

    def penalize_score(self, mean: float, face_count: float, baseline_logit: float) -> float:
        """Apply a multiple-comparison penalty to `mean`, the mean probability of a segment of `face_count` faces.

        A video with N times the segment's faces has N windows that could score high by chance, so the odds are divided
        by N. Each second of the segment counts as one independent observation, and the result is rescaled to one
        observation. Noise rarely exceeds `baseline_logit`, so the excess over it is subtracted from the penalty.
        """
        window_count, effective_seconds = (
            max(1, self.face_count / face_count),
            min(face_count * self.step_seconds, MAX_EFFECTIVE_SECONDS),
        )
        penalty_offset = np.clip(_compute_logit(mean) - baseline_logit, 0, MAX_PENALTY_OFFSET)
        return float(expit(_compute_logit(mean) - max(0, np.log(window_count) / effective_seconds - penalty_offset)))


def compute_max_segment_score(probabilities: np.ndarray, first_pass: FirstPass) -> float:
    """Return an upper bound on the score of any segment that `propose_segments` returns, at any threshold."""
    sums, lengths = np.r_[0, np.cumsum(probabilities)], range(1, len(probabilities) + 1)
    baseline_logit = _compute_baseline_logit(probabilities)
    return max(
        first_pass.penalize_score((sums[length:] - sums[:-length]).max() / length, length, baseline_logit)
        for length in lengths
    )


def propose_segments(
    scores: ScoreSeries, threshold: float, first_pass: FirstPass, sampled_times: np.ndarray
) -> list[CandidateSegment]:
    """Return the first-pass segments above `threshold`. `sampled_times` has the times of all first-pass frames."""
    margins = (_compute_logit(scores.probabilities) - _compute_logit(threshold)).clip(
        -MAX_FRAME_MARGIN, MAX_FRAME_MARGIN
    )
    gap_indices = (
        np.flatnonzero(
            np.diff(scores.seconds) > first_pass.step_seconds + max(MAX_GAP_SECONDS, 1.5 * first_pass.step_seconds)
        )
        + 1
    )
    segments, baseline_logit = [], _compute_baseline_logit(scores.probabilities)
    for track_indices in np.split(np.arange(len(margins)), gap_indices):
        for span in _decode_segments_viterbi(margins[track_indices] * first_pass.step_seconds):
            inside = track_indices[span]
            score = first_pass.penalize_score(scores.probabilities[inside].mean(), len(inside), baseline_logit)
            segments.append(
                CandidateSegment(*_compute_boundaries(scores.seconds[inside], sampled_times), score, baseline_logit)
            )
    return segments


def select_refinement_times(segment: CandidateSegment, first_pass: FirstPass, sampled_times: np.ndarray) -> np.ndarray:
    """Return the second-pass times: around each boundary that is not an end of the video, and inside `segment`."""
    boundaries = [
        boundary for boundary in (segment.start, segment.end) if sampled_times[0] < boundary < sampled_times[-1]
    ]
    if not boundaries or first_pass.step_seconds <= MIN_STEP_SECONDS:
        return np.empty(0)
    count = min(MAX_FRAMES_PER_BOUNDARY, round(2 * first_pass.step_seconds / MIN_STEP_SECONDS))
    boundary_times = [
        _compute_bin_centers(boundary - first_pass.step_seconds, boundary + first_pass.step_seconds, count)
        for boundary in boundaries
    ]
    return np.concatenate(
        [*boundary_times, _compute_bin_centers(segment.start, segment.end, INTERIOR_FRAME_COUNT)]
    ).clip(sampled_times[0], sampled_times[-1])


def refine_segments(
    segments: list[CandidateSegment],
    scores: ScoreSeries,
    threshold: float,
    first_pass: FirstPass,
    sampled_times: np.ndarray,
) -> list[CandidateSegment]:
    """Refine `segments`, given `scores` and `sampled_times` that include the second pass.

    Each boundary moves to where the scores cross the midpoint of the segment's mean and the background median.
    """
    outside = np.ones(len(scores.seconds), bool)
    for segment in segments:
        outside &= ~segment.contains_times(scores.seconds)
    background_score = np.median(scores.probabilities[outside]) if outside.any() else None
    refined: list[CandidateSegment] = []
    for segment in segments:
        level = threshold
        if background_score is not None:
            level = (scores.probabilities[segment.contains_times(scores.seconds)].mean() + background_score) / 2
        is_available = scores.seconds > (refined[-1].end if refined else -np.inf)
        inside = _fit_boundaries(
            segment,
            ScoreSeries(scores.seconds[is_available], scores.probabilities[is_available]),
            level,
            1.5 * first_pass.step_seconds,
        )
        if len(inside.seconds):
            start, end = _compute_boundaries(inside.seconds, sampled_times)
            score = first_pass.penalize_score(
                inside.probabilities.mean(), max(end - start, 1e-3) / first_pass.step_seconds, segment.baseline_logit
            )
            score = min(score, segment.score) if end - start >= MIN_SEGMENT_SECONDS else 0
            refined.append(CandidateSegment(start, end, score, segment.baseline_logit))
    return refined


def _compute_baseline_logit(probabilities: np.ndarray) -> float:
    logits = _compute_logit(probabilities)
    median = np.median(logits)
    return float(median + BASELINE_MAD_COUNT * np.median(abs(logits - median)))


def _fit_boundaries(segment: CandidateSegment, scores: ScoreSeries, level: float, max_shift: float) -> ScoreSeries:
    """Return the scores in `segment` after moving each boundary by at most `max_shift` to cover those above `level`."""
    cumulative_gain = np.r_[0, np.cumsum(scores.probabilities - level)]
    starts = np.flatnonzero(abs(scores.seconds - segment.start) <= max_shift)
    stops = np.flatnonzero(abs(scores.seconds - segment.end) <= max_shift) + 1
    inside = slice(0, 0)
    if len(starts) and len(stops):
        inside = slice(starts[cumulative_gain[starts].argmin()], stops[cumulative_gain[stops].argmax()])
    return ScoreSeries(scores.seconds[inside], scores.probabilities[inside])


def _decode_segments_viterbi(gains: np.ndarray) -> Iterator[slice]:
    """Return the slices that maximize the sum of `gains`, minus `TRANSITION_COST` per real/fake transition."""
    # The score of the best path that ends in the fake state, minus that of the best that ends in the real state.
    score_differences, score_difference = [], 0.0
    for gain in gains.tolist():
        score_difference = min(max(score_difference, -TRANSITION_COST), TRANSITION_COST) + gain
        score_differences.append(score_difference)
    is_fake, state = np.zeros(len(gains), bool), score_difference >= 0
    for index in reversed(range(len(gains))):
        if abs(score_differences[index]) > TRANSITION_COST:
            state = score_differences[index] > 0
        is_fake[index] = state
    edges = np.flatnonzero(np.diff(np.r_[False, is_fake, False]))
    return map(slice, edges[::2], edges[1::2])


def _compute_boundaries(inside: np.ndarray, sampled_times: np.ndarray) -> tuple[float, float]:
    """Return the midpoints between the ends of `inside` and the adjacent `sampled_times`."""
    before = sampled_times[max(0, np.searchsorted(sampled_times, inside[0]) - 1)]
    after = sampled_times[min(len(sampled_times) - 1, np.searchsorted(sampled_times, inside[-1], side="right"))]
    return float(before + inside[0]) / 2, float(inside[-1] + after) / 2


def _compute_bin_centers(start: float, end: float, count: int) -> np.ndarray:
    return start + (np.arange(count) + 0.5) / count * (end - start)


def _compute_logit(probability: np.ndarray | float) -> np.ndarray:
    return logit(np.clip(probability, 1e-15, 1 - 1e-15))
