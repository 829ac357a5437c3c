"""Directories of StyleGAN faces: all fake, with one group per image."""

import re
from collections.abc import Iterator

from faceshards.layouts.tree import SourceTree
from faceshards.source import Source
from faceshards.store.manifest import FAKE

GENERATED_DIRECTORY_NAME = re.compile(r"stylegan[-_]?(\d|xl)?|100k-generated-images")
# A directory with such a name may contain the generator's training data.
AMBIGUOUS_DIRECTORY_NAME = re.compile(r"ffhq$|celeba(-?hq)?$|datasets?$|.*real|.*original")


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    for directory in tree.directories:
        names = [name.lower() for name in (tree.root.name, *directory.parts)]
        matches = [match for name in names if (match := GENERATED_DIRECTORY_NAME.match(name))]
        if matches and directory.images and not any(map(AMBIGUOUS_DIRECTORY_NAME.match, names)):
            domain = f"StyleGAN{(matches[0][1] or '').upper()}"
            tree.add_note(f"The images under {matches[0].string} were labeled fake because of the directory name.")
            yield from (directory.create_source(file, FAKE, domain) for file in directory.pop_images())
