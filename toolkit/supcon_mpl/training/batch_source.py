"""The input of the trained networks: images, or the cached features of a frozen backbone."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass

from supcon_mpl.config.schema import Config
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.data.loading.batch_iterator import BatchIterator
from supcon_mpl.data.loading.batch_sampler import BalancedBatchSampler
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.loading.readers import JpegReader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.engine.backend import Backend, prepare_for_inference
from supcon_mpl.models.detector import Detector, ModelSpec
from supcon_mpl.models.tuning import prepare_tuning
from supcon_mpl.probing.feature_batches import iterate_feature_batches
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.training.provenance import ValidationResult
from supcon_mpl.training.validation import validate_detector, validate_from_cache


@dataclass(frozen=True)
class BatchSpec:
    """One stream of global batches of `batch_size`, from `start_step` on."""

    samples: Samples
    is_labeled: bool
    batch_size: int
    views: Views
    seed: Sequence[int]
    start_step: int


class BatchSource(ABC):
    """A factory of batches and of the networks that take them. A *network* is the trained part of a detector."""

    def __init__(self, config: Config, distributed: DistributedContext) -> None:
        self._config, self._distributed = config, distributed

    @abstractmethod
    def create_batches(self, spec: BatchSpec, loader: FaceLoader, backend: Backend) -> Iterator[Batch]:
        """Return an endless iterator over this rank's slice of each batch."""

    @abstractmethod
    def create_network(self) -> Detector:
        """Return a network for weights to be loaded into."""

    @abstractmethod
    def prepare_tuning(self, network: Detector) -> None:
        """Apply `model.tune` to `network`, in place."""

    @abstractmethod
    def create_validation_network(self, network: Detector) -> Detector:
        """Return a network on the device, into which the weights of `network` are copied for each validation."""

    @abstractmethod
    def validate_network(
        self, network: Detector, samples: Samples, loader: FaceLoader, extra_fakes: Samples | None
    ) -> ValidationResult:
        """Score `samples`, and calibrate on them and `extra_fakes`. Every rank must call this."""

    @abstractmethod
    def extract_network(self, detector: Detector) -> Detector:
        """Return the part of `detector` that is trained, sharing its weights."""

    @abstractmethod
    def assemble_detector(self, network: Detector) -> Detector:
        """Return the complete detector around `network`, sharing its weights."""

    def get_fingerprints(self) -> dict[str, list[str]]:
        """Return digests of the weights that a checkpoint depends on and does not contain."""
        return {}


class ImageBatchSource(BatchSource):
    """Decoded and augmented images, for complete detectors."""

    def __init__(
        self, config: Config, distributed: DistributedContext, model_spec: ModelSpec, reader: JpegReader
    ) -> None:
        super().__init__(config, distributed)
        self._model_spec, self._reader = model_spec, reader

    def create_batches(self, spec: BatchSpec, loader: FaceLoader, backend: Backend) -> Iterator[Batch]:
        rank_slice = self._distributed.get_rank_slice(spec.batch_size)
        images = BatchIterator(
            spec.samples, spec.is_labeled, spec.batch_size, rank_slice, spec.views, self._config.data,
            loader, self._reader, spec.seed, backend,
        )  # fmt: skip
        return images.iter_batches(spec.start_step)

    def create_network(self) -> Detector:
        return self._model_spec.build_uninitialized()

    def prepare_tuning(self, network: Detector) -> None:
        prepare_tuning(network, self._config.model)

    def create_validation_network(self, network: Detector) -> Detector:
        validation_network = self._model_spec.build_uninitialized()
        prepare_for_inference(validation_network, self._config.model.size, self._distributed.device)
        return validation_network

    def validate_network(
        self, network: Detector, samples: Samples, loader: FaceLoader, extra_fakes: Samples | None
    ) -> ValidationResult:
        return validate_detector(network, samples, loader, self._distributed, extra_fakes)

    def extract_network(self, detector: Detector) -> Detector:
        return detector

    def assemble_detector(self, network: Detector) -> Detector:
        return network


class FeatureBatchSource(BatchSource):
    """Cached features, for the layers above a frozen backbone (`model.tune=head`)."""

    def __init__(self, config: Config, distributed: DistributedContext, cache: FeatureCache) -> None:
        super().__init__(config, distributed)
        self._cache = cache

    def create_batches(self, spec: BatchSpec, loader: FaceLoader, backend: Backend) -> Iterator[Batch]:
        seed = (*spec.seed, spec.is_labeled)
        sampler = BalancedBatchSampler(
            spec.samples, spec.is_labeled, spec.batch_size, seed, 0, self._config.data.paired
        )
        features = self._cache.load_all_views(spec.samples).to(self._distributed.device)
        rank_slice = self._distributed.get_rank_slice(spec.batch_size)
        return iterate_feature_batches(features, sampler, rank_slice, spec.views, (*seed, 2), spec.start_step)

    def create_network(self) -> Detector:
        return deepcopy(self._cache.detector.get_head()).train()

    def prepare_tuning(self, network: Detector) -> None:
        """Do nothing: every layer above the backbone is trained."""

    def create_validation_network(self, network: Detector) -> Detector:
        return deepcopy(network).to(self._distributed.device)

    def validate_network(
        self, network: Detector, samples: Samples, loader: FaceLoader, extra_fakes: Samples | None
    ) -> ValidationResult:
        return validate_from_cache(network, samples, self._cache, extra_fakes)

    def extract_network(self, detector: Detector) -> Detector:
        return detector.get_head()

    def assemble_detector(self, network: Detector) -> Detector:
        return self._cache.detector.with_head(network)

    def get_fingerprints(self) -> dict[str, list[str]]:
        return {"model.weights": [self._cache.backbone_digest]}
