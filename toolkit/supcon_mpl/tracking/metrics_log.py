"""An append-only JSON Lines log of metrics."""

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS_FILE, EVALUATIONS_FILE = "metrics.jsonl", "evaluations.jsonl"
INDEX_KEYS = {"stage", "step", "time"}


def read_records(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield the record of each complete line from byte `offset` on, with the offset of the line's end."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if line.endswith(b"\n"):
                offset += len(line)
                with suppress(json.JSONDecodeError, UnicodeDecodeError):  # a node crash can corrupt a line
                    record = json.loads(line)
                    if isinstance(record, dict) and record.keys() >= INDEX_KEYS:
                        yield record, offset


def read_history(run_directory: Path) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Return the (step, value) pairs logged in `run_directory`, keyed by stage and then by metric name."""
    history: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record, _ in read_records(run_directory / METRICS_FILE):
        for name, value in record.items():
            history[record["stage"]][name].append((record["step"], value))
    return history


class MetricsLog:
    """One record per step: a resumed run repeats the steps after its checkpoint without logging them again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.latest: dict[str, dict[str, Any]] = {}
        """The last record of each stage."""
        end_offset = 0
        for record, end_offset in read_records(path):  # noqa: B007
            self.latest[record["stage"]] = record
        path.touch()
        os.truncate(path, end_offset)  # remove an incomplete last line left by a crash

    def log_metrics(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        if stage in self.latest and step <= self.latest[stage]["step"]:
            return
        finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self._append_record(stage, step, finite_metrics)

    def invalidate_stage(self, stage: str) -> None:
        """Append a record in which the latest metrics of `stage` are null."""
        latest = self.latest[stage]
        non_null_names = [name for name, value in latest.items() if name not in INDEX_KEYS and value is not None]
        if non_null_names:
            self._append_record(stage, latest["step"] + 1, dict.fromkeys(non_null_names))

    def _append_record(self, stage: str, step: int, metrics: Mapping[str, float | None]) -> None:
        self.latest[stage] = {"stage": stage, "step": step, "time": time.time(), **metrics}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.latest[stage]) + "\n")
