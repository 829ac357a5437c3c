"""The DFDC preview, a separate dataset that papers also call DFDC."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from faceshards.errors import UserError, describe_error
from faceshards.layouts.clips import find_dataset_directories, pop_clips
from faceshards.layouts.labelfiles import read_json
from faceshards.layouts.tree import SourceTree
from faceshards.source import TRAIN_OR_VAL, Source
from faceshards.store.manifest import FAKE, REAL, SPLITS

DIRECTORY_LABELS = {"original_videos": REAL, "method_a": FAKE, "method_b": FAKE}
SPLITS_BY_SET = {"train": TRAIN_OR_VAL, "test": ("test",)}


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    get_splits = cache(lambda root: _read_splits(tree, root))
    for directory, root, dataset_parts in find_dataset_directories(tree, DIRECTORY_LABELS):
        # method_a is a generic directory name, so the clip names must also match.
        if not all(_parse_original_name(name) for name in directory.videos or [directory.path.name]):
            continue
        for clip in pop_clips(tree, directory):
            target, *_ = original_tokens = _parse_original_name(clip.name)
            ids = [f"dfdcp/{target}", f"dfdcp/{'_'.join(original_tokens)}"]
            splits = get_splits(root).get(clip.name, SPLITS)
            yield clip.assign_label(
                DIRECTORY_LABELS[dataset_parts[0].lower()], f"DFDCP-{dataset_parts[0][-1].upper()}", ids, splits
            )


def _parse_original_name(name: str) -> list[str]:
    """Parse `[swapped_]target_context_counter` into its last three fields; return [] for any other `name`."""
    tokens = name.partition(".")[0].split("_")
    return tokens[-3:] if len(tokens) in (3, 4) and tokens[0].isdigit() and tokens[-2].isalpha() else []


def _read_splits(tree: SourceTree, root: Path) -> dict[str, tuple[str, ...]]:
    path = tree.find_file("dataset.json", root)
    if not path:
        tree.add_note(f"The DFDC preview's dataset.json should be in {root}. Target IDs were split randomly instead.")
        return {}
    try:
        return {
            PurePosixPath(file).stem.lower(): SPLITS_BY_SET[row["set"].strip().lower()]
            for file, row in read_json(path).items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} does not assign each video a `set` of train or test ({describe_error(error)}); download it again"
        ) from error
