"""A comparison of methods: means over their runs, and differences that are paired by group and by seed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from supcon_mpl.common.errors import UserError
from supcon_mpl.common.files import slugify_name
from supcon_mpl.common.signals import iterate_until_stopped
from supcon_mpl.evaluation.exposure import UNLABELED_POOL, UNSEEN, combine_exposures
from supcon_mpl.evaluation.metrics import (
    METRICS,
    RESAMPLE_COUNT,
    LabeledScores,
    UnavailableMetric,
    compute_interval,
    drop_zero_width_intervals,
    find_unavailable_intervals,
    find_unavailable_rates,
    to_finite_float,
)
from supcon_mpl.evaluation.predictions import LEVELS, Predictions
from supcon_mpl.evaluation.shortcuts import describe_shortcuts
from supcon_mpl.models.store import DEFAULT_THRESHOLD, load_settings

ALL_CASES = "mean"
INDEPENDENT_CASE = "each run's data"
"""The only case in a comparison of independently trained runs."""
ResultRecord = dict[str, Any]


@dataclass(frozen=True)
class RunResult:
    """A run, with its predictions on each test."""

    case: str
    method: str
    replicate: str
    directory: Path | None
    """None for an external detector."""
    tests: Mapping[str, Predictions]
    published: Mapping[str, tuple[float, float | None]] = field(default_factory=dict)
    """The paper's accuracy and balanced accuracy in percent, by test."""
    notes: Sequence[str] = ()
    threshold: float = DEFAULT_THRESHOLD
    """Used only for an external detector."""


class ComparisonRow(NamedTuple):
    case: str
    test: str


def _bootstrap_metrics(scores: LabeledScores) -> np.ndarray:
    """Return [metrics, 1 + resamples]: each point estimate, then its bootstrap samples."""
    values, resampled = scores.compute_metrics(), scores.bootstrap_metrics()
    return np.array([np.r_[values[name], resampled[name]] for name in METRICS])


def _average_over_runs(runs: np.ndarray) -> np.ndarray:
    """Average [runs, metrics, 1 + resamples] over runs, which are resampled too, identically for every method."""
    run_indices = np.random.default_rng(0).integers(len(runs), size=(len(runs), 1, 1 + RESAMPLE_COUNT))
    run_indices[:, 0, 0] = range(len(runs))
    return np.take_along_axis(runs, run_indices, 0).mean(0)


def _summarize_estimate(estimate: np.ndarray, unavailable: list[UnavailableMetric]) -> ResultRecord:
    record: ResultRecord = {}
    unavailable_names = {entry["figure"] for entry in unavailable}
    for name, values in zip(METRICS, estimate, strict=True):
        record[name] = None if name in unavailable_names else to_finite_float(values[0])
        record[f"{name}_interval"] = None if unavailable_names & {name, "intervals"} else compute_interval(values[1:])
    return record | {"withheld": unavailable}


def _summarize_difference(later: np.ndarray, earlier: np.ndarray, unavailable: list[UnavailableMetric]) -> ResultRecord:
    """Summarize `later - earlier`. It has no interval where neither has one, as with two perfect scores."""
    record = _summarize_estimate(_average_over_runs(later - earlier), unavailable)
    summaries = [
        drop_zero_width_intervals(_summarize_estimate(_average_over_runs(runs), unavailable))
        for runs in (later, earlier)
    ]
    unknown = [
        key for key in record if key.endswith("_interval") and all(summary[key] is None for summary in summaries)
    ]
    return record | dict.fromkeys(unknown)


def deduplicate_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


class Comparison:
    def __init__(
        self,
        title: str,
        description: str,
        run_results: Sequence[RunResult],
        split: str,
        sweeps: Sequence[ResultRecord] = (),
    ) -> None:
        self.sweeps = list(sweeps)
        """Each run of a sweep, with its validation AUC. Only the selected runs are in `run_results`."""
        self.title, self.description, self.run_results, self.split = title, description, run_results, split
        self.methods = deduplicate_names(run.method for run in run_results)
        self.replicates = deduplicate_names(run.replicate for run in run_results)
        self.cases = deduplicate_names(run.case for run in run_results)
        self.first_replicate_suffix = f" ({self.replicates[0]})" if len(self.replicates) > 1 else ""
        """For the titles of tables and charts that show only the first run of each method."""
        trained = [(run, load_settings(run.directory)) for run in run_results if run.directory]
        models = [model for _, model in trained]
        self._trained_methods = deduplicate_names(run.method for run, _ in trained)
        self.models = {run.directory: model for run, model in trained}
        by_video = any(predictions.by_video.any() for run in run_results for predictions in run.tests.values())
        self.levels = ("video",) if by_video else LEVELS
        self.notes = deduplicate_names(note for run in run_results for note in run.notes)
        synthetic_flags = (predictions.synthetic.any() for run in run_results for predictions in run.tests.values())
        self.synthetic = any(synthetic_flags) or any(model.synthetic for model in models)
        self.as_published = any(model.as_published for model in models)
        test_shortcuts = (
            text for run in run_results for predictions in run.tests.values() for text in predictions.shortcuts.tolist()
        )
        self.shortcuts = describe_shortcuts(test_shortcuts, (text for model in models for text in model.shortcuts))
        self.backbones = {
            method: deduplicate_names(
                f"{model.backbone} at {model.size} px" for run, model in trained if run.method == method
            )
            for method in self._trained_methods
        }
        self.teacher_fallback_methods = deduplicate_names(run.method for run, model in trained if model.instead_of)
        """The methods with a run whose final model is the teacher."""
        self.predictions: dict[ComparisonRow, dict[str, list[Predictions]]] = defaultdict(lambda: defaultdict(list))
        """By row and method, one entry per replicate, on the faces that no method of that replicate has seen."""
        self._predictions_by_run: dict[tuple[ComparisonRow, str, str], Predictions] = {}
        self.published: dict[tuple[ComparisonRow, str], tuple[float, float | None]] = {}
        self._unavailable_by_row: dict[ComparisonRow, list[UnavailableMetric]] = {}
        paired_runs: dict[tuple[str, str], list[RunResult]] = defaultdict(list)
        for run in run_results:
            paired_runs[run.case, run.replicate].append(run)
            if not self.synthetic and split == "test":
                self.published |= {
                    (ComparisonRow(run.case, test), run.method): paper for test, paper in run.published.items()
                }
        for paired in iterate_until_stopped(paired_runs.values()):
            self._add_paired_runs(paired)

    def _add_paired_runs(self, paired: Sequence[RunResult]) -> None:
        for test in paired[0].tests:
            common_faces = reduce(np.intersect1d, (run.tests[test].faces["face"] for run in paired))
            if not len(common_faces):
                raise UserError(f"these runs have no face of {test} in common; compare runs of the same fold")
            for run in paired:
                row, all_predictions = ComparisonRow(run.case, test), run.tests[test]
                predictions = all_predictions[np.isin(all_predictions.faces["face"], common_faces)]
                self.predictions[row][run.method].append(predictions)
                self._predictions_by_run[row, run.method, run.replicate] = predictions

    def get_predictions(self, run: RunResult, row: ComparisonRow) -> Predictions:
        return self._predictions_by_run[row, run.method, run.replicate]

    def get_threshold(self, run: RunResult) -> float:
        return self.models[run.directory].effective_threshold if run.directory else run.threshold

    def get_first_replicate(self) -> list[RunResult]:
        return [run for run in self.run_results if run.replicate == self.replicates[0]]

    @cached_property
    def generator_status(self) -> dict[ComparisonRow, str]:
        """Whether each row's generators were in the labeled training data."""
        statuses = {}
        for row, methods in self.predictions.items():
            first_replicates = [
                replicates[0] for method, replicates in methods.items() if method in self._trained_methods
            ]
            known = [
                is_known
                for predictions in first_replicates
                for is_known in predictions.known[predictions.get_generators()]
            ]
            statuses[row] = (
                "not stated"
                if not first_replicates
                else "known"
                if all(known)
                else "mixed"
                if any(known)
                else "unknown"
            )
        return statuses

    def get_exposure(self, row: ComparisonRow, method: str) -> str | None:
        """Return the exposure of `method` to the generators of `row`; None for an external detector or no fakes."""
        exposures = [
            exposure for source_row in self._get_source_rows(row) for exposure in self._exposures[source_row, method]
        ]
        return combine_exposures(exposures) if exposures and method in self._trained_methods else None

    @cached_property
    def _exposures(self) -> dict[tuple[ComparisonRow, str], set[str]]:
        return {
            (row, method): {
                exposure
                for predictions in replicates
                for exposure in predictions.met[predictions.get_generators()].tolist()
            }
            for row, methods in self.predictions.items()
            for method, replicates in methods.items()
        }

    @cached_property
    def _rows_by_mean(self) -> dict[ComparisonRow, list[ComparisonRow]]:
        """The rows that each mean averages. Unknown generators are split by whether they were in any method's pool."""
        means = {
            status: [row for row, row_status in self.generator_status.items() if row_status == status]
            for status in ("known", "unknown")
        }
        exposures = {
            row: {self.get_exposure(row, method) for method in self._trained_methods} for row in means["unknown"]
        }
        pooled = [
            row for row in exposures if UNLABELED_POOL in exposures[row] and exposures[row] <= {UNLABELED_POOL, UNSEEN}
        ]
        unseen = [row for row in exposures if exposures[row] == {UNSEEN}]
        means |= {
            exposure: rows
            for exposure, rows in ((UNLABELED_POOL, pooled), (UNSEEN, unseen))
            if rows != means["unknown"]
        }
        return {ComparisonRow(ALL_CASES, name): rows for name, rows in means.items() if len(rows) > 1}

    def _get_source_rows(self, row: ComparisonRow) -> list[ComparisonRow]:
        return [row] if row in self.predictions else self._rows_by_mean[row]

    @cached_property
    def _bootstrapped_metrics(self) -> dict[tuple[ComparisonRow, str], dict[str, np.ndarray]]:
        """By row, level and method: [runs, metrics, 1 + resamples]."""
        runs = {
            (row, level): {
                method: np.array(
                    [_bootstrap_metrics(predictions.get_scores(level)) for predictions in replicates], np.float64
                )
                for method, replicates in methods.items()
            }
            for row, methods in self.predictions.items()
            for level in self.levels
        }
        for mean, rows in self._rows_by_mean.items():
            for level in self.levels:
                runs[mean, level] = {
                    method: np.mean([runs[row, level][method] for row in rows], 0) for method in self.methods
                }
        return runs

    def _build_row_fields(self, row: ComparisonRow, level: str) -> ResultRecord:
        return {
            **row._asdict(),
            "generators": self.generator_status[self._get_source_rows(row)[0]],
            "level": level,
            "groups": self.count_groups(row),
        }

    @cached_property
    def results(self) -> list[ResultRecord]:
        return [
            self._build_row_fields(row, level)
            | {
                "method": method,
                **drop_zero_width_intervals(
                    _summarize_estimate(_average_over_runs(runs), self._get_unavailable_metrics(row))
                ),
            }
            | {"auc_of_each_run": list(map(to_finite_float, runs[:, 0, 0])), "met": self.get_exposure(row, method)}
            | self._get_paper_metrics(row, level, method)
            for (row, level), methods in self._bootstrapped_metrics.items()
            for method, runs in methods.items()
        ]

    @cached_property
    def differences(self) -> list[ResultRecord]:
        """The paired difference between each method and each earlier one."""
        return [
            self._build_row_fields(row, level)
            | {"method": later, "against": earlier}
            | _summarize_difference(methods[later], methods[earlier], self._get_unavailable_metrics(row))
            for (row, level), methods in self._bootstrapped_metrics.items()
            for earlier, later in combinations(methods, 2)
        ]

    def _get_row_predictions(self, row: ComparisonRow) -> list[Predictions]:
        """Return the first method's predictions for `row`: all methods are scored on the same faces."""
        return [
            predictions
            for source_row in self._get_source_rows(row)
            for predictions in self.predictions[source_row][self.methods[0]]
        ]

    def count_groups(self, row: ComparisonRow) -> int:
        return len(
            np.unique(np.concatenate([predictions.faces["group"] for predictions in self._get_row_predictions(row)]))
        )

    def _get_unavailable_metrics(self, row: ComparisonRow) -> list[UnavailableMetric]:
        """Return the metrics that `row` has too little data for: rates use one run, intervals all folds' groups."""
        if row not in self._unavailable_by_row:
            row_predictions = self._get_row_predictions(row)
            faces = np.concatenate([predictions.faces for predictions in row_predictions])
            rates = find_unavailable_rates(
                min(predictions.get_scores("frame").real_video_count for predictions in row_predictions)
            )
            self._unavailable_by_row[row] = rates + find_unavailable_intervals(faces["label"], faces["group"])
        return self._unavailable_by_row[row]

    def _get_paper_metrics(self, row: ComparisonRow, level: str, method: str) -> ResultRecord:
        accuracy, balanced = self.published.get((row, method), (None, None)) if level == "frame" else (None, None)
        percentages = {"paper_accuracy": accuracy, "paper_balanced_accuracy": balanced}
        return {name: round(percent / 100, 4) for name, percent in percentages.items() if percent}

    def get_summary_metrics(self) -> dict[str, dict[str, float]]:
        """Return the AUCs to log to the experiment's parent MLflow run."""
        metrics: dict[str, dict[str, float]] = defaultdict(dict)
        for result in self.results:
            name = "/".join(slugify_name(result[key]) for key in ("case", "test", "method"))
            if result["auc"] is not None:
                metrics[f"summary/{name}"][f"{result['level']}_auc"] = result["auc"]
        return metrics
