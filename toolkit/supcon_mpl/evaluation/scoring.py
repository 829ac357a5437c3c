"""Distributed computation of a detector's margins and features."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.transforms.augment import create_plain_view
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.models.detector import Detector
from supcon_mpl.probing.feature_cache import EXACT_VIEW, FeatureCache

PIXELS_PER_BATCH = 128 * 64 * 64


def _iterate_image_batches(
    samples: Samples, loader: FaceLoader, distributed: DistributedContext, advance_progress: Callable[[int], object]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield batches of this rank's slice of `samples`, each with its position in that slice."""
    offset, batch_size = 0, max(8, PIXELS_PER_BATCH // loader.image_size**2)
    batches = loader.iter_sequential_batches(samples[distributed.get_rank_slice(len(samples))], batch_size)
    for faces in distributed.iterate_until_stopped(batches, len(samples), batch_size):
        yield slice(offset, offset + len(faces)), create_plain_view(faces, loader.image_size)
        offset += len(faces)
        advance_progress(len(faces))


@torch.no_grad()
def compute_margins_and_features(
    detector: Detector,
    samples: Samples,
    loader: FaceLoader,
    distributed: DistributedContext,
    embedding_count: int = 0,
    advance_progress: Callable[[int], object] = lambda _: None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the margins (fake logit minus real logit, from float32) and the first `embedding_count` features.

    Each sample is scored once, by one rank. Every rank must call this.
    """
    rank_slice = distributed.get_rank_slice(len(samples))
    local_samples = samples[rank_slice]
    margins = torch.empty(len(local_samples), device=distributed.device)
    embeddings = torch.empty(
        min(len(local_samples), max(0, embedding_count - rank_slice.start)), detector.classifier.width
    )
    for batch_slice, images in _iterate_image_batches(samples, loader, distributed, advance_progress):
        features = detector.encoder(images)
        margins[batch_slice] = detector.classifier(features).diff()[:, 0]
        embeddings[batch_slice] = features[: len(embeddings[batch_slice])]
    by_rank = distributed.all_gather_object((margins.double().cpu().numpy(), embeddings.half().numpy()))
    return np.concatenate([array for array, _ in by_rank]), np.concatenate([array for _, array in by_rank])


@torch.no_grad()
def compute_margins_from_cache(
    head: Detector, samples: Samples, cache: FeatureCache, embedding_count: int = 0, view: int = EXACT_VIEW
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same as `compute_margins_and_features`, by applying `head` to the raw features in `cache`."""
    margins, embeddings = (
        np.empty(len(samples)),
        np.empty((min(len(samples), embedding_count), cache.width), np.float16),
    )
    for indices, raw_features in cache.iterate_chunks(samples, view):
        features = head.encoder(raw_features.to(head.device))
        margins[indices] = head.classifier(features).diff()[:, 0].cpu().numpy()
        embeddings[indices[indices < embedding_count]] = features.cpu().numpy()[indices < embedding_count]
    return margins, embeddings


def compute_adapted_scores(
    adapter: OstAdapter,
    scores: np.ndarray,
    samples: Samples,
    loader: FaceLoader,
    distributed: DistributedContext,
    advance_progress: Callable[[int], object],
) -> np.ndarray:
    """Return a copy of `scores` with OST scores for the faces that have landmarks. Every rank must call this."""
    rank_slice = distributed.get_rank_slice(len(samples))
    local_samples, local_scores = samples[rank_slice], scores[rank_slice].copy()
    for batch_slice, images in _iterate_image_batches(samples, loader, distributed, advance_progress):
        adapter.adapt_scores(
            local_scores[batch_slice],
            images,
            local_samples[batch_slice].get_landmarks(),
            local_samples[batch_slice].get_column("crc32").tolist(),
        )
    return np.concatenate(distributed.all_gather_object(local_scores))
