import json
import shutil

import numpy as np
import pytest
from scipy.special import expit

from supcon_mpl.evaluation.predictions import FACE_DTYPE, Predictions
from supcon_mpl.experiments.protocol import load_protocol
from supcon_mpl.reports.comparison import Comparison, RunResult
from supcon_mpl.reports.main_table import build_main_table
from supcon_mpl.reports.result_tables import build_difference_table, build_metric_table

LABELS = np.arange(80) % 2


def create_predictions(margins, synthetic=False, exposure="never"):
    faces = np.zeros(80, FACE_DTYPE)
    faces["face"] = faces["video"] = np.arange(80)
    faces["group"], faces["label"], faces["score"] = np.arange(80) // 2, LABELS, expit(margins)
    return Predictions(
        faces, np.array(["DF"]), np.array([exposure]), np.empty(0, int), np.empty((0, 2)), np.array([synthetic])
    )


@pytest.fixture
def compare(toy_run, tmp_path):
    model = shutil.copytree(toy_run / "model", tmp_path / "model")
    settings = json.loads((model / "settings.json").read_text())
    (model / "settings.json").write_text(json.dumps(settings | {"synthetic": False}))

    def build_comparison(methods, published=None):
        run_results = [
            RunResult("case", method, f"seed {seed}", model, {"test": scores}, published or {})
            for method, runs in methods.items()
            for seed, scores in enumerate(runs)
        ]
        return Comparison("", "", run_results, "test")

    return build_comparison


def test_paired_interval_detects_a_gain_within_overlapping_intervals(compare):
    noise = np.random.default_rng(0).standard_normal((3, 80))
    comparison = compare(
        {
            name: [create_predictions(seed_noise + gap * LABELS) for seed_noise in noise]
            for name, gap in (("a", 1), ("b", 1.1))
        }
    )
    first, second = comparison.results[:2]
    assert first["auc_interval"][1] > second["auc"]
    assert comparison.differences[0]["auc_interval"][0] > 0
    assert build_difference_table(comparison, "frame", "a").rows[0][-1].endswith("*")


def test_gain_in_one_seed_of_three_is_not_significant(compare):
    noise = np.random.default_rng(0).standard_normal(80)
    comparison = compare(
        {
            "a": [create_predictions(noise + LABELS)] * 3,
            "b": [create_predictions(noise + gap * LABELS) for gap in (4, 0.9, 0.9)],
        }
    )
    assert comparison.differences[0]["auc_interval"][0] < 0 < comparison.differences[0]["auc"]


def test_methods_are_compared_on_common_faces(compare):
    predictions = create_predictions(np.random.default_rng(0).standard_normal(80))
    difference = compare({"a": [predictions], "b": [predictions[20:]]}).differences[0]
    assert (difference["auc"], difference["auc_interval"], difference["groups"]) == (0, [0, 0], 30)


def test_paper_auc_is_shown_with_balanced_accuracy_and_only_for_its_data(compare):
    methods, published = {"a": [create_predictions(LABELS - 0.5)]}, {"test": (64.24, 64.27)}
    comparison = compare(methods, published)
    assert build_metric_table(comparison, "balanced_accuracy", "frame").rows[0][-1].endswith("paper 0.643")
    assert "paper" not in build_metric_table(comparison, "auc", "frame").to_markdown()
    assert not compare({"a": [create_predictions(LABELS, synthetic=True)]}, published).published
    assert load_protocol("leave-one-out").paper
    assert not load_protocol("leave-one-out", ["domains.DF=custom"]).paper


def test_difference_of_perfect_scores_has_no_interval(compare):
    difference = compare(
        {"a": [create_predictions(LABELS - 0.5)], "b": [create_predictions(2 * LABELS - 1)]}
    ).differences[0]
    assert (difference["auc"], difference["auc_interval"]) == (0, None)


def test_pool_and_unseen_generators_have_separate_means(toy_run):
    pools = {"A": "pool", "B": "pool", "C": "never", "D": "never"}
    run_results = [
        RunResult(
            "case",
            method,
            "seed 0",
            toy_run,
            {test: create_predictions(LABELS, exposure=exposure) for test, exposure in exposures.items()},
        )
        for method, exposures in (("plain", dict.fromkeys(pools, "never")), ("adapted", pools))
    ]
    rows = {row[1]: row[2] for row in build_metric_table(Comparison("", "", run_results, "test"), "auc", "video").rows}
    assert list(rows) == [*pools, "unknown", "pool", "never"]
    assert rows["A"] == rows["pool"] == "unlabeled; plain: unseen"
    assert rows["C"] == rows["never"] == "unseen"


def test_main_table_has_means_bold_maxima_and_escaped_names(toy_run):
    perfect, chance = LABELS - 0.5, np.zeros(80)
    margins = {"a_1": {"A&B": perfect, "C": chance}, "b": {"A&B": perfect, "C": -perfect}}
    exposures = {"A&B": "pool", "C": "never"}
    run_results = [
        RunResult(
            "case",
            method,
            "seed 0",
            toy_run,
            {test: create_predictions(by_test[test], exposure=exposures[test]) for test in by_test},
        )
        for method, by_test in margins.items()
    ]
    lines = build_main_table(Comparison("", "", run_results, "test")).to_latex().splitlines()
    assert r"Method & A\&B & C & Mean \\" in lines
    assert r"a\_1 & \textbf{100.0}$^{\dagger}$ & \textbf{50.0} & \textbf{75.0} \\" in lines
    assert r"b & \textbf{100.0}$^{\dagger}$ & 0.0 & 50.0 \\" in lines
