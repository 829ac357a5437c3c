"""Approximate nearest-neighbor candidates for bit strings, without comparing all pairs.

Each round sorts by a random subset of bits and yields only neighbors, which takes O(n log n) time. Similar strings
are neighbors in at least one round with high probability.
"""

from collections.abc import Iterator

import numpy as np

ROUND_COUNT = 40
NEIGHBOR_RADIUS = 2  # neighbors in each direction
PAIRS_PER_CHUNK = 1 << 16  # limits the memory used by comparisons

IndexPairs = tuple[np.ndarray, np.ndarray]


def find_candidates_within(hashes: np.ndarray, owners: np.ndarray) -> Iterator[IndexPairs]:
    """Yield index pairs of `hashes` that may be similar and have different `owners`."""
    for key in _generate_sort_keys(hashes):
        order = np.argsort(key)
        sorted_owners = owners[order]
        for offset in range(1, NEIGHBOR_RADIUS + 1):
            indices = np.flatnonzero(sorted_owners[offset:] != sorted_owners[:-offset])
            yield from _iterate_chunks(order[indices], order[indices + offset])


def find_candidates_between(queries: np.ndarray, references: np.ndarray) -> Iterator[IndexPairs]:
    """Yield index pairs of each row of `queries` and the rows of `references` that may be similar to it."""
    if not len(queries) or not len(references):
        return
    for query_key, reference_key in zip(_generate_sort_keys(queries), _generate_sort_keys(references), strict=True):
        query_order, reference_order = np.argsort(query_key), np.argsort(reference_key)
        insertion_indices = np.searchsorted(reference_key[reference_order], query_key[query_order])
        for offset in range(-NEIGHBOR_RADIUS, NEIGHBOR_RADIUS):
            yield from _iterate_chunks(query_order, reference_order.take(insertion_indices + offset, mode="clip"))


def compute_hamming_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.bitwise_count(first ^ second).sum(axis=-1, dtype=np.int32)


def _generate_sort_keys(hashes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one 64-bit sort key per row in each round. Each key byte mixes two row bytes through a random mask."""
    rng = np.random.default_rng(0)
    data = np.ascontiguousarray(hashes).view(np.uint8)
    for _ in range(ROUND_COUNT):
        first, second = rng.permutation(data.shape[1])[:16].reshape(2, 8)
        mask = rng.integers(0, 256, 8, np.uint8)
        key = data.take(first, axis=1) & mask | data.take(second, axis=1) & ~mask
        yield key.view("<u8").ravel()


def _iterate_chunks(first: np.ndarray, second: np.ndarray) -> Iterator[IndexPairs]:
    for start in range(0, len(first), PAIRS_PER_CHUNK):
        yield first[start : start + PAIRS_PER_CHUNK], second[start : start + PAIRS_PER_CHUNK]
