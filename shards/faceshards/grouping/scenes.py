"""Color-based grouping of images that are video frames, but whose names do not identify the video."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from faceshards.grouping import neighbors
from faceshards.source import Source
from faceshards.store.extraction_results import ExtractionResults

# Images are treated as frames if more than this fraction have a duplicate in the same domain.
MIN_DUPLICATE_FRACTION = 0.1
HISTOGRAM_BINS, HISTOGRAM_RANGES = [4, 16, 16], [0, 256, 64, 192, 64, 192]  # of Y, Cr and Cb
UINT64_COUNT = 8
# Out of 512 bits. Most frames are within MAX_SCENE_DISTANCE_BITS of another frame of the same video;
# unrelated images differ in about 160.
MAX_SCENE_DISTANCE_BITS, MAX_PLAUSIBLE_DISTANCE_BITS = 70, 105
# In a large set every scene resembles some other, and such weak links must not merge the set into one group.
MAX_GROUP_FRACTION, MAX_GROUP_IMAGES = 0.05, 200


def are_likely_frames(is_ungrouped: np.ndarray, duplicate_pairs: np.ndarray, domain: np.ndarray) -> bool:
    """Return whether enough ungrouped images are in `duplicate_pairs`, the source pairs that show one video."""
    duplicate_pairs = duplicate_pairs[
        is_ungrouped[duplicate_pairs].all(axis=1) & (domain[duplicate_pairs[:, 0]] == domain[duplicate_pairs[:, 1]])
    ]
    return len(np.unique(duplicate_pairs)) > max(2, MIN_DUPLICATE_FRACTION * is_ungrouped.sum())


class SceneMatcher:
    def __init__(self, sources: Sequence[Source], extraction: ExtractionResults, is_ungrouped: np.ndarray) -> None:
        """Compute the color hash of each source in the mask `is_ungrouped`."""
        face_indices = np.flatnonzero(
            is_ungrouped[extraction.source_indices] & extraction.faces["signature"].any(axis=(1, 2))
        )
        self._image_indices = extraction.source_indices[face_indices]
        self._color_hashes = np.zeros((len(sources), UINT64_COUNT), np.uint64)
        for face_index, source_index in zip(face_indices.tolist(), self._image_indices, strict=True):
            self._color_hashes[source_index] = _compute_color_hash(extraction.read_jpeg(face_index))
        self._indices_by_name = np.array(
            sorted(self._image_indices, key=lambda source_index: _get_name_sort_key(sources[source_index])), int
        )

    def are_different_scenes(self, pairs: np.ndarray) -> np.ndarray:
        """Return, for each of `pairs`, whether both are ungrouped images too dissimilar to show one scene."""
        return np.isin(pairs, self._image_indices).all(axis=1) & (
            self._compute_distance(*pairs.T) > MAX_PLAUSIBLE_DISTANCE_BITS
        )

    def find_scene_pairs(self, group: np.ndarray) -> np.ndarray:
        """Return the source pairs that merge the groups of one scene, most similar first."""
        pair_batches = [self._find_consecutive_pairs()]
        for first, second in neighbors.find_candidates_within(
            self._color_hashes[self._image_indices], group[self._image_indices]
        ):
            pairs = np.c_[self._image_indices[first], self._image_indices[second]]
            pair_batches.append(pairs[self._compute_distance(*pairs.T) <= MAX_SCENE_DISTANCE_BITS])
            if sum(map(len, pair_batches[1:])) > len(self._image_indices):
                pair_batches = [self._select_closest_pairs(np.concatenate(pair_batches), group)]
        pairs = self._select_closest_pairs(np.concatenate(pair_batches), group)

        disjoint_set = DisjointSet(np.unique(group[self._image_indices]).tolist())
        group_sizes, merged_pairs = np.bincount(group).tolist(), []
        max_group_size = max(MAX_GROUP_IMAGES, MAX_GROUP_FRACTION * len(self._image_indices))
        for pair, groups in zip(pairs.tolist(), group[pairs].tolist(), strict=True):
            roots = {disjoint_set[group_index] for group_index in groups}
            root_sizes = [group_sizes[root] for root in roots]
            if len(roots) == 2 and (sum(root_sizes) <= max_group_size or min(root_sizes) == 1):
                disjoint_set.merge(*roots)
                group_sizes[disjoint_set[groups[0]]] = sum(root_sizes)
                merged_pairs.append(pair)
        return np.array(merged_pairs, int).reshape(-1, 2)

    def _find_consecutive_pairs(self) -> np.ndarray:
        """Return similar pairs that are adjacent by name, with a looser threshold if the numbering follows videos."""
        pairs = np.c_[self._indices_by_name[:-1], self._indices_by_name[1:]]
        distance = self._compute_distance(*pairs.T)
        is_sequential = (distance <= MAX_SCENE_DISTANCE_BITS).sum() > len(pairs) / 3
        return pairs[distance <= (MAX_PLAUSIBLE_DISTANCE_BITS if is_sequential else MAX_SCENE_DISTANCE_BITS)]

    def _select_closest_pairs(self, pairs: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Keep the closest of `pairs` for each two groups, sorted by distance."""
        pairs = pairs[np.argsort(self._compute_distance(*pairs.T), kind="stable")]
        low, high = np.sort(group[pairs]).astype(np.int64).T
        return pairs[np.sort(np.unique(low << 32 | high, return_index=True)[1])]

    def _compute_distance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return neighbors.compute_hamming_distance(self._color_hashes[first], self._color_hashes[second])


def _get_name_sort_key(source: Source) -> tuple[str, int, str]:
    """Return a key that sorts 9.png before 10.png."""
    return source.name.rpartition("/")[0], len(source.name), source.name


def _compute_color_hash(jpeg: bytes) -> np.ndarray:
    """Return the signs of 512 fixed random projections of the square root of the color histogram."""
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_REDUCED_COLOR_2)
    assert pixels is not None
    histogram = cv2.calcHist(
        [cv2.cvtColor(pixels, cv2.COLOR_BGR2YCrCb)], [0, 1, 2], None, HISTOGRAM_BINS, HISTOGRAM_RANGES
    ).ravel()
    nonzero_bins = np.flatnonzero(histogram)
    return np.packbits(np.sqrt(histogram[nonzero_bins]) @ _generate_hyperplanes()[nonzero_bins] > 0).view("<u8")


@cache
def _generate_hyperplanes() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((int(np.prod(HISTOGRAM_BINS)), 64 * UINT64_COUNT), np.float32)
