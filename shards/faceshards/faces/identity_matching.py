"""Re-identification of people within one video, by the appearance of their hair, face and collar.

This is not face recognition: it matches a person under the same lighting, and may fail across cameras.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from faceshards.faces.align import Face, compute_crop_matrix
from faceshards.faces.detect import estimate_quarter_turns

MIN_SIMILARITY = 0.65  # in UADFV, over 99% of same-person frames are above this, and as many of other people's below
MIN_SHADING_SIMILARITY = 0.9
PATCH_SIZE, PATCH_MARGIN, BAND_COUNT = 48, 1.6, 4
HISTOGRAM_BINS, HISTOGRAM_RANGES = [8, 20, 20], [0, 256, 108, 188, 78, 158]  # of Y, Cr and Cb
EMA_TIME_CONSTANT_SECONDS = 2.0  # long enough that a dissolve does not merge two identities
MAX_IDENTITIES = 64
"""Beyond this count, the least recently observed identity is evicted."""


def _create_foreground_mask() -> np.ndarray:
    """Return a head-and-collar mask. The background is excluded: it is shared in a studio, and changes outdoors."""
    y, x = np.mgrid[:PATCH_SIZE, :PATCH_SIZE] - (PATCH_SIZE - 1) / 2
    head = np.hypot(x / 13, (y + 2.5) / 18) < 1
    return (head | (y > 13) & (abs(x) < 18)).astype(np.uint8)


FOREGROUND_MASK = _create_foreground_mask()
SMALL_FOREGROUND_MASK = FOREGROUND_MASK[2::4, 2::4] > 0


class AppearanceDescriptor(NamedTuple):
    features: np.ndarray  # unit vector: per-band color histograms and foreground shading, at normalized exposure
    shading: np.ndarray  # unit vector, of the foreground and the background
    exposure: float

    def is_similar(self, other: "AppearanceDescriptor") -> bool:
        return bool(self.features @ other.features >= MIN_SIMILARITY)

    def is_lighting_change(self, previous: "AppearanceDescriptor") -> bool:
        """Return whether only the exposure differs from `previous`: a fade or flash changes colors, not shading."""
        min_exposure, max_exposure = sorted((self.exposure, previous.exposure))
        return max_exposure > 1.1 * min_exposure and bool(self.shading @ previous.shading >= MIN_SHADING_SIMILARITY)


def compute_descriptor(pixels: np.ndarray, face: Face) -> AppearanceDescriptor:
    matrix = compute_crop_matrix(
        face.center, PATCH_MARGIN * face.extent, PATCH_SIZE, estimate_quarter_turns(face) * np.pi / 2
    )
    # Warp directly: `extract_square` would read every pixel.
    square = cv2.warpAffine(pixels, matrix, (PATCH_SIZE, PATCH_SIZE), borderMode=cv2.BORDER_REPLICATE)
    exposure = max(float(square[14:34, 14:34].mean()), 1)
    # Blur first: dithering would scatter the histogram.
    square = cv2.convertScaleAbs(cv2.blur(square, (2, 2)), alpha=120 / exposure)
    square = cv2.cvtColor(square, cv2.COLOR_RGB2YCrCb)
    bands = zip(
        square.reshape(BAND_COUNT, -1, PATCH_SIZE, 3), FOREGROUND_MASK.reshape(BAND_COUNT, -1, PATCH_SIZE), strict=True
    )
    histograms = [
        cv2.calcHist([band], [0, 1, 2], foreground, HISTOGRAM_BINS, HISTOGRAM_RANGES) for band, foreground in bands
    ]
    thumbnail = cv2.resize(square, SMALL_FOREGROUND_MASK.shape, interpolation=cv2.INTER_AREA).astype(np.float32)
    foreground = thumbnail[SMALL_FOREGROUND_MASK]
    shading_weight = 0.6 if np.ptp(foreground[:, 1]) < 6 else 0.15  # in grayscale, colors do not distinguish people
    features = np.concatenate(
        [
            (1 - shading_weight) ** 0.5 * _normalize_vector(np.sqrt(histograms)),
            shading_weight**0.5 * _compute_shading(foreground),
        ]
    )
    return AppearanceDescriptor(features, _compute_shading(thumbnail), exposure)


def _compute_shading(pixels: np.ndarray) -> np.ndarray:
    return _normalize_vector(pixels[..., 0] - pixels[..., 0].mean())


def _normalize_vector(values: np.ndarray) -> np.ndarray:
    return values.ravel() / (np.linalg.norm(values) + 1e-6)


@dataclass
class TrackedIdentity:
    face: Face  # `face`, `seconds` and `last_descriptor` are from the latest observation
    seconds: float
    last_descriptor: AppearanceDescriptor
    feature_ema: np.ndarray
    feature_sum: np.ndarray
    frame_count: int = 1

    def compute_similarity(self, descriptor: AppearanceDescriptor) -> float:
        if descriptor.is_lighting_change(self.last_descriptor):
            return MIN_SHADING_SIMILARITY
        return float(
            max(descriptor.features @ self.feature_ema, descriptor.features @ _normalize_vector(self.feature_sum))
        )

    def add_observation(self, face: Face, descriptor: AppearanceDescriptor, seconds: float) -> None:
        self.frame_count += 1
        weight = max(1 / self.frame_count, 1 - math.exp(-abs(seconds - self.seconds) / EMA_TIME_CONSTANT_SECONDS))
        if descriptor.is_lighting_change(self.last_descriptor):
            weight = 1
        self.feature_ema = _normalize_vector((1 - weight) * self.feature_ema + weight * descriptor.features)
        self.feature_sum = self.feature_sum + descriptor.features
        self.face, self.seconds, self.last_descriptor = face, seconds, descriptor


class IdentityMatcher:
    """Assigns person ids in order of first appearance."""

    def __init__(self) -> None:
        self.identities: dict[int, TrackedIdentity] = {}
        self.next_id = 0

    @property
    def most_frequent_id(self) -> int | None:
        """The id of the person with the most observations."""
        return max(sorted(self.identities), key=lambda person_id: self.identities[person_id].frame_count, default=None)

    def match_identity(
        self, descriptor: AppearanceDescriptor, expected_id: int | None = None, excluded_ids: Container[int] = ()
    ) -> int | None:
        if (
            expected_id in self.identities
            and expected_id not in excluded_ids
            and self.identities[expected_id].compute_similarity(descriptor) >= MIN_SIMILARITY
        ):
            return expected_id
        similarities = {
            person_id: identity.compute_similarity(descriptor)
            for person_id, identity in self.identities.items()
            if person_id not in excluded_ids
        }
        return max(
            (person_id for person_id in similarities if similarities[person_id] >= MIN_SIMILARITY),
            key=similarities.__getitem__,
            default=None,
        )

    def record_observation(
        self, person_id: int | None, face: Face, descriptor: AppearanceDescriptor, seconds: float
    ) -> int:
        """Record an observation of `person_id`, or of a new person if it is None, and return the id."""
        if person_id is None:
            person_id = self.next_id
            identity = TrackedIdentity(face, seconds, descriptor, descriptor.features, descriptor.features)
            self.next_id += 1
        else:
            identity = self.identities.pop(person_id)
            identity.add_observation(face, descriptor, seconds)
        self.identities[person_id] = identity
        if len(self.identities) > MAX_IDENTITIES:
            del self.identities[next(iter(self.identities))]
        return person_id
