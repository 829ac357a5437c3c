"""Conversion of frames to face crops. Every input uses this code path, regardless of its label."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from faceshards.faces.align import Face, align_face, crop_center, map_center_crop_to_image
from faceshards.faces.detect import SEARCH_SIZES, FaceDetector
from faceshards.faces.multi_face_tracking import MultiFaceTracker
from faceshards.faces.track import VIDEO_SEARCH_SIZES, FaceTracker
from faceshards.media.images import Frame, encode_jpeg
from faceshards.store.manifest import CropSpec

MIN_CROP_CONFIDENCE = 0.99
MIN_ROTATION_ODDS = 30  # a crop is rotated only if that divides 1 - confidence by at least this factor
FACE_FRACTIONS = (0.8, 0.5, 0.3)  # candidate face extents, as fractions of the crop size


class FaceCrop(NamedTuple):
    frame: Frame
    jpeg: bytes
    landmarks: np.ndarray  # in the crop's pixels; NaN if unknown
    box: np.ndarray  # in the frame's pixels
    frame_landmarks: np.ndarray


def crop_faces(
    frames: Iterable[Frame],
    detector: FaceDetector,
    crop: CropSpec,
    cropped: bool = False,
    is_single_image: bool = False,
) -> Iterator[FaceCrop]:
    """Yield the crop of the tracked face for each frame that contains it."""
    if cropped:
        return _resize_precropped(frames, detector, crop)
    tracker = FaceTracker(detector, get_search_sizes(is_single_image))
    return (crop_face(frame, tracked[1], crop) for frame in frames if (tracked := tracker.track_face(frame)))


class FrameDetections:
    """Crops of all faces in one input. Person ids are stable across passes over the input."""

    def __init__(self, detector: FaceDetector, crop: CropSpec, cropped: bool, is_single_image: bool) -> None:
        self._detector, self._crop = detector, crop
        self._tracker = (
            None
            if cropped
            else MultiFaceTracker(detector, get_search_sizes(is_single_image), include_small_faces=is_single_image)
        )

    def crop_faces(self, frames: Iterable[Frame]) -> Iterator[tuple[int, FaceCrop]]:
        if self._tracker is None:
            yield from ((0, face) for face in _resize_precropped(frames, self._detector, self._crop))
            return
        for frame in frames:
            yield from (
                (person_id, crop_face(frame, face, self._crop))
                for person_id, face in self._tracker.track_faces(frame).items()
            )


def get_search_sizes(is_single_image: bool) -> Sequence[int]:
    return SEARCH_SIZES if is_single_image else VIDEO_SEARCH_SIZES


def crop_face(frame: Frame, face: Face, crop: CropSpec) -> FaceCrop:
    pixels, landmarks = align_face(frame.pixels, face, crop)
    return FaceCrop(frame, encode_jpeg(pixels, crop.jpeg_quality), landmarks, face.box, face.landmarks)


def _resize_precropped(frames: Iterable[Frame], detector: FaceDetector, crop: CropSpec) -> Iterator[FaceCrop]:
    """Resize frames that are already face crops, and rotate them upright by multiples of 90 degrees."""
    quarter_turns, fraction = 0, FACE_FRACTIONS[0]
    for frame_count, frame in enumerate(frames, 1):
        height, width = frame.pixels.shape[:2]
        pixels = crop_center(frame.pixels, crop.size)
        face = _detect_central_face(pixels, detector, quarter_turns, fraction)
        # All frames of a video are cropped alike, so retry other scales and rotations only at powers of two.
        should_retry = frame_count.bit_count() == 1
        if should_retry:
            for other_fraction in FACE_FRACTIONS:
                if face.confidence < MIN_CROP_CONFIDENCE and other_fraction != fraction:
                    candidate = _detect_central_face(pixels, detector, quarter_turns, other_fraction)
                    if candidate.confidence >= MIN_CROP_CONFIDENCE:
                        fraction, face = other_fraction, candidate
        if should_retry and face.confidence < MIN_CROP_CONFIDENCE:
            rotated_faces = {
                other_turns: _detect_central_face(pixels, detector, other_turns, fraction, 0.9)
                for other_turns in range(4)
                if other_turns != quarter_turns
            }
            best_turns = max(rotated_faces, key=lambda other_turns: rotated_faces[other_turns].confidence)
            max_uncertainty = min(1 - MIN_CROP_CONFIDENCE, (1 - face.confidence) / MIN_ROTATION_ODDS)
            if 1 - rotated_faces[best_turns].confidence < max_uncertainty:
                quarter_turns, face = best_turns, rotated_faces[best_turns]
        landmarks = face.landmarks if face.confidence >= 0.7 else np.full((5, 2), np.nan)
        frame_landmarks = map_center_crop_to_image(landmarks, crop.size, width, height)
        for _ in range(quarter_turns):
            pixels, landmarks = np.rot90(pixels), np.c_[landmarks[:, 1], crop.size - 1 - landmarks[:, 0]]
        jpeg = encode_jpeg(np.ascontiguousarray(pixels), crop.jpeg_quality)
        yield FaceCrop(frame, jpeg, landmarks, np.array([0.0, 0.0, width, height]), frame_landmarks)


def _detect_central_face(
    pixels: np.ndarray, detector: FaceDetector, quarter_turns: int, fraction: float, min_confidence: float = 0.1
) -> Face:
    face = detector.refine_face(pixels, np.full(2, len(pixels) / 2), fraction * len(pixels), quarter_turns)
    return (
        detector.refine_face(pixels, face.center, face.extent, quarter_turns)
        if face.confidence >= min_confidence
        else face
    )
