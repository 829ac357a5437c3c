"""Check whether a command may resume the run in its output directory."""

from typing import Any

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import STAGE_ORDER
from supcon_mpl.training.checkpoints import CheckpointRecord
from supcon_mpl.training.configuration import DEFAULTS

MUTABLE_SETTINGS = (
    "runtime.", "checkpoint.", "log.", "tracking.", "validation.every", "deterministic", "batch.accumulation",
    "model.checkpointing", "validation.deliver",
    "data.reader", "data.decoder", "data.cache_gb", "data.feature_cache",
    "data.labeled", "data.unlabeled", "pool.real",  # shards may move: they are compared by fingerprint
)  # fmt: skip


def select_immutable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _matches_any(key, MUTABLE_SETTINGS)}


def _matches_any(key: str, keys: tuple[str, ...]) -> bool:
    return key in keys or f"{key.partition('.')[0]}." in keys


def check_same_run(record: CheckpointRecord, settings: dict[str, Any], fingerprints: dict[str, list[str]]) -> None:
    previous = settings | DEFAULTS | record.settings
    # A stage's step count may change only if no completed step depends on it.
    resizable_stages = STAGE_ORDER[STAGE_ORDER.index(record.stage) + 1 :]
    if settings.get(f"{record.stage}.steps", 0) > record.step and previous["optimizer.schedule"] == "constant":
        resizable_stages += (record.stage,)
    if record.stage == "pretrain" and _pretrains_teacher(settings) != _pretrains_teacher(previous):
        resizable_stages = ()
    mutable_keys = (*MUTABLE_SETTINGS, *(f"{stage}.steps" for stage in resizable_stages))

    changes = [
        f"{key} was {previous[key]}, now {value}"
        for key, value in settings.items()
        if value != previous[key] and not _matches_any(key, mutable_keys)
    ]
    changes += [
        f"{key} has different contents (fingerprint was {_abbreviate_fingerprints(record.fingerprints[key])}, "
        f"now {_abbreviate_fingerprints(current)})"
        for key, current in fingerprints.items()
        if current != record.fingerprints.get(key, current)
    ]
    if changes:
        raise UserError(
            f"the run in the output directory has different settings: {'; '.join(changes)}; "
            "restore them to resume it, or pass a new --out"
        )


def _pretrains_teacher(settings: dict[str, Any]) -> bool:
    return bool(settings["train.steps"]) or not settings["finetune.steps"]


def _abbreviate_fingerprints(fingerprints: list[str]) -> str:
    return "+".join(fingerprint[:8] for fingerprint in fingerprints)
