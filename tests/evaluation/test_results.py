"""Results are reported only for the weights that produced them, with their shortcuts, and given enough data."""

import json
import shutil

import numpy as np
import pytest

from faceshards.grouping.audit import audit_shard_set
from supcon_mpl import api
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.evaluation.metrics import LabeledScores
from supcon_mpl.evaluation.splits import format_evaluation_name
from supcon_mpl.reports.card import render_model_card
from supcon_mpl.training.trainer import train


@pytest.fixture
def run(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


def test_extending_a_run_invalidates_earlier_results(run, toy_config, toy_shards, capsys):
    api.evaluate(run, toy_shards.location)
    train(toy_config(), run)
    assert api.compare(run).comparison.results
    train(toy_config("finetune.steps=7"), run)
    assert not api.compare(run).comparison.results
    assert "Not evaluated" in render_model_card(run, with_templates=False)
    assert "earlier weights" in capsys.readouterr().err
    assert json.loads((run / "evaluations.jsonl").read_text().splitlines()[-1])["video"] is None
    result = api.evaluate(run, toy_shards.location)
    assert api.compare(run).comparison.results[0]["calibration_error"] == result["frame"]["calibration_error"]


def test_shortcut_is_reported_in_every_output(toy_config, toy_shards, other_shards, tmp_path, capsys):
    biased, run = shutil.copytree(toy_shards.location, tmp_path / "biased"), tmp_path / "run"
    videos = np.load(biased / "videos.npy")
    videos["codec"][toy_shards.samples["video"][toy_shards.samples["label"] == 1]] = b"vp9"
    np.save(biased / "videos.npy", videos)
    assert not [
        audit_finding for audit_finding in audit_shard_set(toy_shards).findings if "codec" in audit_finding.detail
    ]
    train(toy_config(f"data.labeled={biased}", "pretrain.steps=0", "finetune.steps=0", "train.steps=1"), run)
    finding = "biased: codec alone predicts the label"
    assert finding in capsys.readouterr().out
    assert any(f"training set {finding}" in line for line in api.evaluate(run, other_shards.location)["shortcuts"])
    for arguments in (["evaluate", run, biased], ["compare", run, "--out", tmp_path / "report"]):
        main(list(map(str, arguments)))
        assert f"training and test set {finding}" in capsys.readouterr().out
    for name in ("report.html", "results.md", "results.tex", "results.csv", "results.json"):
        assert finding in (tmp_path / "report" / name).read_text()
    assert finding in render_model_card(run, with_templates=False)


def create_frame_scores(pair_count, gap=1.0):
    videos = np.arange(2 * pair_count).repeat(32)
    scores = (np.random.default_rng(0).random(2 * pair_count)[videos] + gap * (videos % 2)) / (1 + gap)
    return LabeledScores(videos % 2, scores, videos // 2, videos)


@pytest.mark.parametrize(
    ("pair_count", "needs"),
    [
        (5, {"tpr_at_1_fpr": 100, "tpr_at_5_fpr": 20, "intervals": 10}),
        (20, {"tpr_at_1_fpr": 100}),
        (100, {}),
    ],
)
def test_unavailable_metrics_state_the_required_count(pair_count, needs):
    summary = create_frame_scores(pair_count, gap=0.3).summarize_metrics()
    assert {unavailable["figure"]: unavailable["needs"] for unavailable in summary["withheld"]} == needs
    assert [summary[name] is None for name in ("tpr_at_1_fpr", "tpr_at_5_fpr", "auc_interval", "auc")] == [
        name in needs for name in ("tpr_at_1_fpr", "tpr_at_5_fpr", "intervals", "auc")
    ]


def test_perfect_score_has_no_interval():
    summary = create_frame_scores(30).summarize_metrics()
    assert (summary["auc"], summary["auc_interval"]) == (pytest.approx(1), None)


def test_evaluate_and_compare_report_unavailable_metrics(run, toy_shards, capsys):
    for arguments in (["evaluate", run, toy_shards.location], ["compare", run]):
        main(list(map(str, arguments)))
        output = capsys.readouterr().out
        assert "TPR at 1% FPR needs 100 real videos" in output
        assert " to 0." not in output and " to 1." not in output


def test_ost_variants_with_different_templates_have_distinct_evaluation_names(toy_shards, other_shards):
    variants = [OstOptions(templates=locations) for locations in ([], [toy_shards.location], [other_shards.location])]
    assert len({format_evaluation_name(toy_shards, "test", ost) for ost in variants}) == 3


@pytest.mark.parametrize("byte_count", [0, 20, 200])
@pytest.mark.parametrize("name", ["model/groups.npz", "shards.json"])
def test_truncated_file_is_reported_as_damaged(run, toy_shards, name, byte_count):
    (run / name).write_bytes((run / name).read_bytes()[:byte_count][:-1])
    with pytest.raises(UserError, match="is damaged"):
        api.evaluate(run, toy_shards.location, ost=OstOptions())
