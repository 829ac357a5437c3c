"""FFHQ: all real. The first 60,000 images are the training split."""

from collections.abc import Iterator

from faceshards.layouts.keywords import CLASS_KEYWORDS, allow_missing_splits
from faceshards.layouts.stylegan import GENERATED_DIRECTORY_NAME
from faceshards.layouts.tree import SourceTree, get_stem
from faceshards.source import Source
from faceshards.store.manifest import FAKE, REAL

DIRECTORY_NAMES = {"images1024x1024", "thumbnails128x128", "in-the-wild-images"}
TRAIN_IMAGE_COUNT = 60_000


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    sources = []
    for directory in tree.directories:
        names = [name.lower() for name in (tree.root.name, *directory.parts)]
        # Generated faces are often stored under the name of the generator's training dataset.
        is_named_ffhq = "ffhq" in names and not any(
            GENERATED_DIRECTORY_NAME.match(name) or name in CLASS_KEYWORDS for name in names
        )
        if (is_named_ffhq or DIRECTORY_NAMES.intersection(names)) and FAKE not in map(CLASS_KEYWORDS.get, names):
            for file in directory.pop_images():
                source = directory.create_source(file, REAL)
                if (name := get_stem(file)).isdecimal() and len(name) == 5:
                    source.ids, source.splits = (
                        (f"ffhq/{name}",),
                        ("train" if int(name) < TRAIN_IMAGE_COUNT else "test",),
                    )
                sources.append(source)
    allow_missing_splits(tree, sources)
    yield from sources
