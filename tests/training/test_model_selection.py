import json
import shutil

import numpy as np
import pytest

from supcon_mpl.common.errors import UserError
from supcon_mpl.inference.significance import get_undecided_reason, is_significantly_worse, run_permutation_test
from supcon_mpl.models.store import Calibration, ModelSettings, SignificanceTest, StoredModel, load_settings
from supcon_mpl.training import batch_source
from supcon_mpl.training.provenance import ValidationResult
from supcon_mpl.training.trainer import train
from support.runs import assert_same_weights, load_run_weights

ONE_STEP_PER_STAGE = "pretrain.steps=1", "train.steps=1", "finetune.steps=1"


def create_evidence(videos_per_class, p_value=0.001):
    return SignificanceTest(real_videos=videos_per_class, fake_videos=videos_per_class, p_value=p_value)


@pytest.fixture
def train_with_aucs(toy_config, tmp_path, monkeypatch):
    """A function that trains with a fixed sequence of validation AUCs, since the toy set has one validation group."""

    def train_and_load_settings(aucs, *settings):
        remaining_aucs = iter(aucs)
        monkeypatch.setattr(
            batch_source,
            "validate_detector",
            lambda *_: ValidationResult(next(remaining_aucs), Calibration(), create_evidence(50)),
        )
        train(toy_config(*ONE_STEP_PER_STAGE, *settings), tmp_path)
        return load_settings(tmp_path)

    return train_and_load_settings


def read_stage_weights(run, stage):
    return (run / "stages" / stage / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("aucs", "stage"), [([0.865, 0.5, 0.8, 0.524], "pretrain"), ([0.7, 0.5, 0.9, 0.6], "teacher")])
def test_teacher_is_selected_if_the_student_is_significantly_worse(train_with_aucs, tmp_path, capsys, aucs, stage):
    settings = train_with_aucs(aucs)
    assert (settings.stage, settings.val_auc, settings.instead_of.val_auc) == (stage, max(aucs), aucs[-1])
    assert (tmp_path / "model/model.safetensors").read_bytes() == read_stage_weights(tmp_path, stage)
    assert "The teacher is the final model" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "stages" / stage)
    assert train_with_aucs([]) == settings
    assert train_with_aucs([], "validation.deliver=student").stage == "finetune"


@pytest.mark.parametrize(
    ("student", "teacher", "video_count", "expected"),
    [
        (0.524, 0.865, 5, True),
        (0.95, 0.99, 500, True),
        (0.98, 0.99, 5000, False),
        (0.8, 0.85, 5, False),
        (0.5, 1.0, 3, False),
        (0.4, 0.55, 50, False),
    ],
)
def test_is_significantly_worse(student, teacher, video_count, expected):
    assert is_significantly_worse(student, teacher, create_evidence(video_count)) == expected


def compute_undecided_reason(class_distance, video_count, seed=0):
    """Return the undecided reason for `video_count` videos, each of 32 nearly identical frames."""
    rng, video_ids = np.random.default_rng(seed), np.arange(video_count).repeat(32)
    margins = (
        class_distance * (video_ids % 2)
        + rng.standard_normal(video_count)[video_ids]
        + 0.1 * rng.standard_normal(len(video_ids))
    )
    settings = ModelSettings.model_construct(
        val_auc=0.5, evidence=run_permutation_test(margins, video_ids % 2, video_ids)
    )
    return get_undecided_reason(StoredModel(None, settings, None))


def test_model_is_undecided_unless_validation_beats_chance():
    assert "8 videos or more" in compute_undecided_reason(class_distance=100, video_count=6)
    assert compute_undecided_reason(class_distance=100, video_count=8) is None
    assert compute_undecided_reason(class_distance=1, video_count=100) is None
    assert "is not significant" in compute_undecided_reason(class_distance=-1, video_count=100)
    assert (
        sum(compute_undecided_reason(class_distance=0, video_count=10, seed=seed) is None for seed in range(100)) <= 10
    )


@pytest.mark.parametrize("corruption", ["delete", "truncate", "flip"])
def test_final_model_is_kept_when_stage_models_are_corrupt(toy_run, toy_config, tmp_path, capsys, corruption):
    run = shutil.copytree(toy_run, tmp_path / "run")
    for path in run.glob("stages/*/model.safetensors"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.unlink()
        if corruption != "delete":
            path.write_bytes(data[:1000] if corruption == "truncate" else data)
    train(toy_config(), run)
    assert_same_weights(load_run_weights(run), load_run_weights(toy_run))
    assert "does not show that this model is better than chance" in capsys.readouterr().out
    shutil.rmtree(run / "model")
    with pytest.raises(UserError, match="remove the newest checkpoint"):
        train(toy_config(), run)


def test_corrupt_final_model_is_rewritten(toy_run, toy_config, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    for name in ("model/groups.npz", "mlflow.json", "shards.json"):
        (run / name).write_bytes((run / name).read_bytes()[:20])
    train(toy_config(), run)
    assert (run / "model/groups.npz").stat().st_size == (toy_run / "model/groups.npz").stat().st_size
    assert json.loads((run / "mlflow.json").read_text())["status"] == "FINISHED"
