"""Selection of a run's training and validation samples. No group is in both, across all of its shard sets."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from faceshards.shardset import UNLABELED, ShardSet
from faceshards.store.manifest import FAKE, IDENTITY_DTYPE, LABEL_NAMES, REAL, CropSpec
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.selection.framing import (
    MAX_MISSING_FRACTION,
    MAX_SHIFT_FRACTION,
    apply_framing,
    compute_common_crop,
)
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.subsets import (
    apply_fold,
    check_domains,
    has_label,
    is_in_domains,
    is_in_split,
    sample_groups,
    subsample_to_fake_fraction,
)
from supcon_mpl.models.store import SeenGroups

NO_GROUPS = np.empty(0, IDENTITY_DTYPE)
SetsByFingerprint = Mapping[str, ShardSet]


@dataclass(frozen=True)
class TrainingData:
    labeled: Samples
    unlabeled: Samples
    validation: Samples
    excluded_count: int
    """Training samples excluded because their group is held out in another set."""
    crop: CropSpec
    """The framing that all samples are converted to."""

    @property
    def sets(self) -> list[ShardSet]:
        return [*self.labeled.sets, *self.unlabeled.sets]

    def get_fingerprints(self) -> dict[str, list[str]]:
        return {
            f"data.{name}": [shards.manifest.fingerprint for shards in samples.sets]
            for name, samples in (("labeled", self.labeled), ("unlabeled", self.unlabeled))
        }

    def get_seen_groups(self) -> SeenGroups:
        labeled = SeenGroups.from_labeled(self.labeled.get_identities(), self.validation.get_identities())
        return labeled | SeenGroups(self.unlabeled.get_identities(), NO_GROUPS, NO_GROUPS)


def open_sets(locations: Iterable[str]) -> dict[str, ShardSet]:
    return {shards.manifest.fingerprint: shards for shards in map(ShardSet, locations)}


def select_data(
    settings: DataConfig,
    needs_unlabeled: bool,
    seed: int = 0,
    max_validation_samples: int | None = None,
    inherited_groups: np.ndarray = NO_GROUPS,
    inherited_crop: CropSpec | None = None,
) -> TrainingData:
    """Select the labeled, unlabeled and validation samples.

    `inherited_groups` and `inherited_crop` are the groups and framing that the initial weights were trained on.
    """
    if not settings.labeled:
        raise UserError("no training data; add data.labeled=SHARDS, a directory that `shard` wrote")
    labeled_sets = open_sets(settings.labeled)
    if settings.folds:
        labeled_sets = {
            fingerprint: apply_fold(shards, settings.fold, settings.folds)
            for fingerprint, shards in labeled_sets.items()
        }
    # Opened even for a method that does not use them, so that every method gets the same labeled faces.
    pool_sets = open_sets(settings.unlabeled)
    sets = pool_sets | labeled_sets
    unlabeled_sets = (
        {fingerprint: sets[fingerprint] for fingerprint in pool_sets} if needs_unlabeled and pool_sets else labeled_sets
    )
    unlabeled_domains = settings.unlabeled_domains or ([] if pool_sets else settings.labeled_domains)
    check_domains(labeled_sets.values(), settings.labeled_domains, "correct data.labeled_domains")
    check_domains((pool_sets or labeled_sets).values(), unlabeled_domains, "correct data.unlabeled_domains")

    trainable_masks = {
        fingerprint: is_in_split(shards, "train")
        & ~shards.shares_group(_get_other_sets_identities(sets, fingerprint, "val", "test"))
        for fingerprint, shards in sets.items()
    }
    labeled, validation = [], []
    for fingerprint, shards in labeled_sets.items():
        is_selected = has_label(shards) & is_in_domains(shards, settings.labeled_domains)
        is_trained_on = is_selected & ((shards.samples["label"] == REAL) | (settings.forgeries < 1))
        labeled.append(
            (
                shards,
                _subsample_labeled_rows(
                    shards, np.flatnonzero(trainable_masks[fingerprint] & is_trained_on), settings, seed
                ),
            )
        )
        is_excluded = shards.shares_group(
            np.concatenate([inherited_groups, _get_other_sets_identities(sets, fingerprint, "test")])
        )
        is_excluded |= np.isin(shards.samples["group"], shards.samples["group"][is_in_split(shards, "test")])
        validation.append((shards, np.flatnonzero(is_in_split(shards, "val") & is_selected & ~is_excluded)))
    unlabeled = [
        (
            shards,
            _select_pool_rows(
                shards, trainable_masks[fingerprint] & is_in_domains(shards, unlabeled_domains), labeled, settings, seed
            ),
        )
        if needs_unlabeled
        else (shards, np.empty(0, int))
        for fingerprint, shards in unlabeled_sets.items()
    ]
    crop = inherited_crop if settings.keep_framing and inherited_crop else compute_training_crop(settings)
    # Storage order is shuffled, so the first rows are an unbiased sample.
    data = TrainingData(
        labeled=apply_framing(
            Samples.from_sets([(shards, rows[: settings.labeled_samples]) for shards, rows in labeled]), crop
        ),
        unlabeled=apply_framing(
            Samples.from_sets([(shards, rows[: settings.unlabeled_samples]) for shards, rows in unlabeled]),
            crop,
            MAX_SHIFT_FRACTION if settings.keep_framing else MAX_MISSING_FRACTION,
        ),
        validation=apply_framing(Samples.from_sets(validation), crop)[:max_validation_samples],
        excluded_count=sum(
            int(is_in_split(shards, "train").sum() - trainable_masks[fingerprint].sum())
            for fingerprint, shards in sets.items()
        ),
        crop=crop,
    )
    _check_training_data(data, settings, needs_unlabeled)
    return data


def compute_training_crop(settings: DataConfig) -> CropSpec:
    locations = [*settings.labeled, *([] if settings.keep_framing else settings.unlabeled), *settings.framed_like]
    return compute_common_crop(open_sets(locations).values())


def _select_pool_rows(
    shards: ShardSet,
    is_selected: np.ndarray,
    labeled: list[tuple[ShardSet, np.ndarray]],
    settings: DataConfig,
    seed: int,
) -> np.ndarray:
    if settings.unlabeled_apart:
        is_selected = is_selected & ~shards.shares_group(
            np.concatenate([labeled_shards.identities(rows) for labeled_shards, rows in labeled])
        )
    rows = np.flatnonzero(is_selected)
    return rows[select_fake_share(shards.samples["video"][rows], shards.samples["label"][rows], settings, seed)]


def select_fake_share(videos: np.ndarray, labels: np.ndarray, settings: DataConfig, seed: int) -> np.ndarray:
    """Return the mask of the samples that remain under `settings.unlabeled_fake_share`."""
    if settings.unlabeled_fake_share is None:
        return np.ones(len(videos), bool)
    if (labels == UNLABELED).any():
        raise UserError(
            f"data.unlabeled_fake_share={settings.unlabeled_fake_share} needs labels, but the pool has "
            "unlabeled samples; unset it (it is meant for controlled studies)"
        )
    return subsample_to_fake_fraction(videos, labels, settings.unlabeled_fake_share, [seed, settings.fold])


def _get_other_sets_identities(sets: SetsByFingerprint, fingerprint: str, *splits: str) -> np.ndarray:
    """Return the group identities in `splits` of all sets except `fingerprint`.

    The splits within one set are already disjoint, or were deliberately left as published.
    """
    other_sets = (shards for other_key, shards in sets.items() if other_key != fingerprint)
    return np.concatenate([NO_GROUPS, *(shards.identities(is_in_split(shards, *splits)) for shards in other_sets)])


def _subsample_labeled_rows(shards: ShardSet, rows: np.ndarray, settings: DataConfig, seed: int) -> np.ndarray:
    if not len(rows) or (settings.labeled_fraction == 1 and not settings.labeled_groups):
        return rows
    groups, labels = shards.samples["group"][rows], shards.samples["label"][rows]
    group_count = settings.labeled_groups or math.ceil(round(settings.labeled_fraction * len(np.unique(groups)), 6))
    return rows[sample_groups(groups, labels, group_count, [seed, settings.fold])]


def _check_training_data(data: TrainingData, settings: DataConfig, needs_unlabeled: bool) -> None:
    exclusion_note = (
        f" ({data.excluded_count} samples are excluded because another set holds out their groups)"
        if data.excluded_count
        else ""
    )
    labels = data.labeled.get_column("label")
    required_labels = (REAL,) if settings.forgeries else (REAL, FAKE)
    missing_labels = [LABEL_NAMES[label] for label in required_labels if not (labels == label).any()]
    if missing_labels:
        is_subsampled = settings.labeled_groups or settings.labeled_samples or settings.labeled_fraction < 1
        raise UserError(
            f"the train split of {', '.join(settings.labeled)} has no {' or '.join(missing_labels)} faces"
            f"{exclusion_note}; training needs both classes: "
            + ("keep more of the labels" if is_subsampled else "shard a directory that contains real/ and fake/")
            + (", or synthesize fakes with data.forgeries=1" if missing_labels == ["fake"] else "")
        )
    if needs_unlabeled and not len(data.unlabeled):
        raise UserError(
            f"the train split of {', '.join(settings.unlabeled)} is empty{exclusion_note}; "
            + ("lower data.labeled_fraction" if settings.unlabeled_apart else "shard other videos, with --split train")
        )
