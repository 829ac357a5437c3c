import json
import re
import shutil

import pytest

from faceshards.build import ShardOptions, build
from supcon_mpl import api
from supcon_mpl.cli import main
from supcon_mpl.evaluation.exposure import get_exposure
from supcon_mpl.models.store import load_settings
from supcon_mpl.training.trainer import train

SHORT_RUN_OVERRIDES = "pretrain.steps=1", "train.steps=1", "finetune.steps=0", "data.labeled_domains=[swap]"
GENERATORS = ("swap", "grid", "blur", "lipsync")


@pytest.fixture(scope="module")
def pool_run(toy_config, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("pool_run") / "run"
    train(
        toy_config(*SHORT_RUN_OVERRIDES, "data.unlabeled_domains=[swap,grid]", "validation.deliver=student"),
        run_directory,
    )
    return run_directory


def get_exposures(run):
    return [get_exposure(load_settings(run), name, "another set") for name in GENERATORS]


def test_results_distinguish_labeled_unlabeled_and_unseen_generators(pool_run, toy_run, toy_shards, tmp_path, capsys):
    run, baseline = (shutil.copytree(directory, tmp_path / directory.name) for directory in (pool_run, toy_run))
    result = api.evaluate(run, toy_shards.location)
    assert [result["domains"][name]["met"] for name in GENERATORS] == ["labels", "pool", "never", "never"]
    assert result["met"]["pool"]["frame"] == result["domains"]["grid"]["frame"]
    assert result["met"]["never"]["video"]["count"] < result["unknown"]["video"]["count"]
    main(["evaluate", str(baseline), toy_shards.location])
    assert re.search(r"\bswap\W+labeled\b", capsys.readouterr().out)
    assert [row["met"] for row in api.compare(run, baseline).comparison.results[:2]] == ["mixed", "labels"]
    assert get_exposures(run / "stages/pretrain") == ["labels", "never", "never", "never"]


def test_pool_exposure_is_inherited_and_uncertain_for_a_legacy_parent(pool_run, toy_config, tmp_path):
    parent = shutil.copytree(pool_run / "model", tmp_path / "parent")
    child_config = toy_config(*SHORT_RUN_OVERRIDES, "pretrain.steps=0", f"model.init={parent}", recipe="supervised")
    train(child_config, tmp_path / "child")
    assert get_exposures(tmp_path / "child") == ["labels", "pool", "never", "never"]
    settings = json.loads((parent / "settings.json").read_text())
    del settings["data"], settings["data_is_complete"]
    (parent / "settings.json").write_text(json.dumps(settings))
    train(child_config, tmp_path / "child of legacy parent")
    assert (
        get_exposures(parent)
        == get_exposures(tmp_path / "child of legacy parent")
        == ["labels", *["not_with_labels"] * 3]
    )


def test_exposure_is_uncertain_for_a_pool_without_labels(toy_config, toy_videos, tmp_path):
    options = ShardOptions(size=96, frames=1, workers=1, layout="unlabeled")
    pool = build(toy_videos / "fake/grid", tmp_path / "pool", options)
    train(
        toy_config(*SHORT_RUN_OVERRIDES, f"data.unlabeled={pool.location}", "validation.deliver=student"),
        tmp_path / "run",
    )
    assert get_exposures(tmp_path / "run") == ["labels", *["not_with_labels"] * 3]
