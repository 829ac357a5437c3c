"""An infinite iterator over training batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, tee
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from faceshards.shardset import UNLABELED
from faceshards.store.manifest import REAL
from supcon_mpl.config import schema as settings
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.data.loading.batch_sampler import FORGED, BalancedBatchSampler
from supcon_mpl.data.loading.loader import FaceLoader, copy_to_device
from supcon_mpl.data.loading.readers import JpegReader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.transforms import augment, blending, degrade
from supcon_mpl.data.transforms.registry import choose_augmentation

CPU_CHUNK_PIXELS = 32 * 64 * 64
"""Source pixels per chunk: about as many as stay in the CPU cache between two operations."""
FacesWithLandmarks = tuple[Tensor, Tensor]


class GraphCapturer(Protocol):
    on_gpu: bool

    def capture_graph(self, function: Callable[..., Any]) -> Callable[..., Any]: ...


class BatchIterator:
    """This rank's `rank_slice` of each global batch, with its forgeries and views."""

    def __init__(
        self,
        samples: Samples,
        labeled: bool,
        global_batch_size: int,
        rank_slice: slice,
        views: Views,
        data_settings: settings.DataConfig,
        loader: FaceLoader,
        reader: JpegReader,
        seed: Sequence[int],
        graph_capturer: GraphCapturer,
    ) -> None:
        self._samples, self._rank_slice, self._views, self._data_settings = samples, rank_slice, views, data_settings
        self._loader, self._reader, self._copy_to_device = loader, reader, partial(copy_to_device, device=loader.device)
        self._seed = (*seed, int(labeled))
        self._augmentation, self._forgery = choose_augmentation(data_settings), blending.choose_forgery(data_settings)
        self._on_gpu = graph_capturer.on_gpu
        self._create_views = (
            graph_capturer.capture_graph(self._compute_views) if self._on_gpu else self._compute_views_in_chunks
        )
        self._forge = graph_capturer.capture_graph(self._create_forgeries)
        self._sampler = BalancedBatchSampler(
            samples, labeled, global_batch_size, self._seed, data_settings.forgeries, data_settings.paired
        )
        self._kinds = self._sampler.kinds
        local_kinds = self._kinds[rank_slice]
        self._real_count = int((local_kinds == REAL).sum())
        self._interleave_indices = local_kinds.argsort(kind="stable").argsort()
        self._labels = self._copy_to_device(
            (local_kinds != REAL).astype(int) if labeled else np.full_like(local_kinds, UNLABELED)
        )
        self._original_indices = self._copy_to_device(
            (np.cumsum(local_kinds == REAL)[local_kinds == FORGED] - 1).clip(0)
        )

    def iter_indices(self, start_step: int) -> Iterator[np.ndarray]:
        """Yield, for each step, the indices into `samples` of this rank's stored faces.

        If this rank synthesizes forgeries, the real faces come first.
        """
        local_kinds = self._kinds[self._rank_slice]
        order = (
            local_kinds.argsort(kind="stable")[: (local_kinds != FORGED).sum()]
            if FORGED in local_kinds
            else slice(None)
        )
        return (batch[self._rank_slice][order] for batch in self._sampler.iter_batches(start_step))

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        index_batches, prefetch_batches = tee(self.iter_indices(start_step))
        for step, sample_indices, faces in zip(
            count(start_step), index_batches, self._loader.iter_batches(self._reader, self._samples, prefetch_batches)
        ):
            landmarks = self._copy_to_device(
                blending.fill_missing_landmarks(self._samples[sample_indices].get_landmarks())
            )
            # Sampled for the global batch, so that an image's views do not depend on the world size.
            rng = np.random.default_rng([*self._seed, len(self._sampler.indices_by_kind), step])
            chance, *view_random_values = self._sample_view_random_values(rng)
            if len(self._original_indices):
                random_values = rng.random((len(self._kinds), 1 + self._forgery.draws), np.float32)
                local_random_values = self._copy_to_device(
                    random_values[self._rank_slice][self._kinds[self._rank_slice] == FORGED]
                )
                forged, forged_landmarks = self._forge(
                    faces[: self._real_count],
                    landmarks[: self._real_count],
                    self._original_indices,
                    local_random_values,
                )
                order = self._copy_to_device(self._interleave_indices)
                faces, landmarks = torch.cat([faces, forged])[order], torch.cat([landmarks, forged_landmarks])[order]
            plain, views, weak = self._create_views(faces, *view_random_values)
            yield Batch(plain, views, self._labels, chance, landmarks, weak, self._copy_to_device(sample_indices))

    def _sample_view_random_values(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        batch_size, view_count, values_per_view = len(self._kinds), self._views.augmented, self._augmentation.draws
        random_arrays = [
            rng.random((batch_size, 1), np.float32),
            self._augmentation.restrict_random_values(
                rng.random((batch_size, view_count, values_per_view), np.float32)
            ).reshape(batch_size, view_count * values_per_view),
            rng.random((batch_size, degrade.RANDOM_VALUE_COUNT), np.float32),
            rng.random((batch_size, augment.WEAK_RANDOM_VALUE_COUNT), np.float32),
        ]
        local_random_values = self._copy_to_device(
            np.hstack(random_arrays)[self._sampler.view_source_indices][self._rank_slice]
        )
        chance, augment_values, degrade_values, weak_values = local_random_values.split(
            [array.shape[1] for array in random_arrays], 1
        )
        return chance[:, 0], augment_values.unflatten(1, (view_count, values_per_view)), degrade_values, weak_values

    def _create_forgeries(
        self, reals: Tensor, landmarks: Tensor, original_indices: Tensor, random_values: Tensor
    ) -> FacesWithLandmarks:
        donor_indices = torch.where(
            random_values[:, 0] < self._data_settings.self_blend, original_indices, (original_indices + 1) % len(reals)
        )
        original_landmarks = landmarks[original_indices]
        return self._forgery.forge(
            reals[original_indices],
            original_landmarks,
            reals[donor_indices],
            landmarks[donor_indices],
            random_values[:, 1:],
        ), original_landmarks

    def _compute_views(
        self, faces: Tensor, augment_values: Tensor, degrade_values: Tensor, weak_values: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the plain, augmented and weak views. A view that was not requested is an empty tensor."""
        requested, image_size, empty = self._views, self._loader.image_size, augment_values.new_empty(0)
        plain = augment.create_plain_view(faces, image_size) if requested.plain else empty
        weak = augment.create_weak_view(faces, weak_values, image_size) if requested.weak else empty
        if not requested.augmented:
            return plain, empty, weak
        faces = degrade.apply_random_degradations(faces, degrade_values, self._data_settings.degrade)
        return (
            plain,
            self._augmentation.create_views(faces, augment_values, image_size, fixed_shapes=self._on_gpu),
            weak,
        )

    def _compute_views_in_chunks(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute one chunk per core. The operations are so small that intra-op threads would mostly synchronize."""
        chunk_size = max(1, CPU_CHUNK_PIXELS // self._loader.image_size**2)
        chunks = list(
            self._loader.compute_executor.map(self._compute_views, *(tensor.split(chunk_size) for tensor in inputs))
        )
        return tuple(self._loader.compute_executor.map(torch.cat, zip(*chunks, strict=True)))
