"""DF40: one directory per method. Fakes are grouped with their FaceForensics++ or Celeb-DF source clips."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from faceshards.layouts import celebdf, faceforensics
from faceshards.layouts.clips import pop_clips
from faceshards.layouts.image_sequences import infer_sources
from faceshards.layouts.keywords import CLASS_KEYWORDS, SPLIT_KEYWORDS
from faceshards.layouts.tree import ScannedDirectory, SourceTree
from faceshards.source import TRAIN_OR_VAL, Source, escape_filename
from faceshards.store.manifest import FAKE

ROOT_NAME = re.compile(r"df40([-_]?(train|test))?")
SOURCE_DATASETS = ("ff", "cdf")
FAKE_CLIP = re.compile(r"frames/(\d{3}_\d{3}|id\d+_id\d+_\d{4})|fake_from.*")
OTHER_DATASET_DIRECTORIES = {*faceforensics.DIRECTORY_LABELS, *celebdf.DIRECTORY_LABELS}


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    get_official_splits = cache(
        lambda: faceforensics.read_official_splits(tree, tree.root) if tree.find_file("test.json") else None
    )
    unofficial_directories: dict[tuple[str, int, int, tuple[str, ...]], list[ScannedDirectory]] = defaultdict(list)
    for directory in tree.directories:
        parts = [part.lower() for part in directory.path.parts]
        if not (directory.images or directory.videos) or not (index := _find_method_index(parts)):
            continue
        method = escape_filename(directory.path.parts[index])
        splits: tuple[str, ...] = TRAIN_OR_VAL if parts[index - 1].endswith("train") else ("test",)
        class_depths = [depth for depth in range(index, len(parts)) if parts[depth] in CLASS_KEYWORDS]
        if class_depths or not (directory.videos or parts[-2] == "frames" or _parse_ids(parts[-1], parts)):
            class_depth = class_depths[0] if class_depths else index
            depth = max(0, class_depth + 1 - len(tree.root.parts))
            unofficial_directories[method, CLASS_KEYWORDS.get(parts[class_depth], FAKE), depth, splits].append(
                directory
            )
            continue
        for clip in pop_clips(tree, directory):
            lookup_splits = get_official_splits() if faceforensics.parse_sequence_ids(clip.name) else None
            yield clip.assign_label(
                FAKE, method, _parse_ids(clip.name, parts), lookup_splits(clip.name[:3]) if lookup_splits else splits
            )
    for (method, label, depth, splits), directories in unofficial_directories.items():
        for source, _ in infer_sources(tree, directories, depth, label):
            source.domain, source.splits = method if label == FAKE else source.domain, splits
            yield source


def _find_method_index(parts: list[str]) -> int | None:
    """Return the index of the method name in `parts`, or None if the path does not belong to DF40."""
    # Outside a directory named DF40, only <method>/<ff or cdf>/<frames>/<clip> with a fake's clip name matches.
    if len(parts) > 4 and parts[-3] in SOURCE_DATASETS and FAKE_CLIP.fullmatch("/".join(parts[-2:])):
        return len(parts) - 4
    root_indices = [index for index, part in enumerate(parts[:-1]) if ROOT_NAME.fullmatch(part)]
    if not root_indices or (OTHER_DATASET_DIRECTORIES.intersection(parts) and "cdf" not in parts):
        return None
    index = root_indices[-1] + 1 + (parts[root_indices[-1] + 1] in SPLIT_KEYWORDS)
    return index if index < len(parts) and parts[index] not in CLASS_KEYWORDS else None


def _parse_ids(name: str, parts: list[str]) -> list[str]:
    return celebdf.parse_clip_ids(name) if "cdf" in parts else faceforensics.parse_sequence_ids(name)
