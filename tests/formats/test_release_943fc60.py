"""What commit 943fc60 stored opens completely. write_943fc60.py made the archive."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import supcon_mpl
from faceshards.synthetic import write_pool
from supcon_mpl.adaptation.record import read_pool_record
from supcon_mpl.models.store import load_model, load_settings, load_statistics
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.training.checkpoints import read_newest_checkpoint
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.run_directory import open_run_files
from support.runs import assert_same_weights, load_run_weights


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return the recorded results."""
    with tarfile.open(Path(__file__).with_name("943fc60.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["probe", "adapted", "export"])
def test_a_model_gives_the_same_scores_and_decisions(expected, name):
    result = supcon_mpl.evaluate(name, "shards")
    with Path(result["scores"]).open() as file:
        scores = {row["key"]: float(row["score"]) for row in csv.DictReader(file)}
    assert np.ptp(list(expected["scores"][name].values())) > 0.01
    assert scores == pytest.approx(expected["scores"][name], abs=1e-4)
    assert result["decision"] == expected["decisions"][name]
    assert (result["decision"]["fitted"] is not None) == (name == "export")


def test_the_exported_onnx_file_gives_the_same_auc(expected):
    actual, reference = (
        supcon_mpl.evaluate(name, "shards")["frame"]["auc"] for name in ("export/model.onnx", "export")
    )
    assert actual == reference


def test_stored_features_are_read_and_not_computed_again(expected, monkeypatch):
    monkeypatch.setattr(FeatureCache, "_compute_features", lambda *_: pytest.fail("features were computed"))
    settings = {"model.init": "probe", "data.feature_cache": "probe/features"}
    supcon_mpl.train("probe", "refitted", expected["probe_settings"] | settings)
    actual, reference = (load_run_weights(Path(name)) for name in ("refitted", "probe"))
    assert_same_weights(actual, reference, 1e-3)


def test_an_adapted_run_keeps_its_pool_record_and_its_checkpoint(expected):
    record = read_pool_record(Path("adapted"))
    assert (record.videos, record.labels, record.learnt) == (50, 10, True)
    checkpoint = read_newest_checkpoint(open_run_files(Path("adapted")))
    assert (checkpoint.record.stage, checkpoint.record.step) == ("train", 5)
    assert checkpoint.tensors["method/0/evidence"].shape == (50,)
    assert load_config("adapted/config.yaml").pool.reveal == 40


@pytest.mark.parametrize("name", ["adapted", "export"])
def test_an_adapted_model_adapts_again_without_its_pool_and_keeps_its_head(expected, name):
    shutil.rmtree("pool")
    write_pool(Path("uploads"), "grid", people=3, frames=1, seed=5)
    result = supcon_mpl.adapt(name, "uploads", "again", labeled=["shards"])
    assert_same_weights(load_model(result.run).detector.state_dict(), load_model(Path(name)).detector.state_dict())
    assert load_settings(result.run).threshold == load_settings(Path(name)).threshold
    assert load_statistics(result.run).classes
