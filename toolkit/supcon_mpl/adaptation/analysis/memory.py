"""The classes that a model remembers, with their margins: the measure of what an update would make it forget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from supcon_mpl.models.statistics import ClassSample

MAX_AUC_DROP = 0.015
"""How far below its highest AUC so far an update may leave any generator."""
NEGLIGIBLE_AUC_DROP = 0.001
"""What an update may cost a generator that has reached that limit, which would otherwise block every later pool."""


def compute_weighted_auc(scores: np.ndarray, fake_weights: np.ndarray) -> float:
    """Return the AUC when each score counts `fake_weights` as a fake and the rest as real. Ties count half."""
    levels = np.unique(scores, return_inverse=True)[1]
    fakes, reals = np.bincount(levels, fake_weights), np.bincount(levels, 1 - fake_weights)
    return float(fakes @ (reals.cumsum() - reals / 2) / (fakes.sum() * reals.sum() or 1))


@dataclass(frozen=True)
class RememberedClass:
    sample: ClassSample
    """With whitened features."""
    margins: np.ndarray
    """Those of the plain view's rows, under the head before this pool."""


MarginFunction = Callable[[RememberedClass], np.ndarray]


def compute_generator_aucs(classes: Sequence[RememberedClass], get_margins: MarginFunction) -> dict[int, float]:
    """Return the AUC of each class of fakes against the real videos of its source, by its index in `classes`."""
    real_margins = {
        entry.sample.info.pool_number: get_margins(entry)
        for entry in classes
        if not entry.sample.info.is_fake and not entry.sample.info.is_reference
    }
    aucs = {}
    for index, entry in enumerate(classes):
        if entry.sample.info.is_fake and entry.sample.info.pool_number in real_margins:
            reals, fakes = real_margins[entry.sample.info.pool_number], get_margins(entry)
            aucs[index] = compute_weighted_auc(np.r_[reals, fakes], np.repeat([0.0, 1.0], [len(reals), len(fakes)]))
    return aucs
