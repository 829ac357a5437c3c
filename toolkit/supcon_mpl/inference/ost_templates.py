"""Templates: the training faces that OST blends onto a test face. Only an export with OST copies them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.data.loading.loader import read_faces
from supcon_mpl.data.selection.framing import apply_framing
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.subsets import has_label, is_in_domains, is_in_split
from supcon_mpl.data.transforms.augment import create_plain_view
from supcon_mpl.models.store import StoredModel

MAX_TEMPLATES, MAX_VALIDATION_FACES = 64, 96
SHARD_LIST_FILE = "shards.json"


@dataclass(frozen=True)
class OstFaces:
    images: Tensor
    """At the model's input size."""
    landmarks: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_samples(cls, samples: Samples, image_size: int) -> "OstFaces":
        images = create_plain_view(read_faces(samples, image_size), image_size)
        return cls(images, samples.get_landmarks(), samples.get_column("label").astype(int))


def read_shard_list(run: Path, option: str) -> list[str]:
    """Return the locations of the labeled shards of `run`: a run, its `model` directory or a stage directory.

    `option` is the flag that the error message suggests for passing the shards explicitly.
    """
    run = run.resolve()
    list_path = next(
        (
            directory / SHARD_LIST_FILE
            for directory in (run, *run.parents[:2])
            if (directory / SHARD_LIST_FILE).is_file()
        ),
        None,
    )
    try:
        return [str(Path(location)) for location in json.loads(list_path.read_bytes())] if list_path else []
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{list_path} is damaged ({describe_error(error)}); pass the training shards with {option} SHARDS"
        ) from error


def find_training_shards(run: Path) -> list[str]:
    # Only local directories: an untrusted run must not trigger requests to a server that it names.
    locations = [location for location in read_shard_list(run, "--templates") if Path(location).is_dir()]
    if not locations:
        raise UserError(
            f"OST needs training faces, but the shards of {run} were not found; pass them with --templates SHARDS"
        )
    return locations


def select_ost_samples(model: StoredModel, locations: list[str]) -> tuple[Samples, Samples]:
    """Return the template samples and the calibration samples.

    From the model's labeled sets, use only the groups that it was trained on and validated on, respectively.
    """
    sets, seen_groups = list(map(ShardSet, locations)), model.seen_groups

    def select_balanced(split: str, allowed_groups: np.ndarray, count: int) -> Samples:
        selected_rows = []
        for shards in sets:
            is_training_set = shards.manifest.fingerprint in model.settings.labeled_shards
            usable = shards.shares_group(allowed_groups) if is_training_set else is_in_split(shards, split)
            usable &= is_in_domains(shards, model.settings.domains) | (not is_training_set)
            usable &= has_label(shards) & (is_in_split(shards, "val") == (split == "val"))
            selected_rows.append((shards, np.flatnonzero(usable)))
        samples = apply_framing(Samples.from_sets(selected_rows), model.settings.crop)
        samples = samples[np.isfinite(samples.get_landmarks()).all((1, 2))]
        labels = samples.get_column("label")
        return samples[np.concatenate([np.flatnonzero(labels == label)[: count // 2] for label in (0, 1)])]

    templates = select_balanced("train", seen_groups.labeled, MAX_TEMPLATES)
    if not len(templates):
        raise UserError(f"{', '.join(locations)} has no labeled training faces with landmarks; pass other --templates")
    return templates, select_balanced("val", seen_groups.validated, MAX_VALIDATION_FACES)
