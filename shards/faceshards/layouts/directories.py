"""The `folders` layout: real/ and fake/ directories, optionally with train/, val/ and test/.

A directory above or below fake/ names the domain.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from faceshards.layouts.copies import find_redundant_copies
from faceshards.layouts.generators import infer_generator, is_known_generator
from faceshards.layouts.image_sequences import infer_sources
from faceshards.layouts.keywords import CLASS_KEYWORDS, SPLIT_KEYWORDS, allow_missing_splits
from faceshards.layouts.pairing import link_by_name
from faceshards.layouts.tree import ScannedDirectory, SourceTree
from faceshards.source import Source, escape_filename
from faceshards.store.manifest import FAKE, REAL

MAX_DOMAINS = 100

PathParts = tuple[str, ...]


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    directories_by_class = _group_by_class_directory(tree)
    common_prefix = _find_common_prefix(list(directories_by_class))
    located_sources: list[tuple[Source, PathParts, PathParts]] = []
    for class_path, directories in directories_by_class.items():
        for source, descendants in infer_sources(
            tree, directories, len(class_path), CLASS_KEYWORDS.get(class_path[-1].lower(), FAKE)
        ):
            if splits := [
                SPLIT_KEYWORDS[part.lower()] for part in (*class_path, *descendants) if part.lower() in SPLIT_KEYWORDS
            ]:
                source.splits = splits[0]
            located_sources.append((source, class_path[len(common_prefix) :], descendants))
    sources = [source for source, _, _ in located_sources]
    # A common ancestor names the dataset rather than a domain, unless its name can only be a generator's.
    default_domain = next(
        (part for part in common_prefix if is_known_generator(part) and part.lower() != "deepfakes"), "fake"
    )
    _assign_domains(tree, located_sources, default_domain)
    allow_missing_splits(tree, sources)
    link_by_name(tree, sources)
    reals = [
        (source, infer_generator(ancestors, descendants) or "")
        for source, ancestors, descendants in located_sources
        if source.label == REAL
    ]
    if redundant := find_redundant_copies(reals):
        tree.add_note(f"Reals duplicated across directories are stored once: {len(redundant):,} copies were omitted.")
    yield from (source for source in sources if source.name not in redundant)


def _group_by_class_directory(tree: SourceTree) -> dict[PathParts, list[ScannedDirectory]]:
    """Map each class directory to itself and its descendants.

    A class directory is named after a class, or is a sibling of real/ named after a known generator.
    """
    directories_by_class: dict[PathParts, list[ScannedDirectory]] = defaultdict(list)
    unlabeled_directories = []
    for directory in tree.directories:
        depths = [depth for depth, part in enumerate(directory.parts, 1) if part.lower() in CLASS_KEYWORDS]
        if len({CLASS_KEYWORDS[directory.parts[depth - 1].lower()] for depth in depths}) > 1:
            for file in directory.pop_videos() + directory.pop_images():
                tree.record_skip(directory.get_relative_name(file), "is under both a real and a fake directory")
        elif depths:
            directories_by_class[directory.parts[: depths[0]]].append(directory)
        else:
            unlabeled_directories.append(directory)
    real_parents = {
        class_path[:-1] for class_path in directories_by_class if CLASS_KEYWORDS[class_path[-1].lower()] == REAL
    }
    class_ancestors = {class_path[:depth] for class_path in directories_by_class for depth in range(len(class_path))}
    for directory in unlabeled_directories:
        for depth, part in enumerate(directory.parts):
            class_path = directory.parts[: depth + 1]
            if class_path[:-1] in real_parents and class_path not in class_ancestors and is_known_generator(part):
                directories_by_class[class_path].append(directory)
    return directories_by_class


def _find_common_prefix(class_paths: list[PathParts]) -> PathParts:
    """Return the leading path components that all `class_paths` have in common."""
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*class_paths, strict=False))
    return tuple(names[0] for names in levels)


def _assign_domains(
    tree: SourceTree, located_sources: list[tuple[Source, PathParts, PathParts]], default_domain: str
) -> None:
    subjects = {part for source, _, descendants in located_sources if source.label == REAL for part in descendants}
    fakes = [
        (source, infer_generator(ancestors, descendants, subjects))
        for source, ancestors, descendants in located_sources
        if source.label == FAKE
    ]
    if len({name for _, name in fakes}) >= MAX_DOMAINS:
        fakes = [
            (source, infer_generator(ancestors, ())) for source, ancestors, _ in located_sources if source.label == FAKE
        ]
        tree.add_note(f"There are over {MAX_DOMAINS} directories of fakes, so they were not used as domains.")
    is_below_limit = len({name for _, name in fakes}) < MAX_DOMAINS
    for source, name in fakes:
        source.domain = escape_filename(name if name and is_below_limit else default_domain)
