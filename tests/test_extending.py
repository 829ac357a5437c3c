"""The manual's own examples, as a user would save them outside the checkout."""

import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import supcon_mpl
from faceshards import plugins
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.transforms.augment import create_plain_view, create_weak_view
from supcon_mpl.models.store import load_model
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.trainer import train
from support.runs import (
    MODULE,
    assert_same_weights,
    load_run_weights,
    read_logged_steps,
    read_metric_records,
    start_ranks,
    wait_for_processes,
    wait_until,
)
from support.streams import create_batch_iterator, get_all_samples

ONE_STAGE = "pretrain.steps=0", "finetune.steps=0"


@pytest.fixture
def working_directory(pytestconfig, tmp_path, monkeypatch):
    """Change to a directory that contains the manual's examples."""
    examples = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/extending.md").read_text(), re.DOTALL)
    names = "debiased", "parts", "layout"
    for name, text in zip(names, examples, strict=True):
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_imported_names", set())
    yield tmp_path
    for name in names:
        sys.modules.pop(name, None)


def test_documented_method_stops_and_resumes_bit_for_bit_on_two_ranks(working_directory, toy_settings):
    method_settings = "method.name=debiased:Debiased", "method.momentum=0.9", "train.steps=40", "checkpoint.every=40"
    command = [*MODULE, "train", "supervised", *toy_settings, *ONE_STAGE, *method_settings, "--out"]
    wait_for_processes(start_ranks([*command, "uninterrupted"], 2))
    ranks = start_ranks([*command, "stopped"], 2)
    wait_until(lambda: ("train", 3) in read_logged_steps(working_directory / "stopped") or ranks[0].poll() is not None)
    ranks[1].send_signal(signal.SIGTERM)
    wait_for_processes(ranks, os.EX_TEMPFAIL)
    assert 3 <= len(read_metric_records(working_directory / "stopped")) < 40
    wait_for_processes(start_ranks([*command, "stopped"], 2))
    assert_same_weights(
        load_run_weights(working_directory / "stopped"), load_run_weights(working_directory / "uninterrupted")
    )
    stopped, uninterrupted = (
        [line["fake_bias"] for line in read_metric_records(working_directory / run)]
        for run in ("stopped", "uninterrupted")
    )
    assert stopped == uninterrupted
    assert len(set(uninterrupted)) > 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["method.name=debiased:Debiased", "method.momentun=1"], "did you mean 'method.momentum'"),
        (["method.name=debiased:Debiased", "method.momentum=2"], "method.momentum: it should be less"),
        (["method.momentum=0.5"], "unknown setting"),
        (["method.name=nowhere:Debiased"], "needs the module nowhere"),
        (["method.name=debiased:Other"], "has no class Other"),
        (["method.name=parts:Dim"], "subclass of supcon_mpl.extend.Method"),
        (["method.name=supcon_mpl.extend:Method"], "lacks step"),
        (["method.name=fixmach"], "fixmatch"),
    ],
)
def test_invalid_method_name_or_setting_is_reported(working_directory, arguments, message):
    with pytest.raises(UserError, match=message):
        load_config("supervised", arguments)


def test_custom_classes_train_and_stored_run_imports_only_trusted_code(
    working_directory, toy_config, toy_shards, toy_run, capsys
):
    parts = "model.classifier=parts:TwoLayers", "data.forgery=parts:Ghost", "data.augmentation=parts:Dim"
    train(
        toy_config(*ONE_STAGE, *parts, "data.forgeries=0.5", "method.name=debiased:Debiased"), working_directory / "run"
    )
    assert load_run_weights(working_directory / "run")["classifier.layers.2.weight"].shape == (2, 64)

    plugins._imported_names.clear()
    del sys.modules["parts"], sys.modules["debiased"]
    for arguments in (
        ["evaluate", "run", toy_shards.location],
        ["predict", "run", "."],
        ["export", "run", "--out", "x"],
    ):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert "--trust parts:TwoLayers" in capsys.readouterr().err
    main(["compare", "run", str(toy_run)])
    assert "debiased:Debiased" in capsys.readouterr().out
    assert sys.modules.keys().isdisjoint({"parts", "debiased"})
    main(["evaluate", "run", toy_shards.location, "--trust", "parts:TwoLayers", "--json"])
    assert json.loads(capsys.readouterr().out)["frame"]["count"] > 0
    assert "debiased" not in sys.modules


def test_custom_forgery_and_augmentation_are_applied(working_directory, toy_shards):
    data = DataConfig(forgeries=1, self_blend=1, forgery="parts:Ghost", augmentation="parts:Dim")
    batch = next(create_batch_iterator(get_all_samples(toy_shards), 8, data=data).iter_batches(0))
    gains = (batch.views / batch.plain[:, None]).flatten(2)
    assert (gains.nanmean(2) - gains.nanmedian(2).values).abs().max() < 1e-4
    assert 0.7 <= gains.nanmean(2).min() < gains.nanmean(2).max() <= 1
    reals, fakes = batch.plain[0::2], batch.plain[1::2]
    assert ((fakes + fakes.flip(3)) - (reals + reals.flip(3))).abs().max() < 2.01
    assert (fakes - reals).abs().mean() > 1


def test_weak_view_is_a_flip_and_a_shift_of_at_most_an_eighth():
    faces = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    identity, flipped, shifted = (
        create_weak_view(faces, torch.tensor([random_values]), 32)
        for random_values in ([0.5] * 3, [0.5, 0.5, 0], [1.0, 0.5, 1])
    )
    torch.testing.assert_close(identity, create_plain_view(faces, 32))
    torch.testing.assert_close(flipped, identity.flip(3))
    torch.testing.assert_close(shifted[..., :-4], identity[..., 4:])


def test_custom_layout_assigns_labels_groups_and_domains(working_directory, toy_videos):
    (working_directory / "videos").mkdir()
    for source in ("0000", "0001"):
        shutil.copy(toy_videos / f"real/{source}.mp4", working_directory / f"videos/orig_{source}.mp4")
        shutil.copy(toy_videos / f"fake/swap/{source}_swap.mp4", working_directory / f"videos/swap_{source}.mp4")
    options = supcon_mpl.ShardOptions(layout="layout:ByPrefix", size=32, frames=1, workers=1, split="train")
    shards = supcon_mpl.shard("videos", "shards", options)
    rows = shards.samples[np.argsort(shards.get_video_names(shards.samples["video"]))]
    assert rows["label"].tolist() == [0, 0, 1, 1]
    assert rows["group"][0] == rows["group"][2] != rows["group"][1] == rows["group"][3]
    assert shards.manifest.domains[rows["domain"][3]] == "swap"


@pytest.mark.parametrize("source", ["safetensors", "pth", "local-dir"])
def test_training_starts_from_local_weights_with_no_network(source, toy_config, tmp_path, monkeypatch):
    arguments = {"depth": 2} if source == "local-dir" else {}
    network, directory = timm.create_model("test_vit", **arguments), tmp_path / "weights"
    directory.mkdir()
    save_file(network.state_dict(), directory / "model.safetensors")
    torch.save(network.state_dict(), directory / "model.pth")
    description = {"architecture": "test_vit", "model_args": arguments, "pretrained_cfg": network.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(description))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    backbone_settings = [f"model.backbone=local-dir:{directory}"] if arguments else ["model.backbone=test_vit"]
    backbone_settings += [] if arguments else [f"model.weights={directory}/model.{source}"]
    frozen = "model.pretrained=true", "model.size=32", "model.tune=norms", "train.steps=1"
    train(toy_config(*ONE_STAGE, *backbone_settings, *frozen, recipe="supervised"), tmp_path / "run")
    shutil.rmtree(directory)
    blocks = load_model(tmp_path / "run").detector.encoder.backbone.blocks
    assert len(blocks) == len(network.blocks)
    assert torch.equal(blocks[1].attn.qkv.weight, network.blocks[1].attn.qkv.weight)
    assert str(tmp_path) not in (tmp_path / "run/model/settings.json").read_text()


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("name", ["absent.safetensors", "other.safetensors", "malicious.pth"])
def test_invalid_backbone_weights_file_is_rejected(name, working_directory, toy_config, toy_run):
    save_file(load_file(toy_run / "model/model.safetensors"), working_directory / "other.safetensors")
    torch.save({"weight": MaliciousPickle()}, working_directory / "malicious.pth")
    with pytest.raises(UserError, match=name):
        train(toy_config(f"model.weights={name}"), working_directory / "run")
    assert not (working_directory / "executed").exists()


def test_stored_model_cannot_make_timm_open_a_file(toy_run, tmp_path):
    model = shutil.copytree(toy_run / "model", tmp_path / "model")
    settings = json.loads((model / "settings.json").read_text()) | {"backbone_arguments": {"checkpoint_path": "x.pth"}}
    (model / "settings.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="checkpoint_path"):
        load_model(model)
