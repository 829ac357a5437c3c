"""A comparison's metrics as text tables, with their caption and caveats."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from supcon_mpl.common.tables import TextTable, format_with_interval
from supcon_mpl.evaluation.exposure import EXPOSURE_NAMES, NOT_LABELED, UNCERTAIN_EXPOSURE_NOTE
from supcon_mpl.evaluation.metrics import METRICS, describe_unavailable_metrics
from supcon_mpl.evaluation.predictions import LEVELS
from supcon_mpl.evaluation.shortcuts import SHORTCUT_WARNING, UNRECORDED_SHORTCUTS_NOTE
from supcon_mpl.reports.comparison import ALL_CASES, INDEPENDENT_CASE, Comparison, ComparisonRow, ResultRecord

MAX_METHOD_COLUMNS = 4


def format_caption(comparison: Comparison) -> str:
    runs = comparison.replicates
    qualifiers = []
    if comparison.synthetic:
        qualifiers.append("synthetic data")
    if comparison.as_published:
        qualifiers.append("splits as published")
    aggregation = f"Means of {', '.join(runs)}; 95% intervals over groups and runs"
    if len(runs) == 1:
        aggregation = f"One run each ({runs[0]}): the 95% intervals cover the choice of groups, and not the seed"
    split = "All splits" if comparison.split == "all" else f"{comparison.split.capitalize()} split"
    return f"{', '.join([split, *qualifiers])}. {aggregation}."


def list_caveats(comparison: Comparison) -> list[str]:
    """Return the notes that qualify the results in the tables."""
    caveats = list(comparison.notes)
    if comparison.shortcuts:
        caveats.append(f"{SHORTCUT_WARNING} {'; '.join(comparison.shortcuts)}.")
    run_predictions = [
        predictions for run in comparison.run_results if run.directory for predictions in run.tests.values()
    ]
    if any(not len(predictions.weights) for predictions in run_predictions):
        caveats.append(UNRECORDED_SHORTCUTS_NOTE)
    if len({tuple(backbones) for backbones in comparison.backbones.values()}) > 1:
        networks = "; ".join(f"{method}: {', '.join(backbones)}" for method, backbones in comparison.backbones.items())
        caveats.append(f"The backbones differ as well as the methods. {networks}.")
    if comparison.teacher_fallback_methods:
        methods = ", ".join(comparison.teacher_fallback_methods)
        caveats.append(f"The model of {methods} is the teacher: its student had a clearly lower validation AUC.")
    if any(NOT_LABELED in predictions.met[predictions.get_generators()] for predictions in run_predictions):
        caveats.append(UNCERTAIN_EXPOSURE_NOTE)
    if unavailable_note := describe_unavailable_metrics(comparison.results):
        caveats.append(unavailable_note)
    return caveats


def describe_row_exposure(comparison: Comparison, row: ComparisonRow) -> str:
    """Describe the exposure to the generators of `row`: the most common one, then the methods that differ."""
    methods = defaultdict(list)
    for method in comparison.methods:
        if exposure := comparison.get_exposure(row, method):
            methods[exposure].append(method)
    if not methods:
        return "not stated"
    most_common, *others = sorted(
        methods, key=lambda exposure: (-len(methods[exposure]), list(EXPOSURE_NAMES).index(exposure))
    )
    return "; ".join(
        [
            EXPOSURE_NAMES[most_common],
            *(f"{', '.join(methods[exposure])}: {EXPOSURE_NAMES[exposure]}" for exposure in others),
        ]
    )


def drop_constant_case_column(comparison: Comparison, table: TextTable) -> TextTable:
    """Drop the first column of `table` if `comparison` has only one case."""
    if len(comparison.cases) > 1:
        return table
    return TextTable(table.title, table.header[1:], [row[1:] for row in table.rows])


def _pivot_records(
    comparison: Comparison,
    title: str,
    records: Iterable[ResultRecord],
    level: str,
    format_cell: Callable[[ResultRecord], str],
) -> TextTable:
    rows: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for record in records:
        if record["level"] == level:
            row = ComparisonRow(record["case"], record["test"])
            rows[*row, describe_row_exposure(comparison, row), str(record["groups"])][record["method"]] = format_cell(
                record
            )
    methods = list(next(iter(rows.values()), {}))
    if len(methods) > max(MAX_METHOD_COLUMNS, len(rows)):
        header = [f"{case}, on {test} (exposure: {exposure}; {groups} groups)" for case, test, exposure, groups in rows]
        return TextTable(
            title, ["method", *header], [[name, *(cells[name] for cells in rows.values())] for name in methods]
        )
    body = [[*row_key, *cells.values()] for row_key, cells in rows.items()]
    table = TextTable(title, ["trained on", "tested on", "exposure in training", "groups", *methods], body)
    has_means = any(case == ALL_CASES for case, *_ in rows)
    if comparison.cases == [INDEPENDENT_CASE] and not has_means:
        return drop_constant_case_column(comparison, table)
    return table


def build_metric_table(comparison: Comparison, metric: str, level: str) -> TextTable:
    def format_cell(record: ResultRecord) -> str:
        text = format_with_interval(record[metric], record[f"{metric}_interval"])
        paper = record.get(f"paper_{metric}")
        return f"{text}; paper {paper:.3f}" if paper else text

    title = f"{level.capitalize()} {METRICS[metric]}"
    if metric == "balanced_accuracy" and level == "frame" and comparison.published:
        title += ", which the paper prints as AUC"
    return _pivot_records(comparison, title, comparison.results, level, format_cell)


def format_difference(record: ResultRecord) -> str:
    bounds = record["auc_interval"]
    is_significant = bounds and bounds[0] * bounds[1] > 0
    text = format_with_interval(record["auc"], bounds, "+.3f")
    return f"{text} *" if is_significant else text


def build_difference_table(comparison: Comparison, level: str, against: str) -> TextTable:
    records = (record for record in comparison.differences if record["against"] == against)
    title = f"{level.capitalize()} AUC minus that of {against}, paired (* where the interval excludes 0)"
    return _pivot_records(comparison, title, records, level, format_difference)


def build_sweep_table(comparison: Comparison) -> TextTable:
    rows = []
    for run in comparison.sweeps:
        row_key = [run[key] for key in ("case", "method", "replicate", "settings")]
        rows.append([*row_key, f"{run['val_auc']:.3f}", "yes" if run["chosen"] else ""])
    header = ["trained on", "method", "run", "settings", "validation AUC", "selected"]
    return TextTable("Sweeps: only the selected runs were tested", header, rows)


def build_summary_tables(comparison: Comparison) -> list[TextTable]:
    tables = []
    for level in LEVELS:
        tables += [
            build_metric_table(comparison, "auc", level),
            build_difference_table(comparison, level, comparison.methods[0]),
        ]
    tables.append(build_sweep_table(comparison))
    return [table for table in tables if table.rows]


def build_detail_tables(comparison: Comparison) -> Sequence[TextTable]:
    first = ("balanced_accuracy", "accuracy")
    metrics = [*first, *(metric for metric in METRICS if metric not in (*first, "auc"))]
    tables = [build_metric_table(comparison, metric, level) for level in LEVELS for metric in metrics]
    tables += [
        build_difference_table(comparison, level, baseline) for baseline in comparison.methods[1:] for level in LEVELS
    ]
    return [table for table in tables if table.rows]
