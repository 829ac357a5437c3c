"""The Deepfake Detection Challenge: training parts, and the validation and test sets."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from faceshards.errors import UserError, describe_error
from faceshards.layouts.clips import MEDIA_DIRECTORIES, pop_clips
from faceshards.layouts.keywords import SPLIT_KEYWORDS, allow_missing_splits, parse_label
from faceshards.layouts.labelfiles import read_json, read_table
from faceshards.layouts.tree import ScannedDirectory, SourceTree, get_stem
from faceshards.source import Source

TRAIN_PART_NAME = re.compile(r"dfdc_train_part_\d+|train_sample_videos", re.IGNORECASE)
OFFICIAL_NAME = re.compile(r"[a-z]{10}(\.mp4)?")


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    directories_by_root: dict[Path, list[ScannedDirectory]] = defaultdict(list)
    for directory in tree.directories:
        if directory.videos or directory.path.parent.name in MEDIA_DIRECTORIES:
            directories_by_root[directory.path if directory.videos else directory.path.parent.parent].append(directory)
    sources = []
    for root, directories in directories_by_root.items():
        if not _is_dfdc(root, directories):
            continue
        labels = _read_labels(root)
        for clip in (clip for directory in directories for clip in pop_clips(tree, directory)):
            if clip.name not in labels:
                tree.record_skip(
                    clip.source.name, f"has no label: no metadata.json or labels.csv in {root.name} lists it"
                )
                continue
            label, original = labels[clip.name]
            ids = [f"dfdc/{name}" for name in (clip.name, original) if name]
            sources.append(clip.assign_label(label, "DFDC", ids, SPLIT_KEYWORDS.get(root.name.lower(), ("train",))))
    if any(source.splits == ("train",) for source in sources):
        tree.add_note("DFDC has no actor IDs, so an actor can be in two splits sampled from its training parts.")
    allow_missing_splits(tree, sources)
    yield from sources


def _is_dfdc(root: Path, directories: list[ScannedDirectory]) -> bool:
    if TRAIN_PART_NAME.fullmatch(root.name):
        return True
    has_official_names = all(
        OFFICIAL_NAME.fullmatch(name) for directory in directories for name in directory.videos or [directory.path.name]
    )
    has_dfdc_in_path = "dfdc" in f"{root.parent.name}/{root.name}".lower()
    return (has_official_names or has_dfdc_in_path) and any(
        (root / file).is_file() for file in ("metadata.json", "labels.csv")
    )


def _read_labels(root: Path) -> dict[str, tuple[int, str]]:
    """Map each clip name to its label and the name of its original, which is empty if unknown."""
    labels = {}
    if (path := root / "labels.csv").is_file():
        for line, row in read_table(path, ["filename"]):
            labels[get_stem(row["filename"]).lower()] = parse_label(row.get("label"), f"{path}, line {line}"), ""
    if (path := root / "metadata.json").is_file():
        try:
            for file, entry in read_json(path).items():
                fields = {key.lower(): value for key, value in entry.items()}
                label = parse_label(fields["label"] if "label" in fields else int(fields["is_fake"]), f"{path}, {file}")
                labels[get_stem(file).lower()] = label, get_stem(fields.get("original") or "").lower()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} does not label each video in DFDC's format ({describe_error(error)}); download it again"
            ) from error
    return labels
