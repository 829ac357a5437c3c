"""Endless batches of cached features, which replace batches of images."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from faceshards.shardset import UNLABELED
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.data.loading.batch_sampler import BalancedBatchSampler
from supcon_mpl.data.loading.loader import copy_to_device
from supcon_mpl.probing.feature_cache import PLAIN_VIEW


def iterate_feature_batches(
    features: Tensor,
    sampler: BalancedBatchSampler,
    rank_slice: slice,
    views: Views,
    seed: Sequence[int],
    start_step: int,
) -> Iterator[Batch]:
    """Yield `rank_slice` of each batch from `start_step` on. `features` is [faces, views, width], on the device."""
    to_device = partial(copy_to_device, device=features.device)
    view_count, empty = features.shape[1], features.new_empty(0)
    labels = to_device((sampler.kinds if sampler.labeled else np.full_like(sampler.kinds, UNLABELED))[rank_slice])
    for step, batch in enumerate(sampler.iter_batches(start_step), start_step):
        random_values = np.random.default_rng([*seed, step]).random((len(batch), 2), np.float32)
        random_values = random_values[sampler.view_source_indices][rank_slice]
        first_view = (random_values[:, 1:] * np.float64(view_count)).astype(int)
        sample_indices, view_indices = (
            to_device(batch[rank_slice]),
            to_device((first_view + np.arange(views.augmented)) % view_count),
        )
        plain = features[sample_indices, PLAIN_VIEW]
        landmarks = torch.full((len(sample_indices), 5, 2), torch.nan, device=features.device)
        augmented = features[sample_indices[:, None], view_indices] if views.augmented else empty
        yield Batch(plain, augmented, labels, to_device(random_values[:, 0]), landmarks, plain, sample_indices)
