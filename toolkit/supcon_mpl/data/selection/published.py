"""The only leak that evaluation tolerates: groups that a set's published split lists put in two splits."""

from collections.abc import Collection, Iterable

import numpy as np

from faceshards.shardset import ShardSet
from supcon_mpl.models.store import ModelSettings, StoredModel


def find_published_leaks(sets: Iterable[ShardSet], ancestors: Collection[StoredModel]) -> dict[str, list[int]]:
    """Return, by fingerprint of each `as_published` set, the groups that a run sees only through its split lists."""
    leaks = {}
    for shards in sets:
        if shards.manifest.as_published:
            groups = _find_cross_split_groups(shards)
            for model in ancestors:
                is_seen = shards.shares_group(np.concatenate([model.seen_groups.trained, model.seen_groups.validated]))
                groups = np.setdiff1d(
                    groups, shards.samples["group"][is_seen & ~is_published_leak(model.settings, shards)]
                )
            leaks[shards.manifest.fingerprint] = groups.tolist()
    return leaks


def is_published_leak(settings: ModelSettings, shards: ShardSet) -> np.ndarray:
    """Return a mask of the samples whose group the model saw only because of the published split lists."""
    fingerprint = shards.manifest.fingerprint
    if settings.published_leaks is not None:
        return np.isin(shards.samples["group"], settings.published_leaks.get(fingerprint, []))
    is_training_set = shards.manifest.as_published and fingerprint in settings.shards
    return np.isin(shards.samples["group"], _find_cross_split_groups(shards) if is_training_set else [])


def _find_cross_split_groups(shards: ShardSet) -> np.ndarray:
    groups, split_counts = np.unique(np.unique(shards.samples[["group", "split"]])["group"], return_counts=True)
    return groups[split_counts > 1]
