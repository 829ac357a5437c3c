"""Find the mixture of known real videos, plain and degraded, whose mean is closest to a target."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from supcon_mpl.adaptation.analysis.video_features import WeightedFeatures
from supcon_mpl.models.statistics import ClassSample

SUM_CONSTRAINT_WEIGHT = 1e3


def match_real_videos(classes: Sequence[ClassSample], target: Tensor) -> WeightedFeatures:
    """Return the rows of `classes`, with one weight for each class and view, so that their mean is near `target`."""
    starts = np.cumsum([0, *(len(sample.features) for sample in classes)])
    components = [
        (rows, start + np.arange(len(rows)) // sample.info.videos_per_group, sample.folds.numpy())
        for sample, start in zip(classes, starts, strict=False)
        for rows in sample.features.unbind(1)
    ]
    differences = torch.stack([rows.mean(0) - target for rows, _, _ in components]).numpy()
    system = np.c_[differences, np.full(len(components), SUM_CONSTRAINT_WEIGHT)].T
    mixture_weights, _ = nnls(system, np.r_[np.zeros(len(target)), SUM_CONSTRAINT_WEIGHT])
    selected_indices = np.flatnonzero(mixture_weights)
    features, groups, folds = zip(*(components[index] for index in selected_indices), strict=True)
    row_counts = np.array(list(map(len, features)))
    weights = (mixture_weights[selected_indices] / row_counts).repeat(row_counts)
    return WeightedFeatures(
        torch.cat(features), weights / weights.mean(), np.concatenate(groups), np.concatenate(folds)
    )
