"""Predictions stored in a model's directory. They are valid only for the weights that produced them."""

import csv
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TextIO

import numpy as np

from faceshards.filesystem.outputs import OutputDirectory
from supcon_mpl.common.legacy import list_score_files
from supcon_mpl.common.tables import escape_formula
from supcon_mpl.evaluation.decisions import DECISION_COLUMNS, classify_videos
from supcon_mpl.evaluation.predictions import EVALUATIONS_DIRECTORY, Predictions
from supcon_mpl.evaluation.shortcuts import find_shortcuts
from supcon_mpl.evaluation.splits import UnseenSplit
from supcon_mpl.models.store import load_digest
from supcon_mpl.tracking.metrics_log import EVALUATIONS_FILE, METRICS_FILE, read_records
from supcon_mpl.tracking.records import find_parent_run

ROWS_PER_CHUNK = 10_000
VIDEOS_DIRECTORY = "videos"


class ScoreFiles:
    """A model's stored evaluations, each named SET-FINGERPRINT-SPLIT."""

    def __init__(self, model_directory: Path) -> None:
        self._model_directory = model_directory
        self._directory = OutputDirectory(model_directory / EVALUATIONS_DIRECTORY, "scores", list_score_files)

    def list_names(self, split: str = "*") -> list[str]:
        paths = sorted(self._directory.path.glob(f"*-????????-{split}.npz"))
        managed_files = {*self._directory.list_files(), *list_score_files(self._directory.path)}
        return [path.stem for path in paths if path.name in managed_files]

    def load(self, name: str) -> Predictions:
        return Predictions.load(self._directory.path / f"{name}.npz")

    def load_if_current(self, name: str) -> Predictions | None:
        """Load the evaluation `name`, or return None if it does not exist or other weights produced it."""
        if not (self._directory.path / f"{name}.npz").exists():
            return None
        predictions = self.load(name)
        is_current = (
            (predictions.weights == self._digest).all()
            if len(predictions.weights)
            else self._is_newer_than_last_step(name)
        )
        return predictions if is_current else None

    def check_writable(self, name: str) -> None:
        self._directory.check_writable(f"{name}.csv", f"{name}.npz", f"{VIDEOS_DIRECTORY}/{name}.csv")

    def get_video_csv_path(self, name: str) -> Path:
        return self._directory.path / VIDEOS_DIRECTORY / f"{name}.csv"

    def save(self, name: str, unseen_split: UnseenSplit, predictions: Predictions) -> Path:
        """Write per-face and per-video CSV files, and an `.npz` file for `compare`. Return the per-face CSV's path."""
        self.check_writable(name)
        shortcuts = np.array(find_shortcuts(unseen_split.shards), str)
        with self._directory.ensure_marker().stage_file(f"{name}.csv") as temporary_path:
            _write_face_scores(temporary_path, unseen_split, predictions.faces["score"])
        with self._directory.stage_file(f"{VIDEOS_DIRECTORY}/{name}.csv") as temporary_path:
            _write_video_decisions(temporary_path, predictions, unseen_split.model.settings.effective_threshold)
        with self._directory.stage_file(f"{name}.npz") as temporary_path:
            weights, locations = np.array([unseen_split.model.digest]), np.array([unseen_split.shards.location])
            replace(predictions, weights=weights, shortcuts=shortcuts, locations=locations).save(temporary_path)
        return self._directory.path / f"{name}.csv"

    @cached_property
    def _digest(self) -> str:
        return load_digest(self._model_directory)

    def _is_newer_than_last_step(self, name: str) -> bool:
        """Compare timestamps in the run's metrics logs, for evaluations of release 0.1.0, which stored no digest."""
        parent_run = find_parent_run(self._model_directory)
        if parent_run is None:
            return True  # an export or a copy of a model, which is never retrained
        run, suffix = parent_run
        last_step_time = max((record["time"] for record, _ in read_records(run / METRICS_FILE)), default=0)
        records = [
            record for record, _ in read_records(run / EVALUATIONS_FILE) if record.get("frame_accuracy") is not None
        ]
        times = {record["stage"]: record["time"] for record in records}
        shards, _, split = name.rsplit("-", 2)
        # An experiment logs results under its own test names, so fall back to the earliest evaluation.
        return times.get(f"{split}/{shards}{suffix}", min(times.values(), default=last_step_time)) >= last_step_time


def _open_csv(path: Path) -> TextIO:
    return path.open("w", newline="", encoding="utf-8", errors="backslashreplace")


def _write_video_decisions(path: Path, predictions: Predictions, threshold: float) -> None:
    with _open_csv(path) as file:
        writer = csv.writer(file)
        writer.writerow(DECISION_COLUMNS)
        writer.writerows(
            map(escape_formula, decision.to_row().values()) for decision in classify_videos(predictions, threshold)
        )


def _write_face_scores(path: Path, unseen_split: UnseenSplit, scores: np.ndarray) -> None:
    shards = unseen_split.shards
    with _open_csv(path) as file:
        writer = csv.writer(file)
        writer.writerow(["key", "video", "domain", "label", "score"])
        for start in range(0, len(scores), ROWS_PER_CHUNK):
            rows = unseen_split.rows[start : start + ROWS_PER_CHUNK]
            records = shards.samples[rows]
            domains = [shards.manifest.domains[domain] for domain in records["domain"]]
            text_columns = [
                map(escape_formula, column)
                for column in (shards.keys(rows), shards.get_video_names(records["video"]), domains)
            ]
            writer.writerows(zip(*text_columns, records["label"], scores[start : start + ROWS_PER_CHUNK], strict=True))
