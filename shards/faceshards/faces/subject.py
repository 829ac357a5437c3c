"""Selection of an input's subject: the most frequent person or, in a fake, the altered one."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np

from faceshards.faces.align import Face
from faceshards.faces.altered import AlterationReference, find_mask_reference, find_original_reference, is_outside_mask
from faceshards.faces.crops import FaceCrop, crop_face, crop_faces, get_search_sizes
from faceshards.faces.detect import FaceDetector
from faceshards.faces.multi_face_tracking import MultiFaceTracker
from faceshards.faces.track import FaceTracker
from faceshards.media.decode_warnings import DecodeWarning
from faceshards.media.frame_rereading import read_frames_at
from faceshards.media.images import Frame
from faceshards.media.video import select_evenly_spaced
from faceshards.source import Source
from faceshards.store.manifest import FAKE, CropSpec

SAMPLED_FRAME_COUNT = 4
DISSOLVE_MARGIN_SECONDS = 0.6  # before and after a dissolve


class TrackPoint(NamedTuple):
    frame: int
    person_id: int  # negative for a secondary face
    face: Face
    seconds: float


def select_subject_faces[T](
    source: Source,
    frames: Iterable[Frame],
    detector: FaceDetector,
    crop: CropSpec,
    cropped: bool,
    serialize: Callable[[FaceCrop], T],
    warnings: set[DecodeWarning],
) -> list[T]:
    """Return `serialize(face)` for each face of the subject. `serialize` must not retain the frame."""
    if cropped:
        return [serialize(face) for face in crop_faces(frames, detector, crop, cropped)]
    tracker = FaceTracker(detector, get_search_sizes(source.is_single_image))
    faces_by_person: dict[int, list[T]] = defaultdict(list)
    track_points: list[TrackPoint] = []
    numbers, is_off_mask = [], False
    for frame in frames:
        numbers.append(frame.number)
        if tracked := tracker.track_face(frame):
            person_id, face = tracked
            if source.mask and not faces_by_person:
                is_off_mask = is_outside_mask(source.mask, frame, face)
            faces_by_person[person_id].append(serialize(crop_face(frame, face, crop)))
            track_points.append(TrackPoint(frame.number, person_id, face, frame.time))
            if tracker.frames_since_detection == 0:
                secondary_faces = enumerate(tracker.secondary_faces, 1)
                track_points += [
                    TrackPoint(frame.number, -number, other.face, frame.time) for number, other in secondary_faces
                ]
    if tracker.dissolve_times:
        faces_by_person = {
            person_id: _drop_dissolve_faces(faces, person_id, track_points, tracker.dissolve_times)
            for person_id, faces in faces_by_person.items()
        }

    has_secondary_faces = any(point.person_id < 0 for point in track_points)
    has_multiple_people = has_secondary_faces or len(faces_by_person) > 1
    if source.label == FAKE and (has_multiple_people or is_off_mask):
        altered_faces: list[T] = []
        if reference := find_mask_reference(source, numbers):
            altered_faces = _track_altered_person(source, numbers, reference, detector, crop, serialize)
        elif has_multiple_people and (original := find_original_reference(source, numbers)):
            altered_id = _find_most_altered(source, _sample_track_points(track_points), original)
            if altered_id in faces_by_person:
                altered_faces = faces_by_person[altered_id]
            elif has_secondary_faces:
                altered_faces = _track_altered_person(source, numbers, original, detector, crop, serialize)
        if altered_faces:
            warnings.add(DecodeWarning.ALTERED_FACE_SELECTED)
            return altered_faces
        if has_multiple_people:
            warnings.add(DecodeWarning.ALTERED_FACE_UNKNOWN)
    if len(faces_by_person) > 1:
        warnings.add(DecodeWarning.SCENE_CUT)
    return max(faces_by_person.values(), key=len, default=[])


def _drop_dissolve_faces[T](
    faces: list[T], person_id: int, track_points: list[TrackPoint], dissolve_times: list[float]
) -> list[T]:
    """Return `faces` without those in a dissolve, which blends two people. If none would remain, return all."""
    times = np.array([point.seconds for point in track_points if point.person_id == person_id])
    starts, ends = times - DISSOLVE_MARGIN_SECONDS, times + DISSOLVE_MARGIN_SECONDS
    is_blended = np.searchsorted(dissolve_times, starts) < np.searchsorted(dissolve_times, ends)
    return list(compress(faces, ~is_blended)) or faces


def _sample_track_points(track_points: list[TrackPoint]) -> list[TrackPoint]:
    """Return the points of a few frames that together contain every person."""
    frames = {track_points[index].frame for index in select_evenly_spaced(len(track_points), SAMPLED_FRAME_COUNT)}
    frames.update({point.person_id: point.frame for point in track_points}.values())
    return [point for point in track_points if point.frame in frames]


def _find_most_altered(source: Source, track_points: list[TrackPoint], reference: AlterationReference) -> int | None:
    points_by_frame: dict[int, list[TrackPoint]] = defaultdict(list)
    for point in track_points:
        points_by_frame[point.frame].append(point)
    changes: dict[int, list[float]] = defaultdict(list)
    numbers = list(points_by_frame)
    for frame, reference_pixels in reference.pair_frames(read_frames_at(source, numbers), numbers):
        for _, person_id, face, _ in points_by_frame[frame.number]:
            if (change := reference.measure_change(frame.pixels, reference_pixels, face)) is not None:
                changes[person_id].append(change)
    return reference.select_altered_person(changes)


def _track_altered_person[T](
    source: Source,
    numbers: list[int],
    reference: AlterationReference,
    detector: FaceDetector,
    crop: CropSpec,
    serialize: Callable[[FaceCrop], T],
) -> list[T]:
    """Return the altered person's faces from a second pass, or an empty list if `reference` is inconclusive."""
    tracker = MultiFaceTracker(detector, get_search_sizes(source.is_single_image), include_small_faces=True)
    faces_by_person: dict[int, list[T]] = defaultdict(list)
    changes: dict[int, list[float]] = defaultdict(list)
    for frame, reference_pixels in reference.pair_frames(read_frames_at(source, numbers), numbers):
        for person_id, face in tracker.track_faces(frame).items():
            if (change := reference.measure_change(frame.pixels, reference_pixels, face)) is not None:
                faces_by_person[person_id].append(serialize(crop_face(frame, face, crop)))
                changes[person_id].append(change)
    altered_id = reference.select_altered_person(changes)
    return [] if altered_id is None else faces_by_person[altered_id]
