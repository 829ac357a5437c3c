"""Train a recipe whose method analyzes the unlabeled pool: in closed form, and then with any optimizer steps."""

from pathlib import Path

import numpy as np
import torch
from scipy.special import logit

from supcon_mpl.adaptation.closed_form import adapt_in_closed_form
from supcon_mpl.adaptation.pool_inputs import PoolInputs, read_pool_inputs
from supcon_mpl.adaptation.pool_learning import learn_pool
from supcon_mpl.adaptation.pool_records import require_statistics, write_pool_records
from supcon_mpl.adaptation.record import PoolRecord, read_pool_record
from supcon_mpl.common.console import stdout_console
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Config
from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.methods.registry import find_method
from supcon_mpl.models.store import load_statistics
from supcon_mpl.probing.video_features import group_by_video
from supcon_mpl.tracking.uploader import MlflowRunInfo
from supcon_mpl.training.checkpoints import CHECKPOINTS
from supcon_mpl.training.closed_form import validate_and_save, write_empty_checkpoint
from supcon_mpl.training.plan import Stage, is_closed_form_adaptation
from supcon_mpl.training.trainer import Trainer, open_trainer, train
from supcon_mpl.training.validation import validate_from_cache

POOL_STAGE = "pool"
"""The stage directory of the model with the pool's update, from which the optimizer steps start."""
MAX_LOG_ODDS = 20.0


def train_recipe(
    config: Config, output_directory: Path, run_info: MlflowRunInfo | None = None, summary: bool = True
) -> None:
    """Train any recipe, with the pool analysis if its method needs one. Every rank must call this."""
    if not find_method(config.method.name).analyzes_pool:
        train(config, output_directory, run_info, summary)
        return
    if is_closed_form_adaptation(config):
        record: PoolRecord | None = adapt_in_closed_form(config, output_directory, run_info)[0]
    else:
        record = train_on_pool(config, output_directory, run_info, summary)[0]
    if summary and record and init_distributed().is_main:
        stdout_console.print(record.describe())


def train_on_pool(
    config: Config, output_directory: Path, run_info: MlflowRunInfo | None = None, summary: bool = True
) -> tuple[PoolRecord | None, PoolInputs]:
    """Learn the pool, start the main stage from the resulting head, and train. Every rank must call this."""
    if config.pool.reveal_real:
        raise UserError(f"pool.reveal_real={config.pool.reveal_real} needs model.init and train.steps=0; set those")
    with open_trainer(config, output_directory, run_info) as trainer:
        context, distributed = trainer.context, trainer.context.distributed
        inputs = distributed.run_on_rank_zero(
            lambda: read_pool_inputs(config, context.data.unlabeled, context.data.crop)
        )
        context.extra_fingerprints.update(inputs.get_fingerprints())
        trainer.start_run()
        # A run that resumes after the analysis has its record on disk.
        if record := distributed.run_on_rank_zero(lambda: read_pool_record(output_directory)):
            context.provenance.pool_outcome = record.get_outcome()
        for stage in trainer.remaining_stages:
            if not stage.method.analyzes_pool or trainer.get_stage_checkpoint(stage):
                trainer.run_stage(stage)
            else:
                record = _run_pool_stage(trainer, stage, inputs)
        pool_model_path = context.run_directory.get_stage_model_path(POOL_STAGE)
        if distributed.run_on_rank_zero(pool_model_path.is_dir):
            trainer.statistics_source = pool_model_path
        trainer.finish_run(summary)
        return record, inputs


def _run_pool_stage(trainer: Trainer, stage: Stage, inputs: PoolInputs) -> PoolRecord:
    context = trainer.context
    config, distributed, run_directory = context.config, context.distributed, context.run_directory
    cache, source = trainer.create_feature_cache(trainer.networks.copy_teacher()), trainer.statistics_source
    statistics = None
    if source and not config.pretrain.steps and not config.model.teacher_init:  # the teacher is that model
        statistics = distributed.run_on_rank_zero(lambda: load_statistics(source))
    statistics = require_statistics(statistics or trainer.compute_statistics(cache.detector))
    validation = validate_from_cache(cache.detector.get_head(), context.data.validation, cache)
    learned = learn_pool(cache, statistics, validation.calibration.threshold_margin, inputs, config, distributed)
    write_pool_records(run_directory, learned, inputs, cache, validation.calibration, distributed)
    context.provenance.pool_outcome = learned.record.get_outcome()
    cache.detector = cache.detector.with_head(learned.head)
    trainer.networks.replace_weights(cache.detector)
    if not learned.record.learnt or np.isnan(learned.fake_probabilities).all():
        validate_and_save(context, cache, stage.name, {})
        if not distributed.run_on_rank_zero(lambda: run_directory.files.list_files(CHECKPOINTS)):
            write_empty_checkpoint(context)
        return learned.record
    pool_model = context.provenance.create_stored_model(cache.detector, stage.name, 0, validation)
    pool_model_path = run_directory.get_stage_model_path(POOL_STAGE)
    distributed.run_on_rank_zero(lambda: run_directory.save_model(pool_model, pool_model_path, learned.statistics))
    log_odds = logit(learned.fake_probabilities).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    trainer.run_stage(stage, {"evidence": torch.from_numpy(log_odds[group_by_video(inputs.pool)[1]]).float()})
    return learned.record
