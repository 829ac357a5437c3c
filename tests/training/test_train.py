import json
import shutil
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file

from supcon_mpl.common.errors import UserError
from supcon_mpl.models.store import load_settings
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.trainer import train
from support.runs import assert_same_weights, load_run_weights, read_logged_steps, read_metric_records, train_until
from support.steps import create_step_runner

ALL_STEPS = [(stage, step) for stage in ("pretrain", "train", "finetune") for step in range(1, 7)]


@pytest.fixture
def finished_run(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


def test_run_writes_metrics_config_and_models(toy_run, toy_config):
    assert read_logged_steps(toy_run) == ALL_STEPS
    expected_keys = {
        "time",
        "h",
        "accepted",
        "pseudo_fake_share",
        "feedback_share",
        "val_auc",
        "images_per_second",
        "data_wait",
    }
    assert expected_keys <= read_metric_records(toy_run)[11].keys()
    assert load_config(str(toy_run / "config.yaml")) == toy_config()
    assert json.loads((toy_run / "model" / "settings.json").read_text())["synthetic"]
    teacher, student = (load_file(toy_run / "stages" / stage / "model.safetensors") for stage in ("pretrain", "train"))
    assert not torch.equal(teacher["classifier.weight"], student["classifier.weight"])
    assert len(list((toy_run / "checkpoints").iterdir())) == 2


def test_a_run_is_the_same_without_overlap_and_cache(toy_run, toy_config, tmp_path):
    train(toy_config("runtime.overlap=false", "data.cache_gb=0", "validation.every=2"), tmp_path)
    assert_same_weights(load_run_weights(tmp_path), load_run_weights(toy_run))


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["runtime.precision=fp16"],
        ["runtime.zero=2", "optimizer.schedule=cosine"],
        ["method.name=mpl", "method.uda_ramp=5", "optimizer.average=0.7", "validation.keep=best", "validation.every=1"],
    ],
)
def test_resuming_in_every_stage_is_bitwise_exact(toy_config, tmp_path, settings):
    config = toy_config(*settings)
    train(config, tmp_path / "uninterrupted")
    stops = [("pretrain", 3, signal.SIGTERM), ("pretrain", 6, signal.SIGINT), ("train", 3, signal.SIGUSR1)]
    for stop in [*stops, ("finetune", 2, signal.SIGTERM)]:
        train_until(config, tmp_path / "resumed", *stop)
    train(config, tmp_path / "resumed")
    assert_same_weights(load_run_weights(tmp_path / "resumed"), load_run_weights(tmp_path / "uninterrupted"))
    assert read_logged_steps(tmp_path / "resumed") == ALL_STEPS


@pytest.mark.parametrize("corruption", ["truncate", "flip", "record"])
def test_corrupt_newest_checkpoint_falls_back_to_the_previous_one(
    finished_run, toy_run, toy_config, capsys, corruption
):
    shutil.rmtree(finished_run / "model")
    newest = finished_run / "checkpoints" / "3-finetune-000000006"
    target = newest / ("checkpoint.json" if corruption == "record" else "state.safetensors")
    data = target.read_bytes()
    target.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if corruption == "flip" else data[:100])
    with (finished_run / "metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"stage": "fine')
    train(toy_config(), finished_run)
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert_same_weights(load_run_weights(finished_run), load_run_weights(toy_run))
    assert read_logged_steps(finished_run) == ALL_STEPS


def test_changed_settings_are_reported_and_no_file_is_modified(finished_run, toy_config):
    before = {path: path.read_bytes() for path in finished_run.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"seed was 0, now 1; batch.labeled was 8, now 4; train.steps was 6, now 9"):
        train(toy_config("seed=1", "batch.labeled=4", "train.steps=9"), finished_run)
    assert {path: path.read_bytes() for path in before} == before


def test_different_data_is_rejected_and_moved_data_is_accepted(finished_run, toy_run, toy_config, toy_shards, tmp_path):
    moved = shutil.copytree(toy_shards.location, tmp_path / "moved")
    train(toy_config(f"data.labeled={moved}"), finished_run)
    assert_same_weights(load_run_weights(finished_run), load_run_weights(toy_run))
    manifest = json.loads((moved / "manifest.json").read_text())
    (moved / "manifest.json").write_text(json.dumps(manifest | {"fingerprint": "0" * 32}))
    with pytest.raises(UserError, match=r"data\.labeled has different contents"):
        train(toy_config(f"data.labeled={moved}"), finished_run)


def test_last_stage_can_be_extended(finished_run, toy_config, tmp_path):
    for output_directory in (finished_run, tmp_path / "long"):
        train(toy_config("finetune.steps=8"), output_directory)
    assert_same_weights(load_run_weights(finished_run), load_run_weights(tmp_path / "long"))


def test_directory_with_untracked_files_is_rejected(toy_config, tmp_path):
    (tmp_path / "config.yaml").write_text("user data")
    with pytest.raises(UserError, match="would overwrite"):
        train(toy_config(), tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "user data"


def test_a_pretrained_teacher_can_be_shared(toy_run, toy_config, tmp_path):
    train(toy_config("pretrain.steps=0", f"model.teacher_init={toy_run / 'stages' / 'pretrain'}"), tmp_path)
    assert_same_weights(load_run_weights(tmp_path), load_run_weights(toy_run))


def test_model_init_loads_the_weights_of_an_earlier_run(toy_run, toy_config, tmp_path):
    settings = f"model.init={toy_run}", "optimizer.lr=0", "pretrain.steps=0", "finetune.steps=0"
    train(toy_config(*settings, recipe="supervised"), tmp_path)
    assert torch.equal(load_run_weights(tmp_path)["classifier.weight"], load_run_weights(toy_run)["classifier.weight"])
    with pytest.raises(UserError, match=r"model\.backbone=test_resnet"):
        train(toy_config(*settings, "model.backbone=resnet18"), tmp_path / "other")


def test_student_starts_from_teacher_and_zero_acceptance_warns(toy_config, tmp_path, capsys):
    train(toy_config("method.student_from_teacher=true", "method.threshold=1", "finetune.steps=0"), tmp_path)
    assert "no pseudo label has been accepted" in capsys.readouterr().err
    assert_same_weights(load_run_weights(tmp_path), load_file(tmp_path / "stages" / "pretrain" / "model.safetensors"))


def test_diverging_run_raises_and_saves_only_finite_checkpoints(toy_config, tmp_path):
    with pytest.raises(UserError, match=r"lower optimizer\.lr"):
        train(toy_config("optimizer.lr=1e30", "pretrain.steps=80"), tmp_path)
    states = [load_file(path) for path in tmp_path.glob("checkpoints/*/state.safetensors")]
    assert states
    assert all(tensor.isfinite().all() for state in states for tensor in state.values())


def test_saved_config_has_global_batch_sizes(toy_config, tmp_path):
    train(toy_config("batch.per_rank=true", "pretrain.steps=0", "finetune.steps=0", "train.steps=1"), tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["batch"]["per_rank"] is False


def test_best_model_is_selected_by_validation_auc(toy_config, tmp_path):
    settings = "validation.keep=best", "validation.every=1", "optimizer.lr=0.03", "pretrain.steps=0", "finetune.steps=0"
    train(toy_config(*settings, "train.steps=12", recipe="supervised"), tmp_path / "best")
    best = max((record["val_auc"], record["step"]) for record in read_metric_records(tmp_path / "best"))
    best_settings = load_settings(tmp_path / "best")
    assert (best_settings.val_auc, best_settings.step) == best
    train(toy_config(*settings[2:], f"train.steps={best_settings.step}", recipe="supervised"), tmp_path / "short")
    assert_same_weights(load_run_weights(tmp_path / "best"), load_run_weights(tmp_path / "short"))


def test_weight_average_weights_each_step_by_the_decay(toy_config, tmp_path):
    def train_classifier_weight(*settings):
        output_directory = tmp_path / "-".join(settings)
        train(toy_config("pretrain.steps=0", "finetune.steps=0", *settings, recipe="supervised"), output_directory)
        return load_run_weights(output_directory)["classifier.weight"]

    first, second = train_classifier_weight("train.steps=1"), train_classifier_weight("train.steps=2")
    torch.testing.assert_close(
        train_classifier_weight("train.steps=2", "optimizer.average=0.5"), (first + 2 * second) / 3
    )


@pytest.mark.parametrize("backbone", ["resnet50", "resnet101", "resnext50_32x4d", "wide_resnet50_2", "efficientnet_b5"])
def test_the_papers_backbones_train(toy_config, distributed, backbone):
    config = toy_config(f"model.backbone={backbone}", "model.size=64", "batch.labeled=4", "batch.unlabeled=4")
    step_runner, networks = create_step_runner(config, distributed)
    stem_weights = [next(network.parameters()).clone() for network in networks.values()]
    metrics = step_runner.train_step()
    assert not metrics["skipped"]
    assert metrics["h"].isfinite()
    for initial_weight, network in zip(stem_weights, networks.values(), strict=True):
        assert not torch.equal(initial_weight, next(network.parameters()))


def test_trace_contains_teacher_and_student_streams(toy_config, tmp_path):
    train(toy_config("log.trace=2", "pretrain.steps=0", "finetune.steps=0"), tmp_path)
    names = [event["name"] for event in json.loads((tmp_path / "traces/train.json").read_text())["traceEvents"]]
    assert min(names.count("teacher stream"), names.count("student stream")) >= 2
