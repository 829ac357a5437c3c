"""Stages without optimizer steps: fitting the initial probe, and saving a closed-form model."""

from supcon_mpl.config.schema import PROBE
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.probe import fit_probe
from supcon_mpl.training.checkpoints import Checkpoint, write_checkpoint
from supcon_mpl.training.context import TrainingContext
from supcon_mpl.training.validation import validate_from_cache


def install_probe(context: TrainingContext, cache: FeatureCache, is_new_run: bool) -> None:
    """Fit the head of `cache.detector`, and save it if `is_new_run`. A resumed run refits it from cached features."""
    config = context.config
    probe = fit_probe(
        cache, context.data.labeled, config.data.views, config.probe.ridge, config.seed, context.distributed
    )
    probe.copy_into(cache.detector.get_head())
    if is_new_run:
        validate_and_save(context, cache, PROBE, {"ridge": probe.ridge})
        write_empty_checkpoint(context)


def validate_and_save(context: TrainingContext, cache: FeatureCache, stage: str, metrics: dict[str, float]) -> None:
    """Validate `cache.detector`, save it as the model of `stage`, and log `metrics` at step 0."""
    result = validate_from_cache(cache.detector.get_head(), context.data.validation, cache)
    context.save_model(cache.detector, stage, 0, result)
    if context.distributed.is_main:
        auc_metrics = {} if result.auc is None else {"val_auc": result.auc}
        context.run_directory.metrics_log.log_metrics(stage, 0, metrics | auc_metrics)


def write_empty_checkpoint(context: TrainingContext) -> None:
    """Write a checkpoint without tensors, whose settings let the same command resume the run."""
    context.distributed.run_on_rank_zero(
        lambda: write_checkpoint(
            context.run_directory.files, Checkpoint(context.create_checkpoint_record(PROBE, 0), {})
        )
    )
