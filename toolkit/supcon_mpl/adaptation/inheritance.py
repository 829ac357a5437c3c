"""The settings that an adapted run inherits: the architecture and, where they are needed, the labeled samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.inference.ost_templates import read_shard_list
from supcon_mpl.models.store import ModelSettings, StoredModel, find_model
from supcon_mpl.training.lineage import read_run_settings

SAMPLE_SELECTION_KEYS = (
    "data.labeled_domains", "data.labeled_samples", "data.labeled_fraction", "data.labeled_groups", "data.views",
    "validation.samples",
)  # fmt: skip


def inherit_labeled_data(
    run: Path, model_settings: ModelSettings, labeled: Sequence[str], reason: str
) -> dict[str, Any]:
    """Return the settings that select the labeled samples of `run`. `labeled`, if not empty, replaces its shards.

    `reason` tells the user why they are needed.
    """
    locations = list(labeled) or _find_labeled_shards(run, model_settings, reason)
    values: dict[str, Any] = {"data.labeled": locations}
    if _read_fingerprints(locations) <= set(model_settings.labeled_shards):
        available_domains = {name for location in locations for name in ShardSet(location).manifest.domains}
        values |= {"seed": model_settings.seed, "data.folds": model_settings.folds, "data.fold": model_settings.fold}
        values["data.labeled_domains"] = sorted(available_domains.intersection(model_settings.domains))
        model_directory = find_model(run)
        run_settings = read_run_settings(model_directory.parent if model_directory.name == "model" else run)
        if run_settings.get("data.labeled"):
            values |= {key: run_settings[key] for key in SAMPLE_SELECTION_KEYS if key in run_settings}
    return values


def is_held_out(labeled: Samples, model: StoredModel) -> np.ndarray:
    """Return a mask of the samples of the model's own labeled sets whose groups' labels it did not see."""
    mask = np.zeros(len(labeled), bool)
    for set_index, (shards, rows) in enumerate(labeled.iter_set_rows()):
        if shards.manifest.fingerprint in model.settings.labeled_shards:
            mask[labeled.set_indices == set_index] = ~shards.shares_group(model.seen_groups.labeled)[rows]
    return mask


def _read_fingerprints(locations: Sequence[str]) -> set[str]:
    return {ShardSet(location).manifest.fingerprint for location in locations}


def _find_labeled_shards(run: Path, model_settings: ModelSettings, reason: str) -> list[str]:
    locations = read_shard_list(run, "--labeled")
    if not locations or not all(Path(path).is_dir() for path in locations):
        names = ", ".join(dict.fromkeys(entry.name for entry in model_settings.data if entry.role == "labeled"))
        names_note = f" ({names})" if names else ""
        raise UserError(
            f"{reason}, so adapt needs the labeled shards of {run}{names_note}, which are not at their recorded "
            "location; pass them with --labeled SHARDS"
        )
    if not _read_fingerprints(locations) <= set(model_settings.labeled_shards):
        raise UserError(
            f"the fingerprint of {', '.join(locations)} differs from the shards that {run} was trained on; "
            "pass those with --labeled"
        )
    return locations
