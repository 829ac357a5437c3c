"""Selection and scoring of the groups of a split that a trained model has not seen."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from faceshards.shardset import SPLITS, ShardSet
from supcon_mpl.common.console import create_progress_bar
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.selection.framing import MAX_SHIFT_FRACTION, apply_framing
from supcon_mpl.data.selection.published import is_published_leak
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.subsets import apply_fold, has_label, is_in_split
from supcon_mpl.data.transforms.degrade import DEGRADATIONS
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.evaluation.exposure import get_exposure
from supcon_mpl.evaluation.predictions import Predictions, build_predictions
from supcon_mpl.evaluation.scoring import (
    compute_adapted_scores,
    compute_margins_and_features,
    compute_margins_from_cache,
)
from supcon_mpl.evaluation.shortcuts import get_set_name
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.models.store import ModelSettings, SeenGroups, StoredModel
from supcon_mpl.probing.feature_cache import FeatureCache

MAX_EMBEDDED_FACES = 400
ALL_SPLITS = "all"


def format_split_name(split: str, ost: OstOptions | None) -> str:
    """Return `split`, with a suffix that distinguishes each combination of `ost` options."""
    if not ost:
        return split
    name = f"{split}_ost_{ost.choice}_{ost.steps}_{np.format_float_positional(ost.lr)}"
    if ost.limit:
        name += f"_limit_{np.format_float_positional(ost.limit)}"
    if ost.templates:
        fingerprints = " ".join(ShardSet(location).manifest.fingerprint for location in ost.templates)
        name += f"_templates_{zlib.crc32(fingerprints.encode()):08x}"
    return name


def format_evaluation_name(shards: ShardSet, split: str, ost: OstOptions | None) -> str:
    return f"{get_set_name(shards)}-{shards.manifest.fingerprint[:8]}-{format_split_name(split, ost)}"


@dataclass(frozen=True)
class SplitSelection:
    shards: ShardSet
    rows: np.ndarray
    excluded_rows: np.ndarray
    """The rows of the split whose groups the model has seen."""
    samples: Samples
    """The samples at `rows`, with the model's crop framing."""


def select_labeled(shards: ShardSet, split: str) -> SplitSelection:
    if split not in (*SPLITS, ALL_SPLITS):
        raise UserError(f"there is no split '{split}'; use one of {', '.join(SPLITS)}, or {ALL_SPLITS}")
    rows = np.flatnonzero(is_in_split(shards, *(SPLITS if split == ALL_SPLITS else [split])) & has_label(shards))
    if not len(rows):
        raise UserError(
            f"{shards.location} has no labeled faces in its {split} split; "
            "list its splits with `inspect`, and select another with --split"
        )
    return SplitSelection(shards, rows, rows[:0], Samples.from_sets([(shards, rows)]))


def select_unseen(settings: ModelSettings, seen_groups: SeenGroups, shards: ShardSet, split: str) -> SplitSelection:
    fingerprint = shards.manifest.fingerprint
    if settings.folds and fingerprint in settings.labeled_shards:
        shards = apply_fold(shards, settings.fold, settings.folds)
    selection = select_labeled(shards, split)
    # Validation groups set the calibration, so they count as seen in every split except val.
    seen_identities = (
        seen_groups.trained if split == "val" else np.concatenate([seen_groups.trained, seen_groups.validated])
    )
    is_seen = shards.shares_group(seen_identities)
    if split in ("val", "test"):  # published splits keep their leaked groups, and the result is flagged
        is_seen &= ~is_published_leak(settings, shards)
    is_seen = is_seen[selection.rows]
    if is_seen.all():
        raise UserError(
            f"the model has seen every group in the {split} split of {shards.location}; "
            "evaluate on a split or a set that it was not trained or validated on"
        )
    samples = selection.samples[~is_seen]
    if settings.crop.framing or fingerprint not in settings.shards:  # older models trained on the full crops
        samples = apply_framing(samples, settings.crop, MAX_SHIFT_FRACTION)
    return SplitSelection(shards, selection.rows[~is_seen], selection.rows[is_seen], samples)


@dataclass(frozen=True)
class UnseenSplit(SplitSelection):
    model: StoredModel

    @classmethod
    def from_model(cls, model: StoredModel, shards: ShardSet, split: str) -> "UnseenSplit":
        return cls(**vars(select_unseen(model.settings, model.seen_groups, shards, split)), model=model)

    def compute_predictions(
        self,
        distributed: DistributedContext,
        adapter: OstAdapter | None = None,
        degradation: str | None = None,
        cache: FeatureCache | None = None,
    ) -> Predictions:
        """Score the selected samples. Every rank must call this.

        `cache` must match the model's backbone, and cannot be combined with `degradation`.
        """
        detector = self.model.detector
        if cache:
            margins, features = compute_margins_from_cache(detector.get_head(), self.samples, cache, MAX_EMBEDDED_FACES)
        else:
            with self._open_loader(distributed, degradation or "evaluate", degradation) as (loader, advance_progress):
                margins, features = compute_margins_and_features(
                    detector, self.samples, loader, distributed, MAX_EMBEDDED_FACES, advance_progress
                )
        scores = self.model.settings.calibration.compute_probabilities(margins)
        if adapter:
            with self._open_loader(distributed, "adapt", degradation) as (loader, advance_progress):
                scores = compute_adapted_scores(adapter, scores, self.samples, loader, distributed, advance_progress)
        predictions = build_predictions(self.shards, self.rows, scores)
        manifest = self.shards.manifest
        exposures = np.array(
            [get_exposure(self.model.settings, domain, manifest.fingerprint) for domain in manifest.domains]
        )
        return replace(
            predictions, met=exposures, embedded=predictions.faces["face"][: len(features)], embeddings=features
        )

    @contextmanager
    def _open_loader(
        self, distributed: DistributedContext, title: str, degradation: str | None
    ) -> Iterator[tuple[FaceLoader, Callable[[int], None]]]:
        degrade = DEGRADATIONS[degradation] if degradation else None
        loader = FaceLoader(self.model.settings.size, distributed.device, distributed.core_count, degradation=degrade)
        with closing(loader), create_progress_bar(distributed.is_main) as bar:
            task = bar.add_task(title, total=len(self.rows[distributed.get_rank_slice(len(self.rows))]), note="")
            yield loader, lambda count: bar.advance(task, count)
