import csv
import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from faceshards.build import ShardOptions, build
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.subsets import is_in_split
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.evaluation.evaluate import evaluate
from supcon_mpl.evaluation.metrics import METRICS
from supcon_mpl.evaluation.predictions import LEVELS, Predictions
from supcon_mpl.training.trainer import train
from support.runs import MODULE, start_ranks, wait_for_processes


@pytest.fixture
def model(toy_run, tmp_path):
    return shutil.copytree(toy_run / "model", tmp_path / "model")


@pytest.fixture(scope="module")
def renamed_shards(toy_videos, tmp_path_factory):
    """The same videos under other names, sharded entirely into the train split or the test split."""
    directory = tmp_path_factory.mktemp("renamed")
    for video in toy_videos.glob("*/**/*.mp4"):
        if video.parent.name in ("real", "swap"):
            copy = directory / "videos" / video.relative_to(toy_videos).with_name(f"x{video.name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(video, copy)
    (directory / "videos/fake/swap").rename(directory / "videos/fake/=1+1")
    options = {split: ShardOptions(size=96, workers=1, split=split) for split in ("train", "test")}
    return {split: build(directory / "videos", directory / split, options[split]) for split in options}


def read_score_rows(result):
    with Path(result["scores"]).open(newline="") as file:
        return list(csv.DictReader(file))


def get_person_ids(shards, rows):
    return {Path(name).name.lstrip("x")[:4] for name in shards.get_video_names(shards.samples["video"][rows])}


def test_json_metrics_match_the_scores_file(model, toy_shards, capsys):
    main(["evaluate", str(model), toy_shards.location, "--json"])
    result = json.loads(capsys.readouterr().out)
    rows = read_score_rows(result)
    assert [row["key"] for row in rows] == toy_shards.keys(np.flatnonzero(is_in_split(toy_shards, "test")))
    assert result["synthetic"]
    assert len(result["domains"]) == 4

    def compute_expected_auc(selected_rows):
        return pytest.approx(
            roc_auc_score(*zip(*((int(r["label"]), float(r["score"])) for r in selected_rows), strict=True))
        )

    assert result["frame"]["auc"] == compute_expected_auc(rows)
    assert result["domains"]["swap"]["frame"]["auc"] == compute_expected_auc(
        r for r in rows if r["domain"] in ("real", "swap")
    )
    videos = [[row for row in rows if row["video"] == name] for name in {row["video"] for row in rows}]
    means = [frames[0] | {"score": np.mean([float(row["score"]) for row in frames])} for frames in videos]
    assert result["video"]["auc"] == compute_expected_auc(means)


def test_three_ranks_with_uneven_slices_match_one_rank(model, toy_shards):
    one = evaluate(model, toy_shards.location)
    single_rank_rows, features = (
        read_score_rows(one),
        Predictions.load(Path(one["scores"]).with_suffix(".npz")).embeddings,
    )
    assert len(single_rank_rows) % 3
    output = wait_for_processes(start_ranks([*MODULE, "evaluate", model, toy_shards.location, "--json"], 3))[0]
    three = json.loads(output[output.index("{") :])
    three_rank_rows = read_score_rows(three)
    for level, metric in product(LEVELS, METRICS):
        assert three[level][metric] == pytest.approx(one[level][metric], abs=1e-3)
    assert Predictions.load(Path(one["scores"]).with_suffix(".npz")).embeddings == pytest.approx(features, abs=1e-2)
    assert [row["key"] for row in three_rank_rows] == [row["key"] for row in single_rank_rows]
    assert [float(row["score"]) for row in three_rank_rows] == pytest.approx(
        [float(r["score"]) for r in single_rank_rows], abs=1e-3
    )


def test_seen_groups_are_excluded_regardless_of_video_names(model, toy_shards, renamed_shards):
    result = evaluate(model, renamed_shards["test"].location)
    unseen = get_person_ids(toy_shards, is_in_split(toy_shards, "test"))
    rows = read_score_rows(result)
    assert {Path(row["video"]).name[1:5] for row in rows} == unseen
    assert result["left_out"]["samples"] == len(renamed_shards["test"].samples) - len(rows) > 0
    assert {row["domain"] for row in rows} == {"real", "'=1+1"}


def test_evaluation_raises_without_unseen_groups(model, toy_shards, renamed_shards):
    with pytest.raises(UserError, match="has seen every group"):
        evaluate(model, toy_shards.location, "train")
    with pytest.raises(UserError, match="no labeled faces in its test split"):
        evaluate(model, renamed_shards["train"].location)


@pytest.mark.parametrize("role", ["labeled", "unlabeled"])
def test_held_out_groups_are_excluded_from_training_when_sets_are_combined(
    toy_config, toy_shards, renamed_shards, role
):
    both = f"data.{role}=[{toy_shards.location},{renamed_shards['train'].location}]"
    data = select_data(toy_config(both).data, needs_unlabeled=True)
    for shards, rows in getattr(data, role).iter_set_rows():
        assert get_person_ids(shards, rows) == get_person_ids(toy_shards, is_in_split(toy_shards, "train"))
    assert data.excluded_count > 0


def test_model_inherits_seen_groups_from_its_initial_run(toy_config, toy_shards, renamed_shards, tmp_path):
    overrides = "pretrain.steps=0", "finetune.steps=0", "train.steps=1"
    train(toy_config(*overrides, f"data.labeled={renamed_shards['train'].location}"), tmp_path / "parent")
    train(toy_config(*overrides, f"model.teacher_init={tmp_path / 'parent'}"), tmp_path / "child")
    with pytest.raises(UserError, match="has seen every group"):
        evaluate(tmp_path / "child", toy_shards.location)


def test_damaged_or_newer_format_model_raises(model, toy_shards):
    (model / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(UserError, match="is damaged"):
        evaluate(model, toy_shards.location)
    (model / "settings.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="newer release"):
        evaluate(model, toy_shards.location)


def test_leaked_groups_are_evaluated_only_in_the_published_set_and_flagged(
    toy_videos, toy_config, renamed_shards, tmp_path
):
    rows = [f"{toy_videos}/real/000{n}.mp4,real,{'test' if n == 0 else 'train'}" for n in range(4)]
    rows += [f"{toy_videos}/fake/swap/000{n}_swap.mp4,fake,{'test' if n == 1 else 'train'}" for n in range(4)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    shards = build(tmp_path / "list.csv", tmp_path / "shards", ShardOptions(size=96, workers=1, as_published=True))
    overrides = "pretrain.steps=0", "finetune.steps=0", "train.steps=1"
    train(toy_config(*overrides, f"data.labeled={shards.location}"), tmp_path / "run")
    training_set_result, other_set_result = (
        evaluate(tmp_path / "run", shard_set.location) for shard_set in (shards, renamed_shards["test"])
    )
    assert (
        training_set_result["as_published"],
        training_set_result["video"]["count"],
        training_set_result["left_out"]["groups"],
    ) == (True, 2, 0)
    assert (other_set_result["as_published"], other_set_result["left_out"]["groups"]) == (True, 4)


def test_videos_with_the_same_name_in_different_domains_are_distinct(toy_videos, toy_config, tmp_path):
    for video in toy_videos.glob("*/**/000[0-5]*.mp4"):
        copy = tmp_path / "videos" / video.relative_to(toy_videos).with_name(f"{video.name[:4]}.mp4")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(video, copy)
    shards = build(tmp_path / "videos", tmp_path / "shards", ShardOptions(size=64, frames=2, workers=1))
    settings = f"data.labeled={shards.location}", "data.labeled_domains=[SWAP,bl*]", "train.steps=1"
    train(toy_config("pretrain.steps=0", "finetune.steps=0", *settings), tmp_path / "run")
    result = evaluate(tmp_path / "run", shards.location)
    groups = result["video"]["groups"]
    assert result["video"]["count"] == 5 * groups
    assert {name: metrics["known"] for name, metrics in result["domains"].items()} == {
        "swap": True, "blur": True, "grid": False, "lipsync": False,
    }  # fmt: skip
    assert [result[kind]["video"]["count"] for kind in ("known", "unknown")] == [3 * groups] * 2
    unknown = [row for row in read_score_rows(result) if row["domain"] not in ("swap", "blur")]
    expected = roc_auc_score([int(row["label"]) for row in unknown], [float(row["score"]) for row in unknown])
    assert result["unknown"]["frame"]["auc"] == pytest.approx(expected)


def test_robustness_sweep_scores_degraded_faces_without_changing_the_main_result(model, toy_shards, capsys):
    plain, swept = evaluate(model, toy_shards.location), evaluate(model, toy_shards.location, robustness=True)
    assert swept["frame"] == plain["frame"]
    errors = {name: metrics["frame"]["calibration_error"] for name, metrics in swept["robustness"].items()}
    assert len(set(errors.values())) == 9
