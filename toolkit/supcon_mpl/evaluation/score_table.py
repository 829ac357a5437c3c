"""An external detector's per-face or per-video scores in a CSV file, matched to the faces of a shard set."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faceshards.layouts.keywords import parse_label
from faceshards.layouts.labelfiles import read_table
from faceshards.shardset import ShardSet
from faceshards.store.manifest import LABEL_NAMES
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.video_names import VIDEO_COLUMNS, VideoNameIndex

# Accepted column names, in order of precedence.
SCORE_COLUMNS = ("score", "fakeprobability", "probability", "prob", "prediction", "pred")
FRAME_COLUMNS = ("frame", "framenumber", "frameindex")


class ScoreRow(NamedTuple):
    line_number: int
    video: str
    """The name as written in the file; empty if only the key identifies the face."""
    video_index: int | None
    """The video's index in its shard set, parsed from the key."""
    frame: int | None
    label: str
    score: float


class ScoreTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        rows = [
            (line_number, row)
            for line_number, row in read_table(path, SCORE_COLUMNS)
            if _get_column_value(row, SCORE_COLUMNS)
        ]
        self._rows = [self._parse_row(line_number, row) for line_number, row in rows]
        if not self._rows:
            raise UserError(f"{path} has no scores below its header; add one row per face or video")
        if len({row.frame is None for row in self._rows}) > 1:
            raise UserError(
                f"{path} mixes rows with and without a frame or key; use only per-face or only per-video rows"
            )
        self.is_per_video = self._rows[0].frame is None
        self.has_video_names = all(row.video for row in self._rows)

    def _parse_row(self, line_number: int, row: dict[str, str]) -> ScoreRow:
        location, video, key, frame = (
            f"{self.path}, line {line_number}",
            _get_column_value(row, VIDEO_COLUMNS),
            row.get("key"),
            _get_column_value(row, FRAME_COLUMNS),
        )
        if not (video or key):
            raise UserError(f"{location}, names no face; add a `video`, a `path`, or a `key` as written by `evaluate`")
        try:
            video_index, frame_index = (
                map(int, key.split("_")) if key else (None, _parse_integer(frame) if frame else None)
            )
        except ValueError as error:
            raise UserError(
                f"{location}: '{key or frame}' is not a valid key or frame; use a key like 0000012_000034 or an integer"
            ) from error
        return ScoreRow(
            line_number,
            video,
            video_index,
            frame_index,
            row.get("label", ""),
            _parse_probability(_get_column_value(row, SCORE_COLUMNS), location),
        )

    def match_scores(self, shards: ShardSet) -> tuple[np.ndarray, int]:
        """Return the score of each face in `shards` (NaN if missing), and the number of rows that match no face."""
        videos, frames = shards.samples["video"], shards.samples["frame"]
        labels = np.zeros(len(shards.videos), int)
        labels[videos] = shards.samples["label"]
        names = VideoNameIndex(shards)
        rows_by_face: dict[tuple[int, int | None], ScoreRow] = {}
        unmatched_count = 0
        for row in self._rows:
            video = self._find_video(row, names)
            if video is None:
                unmatched_count += 1
                continue
            location = f"{self.path}, line {row.line_number}"
            if row.label and parse_label(row.label, location) != labels[video]:
                raise UserError(
                    f"{location}, has the label {row.label} for {names.stored_names[video]}, which is "
                    f"{LABEL_NAMES[labels[video]]}; 1 means fake, in the labels and in the scores"
                )
            if (first_row := rows_by_face.setdefault((video, row.frame), row)).score != row.score:
                raise UserError(
                    f"{location}, scores {names.stored_names[video]} again, after line {first_row.line_number}; "
                    "add a `frame` column, or use one row per video"
                )
        face_keys = list(
            zip(videos.tolist(), [None] * len(videos) if self.is_per_video else frames.tolist(), strict=True)
        )
        scores = np.array(
            [rows_by_face[face_key].score if face_key in rows_by_face else np.nan for face_key in face_keys]
        )
        return scores, unmatched_count + len(rows_by_face.keys() - set(face_keys))

    def _find_video(self, row: ScoreRow, names: VideoNameIndex) -> int | None:
        matches = names.find_videos(row.video) if row.video else [row.video_index]
        if row.video_index is not None:  # a key is unique only within its set, so the name must match too
            is_match = row.video_index in matches and row.video_index < len(names.stored_names)
            return row.video_index if is_match else None
        if len(matches) > 1:
            examples = " or ".join(names.stored_names[video] for video in matches[:2] if video is not None)
            raise UserError(
                f"{self.path}, line {row.line_number}: {row.video} could be {examples}; include its directory"
            )
        return matches[0] if matches else None


def _get_column_value(row: dict[str, str], columns: tuple[str, ...]) -> str:
    return next((row[column] for column in columns if column in row), "")


def _parse_integer(text: str) -> int:
    return int(text.removesuffix(".0").removesuffix(",0"))


def _parse_probability(text: str, location: str) -> float:
    try:
        value = float(text.replace(",", ".").removesuffix("%"))
    except ValueError:
        value = math.nan
    value /= 100 if text.endswith("%") else 1
    if not 0 <= value <= 1:
        raise UserError(
            f"{location}: the score '{text}' is not from 0 to 1; use the fake probability, or leave it empty"
        )
    return value
