"""Write and read the CSV file for the labels of a pool's videos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from faceshards.layouts.keywords import parse_label
from faceshards.layouts.labelfiles import read_table
from faceshards.shardset import UNLABELED, ShardSet
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.tables import format_csv
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.video_names import VIDEO_COLUMNS, VideoNameIndex

TO_LABEL_FILE = "to-label.csv"
POOL_ID_PREFIX = "set-"


def _get_pool_id(shards: ShardSet) -> str:
    return f"{POOL_ID_PREFIX}{shards.manifest.fingerprint[:8]}"


def get_video_names(videos: Samples) -> list[str]:
    pairs = zip(videos.set_indices, videos.get_column("video"), strict=True)
    return [videos.sets[set_index].get_video_names(np.array([video]))[0] for set_index, video in pairs]


def format_label_template(videos: Samples, scores: np.ndarray, run: Path) -> str:
    """Return a CSV table with an empty label column. `videos` has one sample per video."""
    columns = get_video_names(videos), scores, videos.set_indices, videos.get_column("video").tolist()
    return format_csv(
        [
            {"video": name, "label": "", "guess": f"{score:.2f}", "pool": _get_pool_id(videos.sets[set_index])}
            | {"index": video_index, "run": str(run.resolve())}
            for name, score, set_index, video_index in zip(*columns, strict=True)
        ]
    )


def read_suggesting_runs(paths: Sequence[Path]) -> list[Path]:
    """Return the runs that wrote the label files at `paths`, which hold the pool's shards and features."""
    rows = (row for path in paths for _, row in read_table(path, ("label",)))
    return list(map(Path, dict.fromkeys(row["run"] for row in rows if row.get("run"))))


def read_labels(paths: Sequence[Path], videos: Samples) -> tuple[dict[int, int], set[int]]:
    """Return the labels in the CSV files at `paths`, and all the videos that they list, by `Samples.get_video_ids`."""
    if not paths:
        return {}, set()
    name_indexes = list(map(VideoNameIndex, videos.sets))
    labels: dict[int, int] = {}
    listed_videos = set()
    for path in paths:
        rows = list(read_table(path, ("label",)))
        if not any(row["label"] for _, row in rows):
            raise UserError(f"{path} has no labels yet; write real or fake in its label column, and save it as CSV")
        for line_number, row in rows:
            location = f"{path}, line {line_number}"
            try:
                video_id = _find_video(row, videos.sets, name_indexes, location)
            except UserError:
                if row["label"]:
                    raise
                continue
            listed_videos.add(video_id)
            label = parse_label(row["label"], location) if row["label"] else UNLABELED
            if label != UNLABELED and labels.setdefault(video_id, label) != label:
                raise UserError(
                    f"{location}: the label conflicts with an earlier label of the same video; keep one of them"
                )
    if labels and not labels.keys() & set(videos.get_video_ids().tolist()):
        raise UserError(
            f"none of the videos in {', '.join(map(str, paths))} is in the pool's train split; label some that are"
        )
    return labels, listed_videos


def _find_video(
    row: dict[str, str], sets: Sequence[ShardSet], name_indexes: list[VideoNameIndex], location: str
) -> int:
    name = next((row[column] for column in VIDEO_COLUMNS if row.get(column)), None)
    if name is None:
        raise UserError(f"{location}: the row has a label but no video name; add it in a column named video")
    pool_id = row.get("pool", "").lower()
    named_sets = [set_index for set_index, shards in enumerate(sets) if _get_pool_id(shards) == pool_id]
    if pool_id.startswith(POOL_ID_PREFIX) and not named_sets:
        raise UserError(
            f"{location}: the label is for the pool {pool_id}, but this one is {_get_pool_id(sets[0])}; omit the files "
            "of earlier pools, or remove the pool column if the names do refer to this pool's videos"
        )
    matches = [
        (set_index, video)
        for set_index in named_sets or range(len(sets))
        for video in name_indexes[set_index].find_videos(name)
    ]
    if named_sets and row.get("index", "").isdecimal():  # it distinguishes names that a spreadsheet makes equal
        listed = [(named_sets[0], video) for video in name_indexes[named_sets[0]].find_similar_names(name)]
        matches = [match for match in listed if match[1] == int(row["index"])] or matches
    if not matches:
        raise UserError(f"{location}: the pool has no video {name} with a face; correct the name, or remove that row")
    if len(matches) > 1:
        examples = " or ".join(name_indexes[set_index].stored_names[video] for set_index, video in matches[:2])
        raise UserError(f"{location}: {name} is ambiguous ({examples}); include its directory")
    set_index, video = matches[0]
    return video * len(sets) + set_index
