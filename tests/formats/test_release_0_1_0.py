"""What release 0.1.0 stored opens completely. write_0_1_0.py made the archive."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from faceshards.filesystem.outputs import OutputDirectory
from faceshards.grouping.audit import audit_shard_set
from faceshards.shardset import ShardSet
from faceshards.store.legacy import list_shard_set_files
from supcon_mpl import api
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.inference.significance import get_undecided_reason
from supcon_mpl.models.store import load_model
from support.runs import assert_same_weights, load_run_weights, read_logged_steps


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return the recorded results."""
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def train(expected, output_directory, *overrides):
    main(["train", "supcon-mpl", *expected["settings"], "data.labeled=shards", *overrides, "--out", output_directory])


def test_shards_open_completely_and_are_recognized_without_a_marker(expected):
    shards = ShardSet("shards")
    assert sum(count.samples for count in audit_shard_set(shards).counts) == len(shards.samples) == 120
    assert all(shards.read_jpeg(row).startswith(b"\xff\xd8") for row in range(120))
    for name in ("shards", "unfinished-shards"):
        directory = OutputDirectory(Path(name), "shards", list_shard_set_files)
        assert directory.is_managed and not directory.has_untracked_files()


def test_a_model_scores_the_same_and_remembers_its_groups(expected):
    result = api.evaluate("run", "shards")
    with Path(result["scores"]).open() as file:
        scores = {row["key"]: float(row["score"]) for row in csv.DictReader(file)}
    assert np.ptp(list(expected["scores"].values())) > 0.01
    assert scores == pytest.approx(expected["scores"], abs=1e-4)
    assert result["frame"]["auc"] == expected["frame_auc"]
    assert len(list(Path("run/evaluations").glob("*.*z"))) == 1
    with pytest.raises(UserError, match="has seen every group"):
        api.evaluate("run", "shards", "train")
    assert "8 videos or more" in get_undecided_reason(load_model(Path("run")))


def test_a_checkpoint_resumes_from_its_weights_and_its_optimizer(expected):
    before = load_file("stopped/checkpoints/2-train-000000002/state.safetensors")
    train(expected, "stopped", "checkpoint.every=1", "finetune.steps=0")
    after = load_file("stopped/checkpoints/2-train-000000003/state.safetensors")
    assert read_logged_steps(Path("stopped"))[59:] == [("pretrain", 60), *(("train", step) for step in range(1, 5))]
    assert after.keys() == before.keys()
    steps = [name for name in before if name.endswith("/step")]
    assert steps and all(after[name] == before[name] + 1 for name in steps)
    for name in (name for name in before if name.startswith("weights/")):
        torch.testing.assert_close(after[name], before[name], rtol=0, atol=0.01)  # one of Adam's steps
    for name in (name for name in before if name.endswith("exp_avg_sq")):
        assert (after[name] >= 0.99 * before[name]).all()
    assert len(list(Path("stopped/checkpoints").iterdir())) == 2


def test_a_runs_scores_count_until_it_is_lengthened(expected):
    before = load_run_weights(Path("run"))
    Path("run/model/notes.txt").write_text("mine")
    train(expected, "run")
    assert_same_weights(load_run_weights(Path("run")), before)
    assert api.compare("run").comparison.results[0]["auc"] == expected["frame_auc"]
    train(expected, "run", "finetune.steps=3")
    assert not api.compare("run").comparison.results
    assert Path("run/model/notes.txt").read_text() == "mine"
    assert not list(Path("run").rglob("edited-*"))


def test_an_experiment_goes_on_without_training_again(expected):
    before = json.loads(Path("experiment/results.json").read_text())["results"]
    (run,) = Path("experiment/runs").glob("*/*/*")
    records = (run / "metrics.jsonl").read_bytes()
    main(["experiment", "protocol.yaml", *expected["settings"], "--out", "experiment"])
    after = json.loads(Path("experiment/results.json").read_text())["results"]
    assert [result["auc"] for result in after] == [result["auc"] for result in before]
    assert (run / "metrics.jsonl").read_bytes() == records
