"""External detectors, as a CSV file of scores or an ONNX file, evaluated on the same faces as a run."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.evaluation.onnx_model import OnnxModel
from supcon_mpl.evaluation.predictions import Predictions, build_predictions
from supcon_mpl.evaluation.score_table import ScoreTable
from supcon_mpl.evaluation.shortcuts import find_shortcuts, get_set_name
from supcon_mpl.evaluation.splits import SplitSelection, select_labeled, select_unseen
from supcon_mpl.inference.export import ONNX_FILE
from supcon_mpl.models.store import MODEL_FILES, load_seen_groups, load_settings

MAX_EXAMPLE_COUNT = 3


class NoScoresError(UserError):
    """The CSV file has no score for the requested split of a shard set."""


def is_external_detector(path: Path) -> bool:
    return path.is_file() or (not path.exists() and path.suffix.lower() in (".csv", ".tsv", ".onnx"))


@dataclass(frozen=True)
class ExternalScores:
    predictions: Predictions
    selection: SplitSelection
    missing_rows: np.ndarray
    """The selected rows that have no score."""
    notes: list[str]


class ExternalDetector:
    def __init__(self, path: Path, pixels: str | None = None) -> None:
        if not path.is_file():
            raise UserError(f"there is no file {path}; pass a run directory, a CSV file of scores or an ONNX file")
        self.path = path
        self.source = OnnxModel(path, pixels) if path.suffix.lower() == ".onnx" else ScoreTable(path)
        self._is_export = (
            isinstance(self.source, OnnxModel)
            and self.source.has_export_signature
            and path.name == ONNX_FILE
            and all((path.parent / name).is_file() for name in MODEL_FILES)
        )
        self.threshold = load_settings(path.parent).threshold if self._is_export else None

    def check_set_count(self, set_count: int) -> None:
        if set_count > 1 and isinstance(self.source, ScoreTable) and not self.source.has_video_names:
            raise UserError(
                f"the keys in {self.path} are ambiguous across {set_count} shard sets; "
                "add a `video` column, or pass one set"
            )

    def score_split(self, shards: ShardSet, split: str, distributed: DistributedContext) -> ExternalScores:
        """Return the detector's scores for `split` of `shards`. Every rank must call this."""
        notes, shortcuts = [], find_shortcuts(shards)
        if self._is_export:  # the export directory records the crop framing and the seen groups
            settings = load_settings(self.path.parent)
            selection = select_unseen(settings, load_seen_groups(self.path.parent), shards, split)
            notes += [
                f"{self.path.name} was trained on data with a shortcut: {shortcut}." for shortcut in settings.shortcuts
            ]
        else:
            selection = select_labeled(shards, split)
            notes.append(f"Leaks cannot be checked: {self.path.name} does not record its detector's training data.")
        is_per_video = False
        if isinstance(self.source, OnnxModel):
            scores = self.source.score_samples(selection.samples, distributed)
            if not self._is_export:
                notes.append(f"{self.path.name} received the crops as stored; its expected framing is unknown.")
        else:
            all_scores, unmatched_count = self.source.match_scores(shards)
            scores, videos = all_scores[selection.rows], shards.samples["video"][selection.rows]
            is_per_video = self.source.is_per_video and len(np.unique(videos)) < len(videos)
            if np.isnan(scores).all():
                example = shards.get_video_names(videos[:1])[0]
                hint = (
                    "use --split all to include every split"
                    if np.isfinite(all_scores).any()
                    else f"expected video names such as {example}"
                )
                raise NoScoresError(f"{self.path} scores no face of the {split} split of {shards.location}; {hint}")
            if unmatched_count:
                notes.append(f"{unmatched_count:,} rows of {self.path.name} match no face of {get_set_name(shards)}.")
        has_score = np.isfinite(scores)
        if not has_score.all():
            notes.append(self._describe_missing(shards, selection.rows, has_score))
        if is_per_video:
            notes.append(f"{self.path.name} has one score per video, so there are no frame-level metrics.")
        predictions = build_predictions(shards, selection.rows[has_score], scores[has_score])
        predictions = replace(predictions, shortcuts=np.array(shortcuts, str), by_video=np.array([is_per_video]))
        return ExternalScores(predictions, selection, selection.rows[~has_score], notes)

    def _describe_missing(self, shards: ShardSet, rows: np.ndarray, has_score: np.ndarray) -> str:
        videos, labels = shards.samples["video"][rows], shards.samples["label"][rows]
        missing_videos = np.setdiff1d(videos, videos[has_score])
        examples = ", ".join(
            shards.get_video_names(
                (missing_videos if len(missing_videos) else np.unique(videos[~has_score]))[:MAX_EXAMPLE_COUNT]
            )
        )
        real_count, fake_count = np.bincount(labels[~has_score], minlength=2)
        return (
            f"{self.path.name} has no score for {real_count + fake_count:,} of {len(rows):,} faces "
            f"({real_count:,} real, {fake_count:,} fake), including {len(missing_videos):,} entire videos, "
            f"such as {examples}. Excluding them may inflate its metrics."
        )
