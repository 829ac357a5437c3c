"""Tracking of one face through a video, with detection of identity changes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faceshards.faces.align import Face
from faceshards.faces.detect import (
    HIGH_CONFIDENCE,
    LIKELY_UPRIGHT_CONFIDENCE,
    SEARCH_SIZES,
    FaceDetector,
    estimate_quarter_turns,
)
from faceshards.faces.identity_matching import AppearanceDescriptor, IdentityMatcher, compute_descriptor
from faceshards.media.images import Frame

DETECTION_INTERVAL_FRAMES = 16  # refreshes the positions of the secondary faces
ROTATION_RETRY_INTERVAL = 4  # one in this many consecutive empty detections also tries the other rotations
CONVERGED_IOU = 0.8
SAME_FACE_IOU = 0.2  # boxes with a higher IoU belong to the same person
MAX_REFINEMENT_STEPS = 4
MAX_SECONDARY_DISPLACEMENT = 2.0  # how far a secondary face may move between detections, in face extents
VIDEO_SEARCH_SIZES = SEARCH_SIZES[1:]  # in videos, detect small faces too, so the tracker never switches to them


class IdentifiedFace(NamedTuple):
    face: Face
    descriptor: AppearanceDescriptor
    person_id: int | None = None


class FaceTracker:
    """Tracks a primary face, initially the largest. A frame with only secondary faces has no result."""

    def __init__(self, detector: FaceDetector, search_sizes: Sequence[int] = VIDEO_SEARCH_SIZES) -> None:
        self.detector, self.search_sizes = detector, search_sizes
        self.matcher = IdentityMatcher()
        self.primary_id: int | None = None
        self.secondary_faces: list[IdentifiedFace] = []
        self.dissolve_times: list[float] = []  # seconds at which one person faded into another
        self.frames_since_detection = 0
        self._miss_count = 0

    def track_face(self, frame: Frame) -> tuple[int, Face] | None:
        """Return the person id and the primary face in `frame`, or None."""
        self.frames_since_detection += 1
        candidate = self._track_known_face(frame.pixels)
        if candidate is None or self.frames_since_detection >= DETECTION_INTERVAL_FRAMES:
            candidate = self._run_detection(frame.pixels, candidate)
        if candidate is None:
            self._miss_count += 1
            return None
        self._miss_count = 0
        previous = None if self.primary_id is None else self.matcher.identities.get(self.primary_id)
        if (
            previous
            and candidate.person_id != self.primary_id
            and candidate.descriptor.is_similar(previous.last_descriptor)
        ):
            self.dissolve_times.append(frame.time)
        self.primary_id = self.matcher.record_observation(
            candidate.person_id, candidate.face, candidate.descriptor, frame.time
        )
        return self.primary_id, candidate.face

    def refine_until_stable(self, pixels: np.ndarray, face: Face) -> Face | None:
        """Refine `face` until its box converges. Return None if it does not, or if its confidence is low."""
        turns = estimate_quarter_turns(face)
        for _ in range(MAX_REFINEMENT_STEPS):
            previous, face = face, self.detector.refine_face(pixels, face.center, face.extent, turns)
            if face.confidence < 0.5:
                break
            if face.confidence >= HIGH_CONFIDENCE and compute_iou(previous.box, face.box) >= CONVERGED_IOU:
                return face
        return None

    def _track_known_face(self, pixels: np.ndarray) -> IdentifiedFace | None:
        """Track the most frequent person, or else the latest one, from that person's previous position."""
        for person_id in dict.fromkeys([self.matcher.most_frequent_id, self.primary_id]):
            if person_id in self.matcher.identities and (
                face := self.refine_until_stable(pixels, self.matcher.identities[person_id].face)
            ):
                candidate = self._identify_face(pixels, face, person_id)
                if candidate.person_id == person_id and not self._is_secondary(candidate):
                    return candidate
        return None

    def _run_detection(self, pixels: np.ndarray, tracked: IdentifiedFace | None) -> IdentifiedFace | None:
        self.frames_since_detection = 0
        faces = [
            self._identify_face(pixels, face, self.matcher.most_frequent_id)
            for face in self._detect_faces(pixels, tracked)
        ]
        primary = tracked or self._select_primary(pixels, faces)
        if primary:
            confident_faces = [candidate for candidate in faces if candidate.face.confidence >= HIGH_CONFIDENCE]
            self.secondary_faces = [
                candidate
                for candidate in confident_faces
                if compute_iou(candidate.face.box, primary.face.box) < SAME_FACE_IOU
            ]
        return primary

    def _detect_faces(self, pixels: np.ndarray, tracked: IdentifiedFace | None) -> list[Face]:
        if tracked:
            return self.detector.detect_faces(pixels, self.search_sizes, estimate_quarter_turns(tracked.face))
        turns = 0 if self.primary_id is None else estimate_quarter_turns(self.matcher.identities[self.primary_id].face)
        faces = self.detector.detect_faces(pixels, self.search_sizes, turns)
        if not self._should_try_rotations(pixels, faces, turns):
            return faces
        max_size = SEARCH_SIZES[2] if self.primary_id is None and not faces else SEARCH_SIZES[1]
        return self.detector.detect_rotated_faces(
            pixels, faces, [size for size in self.search_sizes if size <= max_size], turns
        )

    def _should_try_rotations(self, pixels: np.ndarray, faces: list[Face], turns: int) -> bool:
        """Return whether to run three more detections. They are slow, so this is rarer once orientation is known."""
        if not faces:
            retry_phase = 0 if self.primary_id is None else ROTATION_RETRY_INTERVAL - 1
            return self._miss_count % ROTATION_RETRY_INTERVAL == retry_phase
        if self.primary_id is None and faces[0].confidence < LIKELY_UPRIGHT_CONFIDENCE:
            return True
        return self.detector.is_rotated(pixels, faces[0], turns)

    def _select_primary(self, pixels: np.ndarray, faces: list[IdentifiedFace]) -> IdentifiedFace | None:
        """Select the most frequent person, otherwise any known person, otherwise the largest face."""
        faces = [candidate for candidate in faces if not self._is_secondary(candidate)]
        if not faces:
            return None
        most_frequent_id, identities = self.matcher.most_frequent_id, self.matcher.identities
        ranking = [
            (
                candidate.person_id != most_frequent_id,
                compute_face_distance(candidate.face, identities[candidate.person_id].face),
                index,
            )
            for index, candidate in enumerate(faces)
            if candidate.person_id is not None
        ]
        selected = faces[min(ranking)[-1] if ranking else 0]
        if refined := self.refine_until_stable(pixels, selected.face):
            return self._identify_face(pixels, refined, selected.person_id)
        # A low-confidence face may be a known person in an unusual pose, but does not create a new identity.
        return (
            selected
            if selected.person_id is not None or selected.face.confidence >= HIGH_CONFIDENCE or not identities
            else None
        )

    def _identify_face(self, pixels: np.ndarray, face: Face, expected_id: int | None) -> IdentifiedFace:
        descriptor = compute_descriptor(pixels, face)
        return IdentifiedFace(face, descriptor, self.matcher.match_identity(descriptor, expected_id))

    def _is_secondary(self, candidate: IdentifiedFace) -> bool:
        if self.primary_id is None:
            return False
        max_distance = min(
            MAX_SECONDARY_DISPLACEMENT,
            compute_face_distance(candidate.face, self.matcher.identities[self.primary_id].face),
        )
        return any(
            compute_face_distance(candidate.face, other.face) < max_distance
            and candidate.descriptor.is_similar(other.descriptor)
            for other in self.secondary_faces
        )


def compute_iou(a: np.ndarray, b: np.ndarray) -> float:
    """Return the intersection over union of two boxes."""
    intersection = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None).prod()
    return float(intersection / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - intersection))


def compute_face_distance(face: Face, reference: Face) -> float:
    """Return the difference in position and size between `face` and `reference`, in units of `reference.extent`."""
    return (
        float(np.linalg.norm(face.center - reference.center) + abs(face.extent - reference.extent)) / reference.extent
    )
