"""A selection of samples from one or more shard sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from faceshards.shardset import ShardSet
from supcon_mpl.data.transforms.blending import normalize_landmarks

Window = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of a stored crop."""
FULL_WINDOW: Window = (0, 0, 1, 1)
MAX_CHUNK_FACES = 64
"""Faces that are read and decoded together. At their stored size, more would not stay in the CPU cache."""


class SampleChunk(NamedTuple):
    """Up to `MAX_CHUNK_FACES` samples of one set."""

    shards: ShardSet
    rows: np.ndarray
    window: Window
    indices: np.ndarray
    """Their indices in the `Samples` that was split."""


@dataclass(frozen=True)
class Samples:
    sets: Sequence[ShardSet]
    set_indices: np.ndarray
    """For each sample, an index into `sets`."""
    rows: np.ndarray
    windows: np.ndarray
    """For each set, the `Window` of its crops that is used."""

    @classmethod
    def from_sets(cls, set_rows: Sequence[tuple[ShardSet, np.ndarray]]) -> "Samples":
        """Interleave the rows of several sets evenly, so that any contiguous range has them in proportion."""
        set_indices = np.concatenate([np.full(len(rows), index, np.int16) for index, (_, rows) in enumerate(set_rows)])
        relative_positions = np.concatenate([(np.arange(len(rows)) + 0.5) / max(1, len(rows)) for _, rows in set_rows])
        rows = np.concatenate([rows for _, rows in set_rows])
        windows = np.full((len(set_rows), 4), FULL_WINDOW, float)
        return cls([shards for shards, _ in set_rows], set_indices, rows, windows)[
            np.argsort(relative_positions, kind="stable")
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Samples":
        return replace(self, set_indices=self.set_indices[index], rows=self.rows[index])

    def iter_set_rows(self) -> Iterator[tuple[ShardSet, np.ndarray]]:
        for index, shards in enumerate(self.sets):
            yield shards, self.rows[self.set_indices == index]

    def get_column(self, name: str) -> np.ndarray:
        values = np.empty(len(self), self.sets[0].samples.dtype[name])
        for index, (shards, rows) in enumerate(self.iter_set_rows()):
            values[self.set_indices == index] = shards.samples[name][rows]
        return values

    def get_video_ids(self) -> np.ndarray:
        """Return an id for each sample's video, unique across the sets."""
        return self.get_column("video").astype(np.int64) * len(self.sets) + self.set_indices

    def get_group_ids(self) -> np.ndarray:
        """Return an id for each sample's group, unique across the sets."""
        return self.get_column("group").astype(np.int64) * len(self.sets) + self.set_indices

    def get_domains(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the unique domain names of the sets, and each sample's index into them."""
        domains_by_set = [shards.manifest.domains for shards in self.sets]
        names, name_indices = np.unique(np.concatenate(domains_by_set), return_inverse=True)
        starts = np.cumsum([0, *map(len, domains_by_set)])
        return names, name_indices[starts[self.set_indices] + self.get_column("domain")]

    def get_landmarks(self) -> np.ndarray:
        crop_sizes = np.array([shards.manifest.size for shards in self.sets])
        normalized = normalize_landmarks(self.get_column("landmarks"), crop_sizes[self.set_indices, None, None])
        starts, ends = np.split(self.windows[self.set_indices, None], 2, axis=2)
        return ((normalized + 1 - starts - ends) / (ends - starts)).astype(np.float32)

    def get_identities(self) -> np.ndarray:
        return np.concatenate([shards.identities(rows) for shards, rows in self.iter_set_rows()])

    def is_equal_to(self, other: "Samples") -> bool:
        same_rows = np.array_equal(self.set_indices, other.set_indices) and np.array_equal(self.rows, other.rows)
        return same_rows and self.sets == other.sets and np.array_equal(self.windows, other.windows)

    def split_into_chunks(self) -> list[SampleChunk]:
        chunks = []
        for index, shards in enumerate(self.sets):
            indices = np.flatnonzero(self.set_indices == index)
            for start in range(0, len(indices), MAX_CHUNK_FACES):
                chunk_indices = indices[start : start + MAX_CHUNK_FACES]
                chunks.append(
                    SampleChunk(shards, self.rows[chunk_indices], tuple(self.windows[index].tolist()), chunk_indices)
                )
        return chunks
