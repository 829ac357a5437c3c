"""FaceForensics++, with each method as a domain, and the bundled DeepFakeDetection dataset."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from faceshards.errors import UserError, describe_error
from faceshards.layouts.clips import find_dataset_directories, pop_clips
from faceshards.layouts.labelfiles import read_json
from faceshards.layouts.tree import SourceTree
from faceshards.source import Source
from faceshards.store.manifest import FAKE, REAL, SPLITS

DIRECTORY_LABELS = {"original_sequences": REAL, "manipulated_sequences": FAKE}
COMPRESSIONS = {"raw": "raw", "c0": "raw", "c23": "c23", "c40": "c40"}
SEQUENCE_CLIP_NAME = re.compile(r"(\d{3})(?:_(\d{3}))?")  # target, then source
ACTOR_CLIP_NAME = re.compile(r"(\d\d)(?:_\d\d)?__(.+?)(?:__[a-z0-9]+)?")  # target, source, scene, id


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    get_splits = cache(lambda root: read_official_splits(tree, root))
    compressions = set()
    for directory, root, dataset_parts in find_dataset_directories(tree, DIRECTORY_LABELS):
        label, method = DIRECTORY_LABELS[dataset_parts[0].lower()], dataset_parts[min(1, len(dataset_parts) - 1)]
        compression = next((COMPRESSIONS[part.lower()] for part in dataset_parts if part.lower() in COMPRESSIONS), None)
        for clip in pop_clips(tree, directory):
            if tree.options.compression not in (None, compression):
                continue
            compressions.add(compression)
            if ids := parse_sequence_ids(clip.name):
                yield clip.assign_label(label, method, ids, get_splits(root)(clip.name[:3]))
            elif match := ACTOR_CLIP_NAME.fullmatch(clip.name):
                tree.add_note("DeepFakeDetection has no official split, so it is all in test.")
                yield clip.assign_label(label, method, [f"dfd/{match[1]}/{match[2]}"], ("test",))
            else:
                tree.record_skip(clip.source.name, "not a FaceForensics++ name, so its source video is unknown")
    if len(compression_names := sorted(filter(None, compressions))) > 1:
        tree.add_note(f"This set mixes the compressions {', '.join(compression_names)}; select one with --compression.")


def parse_sequence_ids(name: str) -> list[str]:
    match = SEQUENCE_CLIP_NAME.fullmatch(name)
    return [f"ffpp/{number}" for number in match.groups() if number] if match else []


def read_official_splits(tree: SourceTree, root: Path) -> Callable[[str], tuple[str, ...]]:
    """Return a function that maps a sequence number to its allowed splits."""
    paths = {split: tree.find_file(f"{split}.json", root) for split in SPLITS}
    splits_by_sequence = {
        number: (split,) for split, path in paths.items() if path for number in _read_sequence_numbers(path)
    }
    missing = tuple(split for split in SPLITS if not paths[split])
    if missing:
        tree.add_note(
            f"FaceForensics++'s {', '.join(f'{split}.json' for split in missing)} (dataset/splits in its "
            f"repository) should be in {root}. Groups were split randomly instead, "
            "so this is not the official split."
        )
    return lambda number: splits_by_sequence.get(number, missing or SPLITS)


def _read_sequence_numbers(path: Path) -> list[str]:
    try:
        return [f"{int(number):03d}" for first, second in read_json(path) for number in (first, second)]
    except (TypeError, ValueError) as error:
        raise UserError(
            f'{path} is not a list of pairs like ["071", "054"] ({describe_error(error)}); download it again'
        ) from error
