import csv
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest

import supcon_mpl
from faceshards.shardset import ShardSet
from faceshards.synthetic import write_pool
from supcon_mpl.adaptation.labels import format_label_template, read_labels
from supcon_mpl.adaptation.pool_training import train_recipe
from supcon_mpl.adaptation.record import read_pool_record
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.evaluation.exposure import POSSIBLY_LABELED, get_exposure
from supcon_mpl.models.statistics import STATISTICS_FILE
from supcon_mpl.models.store import DecisionThreshold, load_settings, load_statistics
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.video_features import group_by_video
from supcon_mpl.reports.card import render_model_card
from supcon_mpl.tracking.uploader import MlflowRunInfo, read_state
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.run_directory import RunDirectory
from support.runs import MODULE, assert_same_weights, load_run_weights, start_ranks, train_until, wait_for_processes
from support.streams import get_all_samples

SETTINGS = {"runtime.precision": "fp32"}
STEP_SETTINGS = SETTINGS | {"train.steps": 4, "batch.labeled": 8, "batch.unlabeled": 8, "log.every": 1}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pool") / "videos"
    write_pool(directory, "grid", people=7, frames=2, seed=2)
    (directory / "0000.mp4").rename(directory / " <b>0000.mp4")
    return directory


@pytest.fixture(scope="module")
def unlabeled_result(trained_run, pool, tmp_path_factory):
    return supcon_mpl.adapt(trained_run, pool, tmp_path_factory.mktemp("adapted") / "first", settings=SETTINGS)


def read_suggestions(result):
    return list(csv.DictReader(result.to_label.read_text().splitlines()))


@pytest.fixture(scope="module")
def label_file(unlabeled_result, tmp_path_factory):
    """The fakes' labels, as a spreadsheet in a German locale saves them, far from the run that suggested them."""
    rows = read_suggestions(unlabeled_result)
    assert {row["label"] for row in rows} == {""}
    lines = [";".join((row | {"label": "" if int(row["video"][-8:-4]) % 2 else "FAKE"}).values()) for row in rows]
    path = tmp_path_factory.mktemp("elsewhere") / "filled.csv"
    path.write_text("\r\n".join([";".join(rows[0]).title(), *lines]), encoding="utf-8-sig")
    return path


@pytest.fixture(scope="module")
def labeled_result(trained_run, pool, label_file, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureCache, "_compute_features", lambda *_: pytest.fail("features were computed again"))
        output_directory = tmp_path_factory.mktemp("labeled") / "second"
        return supcon_mpl.adapt(trained_run, pool, output_directory, [label_file], settings=SETTINGS)


def test_uninformative_pool_leaves_weights_and_predictions_unchanged(unlabeled_result, trained_run, pool):
    assert (unlabeled_result.findings.learnt, unlabeled_result.findings.share) == (False, None)
    assert_same_weights(load_run_weights(unlabeled_result.run), load_run_weights(trained_run))
    assert (unlabeled_result.videos, unlabeled_result.now_fake, unlabeled_result.now_real) == (7, 0, 0)
    assert unlabeled_result.auc
    assert all(before == after for before, after in unlabeled_result.auc.values())
    assert supcon_mpl.adapt(trained_run, pool, unlabeled_result.run, settings=SETTINGS) == unlabeled_result


def test_labeling_page_names_each_video_as_text(unlabeled_result):
    page = unlabeled_result.to_label.with_suffix(".html").read_text()
    assert page.count("<figure>") == 7
    assert "&lt;b&gt;0000.mp4" in page


def test_labels_are_learned_without_resharding_and_are_not_requested_again(unlabeled_result, labeled_result):
    findings = labeled_result.findings
    assert (findings.labels, findings.learnt, labeled_result.pool) == (4, True, unlabeled_result.pool)
    assert not (labeled_result.run / "pool").exists()
    assert len(load_run_weights(labeled_result.run)["classifier.updates.weight"]) == 1
    assert labeled_result.to_label is None


def test_records_state_the_labels_and_the_outcome(labeled_result):
    assert "with 4 labels; verdict: too few; outcome: learned" in render_model_card(labeled_result.run, False)
    assert get_exposure(load_settings(labeled_result.run), "new", "") == POSSIBLY_LABELED
    (progress,) = read_state(labeled_result.run).stores.values()
    tags = mlflow.MlflowClient().get_run(progress.run_id).data.tags
    assert (tags["adapt.labels"], tags["adapt.outcome"]) == ("4", "learned")


def test_model_alone_keeps_its_updates_and_counts_only_the_new_pool(labeled_result, other_shards, tmp_path):
    model = shutil.copytree(labeled_result.run / "model", tmp_path / "a" / "b" / "renamed")
    result = supcon_mpl.adapt(model, other_shards.location, tmp_path / "third", settings=SETTINGS)
    assert (result.findings.labels, result.findings.videos) == (0, result.videos)
    before, after = (load_run_weights(run)["classifier.updates.weight"] for run in (labeled_result.run, result.run))
    assert after[:1].equal(before)
    assert "pool 1" in result.auc


def test_another_round_on_the_same_pool_replaces_its_update_and_keeps_its_labels(labeled_result, tmp_path):
    (tmp_path / "more.csv").write_text("video,label\n0001.mp4,fake\n")
    result = supcon_mpl.adapt(
        labeled_result.run, labeled_result.pool, tmp_path / "new", [tmp_path / "more.csv"], settings=SETTINGS
    )
    assert result.findings.labels == 5
    assert len(load_run_weights(result.run)["classifier.updates.weight"]) == 1
    assert [entry.role for entry in load_settings(result.run).data] == ["pool", "labeled"]


@pytest.mark.parametrize("is_changed", [False, True])
def test_threshold_is_kept_only_if_nothing_changes(is_changed, trained_run, labeled_result, label_file, tmp_path):
    model = shutil.copytree(trained_run / "model", tmp_path / "model")
    threshold = DecisionThreshold(value=0.9, false_alarms=0.1, confidence=0.95, real_videos=50, real_groups=50)
    (model / "settings.json").write_text(
        load_settings(model).model_copy(update={"threshold": threshold}).model_dump_json()
    )
    result = supcon_mpl.adapt(
        model, labeled_result.pool, tmp_path / "new", [label_file] * is_changed, settings=SETTINGS
    )
    assert (load_settings(result.run).threshold, result.threshold_dropped) == (
        None if is_changed else threshold,
        is_changed,
    )


@pytest.mark.parametrize("tune", ["head", "all"])
def test_steps_after_the_closed_form_resume_exactly(tune, labeled_result, toy_shards, tmp_path):
    settings = STEP_SETTINGS | {"model.tune": tune, "deterministic": True, "data.labeled": toy_shards.location}
    config = load_config(str(labeled_result.run / "config.yaml"), settings)
    train_recipe(config, tmp_path / "uninterrupted")
    train_until(config, tmp_path / "resumed", "train", 2)
    train_recipe(config, tmp_path / "resumed")
    assert_same_weights(load_run_weights(tmp_path / "resumed"), load_run_weights(tmp_path / "uninterrupted"))
    assert load_settings(tmp_path / "resumed").data[1].adaptation.labels == 4
    assert any(sample.info.pool_number for sample in load_statistics(tmp_path / "resumed").classes) == (tune == "head")


def test_adaptation_on_two_ranks_matches_one_rank(labeled_result, trained_run, label_file, tmp_path):
    arguments = ["adapt", trained_run, labeled_result.pool, "--labels", label_file, "runtime.precision=fp32"]
    rank_zero_output, rank_one_output = wait_for_processes(
        start_ranks([*MODULE, *arguments, "--out", tmp_path / "two"], 2)
    )
    assert "verdicts changed" in rank_zero_output
    assert "verdicts changed" not in rank_one_output
    assert read_pool_record(tmp_path / "two") == labeled_result.findings
    expected, actual = map(load_run_weights, (labeled_result.run, tmp_path / "two"))
    assert_same_weights(actual, expected, 1e-3 * expected["classifier.updates.weight"].abs().max().item())


def test_model_without_statistics_uses_only_the_labels_that_it_was_trained_on(
    trained_run, unlabeled_result, toy_shards, tmp_path, capsys
):
    model = shutil.copytree(trained_run / "model", tmp_path / "a" / "b" / "export")
    (model / STATISTICS_FILE).unlink()
    (model / "settings.json").write_text(
        load_settings(model).model_copy(update={"domains": ["swap"]}).model_dump_json()
    )
    with pytest.raises(UserError, match="--labeled SHARDS"):
        supcon_mpl.adapt(model, unlabeled_result.pool, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    main(["adapt", str(model), unlabeled_result.pool, "--labeled", toy_shards.location, "--out", str(tmp_path / "new")])
    assert "0 of 7 verdicts changed" in capsys.readouterr().out
    assert len(load_statistics(tmp_path / "new").generator_shifts) == 1


def test_corrupt_statistics_are_rejected(trained_run, tmp_path):
    path = shutil.copytree(trained_run / "model", tmp_path / "model") / STATISTICS_FILE
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(UserError, match="CRC-32"):
        load_statistics(tmp_path / "model")


def test_pools_behind_symbolic_links_are_distinguished(trained_run, pool, tmp_path):
    for month, videos in (("january", ["0001.mp4"]), ("february", ["0002.mp4", "0003.mp4"])):
        (tmp_path / month).mkdir()
        (tmp_path / month / "videos").symlink_to(tmp_path / f"{month}-videos")
        (tmp_path / f"{month}-videos").mkdir()
        for name in videos:
            shutil.copy(pool / name, tmp_path / f"{month}-videos")
    january = supcon_mpl.adapt(trained_run, tmp_path / "january", tmp_path / "first", settings=SETTINGS)
    with pytest.raises(UserError, match="contains a different pool"):
        supcon_mpl.adapt(trained_run, tmp_path / "february", january.run)
    assert supcon_mpl.adapt(january.run, tmp_path / "february", tmp_path / "second", settings=SETTINGS).videos == 2


def test_concurrent_command_and_empty_pool_are_rejected(trained_run, pool, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=r"holds no videos or images$"):
        supcon_mpl.adapt(trained_run, tmp_path / "empty", tmp_path / "new")
    other_command = RunDirectory(tmp_path / "new", MlflowRunInfo())
    other_command.acquire_lock()
    with pytest.raises(UserError, match="another process"):
        supcon_mpl.adapt(trained_run, pool, tmp_path / "new", frames=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,label\nreal/0000.mp4,\n", "has no labels yet"),
        ("video,label\nreal/0000.mp4,maybe\n", "line 2: the label 'maybe'"),
        ("video,label\nnobody.mp4,real\n", "has no video nobody.mp4"),
        ("video,label\nreal/0000.mp4,real\nREAL/0000,fake\n", "line 3: the label conflicts"),
        ("video,label,pool\nreal/0000.mp4,real,set-00000000\n", "line 2: the label is for the pool set-00000000"),
    ],
)
def test_invalid_label_file_is_rejected_with_its_line_number(text, message, toy_shards, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_labels([tmp_path / "labels.csv"], group_by_video(get_all_samples(toy_shards))[0])


def test_names_that_differ_only_in_spaces_keep_their_own_labels(unlabeled_result, monkeypatch, tmp_path):
    monkeypatch.setattr(ShardSet, "get_video_names", lambda _, videos: [" " * video + "a.mp4" for video in videos])
    videos = group_by_video(get_all_samples(ShardSet(unlabeled_result.pool)))[0]
    template = format_label_template(videos[:2], np.zeros(2), Path())
    (tmp_path / "labels.csv").write_text(template.replace(",,", ",real,", 1).replace(",,", ",fake,"))
    assert read_labels([tmp_path / "labels.csv"], videos)[0] == {0: 0, 1: 1}


@pytest.mark.parametrize("fake_fraction", [0, 0.2, 0.5])
def test_experiment_pool_has_disjoint_groups_and_the_requested_fake_fraction(fake_fraction, toy_shards):
    data_config = DataConfig(
        labeled=toy_shards.location, labeled_fraction=0.5, unlabeled_apart=True, unlabeled_fake_share=fake_fraction
    )
    data = select_data(data_config, needs_unlabeled=True)
    assert not set(data.labeled.get_group_ids()) & set(data.unlabeled.get_group_ids())
    assert data.unlabeled.get_column("label").mean() == pytest.approx(fake_fraction)
