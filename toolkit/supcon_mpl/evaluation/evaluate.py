"""The `evaluate` command: metrics of a model on a split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from faceshards.grouping.identities import is_perceptual_hash
from faceshards.shardset import ShardSet
from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.data.selection.framing import are_box_aligned, is_framing_shifted
from supcon_mpl.data.transforms.degrade import DEGRADATIONS
from supcon_mpl.distributed.context import DistributedContext, init_distributed
from supcon_mpl.engine.backend import prepare_for_inference
from supcon_mpl.evaluation.decisions import summarize_decisions
from supcon_mpl.evaluation.exposure import EXPOSURE_NAMES, LABELED
from supcon_mpl.evaluation.external import ExternalDetector
from supcon_mpl.evaluation.predictions import LEVELS, Predictions
from supcon_mpl.evaluation.score_files import ScoreFiles
from supcon_mpl.evaluation.score_table import ScoreTable
from supcon_mpl.evaluation.shortcuts import describe_shortcuts, find_shortcuts, get_set_name
from supcon_mpl.evaluation.splits import UnseenSplit, format_evaluation_name, format_split_name
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.models.store import StoredModel, load_model
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.records import record_evaluation

SHIFTED_CROPS_NOTE = (
    "These crops have the model's scale but are shifted from its training crops, and were scored unchanged; "
    "to align them, train with data.framed_like set to these shards."
)


class SplitMetrics(TypedDict):
    frame: dict[str, Any]
    video: dict[str, Any]
    """`count`, `groups`, each metric with its `_interval`, and the unavailable metrics under `withheld`."""
    domains: dict[str, dict[str, Any]]
    known: dict[str, Any] | None
    unknown: dict[str, Any] | None
    met: dict[str, dict[str, Any]]
    """For each kind of training exposure, the metrics over all generators with that exposure."""


class EvaluationResult(SplitMetrics):
    decision: dict[str, Any]
    """Metrics at the model's stored threshold."""
    robustness: dict[str, dict[str, Any]]
    ost: dict[str, Any] | None
    shards: str
    split: str
    left_out: dict[str, int]
    missing: dict[str, int]
    notes: list[str]
    shortcuts: list[str]
    weights: str | None
    stage: str | None
    seed: int | None
    synthetic: bool
    as_published: bool
    scores: str | None
    videos: str | None


def evaluate(
    run: str | Path, shards: str | Path, split: str = "test", ost: OstOptions | None = None, robustness: bool = False
) -> EvaluationResult:
    """Evaluate `run`, a run directory or a stage directory. Under a launcher, every rank must call this."""
    return next(evaluate_run(Path(run), [ShardSet(shards)], split, ost, robustness))


def evaluate_run(
    run: Path, sets: Sequence[ShardSet], split: str, ost: OstOptions | None, robustness: bool
) -> Iterator[EvaluationResult]:
    distributed = init_distributed()
    model, adapter = load_on_every_rank(run, distributed, ost)
    # Select every split first, so that an invalid one raises before any scoring.
    unseen_splits = [UnseenSplit.from_model(model, shards, split) for shards in sets]
    for unseen_split in unseen_splits:
        predictions = unseen_split.compute_predictions(distributed, adapter)
        degraded_metrics = {
            name: _summarize_levels(unseen_split.compute_predictions(distributed, adapter, name))
            for name in DEGRADATIONS
            if robustness
        }
        yield distributed.run_on_rank_zero(
            partial(_build_and_save_result, run, unseen_split, split, ost, predictions, degraded_metrics)
        )


def evaluate_external(detector: ExternalDetector, sets: Sequence[ShardSet], split: str) -> Iterator[EvaluationResult]:
    """Yield a result per set, and write no files. Fields that need a run's metadata, such as `known`, are None."""
    detector.check_set_count(len(sets))
    for shards in sets:
        external_scores = detector.score_split(shards, split, init_distributed())
        metrics = _compute_split_metrics(external_scores.predictions)
        yield {
            **metrics,
            "domains": {
                name: domain_metrics | {"known": None, "met": None}
                for name, domain_metrics in metrics["domains"].items()
            },
            "known": None,
            "unknown": None,
            "met": {},
            "decision": summarize_decisions(external_scores.predictions, detector.threshold),
            "robustness": {},
            "ost": None,
            "shards": shards.location,
            "split": split,
            "left_out": _count_rows(shards, external_scores.selection.excluded_rows),
            "missing": _count_rows(shards, external_scores.missing_rows),
            "notes": external_scores.notes,
            "shortcuts": describe_shortcuts(external_scores.predictions.shortcuts.tolist(), []),
            "weights": None,
            "stage": None,
            "seed": None,
            "synthetic": shards.manifest.synthetic,
            "as_published": shards.manifest.as_published,
            "scores": str(detector.path.resolve()) if isinstance(detector.source, ScoreTable) else None,
            "videos": None,
        }


def _count_rows(shards: ShardSet, rows: np.ndarray) -> dict[str, int]:
    return {"groups": len(np.unique(shards.samples["group"][rows])), "samples": len(rows)}


def load_on_every_rank(
    run: Path, distributed: DistributedContext, ost: OstOptions | None
) -> tuple[StoredModel, OstAdapter | None]:
    """Load the model, and the OST adapter if `ost` is set. Only rank 0 reads the run directory."""
    model = distributed.run_on_rank_zero(lambda: load_model(run))
    prepare_for_inference(model.detector, model.settings.size, distributed.device)
    if not ost:
        return model, None
    get_shared_state = attrgetter("model.seen_groups", "templates", "calibration")
    seen_groups, templates, calibration = distributed.run_on_rank_zero(
        lambda: get_shared_state(OstAdapter.from_model(model, run, ost))
    )
    model = replace(model, seen_groups=seen_groups)
    return model, OstAdapter(model, templates, ost, calibration)


def _summarize_levels(predictions: Predictions) -> dict[str, Any]:
    metrics = {level: predictions.get_scores(level).summarize_metrics() for level in LEVELS}
    if predictions.by_video.any():
        metrics["frame"] |= {key: None for key in metrics["frame"] if key not in ("count", "groups", "withheld")}
    return metrics


def _compute_split_metrics(predictions: Predictions) -> SplitMetrics:
    overall, generators = _summarize_levels(predictions), predictions.get_generators()
    metrics_cache = {generators.tobytes(): overall}

    def compute_against_reals(domain_mask: np.ndarray) -> dict[str, Any] | None:
        selected_generators = generators[domain_mask[generators]]
        if not len(selected_generators):
            return None
        if selected_generators.tobytes() not in metrics_cache:
            metrics_cache[selected_generators.tobytes()] = _summarize_levels(predictions.filter_fakes(domain_mask))
        return metrics_cache[selected_generators.tobytes()]

    return {
        "frame": overall["frame"],
        "video": overall["video"],
        "domains": {
            name: {
                **(compute_against_reals(predictions.domains == name) or {}),
                "known": exposure == LABELED,
                "met": exposure,
            }
            for name, exposure in zip(
                predictions.domains[generators].tolist(), predictions.met[generators].tolist(), strict=True
            )
        },
        "known": compute_against_reals(predictions.known),
        "unknown": compute_against_reals(~predictions.known),
        "met": {
            exposure_kind: metrics
            for exposure_kind in EXPOSURE_NAMES
            if (metrics := compute_against_reals(predictions.met == exposure_kind))
        },
    }


def _build_and_save_result(
    run: Path,
    unseen_split: UnseenSplit,
    split: str,
    ost: OstOptions | None,
    predictions: Predictions,
    degraded_metrics: dict[str, Any],
) -> EvaluationResult:
    shards, manifest, settings = unseen_split.shards, unseen_split.shards.manifest, unseen_split.model.settings
    if not (
        settings.crop.framing or are_box_aligned(shards.crop, settings.crop) or manifest.fingerprint in settings.shards
    ):
        print_warning("the model does not record its crop framing, so the faces are scored as stored")
    both_have_hashes = (
        is_perceptual_hash(unseen_split.model.seen_groups.trained).any()
        and is_perceptual_hash(shards.identities(unseen_split.rows)).any()
    )
    if manifest.fingerprint not in settings.shards and not both_have_hashes:
        print_warning(
            "cannot detect trimmed, mirrored or recropped copies of training videos: this set or the model's training "
            "set has no landmarks or was sharded by release 0.1.0; shard both again to enable the check"
        )
    result: EvaluationResult = {
        **_compute_split_metrics(predictions),
        "decision": summarize_decisions(predictions, settings.threshold),
        "robustness": degraded_metrics,
        "ost": ost.model_dump() | {"not_adapted": int(np.isnan(unseen_split.samples.get_landmarks()[:, 0, 0]).sum())}
        if ost
        else None,
        "split": split,
        "shards": shards.location,
        "left_out": _count_rows(shards, unseen_split.excluded_rows),
        "missing": _count_rows(shards, unseen_split.rows[:0]),
        "notes": [SHIFTED_CROPS_NOTE] if is_framing_shifted(shards, settings.crop) else [],
        "shortcuts": describe_shortcuts(find_shortcuts(shards), settings.shortcuts),
        "weights": unseen_split.model.digest,
        "stage": settings.stage,
        "seed": settings.seed,
        "synthetic": manifest.synthetic or settings.synthetic,
        "as_published": manifest.as_published or settings.as_published,
        "scores": None,
        "videos": None,
    }
    try:
        files, name = ScoreFiles(run), format_evaluation_name(shards, split, ost)
        result["scores"] = str(files.save(name, unseen_split, predictions).resolve())
        result["videos"] = str(files.get_video_csv_path(name).resolve())
        metrics = {f"{format_split_name(split, ost)}/{get_set_name(shards)}": predictions.compute_flat_metrics()}
        record_evaluation(run, metrics, [DatasetUsage.from_shards(shards, split)])
    except OSError as error:
        print_warning(f"cannot save the scores in {run} ({error.strerror}); evaluate a writable copy")
    except UserError as error:
        print_warning(f"cannot record the result in {run}: {error}")
    return result
