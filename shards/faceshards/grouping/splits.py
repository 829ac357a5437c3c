"""Assignment of one split to each group."""

from collections.abc import Iterable
from itertools import product

import numpy as np

from faceshards.hashing import hash_text
from faceshards.store.manifest import SPLITS

TRAIN, VAL, TEST = range(3)
PRECEDENCE = (TRAIN, TEST, VAL)  # the fill order when there are too few groups for all three
CLASS_COUNT = 3  # real, fake, unlabeled
DROPPED = -1
SPLIT_FRACTIONS = np.array([0.70, 0.10, 0.20])
MIN_FILL_RATIO = 0.7  # of a split's target size; hashing falls below this only in small sets
SPLIT_BOUNDARIES = np.r_[0, SPLIT_FRACTIONS.cumsum()]


def encode_split_mask(names: Iterable[str]) -> int:
    return sum(1 << SPLITS.index(name) for name in names)


def assign_splits(
    group: np.ndarray,
    split_masks: np.ndarray,
    label: np.ndarray,
    domain: np.ndarray,
    anchors: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return a split index, or `DROPPED`, for each input.

    `split_masks` contains the `encode_split_mask` of each input, and `anchors` one hash per group. The split of a
    group depends only on its anchor and `seed`, so it is the same in every shard set, unless a small set must move
    the group so that each split has every class and domain. If members are restricted to different splits, the later
    split takes precedence, so that a test list remains complete, and members not allowed in it are dropped.
    """
    group_masks = np.full(len(anchors), encode_split_mask(SPLITS))
    np.bitwise_and.at(group_masks, group, split_masks)
    last_split_mask = np.zeros(len(anchors), int)
    np.maximum.at(last_split_mask, group, split_masks & -split_masks)
    group_masks = np.where(group_masks == 0, last_split_mask, group_masks)

    position = np.array([hash_text(f"{seed} {anchor}") / 2**64 for anchor in anchors.tolist()])
    hashed_split = np.searchsorted(SPLIT_BOUNDARIES[1:-1], position, side="right")
    first_allowed_split = np.log2(group_masks & -group_masks).astype(int)
    split = np.where(group_masks >> hashed_split & 1, hashed_split, first_allowed_split)

    is_retained = split_masks & group_masks[group] != 0
    # A stratum is a class or a domain. The classes are numbered first, and are therefore balanced first.
    strata = np.r_[np.c_[group, label % CLASS_COUNT][is_retained], np.c_[group, CLASS_COUNT + domain][is_retained]]
    _rebalance_splits(split, group_masks, position, *np.unique(strata, axis=0).T)
    return np.where(is_retained, split[group], DROPPED)


def _rebalance_splits(
    split: np.ndarray, group_masks: np.ndarray, position: np.ndarray, group: np.ndarray, stratum: np.ndarray
) -> None:
    """Move the groups nearest to a split boundary, in place, until each split has enough of each stratum."""
    counts = np.zeros((stratum.max() + 1, len(SPLITS)), int)
    np.add.at(counts, (stratum, split[group]), 1)
    min_counts = np.maximum(1, (counts.sum(axis=1, keepdims=True) * SPLIT_FRACTIONS * MIN_FILL_RATIO).round())
    for stratum_index, target in product(range(len(counts)), PRECEDENCE):
        if counts[stratum_index, target] >= min_counts[stratum_index, target]:
            continue
        members = group[stratum == stratum_index]
        members = members[(split[members] != target) & (group_masks[members] >> target & 1 == 1)]
        for member in members[np.argsort(abs(position[members] - SPLIT_BOUNDARIES[target : target + 2].mean()))]:
            strata, origin = stratum[slice(*np.searchsorted(group, [member, member + 1]))], split[member]
            # A move must not unbalance earlier strata, or earlier splits of this stratum.
            protected_strata = strata[strata < stratum_index + (PRECEDENCE.index(origin) < PRECEDENCE.index(target))]
            # If the target split is empty, the origin split may shrink to one group.
            if (
                counts[protected_strata, origin]
                > (min_counts[protected_strata, origin] if counts[stratum_index, target] else 1)
            ).all():
                counts[strata, origin] -= 1
                counts[strata, target] += 1
                split[member] = target
                if counts[stratum_index, target] >= min_counts[stratum_index, target]:
                    break
