"""Subsets of a shard set: by split, fold, domain or fraction of the groups."""

from collections.abc import Iterable, Sequence
from copy import copy
from fnmatch import fnmatchcase

import numpy as np

from faceshards.shardset import SPLITS, UNLABELED, ShardSet
from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.common.errors import UserError


def is_in_split(shards: ShardSet, *splits: str) -> np.ndarray:
    return np.isin(shards.samples["split"], [SPLITS.index(split) for split in splits])


def has_label(shards: ShardSet) -> np.ndarray:
    return shards.samples["label"] != UNLABELED


def match_domains(domains: Iterable[str], domain_patterns: Sequence[str]) -> np.ndarray:
    """Return a mask of the `domains` that match a pattern, ignoring case. `*` is a wildcard; no patterns match all."""
    patterns = [pattern.casefold().replace("[", "[[]") for pattern in domain_patterns or ["*"]]
    return np.array([any(fnmatchcase(name.casefold(), pattern) for pattern in patterns) for name in domains], bool)


def is_in_domains(shards: ShardSet, domain_patterns: Sequence[str]) -> np.ndarray:
    """Return a sample mask that excludes only the fakes whose domain matches none of `domain_patterns`."""
    return (shards.samples["label"] != FAKE) | match_domains(shards.manifest.domains, domain_patterns)[
        shards.samples["domain"]
    ]


def check_domains(sets: Iterable[ShardSet], domain_patterns: Sequence[str], remedy: str) -> None:
    available_domains = sorted({name for shards in sets for name in shards.manifest.domains} - {"real", "unlabeled"})
    for pattern in domain_patterns:
        if not match_domains(available_domains, [pattern]).any():
            raise UserError(
                f"these shards have no domain '{pattern}', only {', '.join(available_domains) or 'real'}; {remedy}"
            )


def shuffle_groups(groups: np.ndarray, labels: np.ndarray, seed: Sequence[int]) -> list[np.ndarray]:
    """Return the unique groups in random order, in one array per kind: real and fake, fake only, real only."""
    unique_groups = np.random.default_rng(seed).permutation(np.unique(groups))
    kinds = np.isin(unique_groups, groups[labels == REAL]) + 2 * np.isin(unique_groups, groups[labels == FAKE])
    return [unique_groups[kinds == kind] for kind in np.unique(kinds)[::-1]]


def sample_groups(groups: np.ndarray, labels: np.ndarray, group_count: int, seed: Sequence[int]) -> np.ndarray:
    """Return a sample mask of `group_count` random groups, stratified by the kinds of `shuffle_groups`."""
    groups_by_kind = shuffle_groups(groups, labels, seed)
    relative_positions = np.concatenate(
        [(np.arange(len(kind_groups)) + 0.5) / len(kind_groups) for kind_groups in groups_by_kind]
    )
    order = np.concatenate(groups_by_kind)[np.argsort(relative_positions, kind="stable")]
    # The first group with each class goes first, so that a rare class is not lost.
    first_groups = [order[np.isin(order, groups[labels == label])][:1] for label in (REAL, FAKE)]
    return np.isin(groups, list(dict.fromkeys(np.concatenate([*first_groups, order]).tolist()))[:group_count])


def subsample_to_fake_fraction(
    videos: np.ndarray, labels: np.ndarray, fake_fraction: float, seed: Sequence[int]
) -> np.ndarray:
    """Return a sample mask of the largest random subset of `videos` in which `fake_fraction` are fake."""
    rng = np.random.default_rng(seed)
    real_videos, fake_videos = (rng.permutation(np.unique(videos[labels == label])) for label in (REAL, FAKE))
    video_count = min(
        len(real_videos) / (1 - fake_fraction), len(fake_videos) / fake_fraction if fake_fraction else np.inf
    )
    return np.isin(
        videos,
        np.r_[
            real_videos[: round(video_count * (1 - fake_fraction))], fake_videos[: round(video_count * fake_fraction)]
        ],
    )


def apply_fold(shards: ShardSet, fold: int, fold_count: int) -> ShardSet:
    """Reassign the train and test groups for `fold`. The val split is unchanged, so tuning sees no test group."""
    is_train_or_test = is_in_split(shards, "train", "test")
    groups = shards.samples["group"]
    if len(np.unique(groups[is_train_or_test])) < fold_count:
        raise UserError(f"{shards.location} has fewer than {fold_count} groups to train and test on; use fewer folds")
    test_groups = np.concatenate(
        shuffle_groups(groups[is_train_or_test], shards.samples["label"][is_train_or_test], [0])
    )[fold::fold_count]
    folded = copy(shards)
    folded.samples = shards.samples.copy()
    splits = np.where(np.isin(groups[is_train_or_test], test_groups), SPLITS.index("test"), SPLITS.index("train"))
    folded.samples["split"][is_train_or_test] = splits
    return folded
