"""The report's charts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.sparse.linalg import svds

from supcon_mpl.common.plotting import COLORS
from supcon_mpl.evaluation.exposure import LABELED, MIXED, POSSIBLY_LABELED, UNLABELED_POOL
from supcon_mpl.evaluation.predictions import Predictions
from supcon_mpl.reports.comparison import Comparison, ComparisonRow, deduplicate_names
from supcon_mpl.tracking.metrics_log import read_history

REAL_COLOR = "#8a8a8a"
MAX_PANEL_COLUMNS, PANEL_INCHES = 4, 2.6
EXPOSURE_FORMATS = {LABELED: "[{:.2f}]", MIXED: "[{:.2f}]", POSSIBLY_LABELED: "[{:.2f}]", UNLABELED_POOL: "({:.2f})"}
CURVE_TITLES = {
    "accepted": "Pseudo labels accepted",
    "pseudo_fake_share": "Fake fraction of accepted",
    "h": "Feedback h",
}


def _assign_colors(names: Sequence[str]) -> dict[str, str]:
    return {name: COLORS[index % len(COLORS)] for index, name in enumerate(names)}


def _create_panels(
    titles: Sequence[str], legend: dict[str, str], x_label: str, y_label: str
) -> tuple[Figure, list[Any]]:
    columns, rows = min(MAX_PANEL_COLUMNS, len(titles)), -(-len(titles) // MAX_PANEL_COLUMNS)
    figure = Figure((max(2, columns) * PANEL_INCHES + 1.5, rows * PANEL_INCHES))
    panels = [figure.add_subplot(rows, columns, 1 + index, title=title) for index, title in enumerate(titles)]
    for index, panel in enumerate(panels):
        panel.set(xlabel=x_label, ylabel="" if index % columns else y_label)
    handles = [Line2D([], [], color=color, linewidth=3) for color in legend.values()]
    figure.legend(handles, list(legend), loc="outside right upper")
    return figure, panels


def plot_heat_map(comparison: Comparison) -> Figure:
    video_results = [
        r
        for r in comparison.results
        if r["level"] == "video" and ComparisonRow(r["case"], r["test"]) in comparison.predictions
    ]
    cases, tests = (
        deduplicate_names(r["case"] for r in video_results),
        deduplicate_names(r["test"] for r in video_results),
    )
    methods = comparison.methods
    row_keys = [(case, method) for case in cases for method in methods]
    figure = Figure((max(6, 4 + 0.95 * len(tests)), 1.3 + 0.36 * len(row_keys)))
    axes, grid = figure.subplots(), np.full((len(row_keys), len(tests)), np.nan)
    for result in video_results:
        y, x = row_keys.index((result["case"], result["method"])), tests.index(result["test"])
        if (auc := result["auc"]) is not None:
            grid[y, x] = auc
            color = "white" if abs(auc - 0.5) > 0.3 else "black"
            axes.text(
                x, y, EXPOSURE_FORMATS.get(result["met"], "{:.2f}").format(auc), ha="center", va="center", color=color
            )
    image = axes.pcolormesh(
        np.arange(len(tests) + 1) - 0.5, np.arange(len(row_keys) + 1) - 0.5, grid, cmap="RdBu", vmin=0, vmax=1
    )
    axes.invert_yaxis()
    axes.hlines(np.arange(1, len(cases)) * len(methods) - 0.5, -0.5, len(tests) - 0.5, "white", linewidth=3)
    axes.set_xticks(range(len(tests)), tests, rotation=30 if max(map(len, tests)) > 11 else 0)
    axes.set_yticks(
        range(len(row_keys)), [f"{case}: {method}" if len(cases) > 1 else method for case, method in row_keys]
    )
    axes.set(xlabel="tested on; exposure in training: [some or all labeled] or (unlabeled pool only)", frame_on=False)
    axes.set_ylabel("trained on" if len(cases) > 1 else "")
    figure.colorbar(image, label="video AUC", aspect=8 + len(row_keys))
    return figure


def plot_case_charts(comparison: Comparison, case: str) -> Iterator[tuple[str, str, Figure]]:
    """Yield the file stem, title and figure of each chart of `case`."""
    tests = {row.test: methods for row, methods in comparison.predictions.items() if row.case == case}
    if tests:
        first_predictions = {
            method: _merge_unique_faces([by_method[method][0] for by_method in tests.values()])
            for method in comparison.methods
        }
        class_masks = {
            method: _build_class_masks(
                {test: by_method[method][0] for test, by_method in tests.items()}, first_predictions[method]
            )
            for method in first_predictions
        }
        colors = {"real": REAL_COLOR} | _assign_colors([f"fake: {test}" for test in tests])
        suffix = comparison.first_replicate_suffix
        thresholds = {
            result.method: comparison.get_threshold(result)
            for result in comparison.get_first_replicate()
            if result.case == case
        }
        level = comparison.levels[0]
        yield "roc", f"ROC curves by {level}, one curve per run", _plot_roc_curves(tests, comparison.methods, level)
        title = "ROC curves with a logarithmic false positive rate"
        yield "roc-log", title, _plot_roc_curves(tests, comparison.methods, level, logarithmic=True)
        yield "scores", f"Frame scores{suffix}", _plot_histograms(first_predictions, class_masks, colors, thresholds)
        if with_embeddings := {
            method: predictions for method, predictions in first_predictions.items() if len(predictions.embedded)
        }:
            title = f"The encoder's features, on their first two principal components{suffix}"
            yield "features", title, _plot_embeddings(with_embeddings, class_masks, colors)
    if curves := _plot_pseudo_label_curves(comparison, case):
        yield "pseudo-labels", "The teacher's labels and the student's feedback, one curve per run", curves


def _merge_unique_faces(parts: Sequence[Predictions]) -> Predictions:
    joined = Predictions.from_concatenation(parts)
    return joined[np.unique(joined.faces["face"], return_index=True)[1]]


def _build_class_masks(tests: dict[str, Predictions], merged: Predictions) -> list[np.ndarray]:
    """Return boolean masks over `merged`: the real faces, then each test's fakes."""
    is_fake = merged.faces["label"] == 1
    return [
        ~is_fake,
        *(is_fake & np.isin(merged.faces["face"], predictions.faces["face"]) for predictions in tests.values()),
    ]


def _plot_roc_curves(
    tests: dict[str, dict[str, list[Predictions]]], methods: Sequence[str], level: str, logarithmic: bool = False
) -> Figure:
    colors = _assign_colors(methods)
    figure, panels = _create_panels(list(tests), colors, "false positive rate", "true positive rate")
    for panel, by_method in zip(panels, tests.values(), strict=True):
        real_count = 10
        for method, replicates in by_method.items():
            for scores in (predictions.get_scores(level) for predictions in replicates):
                real_count = max(real_count, int((scores.labels == 0).sum()))
                panel.plot(*scores.compute_roc(), color=colors[method], alpha=len(replicates) ** -0.3, linewidth=1.2)
        chance = np.geomspace(1 / real_count, 1) if logarithmic else [0, 1]
        panel.plot(chance, chance, ":", color=REAL_COLOR, linewidth=1)
        if logarithmic:  # start at one false positive: lower rates cannot be measured
            panel.set(xscale="log", xlim=(1 / real_count, 1), ylim=(-0.02, 1.02))
            panel.xaxis.set_major_formatter("{x:g}")  # the default is written in math text, which is off
            panel.xaxis.set_minor_formatter("")
    return figure


def _plot_histograms(
    predictions_by_method: dict[str, Predictions],
    class_masks: dict[str, list[np.ndarray]],
    colors: dict[str, str],
    thresholds: dict[str, float],
) -> Figure:
    figure, panels = _create_panels(list(predictions_by_method), colors, "probability of fake", "fraction of frames")
    for panel, (method, predictions) in zip(panels, predictions_by_method.items(), strict=True):
        for mask, color in zip(class_masks[method], colors.values(), strict=True):
            counts, edges = np.histogram(predictions.faces["score"][mask], 20, (0, 1))
            is_real = color == REAL_COLOR
            panel.stairs(
                counts / max(1, counts.sum()), edges, color=color, fill=is_real, alpha=0.4 if is_real else 1, lw=1.4
            )
        panel.axvline(thresholds[method], color="black", linestyle=":", linewidth=1)
    return figure


def _plot_embeddings(
    predictions_by_method: dict[str, Predictions], class_masks: dict[str, list[np.ndarray]], colors: dict[str, str]
) -> Figure:
    figure, panels = _create_panels(list(predictions_by_method), colors, "", "")
    for panel, (method, predictions) in zip(panels, predictions_by_method.items(), strict=True):
        _, faces, rows = np.intersect1d(predictions.faces["face"], predictions.embedded, return_indices=True)
        features = predictions.embeddings[rows].astype(float)
        panel.set(xticks=[], yticks=[])
        if len(features) > 2 and np.isfinite(features).all() and np.ptp(features, 0).any():
            points = svds(features - features.mean(0), 2, random_state=0)[0]
            for mask, color in zip(class_masks[method], colors.values(), strict=True):
                panel.scatter(*points[mask[faces], ::-1].T, s=8, color=color, alpha=0.6, linewidths=0)
    return figure


def _plot_pseudo_label_curves(comparison: Comparison, case: str) -> Figure | None:
    runs = defaultdict(list)
    for run in comparison.run_results:
        if run.case == case and run.directory and (history := read_history(run.directory)["train"])["h"]:
            runs[run.method].append(history)
    if not runs:
        return None
    colors = _assign_colors(comparison.methods)
    figure, panels = _create_panels(
        list(CURVE_TITLES.values()), {method: colors[method] for method in runs}, "step", ""
    )
    for panel, metric in zip(panels, CURVE_TITLES, strict=True):
        for method, histories in runs.items():
            for points in filter(None, (history[metric] for history in histories)):
                panel.plot(*zip(*points, strict=True), color=colors[method], alpha=len(histories) ** -0.3, linewidth=1)
        if metric != "h":
            panel.set_ylim(-0.02, 1.02)
    return figure
