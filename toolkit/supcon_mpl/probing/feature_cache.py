"""The features of a few fixed views of each face. All ranks compute them, and rank 0 stores them."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.common.console import create_progress_bar, print_warning
from supcon_mpl.common.errors import StoppedBySignal, UserError
from supcon_mpl.common.signals import is_stop_requested
from supcon_mpl.config.schema import DataConfig, Precision
from supcon_mpl.data.loading.loader import FaceLoader, copy_to_device
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.transforms import augment, degrade
from supcon_mpl.data.transforms.registry import choose_augmentation
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.distributed.hardware import DTYPES
from supcon_mpl.engine.backend import prepare_for_inference
from supcon_mpl.engine.frozen_layers import cast_frozen_layers
from supcon_mpl.engine.kernels.attention import use_plain_attention
from supcon_mpl.models.detector import Detector, ModelSpec
from supcon_mpl.probing.feature_store import FeatureStore

FORMAT_VERSION = 1
"""Part of every key. Increment it whenever the same settings would produce different features."""
EXACT_VIEW, PLAIN_VIEW = -1, 0
"""View indices. `EXACT_VIEW` is the input of scoring, in float32. Views from 1 on are augmented."""
SAMPLES_PER_CHUNK = 1024
BYTES_PER_FEATURE = 4
MAX_FREE_SPACE_FRACTION = 0.8
PIXELS_PER_BATCH = {"cpu": 64 * 64 * 64, "cuda": 1024 * 64 * 64}


class FeatureCache:
    """A read-through cache of backbone features. Every rank must call each method."""

    def __init__(
        self,
        detector: Detector,
        model_spec: ModelSpec,
        store: FeatureStore,
        distributed: DistributedContext,
        data: DataConfig,
        precision: Precision = "fp32",
    ) -> None:
        """Wrap `detector`, whose backbone must not change while the cache is in use."""
        self.detector, self.width = detector, detector.classifier.width
        self._model_spec, self._store, self._distributed = model_spec, store, distributed
        self._data, self._precision = data, precision
        self._augmentation = choose_augmentation(data)

    def check_fits_in_memory(self, samples: Samples) -> None:
        """Raise if `load_all_views` would exceed `data.cache_gb`. Call this before any feature is computed."""
        size_gb = len(samples) * self._data.views * self.width * BYTES_PER_FEATURE / 2**30
        if size_gb > self._data.cache_gb:
            raise UserError(
                f"optimizer steps on the features of {len(samples):,} faces take {size_gb:.2g} GB, "
                f"more than data.cache_gb={self._data.cache_gb:g}; "
                "raise data.cache_gb, or lower data.labeled_samples and data.unlabeled_samples"
            )

    def load_all_views(self, samples: Samples) -> Tensor:
        """Return the features of `samples` as [faces, data.views, width], on the host."""
        features = torch.empty(len(samples), self._data.views, self.width)
        for view in range(self._data.views):
            for indices, chunk in self.iterate_chunks(samples, view):
                features[indices, view] = chunk
        return features

    def iterate_chunks(self, samples: Samples, view: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield indices into `samples` and their features, on the host. Every rank receives every chunk."""
        distributed = self._distributed
        loader = FaceLoader(self._model_spec.size, distributed.device, distributed.core_count)
        encoder, progress_bar = None, create_progress_bar(distributed.is_main)
        task = progress_bar.add_task(
            "scoring " if view == EXACT_VIEW else f"view {view + 1:<3}", total=len(samples), note=""
        )
        is_stored = self._data.cache_gb > 0 and distributed.run_on_rank_zero(partial(self._fits_on_disk, samples, view))
        with closing(loader):
            try:
                for key, indices in self._iterate_keyed_chunks(samples, view):
                    rows = samples.rows[indices]
                    features = distributed.run_on_rank_zero(partial(self._store.read_features, key, rows, self.width))
                    if (is_missing := np.isnan(features[:, 0])).any():
                        if distributed.any_rank(is_stop_requested()):
                            raise StoppedBySignal("stopped while computing features; run the same command to resume")
                        progress_bar.start()
                        encoder = encoder or self._prepare_encoder(view)
                        features[is_missing] = self._compute_features(
                            encoder, samples[indices[is_missing]], view, loader
                        )
                        if is_stored:
                            distributed.run_on_rank_zero(
                                partial(self._store.write_features, key, rows[is_missing], features[is_missing])
                            )
                    progress_bar.advance(task, len(indices))
                    yield indices, torch.from_numpy(features)
            finally:
                if encoder:
                    progress_bar.stop()

    def _fits_on_disk(self, samples: Samples, view: int) -> bool:
        missing_count = sum(
            self._store.count_missing_rows(self._get_key(samples, set_index, view), rows)
            for set_index, (_, rows) in enumerate(samples.iter_set_rows())
        )
        required_bytes, free_bytes = missing_count * self.width * BYTES_PER_FEATURE, self._store.get_free_bytes()
        if required_bytes > MAX_FREE_SPACE_FRACTION * free_bytes:
            print_warning(
                f"features of {required_bytes / 2**30:.2g} GB are not stored, since the disk has "
                f"{free_bytes / 2**30:.2g} GB free; to reuse them, set data.feature_cache to a larger disk"
            )
            return False
        return True

    @cached_property
    def backbone_digest(self) -> str:
        model_spec = self._model_spec
        digest = hashlib.sha256(
            repr((FORMAT_VERSION, model_spec.backbone, model_spec.size, dict(model_spec.arguments))).encode()
        )
        digest.update(repr(model_spec.readouts).encode())
        for name, tensor in self.detector.encoder.state_dict().items():
            if not name.startswith("standardise."):
                digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def _get_key(self, samples: Samples, set_index: int, view: int) -> str:
        data = self._data
        view_settings: tuple[object, ...] = ("fp32" if view == EXACT_VIEW else self._precision,)
        if view > PLAIN_VIEW:
            view_settings += view, data.augmentation, data.operations, data.degrade
        settings_hash = zlib.crc32(repr((view_settings, samples.windows[set_index].tolist())).encode())
        return f"{self.backbone_digest}-{samples.sets[set_index].manifest.fingerprint[:16]}-{settings_hash:08x}"

    def _iterate_keyed_chunks(self, samples: Samples, view: int) -> Iterator[tuple[str, np.ndarray]]:
        for set_index in range(len(samples.sets)):
            key, indices = self._get_key(samples, set_index, view), np.flatnonzero(samples.set_indices == set_index)
            for start in range(0, len(indices), SAMPLES_PER_CHUNK):
                yield key, indices[start : start + SAMPLES_PER_CHUNK]

    def _prepare_encoder(self, view: int) -> torch.nn.Module:
        encoder, image_size = (
            self._model_spec.build_uninitialized().encoder.requires_grad_(False),
            self._model_spec.size,
        )
        encoder.load_state_dict(self.detector.encoder.state_dict())
        encoder.standardise = torch.nn.Identity()
        if view != EXACT_VIEW and self._precision != "fp32":
            cast_frozen_layers(encoder, image_size, DTYPES[self._precision])
            if not self._distributed.on_gpu:
                use_plain_attention(encoder)
        prepare_for_inference(encoder, image_size, self._distributed.device)
        return encoder

    @torch.no_grad()
    def _compute_features(
        self, encoder: torch.nn.Module, samples: Samples, view: int, loader: FaceLoader
    ) -> np.ndarray:
        distributed, image_size = self._distributed, loader.image_size
        local_samples = samples[distributed.get_rank_slice(len(samples))]
        batch_size = max(4, PIXELS_PER_BATCH[distributed.device.type] // image_size**2)
        features = torch.empty(len(local_samples), self.width, device=distributed.device)
        use_autocast = view != EXACT_VIEW and self._precision != "fp32"
        for batch_index, faces in enumerate(
            distributed.iterate_until_stopped(
                loader.iter_sequential_batches(local_samples, batch_size), len(samples), batch_size
            )
        ):
            batch_slice = slice(batch_index * batch_size, (batch_index + 1) * batch_size)
            images = (
                self._augment_faces(faces, local_samples[batch_slice], view)
                if view > PLAIN_VIEW
                else augment.create_plain_view(faces, image_size)
            )
            with torch.autocast(distributed.device.type, DTYPES[self._precision], use_autocast):
                features[batch_slice] = encoder(images)
        return np.concatenate(distributed.all_gather_object(features.cpu().numpy()))

    def _augment_faces(self, faces: Tensor, samples: Samples, view: int) -> Tensor:
        """Augment `faces`, seeded by view, group and frame: a fake matches its original, and all runs agree."""
        frame_keys = zip(samples.get_column("group").tolist(), samples.get_column("frame").tolist(), strict=True)
        value_count = degrade.RANDOM_VALUE_COUNT + self._augmentation.draws
        random_values = np.array(
            [np.random.default_rng([view, *frame_key]).random(value_count, np.float32) for frame_key in frame_keys]
        )
        faces = degrade.apply_random_degradations(
            faces, copy_to_device(random_values[:, : degrade.RANDOM_VALUE_COUNT], faces.device), self._data.degrade
        )
        augmentation_values = copy_to_device(
            self._augmentation.restrict_random_values(random_values[:, degrade.RANDOM_VALUE_COUNT :]), faces.device
        )
        return self._augmentation.view(faces, augmentation_values, self._model_spec.size)
