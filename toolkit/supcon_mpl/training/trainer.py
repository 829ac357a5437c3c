"""Run all stages of a recipe in order, from the start or from the newest checkpoint."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.common.signals import handle_stop_signals
from supcon_mpl.config.schema import STAGE_ORDER, Config
from supcon_mpl.data.loading.readers import choose_reader
from supcon_mpl.data.selection.training_data import NO_GROUPS, TrainingData, select_data
from supcon_mpl.data.transforms.blending import choose_forgery
from supcon_mpl.data.transforms.registry import choose_augmentation
from supcon_mpl.distributed.context import DistributedContext, init_distributed
from supcon_mpl.distributed.precision import resolve_precision
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.heads import find_head
from supcon_mpl.models.patches import check_patch_divisibility
from supcon_mpl.models.statistics import STATISTICS_FILE, FeatureStatistics
from supcon_mpl.models.store import StoredModel, load_statistics
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.tracking.uploader import MlflowRunInfo
from supcon_mpl.training.accelerate import apply_accelerate_settings
from supcon_mpl.training.batch_source import BatchSource, FeatureBatchSource, ImageBatchSource
from supcon_mpl.training.checkpoints import Checkpoint, read_checkpoint_backbones
from supcon_mpl.training.closed_form import install_probe
from supcon_mpl.training.context import TrainingContext
from supcon_mpl.training.lineage import open_feature_store
from supcon_mpl.training.model_selection import select_final_model
from supcon_mpl.training.networks import (
    NetworkWeights,
    create_initial_student,
    load_starting_models,
    resolve_model_spec,
)
from supcon_mpl.training.plan import Stage, convert_to_global_batches, plan_stages
from supcon_mpl.training.provenance import Provenance
from supcon_mpl.training.run_directory import RunDirectory
from supcon_mpl.training.stage_trainer import StageTrainer
from supcon_mpl.training.statistics import MAX_FACES, MAX_VIEWS, MIN_FACES, compute_statistics
from supcon_mpl.training.summary import print_run_summary, report_start


@dataclass(frozen=True)
class TrainingResult:
    data: TrainingData
    model: StoredModel | None
    """The final model, on rank 0 only."""


def train(
    config: Config, output_directory: Path, run_info: MlflowRunInfo | None = None, summary: bool = True
) -> TrainingResult:
    """Run or resume every stage. Every rank must call this. Raises `StoppedBySignal` after a stop signal."""
    with open_trainer(config, output_directory, run_info) as trainer:
        trainer.start_run()
        for stage in trainer.remaining_stages:
            trainer.run_stage(stage)
        return trainer.finish_run(summary)


@contextmanager
def open_trainer(config: Config, output_directory: Path, run_info: MlflowRunInfo | None = None) -> Iterator["Trainer"]:
    with open_run(config, output_directory, run_info) as (config, distributed, run_directory):
        yield Trainer(convert_to_global_batches(config, distributed.world_size), distributed, run_directory)


@contextmanager
def open_run(
    config: Config, output_directory: Path, run_info: MlflowRunInfo | None = None
) -> Iterator[tuple[Config, DistributedContext, RunDirectory]]:
    """Initialize the process group, handle stop signals, and close the run's logs on exit."""
    with handle_stop_signals():
        config = apply_accelerate_settings(config)
        distributed = init_distributed(config.runtime)
        run_directory = RunDirectory(output_directory, run_info or MlflowRunInfo())
        try:
            with distributed.synchronized_exit(run_directory.close):
                yield config, distributed, run_directory
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"the batch does not fit on the {distributed.device_name} ({describe_error(error)}); "
                "raise batch.accumulation, or lower data.cache_gb"
            ) from error
        except OSError as error:
            raise UserError(
                f"training in {output_directory} failed ({error}); fix that error, then run the same command"
            ) from error


class Trainer:
    """One run. Every rank calls `start_run`, then `run_stage` for each remaining stage, then `finish_run`."""

    def __init__(self, config: Config, distributed: DistributedContext, run_directory: RunDirectory) -> None:
        """Check the settings and select the data. Nothing is written."""
        self._stages = plan_stages(config, distributed.world_size)
        self._precision = resolve_precision(config.runtime, distributed)
        # Resolved now, so that an invalid name fails before any write and every rank can load a model with this head.
        find_head(config.model.classifier)
        choose_augmentation(config.data)
        choose_forgery(config.data)
        ancestors = self._ancestors = distributed.run_on_rank_zero(lambda: load_starting_models(config.model))
        model_spec = self._model_spec = distributed.run_on_rank_zero(
            lambda: resolve_model_spec(config.model, ancestors, read_checkpoint_backbones(run_directory.files))
        )
        needs_unlabeled = any("unlabeled" in stage.batch_sizes for stage in self._stages)
        data = select_training_data(config, list(ancestors.values()), needs_unlabeled)
        reader = choose_reader(config.data, config.model.size, distributed, data.labeled)
        self._create_student = partial(create_initial_student, config, model_spec, distributed, ancestors)
        store = open_feature_store(config, run_directory.path, distributed)
        self.create_feature_cache = partial(
            FeatureCache,
            model_spec=model_spec,
            store=store,
            distributed=distributed,
            data=config.data,
            precision=self._precision,
        )
        self._initial_cache: FeatureCache | None = None
        batch_source: BatchSource = ImageBatchSource(config, distributed, model_spec, reader)
        if config.model.tune == "head":
            self._initial_cache = self.create_feature_cache(self._create_student())
            for samples in (data.labeled, data.unlabeled) if self._stages else ():
                self._initial_cache.check_fits_in_memory(samples)
            batch_source = FeatureBatchSource(config, distributed, self._initial_cache)
        self.networks = NetworkWeights(config, model_spec, distributed, ancestors, batch_source)
        provenance = Provenance(config, model_spec, data, ancestors.values())
        self.context = TrainingContext(config, distributed, data, reader, run_directory, provenance, batch_source)
        self.remaining_stages: list[Stage] = []
        self.statistics_source = Path(config.model.init) if config.model.init and not config.probe.fit else None
        """The model whose remembered pools the final model inherits."""
        self._checkpoint: Checkpoint | None = None

    def start_run(self) -> None:
        """Lock the run directory, restore its checkpoint or initialize the networks, and fit any probe."""
        context, networks = self.context, self.networks
        checkpoint = self._checkpoint = context.distributed.run_on_rank_zero(
            lambda: context.run_directory.claim_run(context.config, context.get_fingerprints())
        )
        if checkpoint:
            networks.restore_checkpoint(checkpoint)
        elif not self._ancestors:
            check_patch_divisibility(self._model_spec)
        self.remaining_stages = [stage for stage in self._stages if not _is_stage_complete(stage, checkpoint)]
        fits_probe = context.config.probe.fit and not (checkpoint and networks.has_restored(self.remaining_stages))
        cache = self._initial_cache
        if fits_probe and not cache:
            cache = self.create_feature_cache(self._create_student())
        if not cache:
            networks.initialize_missing(self.remaining_stages)
        context.distributed.run_on_rank_zero(lambda: report_start(context, self._stages, self._precision, checkpoint))
        if cache:
            if fits_probe:
                install_probe(context, cache, is_new_run=checkpoint is None)
            networks.initialize_from(cache.detector)

    def get_stage_checkpoint(self, stage: Stage) -> Checkpoint | None:
        """Return the checkpoint that the run resumed from, if it was saved within `stage`."""
        return self._checkpoint if self._checkpoint and self._checkpoint.record.stage == stage.name else None

    def run_stage(self, stage: Stage, method_state: Mapping[str, Tensor] | None = None) -> None:
        """Take the remaining steps of `stage`. `method_state` initializes `Method.state`."""
        checkpoint = self.get_stage_checkpoint(stage)
        with self.networks.open_stage_networks(stage, checkpoint is not None) as networks:
            StageTrainer(self.context, stage, networks, checkpoint, method_state or {}).run_steps()
        gc.collect()  # engines and their modules refer to each other, and hold the stage's GPU memory

    def finish_run(self, print_summary: bool) -> TrainingResult:
        """Select the final model and save it in `model/`."""
        context, distributed = self.context, self.context.distributed
        has_trained = bool(self.remaining_stages) or self._checkpoint is None
        final_models: list[StoredModel] = []  # stays on rank 0

        def save_final_model() -> None:
            final_models.append(select_final_model(context, self._stages, has_trained))

        distributed.run_on_rank_zero(save_final_model)
        if not distributed.run_on_rank_zero((context.run_directory.model_path / STATISTICS_FILE).exists):
            self._save_statistics(lambda: final_models[0].detector)
        if print_summary:
            distributed.run_on_rank_zero(lambda: print_run_summary(context, final_models[0]))
        return TrainingResult(context.data, final_models[0] if final_models else None)

    def compute_statistics(self, detector: Detector) -> FeatureStatistics | None:
        """Return the statistics of the labeled data under the backbone of `detector`. Every rank must call this."""
        config, data, distributed = self.context.config, self.context.data, self.context.distributed
        if self._initial_cache:
            return compute_statistics(
                self._initial_cache, data.labeled, data.validation, config.data.views, distributed
            )
        # These features are not cached, so their number is limited to a small fraction of the training's cost.
        trained_count = sum(stage.steps * sum(stage.batch_sizes.values()) for stage in self._stages)
        max_faces = int(np.clip(trained_count // 10, MIN_FACES, MAX_FACES))
        view_settings = config.data.model_copy(
            update={"augmentation": "mild", "operations": [], "degrade": 1, "cache_gb": 0}
        )
        cache = self.create_feature_cache(detector, data=view_settings)
        return compute_statistics(cache, data.labeled, data.validation, MAX_VIEWS, distributed, max_faces)

    def _save_statistics(self, get_final_detector: Callable[[], Detector]) -> None:
        distributed = self.context.distributed
        detector = (
            self._initial_cache.detector if self._initial_cache else distributed.run_on_rank_zero(get_final_detector)
        )
        statistics = self.compute_statistics(detector)

        def save_with_pool_classes() -> None:
            assert statistics
            source = self.statistics_source if self._initial_cache else None  # features change with the backbone
            inherited = load_statistics(source) if source else None
            pool_classes = [sample for sample in inherited.classes if sample.info.pool_number] if inherited else []
            self.context.run_directory.save_statistics(replace(statistics, classes=statistics.classes + pool_classes))

        if statistics:
            distributed.run_on_rank_zero(save_with_pool_classes)


def select_training_data(config: Config, ancestors: Sequence[StoredModel], needs_unlabeled: bool) -> TrainingData:
    return select_data(
        config.data,
        seed=config.seed,
        max_validation_samples=config.validation.samples,
        needs_unlabeled=needs_unlabeled,
        inherited_groups=np.concatenate([NO_GROUPS, *(model.seen_groups.trained for model in ancestors)]),
        inherited_crop=ancestors[0].settings.crop if ancestors else None,
    )


def _is_stage_complete(stage: Stage, checkpoint: Checkpoint | None) -> bool:
    if checkpoint is None:
        return False
    checkpoint_position = STAGE_ORDER.index(checkpoint.record.stage), checkpoint.record.step
    if checkpoint.record.stage == stage.name and checkpoint.record.pending_metrics is not None:
        return False
    return (STAGE_ORDER.index(stage.name), stage.steps) <= checkpoint_position
