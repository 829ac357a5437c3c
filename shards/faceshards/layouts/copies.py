"""Deduplication of real inputs that are copied into the directories of several generators."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from faceshards.hashing import hash_file
from faceshards.source import Source


def find_redundant_copies(reals: Sequence[tuple[Source, str]]) -> set[str]:
    """Return the names of the reals that are byte-identical to a real of another generator.

    `reals` contains `(source, generator)` pairs. The retained copy inherits the links of the others. Copies in
    different splits are a leak, and are left for the audit to report.
    """
    redundant: set[str] = set()
    if len({generator for _, generator in reals}) < 2:
        return redundant
    for same_size in _group_across_generators(
        reals, lambda real: (real.splits, *(Path(file).stat().st_size for file in real.files))
    ):
        for (retained, _), *copies in _group_across_generators(
            same_size, lambda real: tuple(map(hash_file, real.files))
        ):
            for copy, _ in copies:
                retained.links = tuple(dict.fromkeys(retained.links + copy.links))
                redundant.add(copy.name)
    return redundant


def _group_across_generators(
    reals: Iterable[tuple[Source, str]], key: Callable[[Source], Hashable]
) -> list[list[tuple[Source, str]]]:
    buckets = defaultdict(list)
    for real, generator in reals:
        with suppress(OSError):  # extraction reports the error
            buckets[key(real)].append((real, generator))
    return [members for members in buckets.values() if len({generator for _, generator in members}) > 1]
