"""Identification of the altered person in a fake, from its mask or from the difference to its original."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

import cv2
import numpy as np

from faceshards.errors import UnreadableInputError
from faceshards.faces.align import Face, extract_square, resize_image
from faceshards.media.frame_rereading import read_frames_at
from faceshards.media.images import Frame
from faceshards.media.video import select_evenly_spaced
from faceshards.source import Source

MASK_THRESHOLD = 32  # mask pixels above this gray level count as altered
MIN_MASKED_FRACTION = 0.1  # of the face area; a mask may cover only the mouth
MAX_SCENE_DIFFERENCE = 8.0  # gray levels by which most of a fake's frame may differ from its original's
NOISE_LEVEL = 1.2  # gray levels; in UADFV a swapped face changes by 2 to 5, and strong compression by up to 1
PATCH_SIZE = 24  # of the compared patches; small enough that compression noise averages out
EDGE_DISTANCE = np.minimum(
    np.indices((PATCH_SIZE, PATCH_SIZE)), PATCH_SIZE - 1 - np.indices((PATCH_SIZE, PATCH_SIZE))
).min(axis=0)


class AlterationReference(ABC):
    """A mask or an original video, whose frames correspond to a fake's by frame number."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def pair_frames(self, frames: Iterable[Frame], numbers: Sequence[int]) -> Iterator[tuple[Frame, np.ndarray]]:
        """Yield each of `frames` that has a reference frame among `numbers`, with that frame resized to match."""
        reference_frames = read_frames_at(self._source, numbers)
        reference_frame = next(reference_frames, None)
        for frame in frames:
            while reference_frame and reference_frame.number < frame.number:
                reference_frame = next(reference_frames, None)
            if reference_frame and reference_frame.number == frame.number:
                yield frame, resize_image(reference_frame.pixels, *frame.pixels.shape[1::-1])

    @abstractmethod
    def measure_change(self, pixels: np.ndarray, reference_pixels: np.ndarray, face: Face) -> float | None:
        """Return how much `face` was altered, or None if it certainly was not."""

    @abstractmethod
    def select_altered_person(self, changes: Mapping[int, list[float]]) -> int | None:
        """Return the id of the most altered person in `changes`, or None if it is ambiguous."""


class MaskReference(AlterationReference):
    def measure_change(self, pixels: np.ndarray, reference_pixels: np.ndarray, face: Face) -> float | None:
        """Return the fraction of `face` that the mask covers, or None below `MIN_MASKED_FRACTION`."""
        patch = extract_square(reference_pixels, face.center, 0.7 * face.extent, PATCH_SIZE)[0]
        masked_fraction = float((patch.max(axis=2) > MASK_THRESHOLD).mean())
        return masked_fraction if masked_fraction >= MIN_MASKED_FRACTION else None

    def select_altered_person(self, changes: Mapping[int, list[float]]) -> int | None:
        if not changes:
            raise UnreadableInputError("no face found under the mask")
        return max(changes, key=lambda person_id: sum(changes[person_id]))


class OriginalReference(AlterationReference):
    def measure_change(self, pixels: np.ndarray, reference_pixels: np.ndarray, face: Face) -> float | None:
        """Return the gray-level difference in `face` minus that around it, which is due to compression alone."""
        patches = (
            extract_square(image, face.center, 1.4 * face.extent, PATCH_SIZE)[0] for image in (pixels, reference_pixels)
        )
        difference = _compute_difference(*patches)
        return float(
            difference[EDGE_DISTANCE >= PATCH_SIZE // 4].mean() - difference[EDGE_DISTANCE < PATCH_SIZE // 8].mean()
        )

    def select_altered_person(self, changes: Mapping[int, list[float]]) -> int | None:
        if not changes:
            return None
        best_id = max(changes, key=lambda person_id: sum(max(0, change - NOISE_LEVEL) for change in changes[person_id]))
        levels = {person_id: float(np.quantile(values, 0.75)) for person_id, values in changes.items()}
        # If all people differ equally, the two videos may only be out of sync.
        min_other_level = min((level for person_id, level in levels.items() if person_id != best_id), default=0)
        return best_id if levels[best_id] >= max(NOISE_LEVEL, 2 * min_other_level) else None


def find_mask_reference(fake: Source, numbers: Sequence[int]) -> AlterationReference | None:
    """Return the mask of `fake`, or None if it is missing, blank or unreadable."""
    if fake.mask and any(frame.pixels.max() > 2 * MASK_THRESHOLD for frame in read_frames_at(fake.mask, numbers)):
        return MaskReference(fake.mask)
    return None


def is_outside_mask(mask: Source, frame: Frame, face: Face) -> bool:
    reference = MaskReference(mask)
    return all(
        reference.measure_change(frame.pixels, pixels, face) is None
        for _, pixels in reference.pair_frames([frame], [frame.number])
    )


def find_original_reference(fake: Source, numbers: Sequence[int]) -> AlterationReference | None:
    """Return the candidate in `fake.originals` that shows the same scene, or None."""
    if not fake.originals:
        return None
    sampled_numbers = [numbers[index] for index in select_evenly_spaced(len(numbers), 3)]
    frames = list(read_frames_at(fake, sampled_numbers))
    differences = {
        reference: _measure_scene_difference(reference.pair_frames(frames, sampled_numbers))
        for reference in map(OriginalReference, fake.originals)
    }
    nearest = min(differences, key=differences.__getitem__)
    return nearest if differences[nearest] <= MAX_SCENE_DIFFERENCE else None


def _measure_scene_difference(pairs: Iterable[tuple[Frame, np.ndarray]]) -> float:
    """Return the median over `pairs` of the 75th percentile of the gray-level difference."""
    differences = (
        _compute_difference(resize_image(frame.pixels, 64, 64), resize_image(reference_pixels, 64, 64))
        for frame, reference_pixels in pairs
    )
    return median([float(np.quantile(difference, 0.75)) for difference in differences] or [np.inf])


def _compute_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return cv2.absdiff(a, b).mean(axis=2)
