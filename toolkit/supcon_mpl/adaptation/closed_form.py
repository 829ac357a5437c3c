"""A run that appends one update to a model's head. It needs no optimizer step and none of the model's training data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from supcon_mpl.adaptation.inheritance import is_held_out
from supcon_mpl.adaptation.pool_inputs import PoolInputs, select_pool_inputs
from supcon_mpl.adaptation.pool_learning import LearnedPool, learn_pool
from supcon_mpl.adaptation.pool_records import require_statistics, write_pool_records
from supcon_mpl.adaptation.record import PoolRecord
from supcon_mpl.common.console import stderr_console
from supcon_mpl.config.schema import PROBE, Config
from supcon_mpl.config.yaml_files import flatten_dict
from supcon_mpl.data.selection.training_data import NO_GROUPS
from supcon_mpl.distributed.precision import resolve_precision
from supcon_mpl.inference.ost_templates import read_shard_list
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.store import MODEL_FILES, SeenGroups, StoredModel, load_model, load_statistics
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.uploader import MlflowRunInfo
from supcon_mpl.training.checkpoints import Checkpoint, CheckpointRecord, write_checkpoint
from supcon_mpl.training.lineage import open_feature_store
from supcon_mpl.training.networks import resolve_model_spec
from supcon_mpl.training.provenance import describe_data
from supcon_mpl.training.run_directory import RunDirectory
from supcon_mpl.training.statistics import compute_statistics
from supcon_mpl.training.summary import create_run_tags
from supcon_mpl.training.trainer import open_run, select_training_data


def adapt_in_closed_form(
    config: Config, output_directory: Path, run_info: MlflowRunInfo | None = None, earlier_runs: Sequence[Path] = ()
) -> tuple[PoolRecord, PoolInputs]:
    """Adapt the model of `model.init`. `earlier_runs` may hold the pool's features. Every rank must call this."""
    with open_run(config, output_directory, run_info) as (config, distributed, run_directory):
        initial_path = Path(str(config.model.init))
        model = distributed.run_on_rank_zero(lambda: load_model(initial_path))
        statistics = distributed.run_on_rank_zero(lambda: load_statistics(initial_path))
        model_spec = resolve_model_spec(config.model, {"student": model})
        inputs = distributed.run_on_rank_zero(lambda: select_pool_inputs(config, model))
        data = None if statistics else select_training_data(config, [model], needs_unlabeled=False)
        precision = resolve_precision(config.runtime, distributed)

        def start_run() -> None:
            fingerprints = inputs.get_fingerprints() | {"model.init": [model.digest]}
            checkpoint = run_directory.claim_run(config, fingerprints)
            tags = create_run_tags(config, distributed, run_directory) | {
                "precision": precision,
                "synthetic": model.settings.synthetic,
            }
            datasets = [DatasetUsage.from_shards(shards, "pool") for shards in inputs.pool.sets]
            run_directory.write_shard_list(read_shard_list(initial_path, "--labeled") or config.data.labeled)
            run_directory.start_logging(config, checkpoint is not None, tags, datasets)
            stderr_console.print(f"Adapting {initial_path} to a pool of {len(inputs.pool):,} faces")
            if not checkpoint:
                _write_settings_checkpoint(run_directory, config, fingerprints, distributed.world_size)

        distributed.run_on_rank_zero(start_run)
        store = open_feature_store(config, output_directory, distributed, earlier_runs)
        cache = FeatureCache(model.detector, model_spec, store, distributed, config.data, precision)
        if data:
            labeled = data.labeled[~is_held_out(data.labeled, model)]
            statistics = compute_statistics(cache, labeled, data.validation, config.data.views, distributed)
        calibration = model.settings.calibration
        learned = learn_pool(
            cache, require_statistics(statistics), calibration.threshold_margin, inputs, config, distributed
        )

        def save_model() -> None:
            if not all((run_directory.model_path / name).exists() for name in MODEL_FILES):
                adapted = _create_adapted_model(model, learned, inputs, config)
                run_directory.save_model(adapted, run_directory.model_path, learned.statistics)

        distributed.run_on_rank_zero(save_model)
        write_pool_records(run_directory, learned, inputs, cache, calibration, distributed)
        return learned.record, inputs


def _write_settings_checkpoint(
    run_directory: RunDirectory, config: Config, fingerprints: dict[str, list[str]], world_size: int
) -> None:
    """Write a checkpoint without tensors, so that only the same command continues this run."""
    record = CheckpointRecord(
        stage=PROBE,
        step=0,
        ranks=world_size,
        settings=flatten_dict(config.model_dump()),
        fingerprints=fingerprints,
        mlflow_run_id=None,
    )
    write_checkpoint(run_directory.files, Checkpoint(record, {}))


def _have_same_updates(first: Detector, second: Detector) -> bool:
    buffers = [list(detector.classifier.updates.buffers()) for detector in (first, second)]
    return len(buffers[0]) == len(buffers[1]) and all(map(torch.equal, *buffers))


def _create_adapted_model(model: StoredModel, learned: LearnedPool, inputs: PoolInputs, config: Config) -> StoredModel:
    settings, entries = model.settings, describe_data(inputs.pool, "pool", learned.record.get_outcome())
    used_samples = [inputs.pool, inputs.trusted] if inputs.trusted else [inputs.pool]
    manifests = [shards.manifest for samples in used_samples for shards in samples.sets]
    earlier_entries = settings.data
    if learned.replaces_update:
        earlier_entries = earlier_entries[len(entries) :]
    changes = {
        "method": config.method.name,
        "data": entries + earlier_entries,
        "shards": sorted({*settings.shards, *(manifest.fingerprint for manifest in manifests)}),
        "synthetic": settings.synthetic or any(manifest.synthetic for manifest in manifests),
    }
    if not _have_same_updates(model.detector, learned.head):
        # A threshold's bound holds only for the scores that it was fitted on.
        changes |= {"threshold": None, "instead_of": None}
    seen_groups = model.seen_groups
    for samples in used_samples:
        seen_groups |= SeenGroups(samples.get_identities(), NO_GROUPS, NO_GROUPS)
    detector = model.detector.with_head(learned.head)
    return replace(model, detector=detector, settings=settings.model_copy(update=changes), seen_groups=seen_groups)
