"""Decisions at a threshold, checked against direct counts."""

import csv
import json
import shutil
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from supcon_mpl import api
from supcon_mpl.cli import main
from supcon_mpl.evaluation.decisions import compute_threshold_metrics
from supcon_mpl.evaluation.metrics import LabeledScores
from supcon_mpl.models.store import DecisionThreshold

SCORES = st.sampled_from([0, 0.25, 0.5, 0.75, 1])


@given(st.lists(st.tuples(st.integers(0, 1), SCORES), min_size=1, max_size=40), SCORES)
def test_confusion_matrix_matches_scikit_learn(items, threshold):
    labels, scores = map(np.array, zip(*items, strict=True))
    metrics = compute_threshold_metrics(LabeledScores(labels, scores, np.arange(len(items))), threshold)
    expected = confusion_matrix(labels, scores >= threshold, labels=[0, 1])
    assert list(metrics["confusion"].values()) == expected.ravel().tolist()
    rates = [row[1] / row.sum() if row.sum() else None for row in expected]
    assert [metrics["false_alarms"], metrics["caught"]] == rates


def test_duplicates_in_a_group_keep_the_interval_and_a_perfect_rate_has_none():
    labels, groups = np.arange(200) % 2, np.arange(200) // 2
    scores = np.where(labels, 1, np.arange(200) < 40)
    once = compute_threshold_metrics(LabeledScores(labels, scores, groups), 0.5)
    copied = compute_threshold_metrics(LabeledScores(labels.repeat(9), scores.repeat(9), groups.repeat(9)), 0.5)
    assert once["false_alarms_interval"] == pytest.approx([0.125, 0.28], abs=0.02)
    assert copied["false_alarms_interval"] == pytest.approx(once["false_alarms_interval"])
    assert (once["caught"], once["caught_interval"]) == (1, None)


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_evaluate_and_compare_classify_videos_at_the_stored_threshold(toy_run, toy_shards, tmp_path, capsys):
    model = shutil.copytree(toy_run / "model", tmp_path / "detector")
    before = api.evaluate(model, toy_shards.location)
    assert (before["decision"]["threshold"], before["decision"]["fitted"]) == (0.5, None)
    faces = read_csv_rows(before["scores"])
    labels = {face["video"]: int(face["label"]) for face in faces}
    means = {video: fmean(float(face["score"]) for face in faces if face["video"] == video) for video in labels}
    value = median(means.values()) + 1e-9
    misclassified = {video for video in labels if (means[video] >= value) != labels[video]}
    fitted = DecisionThreshold(value=value, false_alarms=0.05, confidence=0.95, real_videos=59, real_groups=59)
    settings = json.loads((model / "settings.json").read_text()) | {"threshold": fitted.model_dump()}
    (model / "settings.json").write_text(json.dumps(settings))

    main(["evaluate", str(model), toy_shards.location])
    assert f"threshold {value:.6g} (fitted for at most 5% false positives" in capsys.readouterr().out
    result = api.evaluate(model, toy_shards.location)
    matrix, video_rows = result["decision"]["video"]["confusion"], read_csv_rows(result["videos"])
    assert matrix["real_called_fake"] + matrix["fake_called_real"] == len(misclassified) > 0
    assert (
        {row["video"] for row in video_rows[: len(misclassified)]}
        == {row["video"] for row in video_rows if row["error"]}
        == misclassified
    )
    assert {row["video"]: float(row["score"]) for row in video_rows} == pytest.approx(means)

    api.compare(model).write(tmp_path / "report")
    assert {row["video"] for row in read_csv_rows(tmp_path / "report/errors.csv")} == misclassified
