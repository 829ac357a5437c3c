import csv
import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

from supcon_mpl import OstOptions, UserError, evaluate
from supcon_mpl.cli import main
from supcon_mpl.data.selection.subsets import is_in_split
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.inference.ost_templates import OstFaces, select_ost_samples
from supcon_mpl.inference.predictor import Predictor
from supcon_mpl.models.store import load_model
from supcon_mpl.training.trainer import train
from support.runs import (
    MODULE,
    assert_same_weights,
    create_cpu_environment,
    find_free_port,
    start_process,
    wait_for_processes,
)
from support.steps import copy_state_dict


@pytest.fixture(scope="module")
def model(trained_run):
    return Predictor(trained_run).model


@pytest.fixture(scope="module")
def faces(model, toy_shards):
    return [
        OstFaces.from_samples(samples, model.settings.size)
        for samples in select_ost_samples(model, [toy_shards.location])
    ]


@pytest.mark.parametrize("options", [{}, {"choice": "nearest"}, {"choice": "average", "steps": 2}])
def test_margin_is_independent_of_the_batch_and_the_model_is_unchanged(model, faces, options):
    (templates, test_faces), before = faces, copy_state_dict(model.detector)
    adapter = OstAdapter(model, templates, OstOptions(**options))

    def compute_margins(indices):
        return adapter.compute_margins(test_faces.images[indices], test_faces.landmarks[indices], indices).tolist()

    batch_margins = compute_margins([0, 1, 2, 3, 4])
    assert compute_margins([4, 2]) + compute_margins([1]) == [batch_margins[4], batch_margins[2], batch_margins[1]]
    assert_same_weights(copy_state_dict(model.detector), before)
    assert all(weight.grad is None for weight in model.detector.parameters())
    plain = model.detector(test_faces.images[:5].to(model.detector.device)).diff()[:, 0].tolist()
    assert batch_margins != pytest.approx(plain, abs=1e-3)
    adapter = OstAdapter(model, templates, OstOptions(lr=0, **options))
    assert compute_margins([0, 1, 2, 3, 4]) == pytest.approx(plain, abs=1e-4)


def test_default_step_does_not_overshoot_with_large_classifier_weights(model, faces):
    scaled_model, (templates, test_faces) = deepcopy(model), faces
    scaled_model.detector.classifier.weight.data *= 30
    plain = scaled_model.detector(test_faces.images[:8].to(model.detector.device)).diff()[:, 0].detach().cpu().numpy()

    def compute_mean_shift(**options):
        adapter = OstAdapter(scaled_model, templates, OstOptions(**options))
        return abs(adapter.compute_margins(test_faces.images[:8], test_faces.landmarks[:8], range(8)) - plain).mean()

    assert 0 < compute_mean_shift() < plain.std() < compute_mean_shift(limit=0)


def test_templates_are_training_faces_and_calibration_faces_are_validation_ones(model, toy_shards):
    for samples, split in zip(select_ost_samples(model, [toy_shards.location]), ("train", "val"), strict=True):
        assert is_in_split(toy_shards, split)[samples.rows].all()
        assert set(samples.get_column("label")) == {0, 1}


def read_scores(result):
    return np.array([float(row["score"]) for row in csv.DictReader(Path(result["scores"]).read_text().splitlines())])


def test_faces_without_landmarks_keep_their_plain_score_and_are_counted(trained_run, toy_shards, tmp_path, capsys):
    run, shards = (
        shutil.copytree(trained_run, tmp_path / "run"),
        shutil.copytree(toy_shards.location, tmp_path / "shards"),
    )
    samples = toy_shards.samples.copy()
    samples["landmarks"][np.flatnonzero(is_in_split(toy_shards, "test"))[:3]] = np.nan
    np.save(shards / "samples.npy", samples)
    main(["evaluate", str(run), str(shards), "--ost", "--json"])
    adapted, plain = json.loads(capsys.readouterr().out), evaluate(run, shards)
    assert adapted["ost"]["not_adapted"] == 3
    assert np.flatnonzero(read_scores(adapted) == read_scores(plain)).tolist() == [0, 1, 2]


def test_model_outside_its_run_requires_explicit_templates(trained_run, toy_shards, other_shards, tmp_path):
    model = shutil.copytree(trained_run / "model", tmp_path / "model")
    with pytest.raises(UserError, match="--templates SHARDS"):
        evaluate(model, toy_shards.location, ost=OstOptions())
    with pytest.raises(UserError, match="has seen every group"):  # their labels would leak through the templates
        evaluate(model, other_shards.location, "train", OstOptions(templates=other_shards.location))


def test_templates_come_only_from_the_labeled_groups_of_the_run(toy_config, toy_shards, tmp_path):
    config = toy_config("data.labeled_groups=2", "pretrain.steps=0", "train.steps=1", "finetune.steps=0")
    train(config, tmp_path / "run")
    templates, _ = select_ost_samples(load_model(tmp_path / "run"), [toy_shards.location])
    assert set(templates.get_column("group")) == set(select_data(config.data, True).labeled.get_column("group"))


def test_second_rank_adapts_identically_without_the_run_directory(trained_run, toy_shards, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    single_rank_scores = read_scores(evaluate(run, toy_shards.location, ost=OstOptions()))
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "WORLD_SIZE": 2}
    ranks = [
        start_process(
            [*MODULE, "evaluate", path, toy_shards.location, "--ost", "--json"],
            env=create_cpu_environment(RANK=rank, **rendezvous),
        )
        for rank, path in enumerate([run, tmp_path / "absent"])
    ]
    output = wait_for_processes(ranks)[0]
    assert read_scores(json.loads(output[output.index("{") :])) == pytest.approx(single_rank_scores, abs=1e-3)
