"""The schema of the output of `predict`. The field names are JSON keys."""

from typing import Literal

from pydantic import BaseModel

Verdict = Literal["real", "fake", "undecided", "no face", "error"]
NO_FACE_ERROR = "no face found"


class FaceObservation(BaseModel):
    """One person in one frame."""

    frame: int
    seconds: float | None
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in the upright frame's pixels."""
    fake_probability: float
    adapted: bool
    closer_look: bool = False
    """True if scored in the second pass, near a candidate segment. Such frames are excluded from the mean."""

    @property
    def size(self) -> int:
        return max(self.box[2] - self.box[0], self.box[3] - self.box[1])


class Segment(BaseModel):
    """A time interval in which one person is classified as fake."""

    face: int
    """The person's 1-based index in `faces`."""
    start: float
    end: float
    """In seconds."""
    peak: float
    """The highest fake probability of any frame in the segment."""


class PersonPrediction(BaseModel):
    fake_probability: float
    """The `mean`, or the highest segment score if that is higher and reaches the threshold."""
    mean: float
    """The mean over the evenly spaced frames, which is how `evaluate` scores a video."""
    verdict: Verdict
    prominent: bool
    """Whether this person counts toward the file's verdict."""
    segments: list[Segment] | None = None
    timeline: list[FaceObservation]


class Prediction(BaseModel):
    path: str
    verdict: Verdict
    fake_probability: float | None = None
    """The maximum over the prominent people. None, with `error` set, if no face was scored."""
    threshold: float | None = None
    segments: list[Segment] | None = None
    """The prominent people's segments, sorted by start. None for images, and for shards, which have no timestamps."""
    label: int | None = None
    """The ground truth, for a video in labeled shards."""
    error: str | None = None
    note: str | None = None
    faces: list[PersonPrediction] = []
    picture: str | None = None

    @classmethod
    def from_error(cls, path: str, error: str) -> "Prediction":
        return cls(path=path, verdict="no face" if error == NO_FACE_ERROR else "error", error=error)
