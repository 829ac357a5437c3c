"""Incremental upload of a run's metrics logs to MLflow, in a background thread that never blocks training."""

import hashlib
import math
import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from faceshards.filesystem.outputs import OutputDirectory
from supcon_mpl.common.console import print_warning
from supcon_mpl.common.legacy import list_tracking_files
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.metrics_log import EVALUATIONS_FILE, METRICS_FILE, read_records
from supcon_mpl.tracking.run_list import add_auc_columns
from supcon_mpl.tracking.store import (
    URI_VARIABLE,
    choose_uri,
    create_client,
    describe_failure,
    get_or_create_run,
    get_public_uri,
    sanitize_metric_name,
)

TRACKING_STATE_FILE = "mlflow.json"
UPLOAD_INTERVAL_SECONDS, RETRY_INTERVAL_SECONDS, CLOSE_TIMEOUT_SECONDS = 2, 10, 15
METRICS_PER_REQUEST = 900
_SAVE_LOCK = threading.Lock()


class UploadProgress(BaseModel):
    run_id: str
    sent: dict[str, int] = {}
    """Number of bytes of each log file that have been uploaded to this store."""


class MlflowRunInfo(BaseModel):
    """The name, tags and parent of a run in MLflow."""

    name: str | None = None
    tags: dict[str, str] = {}
    parent: tuple[str, str] | None = None
    """The token and name of the parent run, if this run belongs to an experiment."""


class TrackingState(BaseModel):
    """The contents of a run's `mlflow.json`."""

    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    folder: str = ""
    uri: str | None = None
    experiment: str = ""
    place: MlflowRunInfo = MlflowRunInfo()
    params: dict[str, str] = {}
    sets: list[DatasetUsage] = []
    status: str | None = None
    ended: int | None = None
    """End time in Unix milliseconds, stored so that a later evaluation upload does not extend the run's duration."""
    stores: dict[str, UploadProgress] = {}
    store_is_behind: bool = False


def get_tracking_files(run_directory: Path) -> OutputDirectory:
    """Return the directory of the state file and evaluations log, shared by `train`, `evaluate` and `experiment`."""
    return OutputDirectory(run_directory, "tracking", list_tracking_files)


def read_state(run_directory: Path) -> TrackingState:
    try:
        return TrackingState.model_validate_json((run_directory / TRACKING_STATE_FILE).read_bytes())
    except FileNotFoundError:
        return TrackingState()
    except ValidationError:
        _warn_of_corrupt_state(run_directory / TRACKING_STATE_FILE)
        return TrackingState()


@cache
def _warn_of_corrupt_state(path: Path) -> None:
    print_warning(
        f"{path} is corrupt; no result is lost, and repeating the run's command uploads its records to a new MLflow run"
    )


def resolve_store_uri(run_directory: Path, configured_uri: str | None) -> str:
    """Choose the store URI. The default is the run's previous store, unless `run_directory` was copied or moved."""
    state = read_state(run_directory)
    return choose_uri(configured_uri, state.uri if state.folder == str(run_directory.resolve()) else None)


def get_trusted_store_uri(run_directory: Path) -> str | None:
    """Return the run's store URI, or None if `run_directory` was copied or moved.

    Such a run may name another user's server, which must not receive local results.
    """
    state = read_state(run_directory)
    uri = state.uri or os.environ.get(URI_VARIABLE)
    return choose_uri(uri) if uri and state.folder == str(run_directory.resolve()) else None


def hash_store_uri(uri: str) -> str:
    return hashlib.sha256(uri.encode()).hexdigest()[:16]


class MlflowUploader:
    def __init__(
        self,
        run_directory: Path,
        uri: str,
        experiment: str,
        params: Mapping[str, Any] | None = None,
        run_info: MlflowRunInfo | None = None,
        datasets: Sequence[DatasetUsage] = (),
    ) -> None:
        """Start the upload thread. Pass `params` when the run starts; otherwise the stored metadata is kept."""
        self._run_directory, self._uri, self._files = (
            run_directory,
            uri,
            get_tracking_files(run_directory).ensure_marker(),
        )
        self._store_key = hash_store_uri(uri)
        self._state = read_state(run_directory)
        self._state.folder, self._state.experiment = str(run_directory.resolve()), experiment
        self.public_uri = self._state.uri = get_public_uri(uri)
        if params:
            self._state.params = {key: str(value) for key, value in params.items()}
            self._state.place, self._state.status = run_info or MlflowRunInfo(), "RUNNING"
        self._state.sets += [dataset for dataset in datasets if dataset not in self._state.sets]
        self.token = self._state.token
        self._save_state()
        self._client: Any = None
        self._uploaded_run_info = self._state.place
        self._progress: UploadProgress | None = None
        self._closing = threading.Event()
        self._failure: str | None = "no response"
        self._thread = threading.Thread(target=self._run_upload_loop, daemon=True)
        self._thread.start()

    @property
    def run_id(self) -> str | None:
        progress = self._state.stores.get(self._store_key)
        return progress.run_id if progress else None

    def add_tags(self, tags: Mapping[str, str]) -> None:
        self._state.place = self._state.place.model_copy(update={"tags": self._state.place.tags | dict(tags)})
        self._save_state()

    def close(self, status: str | None = None) -> None:
        if status:
            self._state.status, self._state.ended = status, int(1000 * time.time())
        self._save_state()
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        self._state.store_is_behind = self._thread.is_alive() or self._failure is not None
        self._save_state()
        if self._state.store_is_behind:
            print_warning(
                f"MLflow upload is incomplete ({self._failure or f'timed out after {CLOSE_TIMEOUT_SECONDS} s'}); "
                "no data is lost: when the store is available, run the same command to upload the rest"
            )

    def _run_upload_loop(self) -> None:
        has_warned = False
        while True:
            is_final = self._closing.is_set()
            try:
                self._upload_records(is_final)
                self._failure = None
            except Exception as error:  # each store backend raises different exception types
                self._failure = describe_failure(error, self._uri)
                self._progress = None  # the run or its experiment may have been deleted meanwhile
                if not has_warned and not is_final:
                    print_warning(f"MLflow metric upload failed ({self._failure}); retrying in the background")
                has_warned = True
            if is_final:
                return
            self._closing.wait(RETRY_INTERVAL_SECONDS if self._failure else UPLOAD_INTERVAL_SECONDS)

    def _upload_records(self, is_final: bool) -> None:
        from mlflow.entities import Metric
        from mlflow.exceptions import MlflowException

        self._client = self._client or create_client(self._uri)
        if self._uploaded_run_info is not self._state.place:  # tags were added
            self._uploaded_run_info, self._progress = self._state.place, None
        progress = self._progress = self._progress or self._open_run()
        for name in (METRICS_FILE, EVALUATIONS_FILE):
            pending: list[Metric] = []
            for record, end_offset in read_records(self._run_directory / name, progress.sent.get(name, 0)):
                stage, step, timestamp = record.pop("stage"), record.pop("step"), record.pop("time")
                for key, value in record.items():
                    number = math.nan if value is None else value
                    pending.append(Metric(sanitize_metric_name(f"{stage}/{key}"), number, int(1000 * timestamp), step))
                if len(pending) >= METRICS_PER_REQUEST:
                    self._upload_batch(progress, name, pending, end_offset)
            if pending:
                self._upload_batch(progress, name, pending, end_offset)
        if is_final and self._state.status not in (None, "RUNNING"):
            self._client.set_terminated(progress.run_id, self._state.status, self._state.ended)
        if is_final:
            with suppress(MlflowException):  # a shared server may allow adding runs but not editing the experiment
                add_auc_columns(self._client, progress.run_id)

    def _upload_batch(self, progress: UploadProgress, log_name: str, pending: list[Any], end_offset: int) -> None:
        self._client.log_batch(progress.run_id, metrics=pending)
        pending.clear()
        progress.sent[log_name] = end_offset
        self._save_state()

    def _open_run(self) -> UploadProgress:
        from mlflow.entities import Param, RunTag

        client, state, run_info = self._client, self._state, self._state.place
        tags = dict(run_info.tags)
        if run_info.parent:
            tags["mlflow.parentRunId"] = get_or_create_run(client, state.experiment, *run_info.parent).info.run_id
        run = get_or_create_run(
            client, state.experiment, state.token, run_info.name or self._run_directory.resolve().name
        )
        params = [Param(key, value) for key, value in state.params.items() if key not in run.data.params]
        client.log_batch(run.info.run_id, params=params, tags=[RunTag(*tag) for tag in tags.items()])
        if state.sets:
            client.log_inputs(run.info.run_id, [dataset.to_mlflow_input() for dataset in state.sets])
        if state.status == "RUNNING":
            client.update_run(run.info.run_id, "RUNNING")
        if self.run_id != run.info.run_id:
            self._state.stores[self._store_key] = UploadProgress(run_id=run.info.run_id)
            self._save_state()
        return self._state.stores[self._store_key]

    def _save_state(self) -> None:
        with _SAVE_LOCK:
            self._files.write_text(TRACKING_STATE_FILE, self._state.model_dump_json(indent=2))
