"""A model's exposure to a generator in training: labeled, only in the unlabeled pool, or unseen."""

from collections.abc import Iterable

from faceshards.store.manifest import FAKE, LABEL_NAMES
from supcon_mpl.models.store import ModelSettings

LABELED, UNLABELED_POOL, UNSEEN, NOT_LABELED, MIXED = "labels", "pool", "never", "not_with_labels", "mixed"
POSSIBLY_LABELED = "possibly_labels"
EXPOSURE_NAMES = {
    POSSIBLY_LABELED: "possibly labeled",
    LABELED: "labeled",
    UNLABELED_POOL: "unlabeled",
    UNSEEN: "unseen",
    NOT_LABELED: "unlabeled or unseen",
    MIXED: "partly labeled",
}
UNCERTAIN_EXPOSURE_NOTE = (
    'A generator marked "unlabeled or unseen" may have been in the unlabeled pool: some faces had no generator name, '
    "or the model does not record its pool."
)
UNNAMED_GENERATOR = LABEL_NAMES[FAKE]


def get_exposure(settings: ModelSettings, domain: str, fingerprint: str) -> str:
    """Return the model's exposure to the generator `domain` of the shard set with `fingerprint`.

    Unnamed fakes match only within one set, since those of two sets may come from different generators.
    """
    is_named, name = domain != UNNAMED_GENERATOR, domain.casefold()
    if (is_named or fingerprint in settings.labeled_shards) and name in map(str.casefold, settings.domains):
        return LABELED
    pools = [
        dataset
        for dataset in settings.data
        if dataset.role == "pool" and (is_named or dataset.fingerprint == fingerprint)
    ]
    labeled_pools = [pool for pool in settings.data if pool.adaptation and pool.adaptation.labeled_fakes]
    if any(name in map(str.casefold, pool.domains) for pool in pools if pool in labeled_pools):
        return MIXED
    if any(pool.unlabeled_faces or UNNAMED_GENERATOR in pool.domains for pool in labeled_pools):
        return POSSIBLY_LABELED
    if any(name in map(str.casefold, pool.domains) for pool in pools):
        return UNLABELED_POOL
    has_unnamed_generators = any(
        dataset.unlabeled_faces or UNNAMED_GENERATOR in dataset.domains for dataset in settings.data
    )
    return UNSEEN if is_named and settings.data_is_complete and not has_unnamed_generators else NOT_LABELED


def combine_exposures(exposures: Iterable[str]) -> str:
    """Return the exposure of several generators taken together."""
    distinct_exposures = set(exposures)
    if len(distinct_exposures) == 1:
        return distinct_exposures.pop()
    if distinct_exposures & {LABELED, MIXED}:
        return MIXED
    return POSSIBLY_LABELED if POSSIBLY_LABELED in distinct_exposures else NOT_LABELED
