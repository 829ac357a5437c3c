"""A run's directory. Only rank 0 accesses it, and only while it holds the lock."""

import json
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from faceshards.filesystem.outputs import OutputDirectory, rename_with_prefix
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.legacy import list_run_files
from supcon_mpl.config.schema import STAGE_ORDER, STAGES, Config
from supcon_mpl.config.yaml_files import flatten_dict
from supcon_mpl.inference.ost_templates import SHARD_LIST_FILE
from supcon_mpl.models.statistics import STATISTICS_FILE, FeatureStatistics
from supcon_mpl.models.store import MODEL_FILES, StoredModel, save_model
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.metrics_log import EVALUATIONS_FILE, METRICS_FILE, MetricsLog
from supcon_mpl.tracking.uploader import (
    TRACKING_STATE_FILE,
    MlflowRunInfo,
    MlflowUploader,
    get_tracking_files,
    resolve_store_uri,
)
from supcon_mpl.training.checkpoints import CHECKPOINTS, Checkpoint, read_newest_checkpoint
from supcon_mpl.training.resume import check_same_run

CONFIG, MODEL = "config.yaml", "model"
TEACHER = "teacher"
"""The stage directory of the teacher as it was at the end of the main stage."""


def open_run_files(path: Path) -> OutputDirectory:
    return OutputDirectory(path, "run", list_run_files)


class RunDirectory:
    metrics_log: MetricsLog

    def __init__(self, path: Path, run_info: MlflowRunInfo) -> None:
        self.run_info = run_info
        self.path, self.files, self.model_path = path, open_run_files(path), path / MODEL
        self.uploader: MlflowUploader | None = None
        self._lock: Any = None

    def get_stage_model_path(self, stage: str) -> Path:
        return self.path / "stages" / stage

    def save_model(self, model: StoredModel, directory: Path, statistics: FeatureStatistics | None = None) -> None:
        name = directory.relative_to(self.path).as_posix()
        if (directory / STATISTICS_FILE).exists():
            self.files.remove_files(f"{name}/{STATISTICS_FILE}")
        with self.files.stage_directory(name) as temporary_path:
            save_model(model, temporary_path)
            if statistics:
                statistics.save(temporary_path)

    def save_statistics(self, statistics: FeatureStatistics) -> None:
        with self.files.stage_directory(MODEL) as temporary_path:
            statistics.save(temporary_path)

    def claim_run(self, config: Config, fingerprints: dict[str, list[str]]) -> Checkpoint | None:
        """Acquire the lock, and return the checkpoint to resume from, if any."""
        self.check_no_conflicts(config)
        self.acquire_lock()
        self.files.recover_writes()
        checkpoint = read_newest_checkpoint(self.files)
        if checkpoint:
            check_same_run(checkpoint.record, flatten_dict(config.model_dump()), fingerprints)
        elif any((self.model_path / name).exists() for name in MODEL_FILES):
            raise UserError(f"{self.path} contains a finished model and no checkpoint; pass a new directory as --out")
        return checkpoint

    def acquire_lock(self) -> None:
        """Acquire the lock, unless this object holds it already."""
        try:
            self._lock = self._lock or self.files.ensure_marker().create_lock().acquire(blocking=False).lock
        except Timeout as error:
            raise UserError(
                f"another process is training in {self.path}; wait for it, or pass another --out"
            ) from error

    def release_lock(self) -> None:
        if self._lock:
            self._lock.release()

    def check_no_conflicts(self, config: Config) -> None:
        """Raise if the run would overwrite an untracked file, so that it fails at the start and not hours later."""
        if not self.files.is_managed:
            self.files.check_writable(MODEL, "stages", CHECKPOINTS)
        models = [MODEL, *(f"stages/{name}" for name in (*STAGE_ORDER, TEACHER))]
        model_files = (f"{model}/{name}" for model in models for name in MODEL_FILES)
        self.files.check_writable(CONFIG, METRICS_FILE, SHARD_LIST_FILE, f"{MODEL}/{STATISTICS_FILE}", *model_files)
        if config.log.trace:
            self.files.check_writable(*(f"traces/{stage}.json" for stage in STAGES))
        get_tracking_files(self.path).check_writable(TRACKING_STATE_FILE, EVALUATIONS_FILE)

    def write_shard_list(self, locations: list[str]) -> None:
        """Record the shard `locations`, so that OST finds its templates from any working directory."""
        self.files.write_text(SHARD_LIST_FILE, json.dumps(locations))

    def start_logging(
        self, config: Config, is_resumed: bool, tags: dict[str, Any], datasets: list[DatasetUsage]
    ) -> None:
        config_text = yaml.safe_dump(config.model_dump(), sort_keys=False)
        config_path = self.path / CONFIG
        if not is_resumed and config_path.exists() and config_path.read_bytes() != config_text.encode():
            # These logs are from a run with different settings that failed before its first checkpoint.
            for name in (METRICS_FILE, TRACKING_STATE_FILE):
                if (self.path / name).exists():
                    rename_with_prefix(self.path / name, "abandoned")
        self.files.write_text(CONFIG, config_text)
        self.metrics_log = MetricsLog(self.files.reserve_file(METRICS_FILE))
        run_info = self.run_info.model_copy(
            update={"tags": {key: str(tag) for key, tag in tags.items()} | self.run_info.tags}
        )
        uri = resolve_store_uri(self.path, config.tracking.uri)
        self.uploader = MlflowUploader(
            self.path, uri, config.tracking.experiment, flatten_dict(config.model_dump()), run_info, datasets
        )

    def close(self, status: str) -> None:
        if self.uploader:
            self.uploader.close(status)
        self.release_lock()
