"""Celeb-DF v1 and v2. Labels come from the directory names, because the test list uses 1 for real."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from faceshards.layouts.clips import find_dataset_directories, pop_clips
from faceshards.layouts.labelfiles import read_list
from faceshards.layouts.tree import SourceTree
from faceshards.source import TRAIN_OR_VAL, Source
from faceshards.store.manifest import FAKE, REAL, SPLITS

DIRECTORY_LABELS = {"celeb-real": REAL, "youtube-real": REAL, "celeb-synthesis": FAKE}
TEST_LIST = "List_of_testing_videos.txt"
CLIP_NAME = re.compile(r"(id\d+)(?:_id\d+)?(_\d{4})|\d{5}")


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    get_test_list = cache(lambda root: _read_test_list(tree, root))
    for directory, root, dataset_parts in find_dataset_directories(tree, DIRECTORY_LABELS):
        for clip in pop_clips(tree, directory):
            test_names = get_test_list(root)
            splits = SPLITS if test_names is None else ("test",) if clip.name in test_names else TRAIN_OR_VAL
            yield clip.assign_label(
                DIRECTORY_LABELS[dataset_parts[0].lower()], "Celeb-DF", parse_clip_ids(clip.name), splits
            )


def parse_clip_ids(name: str) -> list[str]:
    """Return the ID of the original clip, if `name` is official: idA_idB_N is generated from idA_N."""
    match = CLIP_NAME.fullmatch(name)
    return [f"celebdf/{match[1] + match[2] if match[1] else name}"] if match else []


def _read_test_list(tree: SourceTree, root: Path) -> set[str] | None:
    if path := tree.find_file(TEST_LIST, root):
        tree.add_note("Celeb-DF has no validation list, so val was sampled from its training groups.")
        return {match[1] for match in read_list(path, r"[/\\](\w+)\.mp4", "1 YouTube-real/00170.mp4")}
    tree.add_note(
        f"Celeb-DF's {TEST_LIST} should be in {root}. Groups were split randomly instead, "
        "so this is not the official test set."
    )
    return None
