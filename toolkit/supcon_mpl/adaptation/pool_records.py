"""Record what was learned from a pool in its run's directory and in MLflow."""

import numpy as np

from supcon_mpl.adaptation.pool_inputs import PoolInputs
from supcon_mpl.adaptation.pool_learning import LearnedPool
from supcon_mpl.adaptation.record import POOL_RECORD_FILE
from supcon_mpl.adaptation.results import compute_video_scores
from supcon_mpl.adaptation.review import write_suggestions
from supcon_mpl.common.errors import UserError
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.models.statistics import FeatureStatistics
from supcon_mpl.models.store import Calibration
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.video_features import group_by_video
from supcon_mpl.training.run_directory import RunDirectory


def require_statistics(statistics: FeatureStatistics | None) -> FeatureStatistics:
    if statistics is None:
        raise UserError(
            "adapt needs labeled real and fake faces, but the labeled data lacks a class; pass --labeled SHARDS"
        )
    return statistics


def write_pool_records(
    run_directory: RunDirectory,
    learned: LearnedPool,
    inputs: PoolInputs,
    cache: FeatureCache,
    calibration: Calibration,
    distributed: DistributedContext,
) -> None:
    """Write `pool.json` and the suggestions, and log the outcome. Every rank must call this."""
    indices = learned.suggested_indices
    suggested = inputs.pool[np.isin(group_by_video(inputs.pool)[1], indices)]
    scores = compute_video_scores(learned.head, calibration, suggested, cache)[indices.argsort().argsort()]

    def write_files() -> None:
        write_suggestions(run_directory.files, inputs.pool, indices, scores)
        if run_directory.uploader:
            run_directory.uploader.add_tags(learned.record.get_tags())
        if not (run_directory.path / POOL_RECORD_FILE).exists():
            run_directory.metrics_log.log_metrics("pool", 0, learned.record.get_metrics())
        run_directory.files.write_text(POOL_RECORD_FILE, learned.record.model_dump_json(indent=2))

    distributed.run_on_rank_zero(write_files)
