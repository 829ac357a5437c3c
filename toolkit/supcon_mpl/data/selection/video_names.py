"""Lookup of a shard set's videos by user-supplied names."""

from collections import defaultdict
from pathlib import PurePosixPath
from unicodedata import normalize

import numpy as np

from faceshards.layouts.tree import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS
from faceshards.shardset import ShardSet

VIDEO_COLUMNS = ("video", "videoname", "videoid", "path", "filepath", "file", "filename", "image", "name")


class VideoNameIndex:
    """An index that matches a name exactly, or else by its last path components, ignoring case and file extension."""

    def __init__(self, shards: ShardSet) -> None:
        self.stored_names = shards.get_video_names(np.arange(len(shards.videos)))
        self._by_exact_name = {name: video_index for video_index, name in enumerate(self.stored_names)}
        self._by_full_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._by_path_suffix: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for video_index, name in enumerate(self.stored_names):
            parts = _split_normalized_path(name)
            self._by_full_path[parts].append(video_index)
            for start in range(1, len(parts)):
                self._by_path_suffix[parts[start:]].append(video_index)

    def find_videos(self, name: str) -> list[int]:
        # `evaluate` prefixes an apostrophe to a name that a spreadsheet would evaluate as a formula.
        name = name if name in self._by_exact_name else name.removeprefix("'")
        if name in self._by_exact_name:
            return [self._by_exact_name[name]]
        return self.find_similar_names(name)

    def find_similar_names(self, name: str) -> list[int]:
        parts = _split_normalized_path(name)
        full_path_matches = (
            self._by_full_path[parts[start:]] for start in range(len(parts)) if parts[start:] in self._by_full_path
        )
        return next(full_path_matches, None) or self._by_path_suffix.get(parts, [])


def _split_normalized_path(name: str) -> tuple[str, ...]:
    path = PurePosixPath(normalize("NFC", name).casefold().replace("\\", "/"))
    parts = (path.with_suffix("") if path.suffix in VIDEO_EXTENSIONS + IMAGE_EXTENSIONS else path).parts
    return tuple(part.strip() for part in parts)  # a CSV reader strips the spaces around a name
