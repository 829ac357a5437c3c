"""The `compare` command: a comparison of runs that were trained and evaluated independently."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors
from faceshards.shardset import ShardSet
from faceshards.store.manifest import MANIFEST_FILENAME
from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.tables import TextTable, format_with_interval
from supcon_mpl.config.schema import STAGES
from supcon_mpl.config.yaml_files import flatten_dict, read_yaml
from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.evaluation.exposure import EXPOSURE_NAMES
from supcon_mpl.evaluation.external import ExternalDetector, NoScoresError, is_external_detector
from supcon_mpl.evaluation.metrics import METRICS
from supcon_mpl.evaluation.predictions import Predictions
from supcon_mpl.evaluation.score_files import ScoreFiles
from supcon_mpl.evaluation.shortcuts import get_set_name
from supcon_mpl.models.store import DEFAULT_THRESHOLD, WEIGHTS_FILE, load_settings
from supcon_mpl.reports.comparison import ALL_CASES, INDEPENDENT_CASE, Comparison, ResultRecord, RunResult
from supcon_mpl.reports.report import OUTPUT_FILES, ComparisonReport, serialize_comparison
from supcon_mpl.reports.result_tables import format_difference
from supcon_mpl.reports.training_data import describe_data_by_role
from supcon_mpl.reports.worst_errors import ErrorGallery
from supcon_mpl.training.configuration import DEFAULTS
from supcon_mpl.training.run_directory import CONFIG
from supcon_mpl.training.summary import summarize_stages

PredictionsBySet = dict[str, tuple[str, Predictions]]
"""Each set's name and predictions by fingerprint, since its directory name may differ between runs."""


@dataclass(frozen=True)
class RunComparison:
    comparison: Comparison
    speed: dict[str, list[str]]
    settings: dict[str, list[Any]]
    """Only the settings that differ between runs."""
    shards: Sequence[str | Path] = ()
    """The locations of the test sets, if the user passed them."""

    def describe_training_data(self) -> dict[str, list[str]]:
        models = self.comparison.models
        return _transpose_columns(
            [
                describe_data_by_role(models[run.directory]) if run.directory else {}
                for run in self.comparison.run_results
            ]
        )

    def as_json(self) -> dict[str, Any]:
        fields = {"runs": self.comparison.methods, "speed": self.speed, "settings": self.settings}
        return fields | {"trained_on": self.describe_training_data()} | serialize_comparison(self.comparison)

    def build_tables(self) -> list[TextTable]:
        runs, tables = self.comparison.methods, []
        for row, level in dict.fromkeys(map(_get_table_key, self.comparison.results)):
            results = [result for result in self.comparison.results if _get_table_key(result) == (row, level)]
            if row[0] == ALL_CASES:
                continue
            rows = [
                [
                    title,
                    *(format_with_interval(r[name], r[f"{name}_interval"] if name == "auc" else None) for r in results),
                ]
                for name, title in METRICS.items()
            ]
            paired = [
                difference
                for difference in self.comparison.differences
                if _get_table_key(difference) == (row, level) and difference["against"] == runs[0]
            ]
            if paired:
                rows.insert(1, ["AUC minus the first run's", "", *map(format_difference, paired)])
            rows.append(
                ["exposure in training", *(EXPOSURE_NAMES.get(result["met"], "not stated") for result in results)]
            )
            tables.append(TextTable(f"{row[1]}, by {level}", ["", *runs], rows))
        tables += [self._build_table_by_run("Trained on", self.describe_training_data()), *self._build_run_tables()]
        return [table for table in tables if table.rows]

    def _build_run_tables(self) -> list[TextTable]:
        return [
            self._build_table_by_run("Settings that differ", self.settings),
            self._build_table_by_run("Training", self.speed),
        ]

    def _build_table_by_run(self, title: str, values_by_name: dict[str, list[Any]]) -> TextTable:
        rows = [[name, *map(_format_setting, values)] for name, values in values_by_name.items()]
        return TextTable(title, ["", *self.comparison.methods], rows)

    def build_report(self) -> ComparisonReport:
        return ComparisonReport(self.comparison, self._build_run_tables())

    def write(self, out: str | Path, gallery: int = 0) -> None:
        """Write the report to `out`, with faces of `gallery` false positives and false negatives of each run."""
        out, error_gallery = Path(out), None
        if gallery:
            all_predictions = (predictions for run in self.comparison.run_results for predictions in run.tests.values())
            error_gallery = ErrorGallery(
                gallery, [ShardSet(location) for location in self.shards] + _open_local_sets(all_predictions)
            )
        directory = OutputDirectory(out, "comparison")
        with translate_write_errors(out):
            directory.check_writable(*OUTPUT_FILES)
            with directory.ensure_marker().create_lock():
                directory.recover_writes()
                self.build_report().write(directory, error_gallery)


def _format_setting(value: Any) -> str:
    return f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)


def _get_table_key(record: ResultRecord) -> tuple[tuple[str, str], str]:
    return (record["case"], record["test"]), record["level"]


def compare_runs(
    runs: Sequence[str | Path], split: str = "test", shards: Sequence[str | Path] = (), pixels: str | None = None
) -> RunComparison:
    """Compare `runs` on the shard sets that all of them have been evaluated on."""
    paths = list(dict.fromkeys(Path(column).resolve() for column in runs))
    directories = [path for path in paths if not is_external_detector(path)]
    for directory in directories:
        if not any((directory / name).is_file() for name in (CONFIG, WEIGHTS_FILE)):
            raise UserError(
                f"{directory} is not a run; pass directories that `train` or `export` wrote, "
                "or an experiment's runs/*/*/*"
            )
    evaluated = {directory: _load_predictions(directory, split) for directory in directories}
    notes: dict[Path, list[str]] = {}
    thresholds: dict[Path, float] = {}
    if len(directories) < len(paths):
        all_predictions = (predictions for by_set in evaluated.values() for _, predictions in by_set.values())
        sets = [ShardSet(location) for location in shards] or _open_local_sets(all_predictions)
        if not sets:
            raise UserError(
                "a CSV or ONNX file is scored on shards; add --shards SHARDS, and `evaluate` each run on them"
            )
        for path in (path for path in paths if path not in evaluated):
            detector = ExternalDetector(path, pixels)
            evaluated[path], notes[path] = _score_external_detector(detector, sets, split)
            if detector.threshold:
                thresholds[path] = detector.threshold.value
    first = evaluated[paths[0]]
    common_fingerprints = [key for key in first if all(key in by_set for by_set in evaluated.values())]
    names = [first[key][0] for key in common_fingerprints]
    titles = [
        name if names.count(name) == 1 else f"{name}-{key}"
        for name, key in zip(names, common_fingerprints, strict=True)
    ]
    seeds = ", ".join(dict.fromkeys(str(load_settings(directory).seed) for directory in directories))
    methods = _shorten_names(directories) | _shorten_names([path for path in paths if path not in directories])
    run_results = [
        RunResult(
            INDEPENDENT_CASE, methods[path], f"seed {seeds or 'not stated'}", path if path in directories else None,
            {title: evaluated[path][key][1] for title, key in zip(titles, common_fingerprints, strict=True)},
            notes=notes.get(path, []), threshold=thresholds.get(path, DEFAULT_THRESHOLD),
        )
        for path in paths
    ]  # fmt: skip
    # Read the configs as plain YAML: validating them would import the code that they name.
    defaults = {key: value for key, value in DEFAULTS.items() if not key.startswith("method.")}
    configured = [directory for directory in directories if (directory / CONFIG).is_file()]
    settings = _transpose_columns(
        [defaults | flatten_dict(read_yaml(path / CONFIG)) if path in configured else {} for path in paths]
    )
    speed = [flatten_dict(summarize_stages(path)) if path in directories else {} for path in paths]
    stage_order = {stage: index for index, stage in enumerate(STAGES)}
    by_stage = sorted(
        _transpose_columns(speed).items(), key=lambda item: stage_order.get(item[0].partition(".")[0], -1)
    )
    configured_columns = [index for index, path in enumerate(paths) if path in configured]
    return RunComparison(
        Comparison("Comparison of runs" if len(paths) > 1 else methods[paths[0]], "", run_results, split),
        {name.replace(".", " "): values for name, values in by_stage if set(values) != {"-"}},
        {
            key: values
            for key, values in settings.items()
            if any(values[column] != values[configured_columns[0]] for column in configured_columns)
        },
        shards,
    )


def _shorten_names(paths: Sequence[Path]) -> dict[Path, str]:
    root = os.path.commonpath([path.parent for path in paths] or [Path("/")])
    names = {path: path.name if path.is_file() else str(path.relative_to(root)) for path in paths}
    return names if len(set(names.values())) == len(paths) else {path: str(path.relative_to(root)) for path in paths}


def _load_predictions(run: Path, split: str) -> PredictionsBySet:
    files, current, outdated = ScoreFiles(run), {}, {}
    for evaluation in files.list_names(split):
        name, fingerprint, _ = evaluation.rsplit("-", 2)
        if predictions := files.load_if_current(evaluation):
            current[fingerprint] = name, predictions
        else:
            outdated[fingerprint] = name
    for fingerprint in sorted(outdated.keys() - current.keys()):
        print_warning(
            f"{run} was evaluated on {outdated[fingerprint]} with earlier weights, so that result is ignored; "
            "evaluate again"
        )
    return current


def _open_local_sets(all_predictions: Iterable[Predictions]) -> list[ShardSet]:
    """Open the recorded sets that are local directories. A third party's run must not trigger network requests."""
    recorded_locations = dict.fromkeys(
        location for predictions in all_predictions for location in predictions.locations.tolist()
    )
    locations = [location for location in recorded_locations if Path(location, MANIFEST_FILENAME).is_file()]
    return list({shards.manifest.fingerprint: shards for shards in map(ShardSet, locations)}.values())


def _score_external_detector(
    detector: ExternalDetector, sets: list[ShardSet], split: str
) -> tuple[PredictionsBySet, list[str]]:
    detector.check_set_count(len(sets))
    evaluations, notes, errors = PredictionsBySet(), [], []
    for shards in sets:
        try:
            external_scores = detector.score_split(shards, split, init_distributed())
        except NoScoresError as error:
            errors.append(error)
            continue
        evaluations[shards.manifest.fingerprint[:8]] = get_set_name(shards), external_scores.predictions
        notes += external_scores.notes
    if not evaluations:
        raise errors[0]
    return evaluations, notes


def _transpose_columns(columns: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [entries.get(key, "-") for entries in columns] for column in columns for key in column}
