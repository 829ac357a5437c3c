"""DeeperForensics-1.0. Its reals are the FaceForensics++ originals, not the files in source_videos."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from faceshards.layouts.clips import find_dataset_directories, pop_clips
from faceshards.layouts.labelfiles import read_list
from faceshards.layouts.tree import SourceTree
from faceshards.source import Source
from faceshards.store.manifest import FAKE, SPLITS

CLIP_NAME = r"(\d{3})_[mw]\d{3}"


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    get_splits = cache(lambda root: _read_splits(tree, root))
    roots = set()
    for directory, root, dataset_parts in find_dataset_directories(tree, ["manipulated_videos"]):
        if len(dataset_parts) < 2 or not any(
            re.match(CLIP_NAME, name.lower()) for name in directory.videos or dataset_parts[-1:]
        ):
            continue
        roots.add(root)
        splits_by_clip, default_splits = get_splits(root)
        for clip in pop_clips(tree, directory):
            splits = splits_by_clip.get(clip.name, default_splits)
            yield clip.assign_label(FAKE, f"DeeperForensics-{dataset_parts[1]}", [f"ffpp/{clip.name[:3]}"], splits)
    for root in roots:
        tree.add_note(
            "DeeperForensics' source_videos are not its real class and were ignored. Its reals are "
            f"FaceForensics++'s original_sequences at c23: put or link that directory in {root}."
        )
    for directory, root, _ in find_dataset_directories(tree, ["source_videos"]):
        if root in roots:
            directory.pop_videos(), directory.pop_images()


def _read_splits(tree: SourceTree, root: Path) -> tuple[dict[str, tuple[str, ...]], tuple[str, ...]]:
    """Return the split of each listed clip, and the allowed splits of unlisted clips."""
    paths = {split: tree.find_file(f"{split}.txt", root) for split in SPLITS}
    missing = tuple(split for split in SPLITS if not paths[split])
    if missing:
        tree.add_note(
            f"DeeperForensics' {', '.join(f'{split}.txt' for split in missing)} should be in "
            f"{root / 'lists/splits'}. Groups were split randomly instead, so this is not the official split."
        )
    lists = {split: read_list(path, CLIP_NAME, "000_M101.mp4") for split, path in paths.items() if path}
    return {match[0]: (split,) for split, matches in lists.items() for match in matches}, missing or SPLITS
