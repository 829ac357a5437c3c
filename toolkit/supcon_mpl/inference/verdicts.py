"""Aggregation of the per-person scores in a file into a verdict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from supcon_mpl.inference.prediction import (
    NO_FACE_ERROR,
    FaceObservation,
    PersonPrediction,
    Prediction,
    Segment,
    Verdict,
)
from supcon_mpl.inference.segments import (
    CandidateSegment,
    FirstPass,
    ScoreSeries,
    compute_max_segment_score,
    propose_segments,
    refine_segments,
    select_refinement_times,
)

MIN_SIZE_FRACTION = 0.5
"""A face is large if it has at least this fraction of the largest persistent face's size."""
MIN_PRESENCE_FRACTION = 0.25
"""A face is persistent if it appears in at least this fraction of the frames that have any face."""
SECOND_PASS_FRACTION, MIN_SECOND_PASS_BUDGET = 0.75, 24
"""The second pass's face budget: this fraction of the first pass's face count, but at least this minimum."""


@dataclass(frozen=True)
class DecisionRule:
    threshold: float
    is_enabled: bool = True
    """False for a model that is not significantly better than chance; its verdict is always "undecided"."""

    def get_verdict(self, probability: float) -> Verdict:
        if not self.is_enabled:
            return "undecided"
        return "fake" if probability >= self.threshold else "real"


class FileAnalysis:
    """The per-person scores and candidate segments of one file.

    `sampled_times` has the time in seconds of every first-pass frame, with or without a face. It is None for inputs
    without timestamps.
    """

    def __init__(
        self,
        timelines: Mapping[int, list[FaceObservation]],
        rule: DecisionRule,
        sampled_times: Sequence[float] | None = None,
    ) -> None:
        self._timelines, self._rule = {person_id: list(timelines[person_id]) for person_id in sorted(timelines)}, rule
        self._means = {
            person_id: fmean(observation.fake_probability for observation in timelines[person_id])
            for person_id in timelines
        }
        self._large, self._persistent = _find_large_and_persistent(timelines)
        self._sampled_times = np.unique(sampled_times or [0.0])
        self._first_pass = FirstPass.from_times(
            self._sampled_times, sum(len(timelines[person_id]) for person_id in self._large)
        )
        self._candidates = (
            None
            if sampled_times is None
            else {person_id: self._propose_candidates(person_id) for person_id in timelines}
        )

    @property
    def face_count(self) -> int:
        """The number of faces scored in the first pass, over all people who can affect the verdict."""
        return self._first_pass.face_count

    def compute_max_score(self) -> float:
        """Return the first pass's upper bound on the file's fake probability. No second pass can exceed it."""
        scores = [self._means[person_id] for person_id in self._large & self._persistent]
        if self._candidates is not None:
            scores += [
                compute_max_segment_score(self._get_score_series(person_id).probabilities, self._first_pass)
                for person_id in self._large
            ]
        return max(scores)

    def plan_second_pass(self) -> dict[float, set[int]]:
        """Return the person IDs to score at each time in seconds. The highest-scoring segments get the budget first."""
        candidates = self._candidates or {}
        ranked = [(candidate, person_id) for person_id in self._large for candidate in candidates.get(person_id, [])]
        people_by_time: dict[float, set[int]] = defaultdict(set)
        face_budget = max(MIN_SECOND_PASS_BUDGET, SECOND_PASS_FRACTION * self._first_pass.face_count)
        for candidate, person_id in sorted(ranked, key=lambda pair: -pair[0].score):
            times = select_refinement_times(candidate, self._first_pass, self._sampled_times)
            if len(times) <= face_budget:
                face_budget -= len(times)
                for seconds in times.tolist():
                    people_by_time[seconds].add(person_id)
        return people_by_time

    def add_second_pass(self, timelines: Mapping[int, list[FaceObservation]], sampled_times: Sequence[float]) -> None:
        """Merge the observations and frame times of the second pass."""
        self._sampled_times = np.union1d(self._sampled_times, sampled_times)
        for person_id, timeline in timelines.items():
            self._timelines[person_id] = sorted(
                self._timelines[person_id] + timeline, key=lambda observation: observation.frame
            )

    def build_prediction(self, path: str) -> Prediction:
        if not self._timelines:
            return Prediction.from_error(path, NO_FACE_ERROR)
        people = [
            self._build_person_prediction(person_id, face_number)
            for face_number, person_id in enumerate(self._timelines, 1)
        ]
        prominent_people = [person for person in people if person.prominent]
        max_probability = max(person.fake_probability for person in prominent_people)
        segments = sorted(
            (segment for person in prominent_people for segment in person.segments or []),
            key=lambda segment: segment.start,
        )
        return Prediction(
            path=path,
            verdict=self._rule.get_verdict(max_probability),
            fake_probability=max_probability,
            threshold=self._rule.threshold,
            segments=None if self._candidates is None else segments,
            faces=people,
        )

    def _build_person_prediction(self, person_id: int, face_number: int) -> PersonPrediction:
        """Build one person's prediction.

        A small face never affects the file's verdict. A briefly visible face does so only through a segment that
        reaches the threshold, since among many such faces one would have a high mean by chance.
        """
        mean, threshold, candidates, segments = self._means[person_id], self._rule.threshold, [], None
        if self._candidates is not None:
            scores = self._get_score_series(person_id)
            candidates = self._filter_candidates(
                person_id,
                refine_segments(self._candidates[person_id], scores, threshold, self._first_pass, self._sampled_times),
            )
            segments = [_build_segment(face_number, candidate, scores) for candidate in candidates]
        scores_above_threshold = [candidate.score for candidate in candidates if candidate.score >= threshold]
        probability = max([mean, *scores_above_threshold])
        return PersonPrediction(
            fake_probability=probability,
            mean=mean,
            verdict=self._rule.get_verdict(probability),
            prominent=person_id in self._large and (person_id in self._persistent or bool(scores_above_threshold)),
            segments=segments,
            timeline=self._timelines[person_id],
        )

    def _propose_candidates(self, person_id: int) -> list[CandidateSegment]:
        return self._filter_candidates(
            person_id,
            propose_segments(
                self._get_score_series(person_id), self._rule.threshold, self._first_pass, self._sampled_times
            ),
        )

    def _filter_candidates(self, person_id: int, candidates: list[CandidateSegment]) -> list[CandidateSegment]:
        if self._is_fake_throughout(person_id):
            return candidates
        return [candidate for candidate in candidates if candidate.score >= self._rule.threshold]

    def _is_fake_throughout(self, person_id: int) -> bool:
        return person_id in self._persistent and self._means[person_id] >= self._rule.threshold

    def _get_score_series(self, person_id: int) -> ScoreSeries:
        points = sorted(
            (observation.seconds or 0.0, observation.fake_probability) for observation in self._timelines[person_id]
        )
        return ScoreSeries(*np.array(points).T)


def _find_large_and_persistent(timelines: Mapping[int, list[FaceObservation]]) -> tuple[set[int], set[int]]:
    frame_count = len({observation.frame for timeline in timelines.values() for observation in timeline})
    min_count = min(MIN_PRESENCE_FRACTION * frame_count, max(map(len, timelines.values()), default=0))
    persistent = {person_id for person_id, timeline in timelines.items() if len(timeline) >= min_count}
    sizes = {
        person_id: median(observation.size for observation in timeline) for person_id, timeline in timelines.items()
    }
    max_size = max((sizes[person_id] for person_id in persistent), default=0)
    return {person_id for person_id in timelines if sizes[person_id] >= MIN_SIZE_FRACTION * max_size}, persistent


def _build_segment(face_number: int, candidate: CandidateSegment, scores: ScoreSeries) -> Segment:
    peak = scores.probabilities[candidate.contains_times(scores.seconds)].max()
    return Segment(face=face_number, start=round(candidate.start, 3), end=round(candidate.end, 3), peak=peak)
