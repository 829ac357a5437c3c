"""Evaluation results in the records of the run that trained the model."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.metrics_log import EVALUATIONS_FILE, MetricsLog
from supcon_mpl.tracking.uploader import MlflowUploader, get_tracking_files, get_trusted_store_uri, read_state


def find_parent_run(model_path: Path) -> tuple[Path, str] | None:
    """Return the run directory that contains `model_path` and the suffix of that model's result names, or None."""
    model_path = model_path.resolve()
    run_directory = next(
        (path for path in (model_path, *model_path.parents[:2]) if get_tracking_files(path).is_managed), None
    )
    if run_directory is None:
        return None
    return run_directory, "" if model_path in (run_directory, run_directory / "model") else f"/after_{model_path.name}"


def record_evaluation(
    model_path: Path, results: Mapping[str, Mapping[str, float]], datasets: Sequence[DatasetUsage] = ()
) -> None:
    """Log `results`, the metrics of each test set, in the parent run of `model_path` and upload them to MLflow.

    `model_path` is a run directory, its `model` directory, or the directory of one of its stages.
    """
    parent_run = find_parent_run(model_path)
    if parent_run is None:
        return
    run_directory, suffix = parent_run
    # MLflow lists metrics by name, so these come first on its pages.
    auc_metrics = {
        f"auc/{test_name}": {level: metrics[f"{level}_auc"] for level in ("frame", "video")}
        for test_name, metrics in results.items()
    }
    add_results(run_directory, {**results, **auc_metrics}, suffix)
    if uri := get_trusted_store_uri(run_directory):
        MlflowUploader(run_directory, uri, read_state(run_directory).experiment, datasets=datasets).close()


def add_results(run_directory: Path, results: Mapping[str, Mapping[str, float]], suffix: str = "") -> None:
    evaluations_log = _open_evaluations_log(run_directory)
    for name, metrics in results.items():
        latest = evaluations_log.latest.get(name + suffix, {"step": -1})
        if any(latest.get(key) != value for key, value in metrics.items() if math.isfinite(value)):
            evaluations_log.log_metrics(name + suffix, latest["step"] + 1, metrics)


def invalidate_evaluations(run_directory: Path, suffixes: Collection[str]) -> None:
    """Invalidate the results of the replaced models in `suffixes`, so that MLflow does not show them as the latest."""
    if not (run_directory / EVALUATIONS_FILE).exists():
        return
    evaluations_log = _open_evaluations_log(run_directory)
    for name in list(evaluations_log.latest):
        _, separator, stage = name.partition("/after_")
        if separator + stage in suffixes:
            evaluations_log.invalidate_stage(name)


def _open_evaluations_log(run_directory: Path) -> MetricsLog:
    return MetricsLog(get_tracking_files(run_directory).ensure_marker().reserve_file(EVALUATIONS_FILE))
