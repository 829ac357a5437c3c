"""Checkpoints on disk: one atomically written directory each, in safetensors and JSON."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from faceshards.filesystem.outputs import OutputDirectory, rename_with_prefix
from faceshards.store.legacy import read_json_with_keys
from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.files import compute_crc32
from supcon_mpl.config.schema import STAGE_ORDER

FORMAT_VERSION = 1
TENSORS_FILE, RECORD_FILE = "state.safetensors", "checkpoint.json"
CHECKPOINTS = "checkpoints"
MAX_CHECKPOINTS = 2
METHOD_STATE_PREFIX = "method/"
"""Tensors with this prefix skip the finiteness check: a method's state may be infinite by design."""


class CheckpointRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    stage: str
    step: int
    """Completed steps of `stage`. With the seed, this determines every rank's loader and RNG state."""
    ranks: int
    settings: dict[str, Any]
    fingerprints: dict[str, list[str]]
    mlflow_run_id: str | None
    backbone: str = ""
    """The timm architecture that `model.backbone` resolved to. Earlier releases did not record it."""
    pending_metrics: dict[str, float] | None = None
    """Set if a stop signal interrupted this step's validation: the metrics to log once that has been repeated."""


@dataclass(frozen=True)
class Checkpoint:
    record: CheckpointRecord
    tensors: dict[str, Tensor]

    def get_tensors(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}


def _list_checkpoints(run_files: OutputDirectory) -> list[Path]:
    """Return the checkpoint directories, oldest first: their names sort in training order."""
    candidates = (
        path for path in (run_files.path / CHECKPOINTS).glob("*") if re.fullmatch(r"\d-[a-z]+-\d{9}", path.name)
    )
    return sorted(path for path in candidates if (path / RECORD_FILE).exists() or (path / TENSORS_FILE).exists())


def _is_tracked(run_files: OutputDirectory, checkpoint: Path) -> bool:
    return bool(run_files.list_files(f"{CHECKPOINTS}/{checkpoint.name}"))


def write_checkpoint(run_files: OutputDirectory, checkpoint: Checkpoint) -> None:
    record = checkpoint.record
    target = f"{CHECKPOINTS}/{STAGE_ORDER.index(record.stage)}-{record.stage}-{record.step:09d}"
    learned_tensors = (
        (name, tensor) for name, tensor in checkpoint.tensors.items() if not name.startswith(METHOD_STATE_PREFIX)
    )
    non_finite_name = next((name for name, tensor in learned_tensors if not tensor.isfinite().all()), None)
    if non_finite_name:
        raise UserError(f"{non_finite_name} is not finite, so no checkpoint was saved; lower optimizer.lr in a new run")
    try:
        with run_files.stage_directory(target) as temporary_path:
            save_file(checkpoint.tensors, temporary_path / TENSORS_FILE)
            payload = record.model_dump() | {"crc32": compute_crc32(temporary_path / TENSORS_FILE)}
            (temporary_path / RECORD_FILE).write_text(json.dumps(payload, indent=2), encoding="utf-8")
            shutil.copymode(
                temporary_path / RECORD_FILE, temporary_path / TENSORS_FILE
            )  # safetensors ignores the umask
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"could not write {run_files.path / target} ({error}); earlier checkpoints are unchanged: "
            "free disk space, then run the same command to resume"
        ) from error
    for old_path in [path for path in _list_checkpoints(run_files) if _is_tracked(run_files, path)][:-MAX_CHECKPOINTS]:
        run_files.remove_files(f"{CHECKPOINTS}/{old_path.name}")


def read_newest_checkpoint(run_files: OutputDirectory) -> Checkpoint | None:
    """Return the newest valid checkpoint, if any, and rename newer ones with the prefix `damaged`."""
    damaged: list[Path] = []
    for path in reversed(_list_checkpoints(run_files)):
        try:
            checkpoint = _read_checkpoint(path)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):
            if _is_tracked(run_files, path):
                damaged.append(path)
            continue
        for damaged_path in damaged:
            renamed_path = rename_with_prefix(damaged_path, "damaged")
            run_files.remove_files(f"{CHECKPOINTS}/{damaged_path.name}")
            print_warning(
                f"the checkpoint {damaged_path} is damaged and was renamed to {renamed_path.name}; "
                f"resuming from {path.name}"
            )
        return checkpoint
    if damaged:
        directory = run_files.path / CHECKPOINTS
        raise UserError(f"every checkpoint in {directory} is damaged; restore one, or remove that directory to restart")
    return None


def read_checkpoint_backbones(run_files: OutputDirectory) -> list[str]:
    """Return `CheckpointRecord.backbone` of each readable checkpoint, without loading tensors."""
    records = (read_json_with_keys(path / RECORD_FILE, "stage") for path in _list_checkpoints(run_files))
    return [record.get("backbone", "") for record in records if record]


def _read_checkpoint(path: Path) -> Checkpoint:
    payload = json.loads((path / RECORD_FILE).read_bytes())
    if payload["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer release; upgrade supcon-mpl")
    record = CheckpointRecord.model_validate(payload)
    expected_suffix = f"{record.stage}-{record.step:09d}"
    if payload["crc32"] != compute_crc32(path / TENSORS_FILE) or not path.name.endswith(expected_suffix):
        raise ValueError(f"the CRC-32 or the name of {path} does not match its {RECORD_FILE}")
    return Checkpoint(record, load_file(path / TENSORS_FILE))
