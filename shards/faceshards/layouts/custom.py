"""User-defined layouts: classes that list inputs with the same fields as the rows of a CSV file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from faceshards.layouts import csv
from faceshards.layouts.tree import SourceTree
from faceshards.source import Source


class Input(NamedTuple):
    path: str | Path
    """A video, an image, or a directory of one video's frames; absolute, or relative to the scanned directory."""
    label: str | int | None = None
    """real or 0, fake or 1; None for no label."""
    domain: str | None = None
    """The generator of a fake."""
    group: str | int | None = None
    """An ID common to a source video and its fakes."""
    split: str | None = None
    video: str | None = None
    """An ID common to the frames of one video."""


class Layout(ABC):
    @abstractmethod
    def scan(self, folder: Path) -> Iterable[Input]:
        """Return the inputs in `folder`, the source directory passed to `shard`."""


def scan_tree(layout: Layout, tree: SourceTree) -> Iterator[Source]:
    name = type(layout).__name__
    rows = (
        (
            f"{name}, input {row_number}",
            {key: "" if value is None else str(value) for key, value in row._asdict().items()},
        )
        for row_number, row in enumerate(layout.scan(tree.root), 1)
    )
    return csv.create_sources_from_rows(tree, name, rows)
