"""A directory without labels, which becomes an unlabeled pool."""

from collections.abc import Iterator

from faceshards.layouts.image_sequences import infer_sources
from faceshards.layouts.tree import SourceTree
from faceshards.source import Source
from faceshards.store.manifest import UNLABELED


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    for source, _ in infer_sources(tree, tree.directories, 0, UNLABELED):
        tree.add_note(
            "No labels were read, so this is an unlabeled pool. For labels, use directories named real and fake."
        )
        source.splits = ("train",)
        yield source
