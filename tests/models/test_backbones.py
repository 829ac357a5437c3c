"""Pretrained weights from a name, a hub, a directory or a file."""

import json
import shutil
from hashlib import sha1
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from faceshards.filesystem import retry
from supcon_mpl.common.errors import UserError
from supcon_mpl.models.backbones import OPENAI_WEIGHTS, create_backbone, find_architecture
from supcon_mpl.models.store import load_settings
from supcon_mpl.training import networks
from supcon_mpl.training.trainer import train
from support.servers import WholeFileHandler, serve

GELU_CLIP, QUICKGELU_CLIP = "vit_base_patch16_clip_224.openai", "vit_base_patch16_clip_quickgelu_224.openai"
SMALL_VIT_ARGUMENTS = {"depth": 1, "embed_dim": 24, "img_size": 32}


@pytest.fixture
def clip_directory(tmp_path):
    """A small CLIP whose config.json, like the published one, names the GELU architecture."""
    directory = tmp_path / "weights"
    directory.mkdir()
    torch.manual_seed(0)
    save_file(
        timm.create_model(QUICKGELU_CLIP, num_classes=0, **SMALL_VIT_ARGUMENTS).state_dict(), directory / OPENAI_WEIGHTS
    )
    config = {"architecture": GELU_CLIP.partition(".")[0], "model_args": SMALL_VIT_ARGUMENTS}
    config["pretrained_cfg"] = timm.get_pretrained_cfg(GELU_CLIP).to_dict(remove_source=True)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture
def hub(clip_directory, tmp_path, monkeypatch):
    """A hub that serves `clip_directory` as every repository, after failing with each of `hub.faults`."""

    class HubHandler(WholeFileHandler):
        def translate_path(self, path):
            return str(Path(self.directory, path.rpartition("/")[2]))

        def send_head(self):
            return self.send_error(self.server.faults.pop()) if self.server.faults else super().send_head()

        def end_headers(self):
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", sha1(self.path.encode()).hexdigest())
            super().end_headers()

    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 5)
    with serve(HubHandler, clip_directory) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def test_clip_weights_give_the_same_features_from_every_source(clip_directory, hub):
    images = torch.randn(2, 3, 32, 32)
    expected = create_backbone(QUICKGELU_CLIP, SMALL_VIT_ARGUMENTS, 32, clip_directory / OPENAI_WEIGHTS)(images)
    assert torch.equal(create_backbone(QUICKGELU_CLIP, SMALL_VIT_ARGUMENTS, 32, QUICKGELU_CLIP)(images), expected)
    for source in (f"local-dir:{clip_directory}", f"hf-hub:timm/{GELU_CLIP}"):
        assert torch.equal(create_backbone(*find_architecture(source), 32, source)(images), expected)


def test_quickgelu_weights_are_refused_for_the_gelu_architecture(clip_directory):
    with pytest.raises(UserError, match=f"model.backbone={QUICKGELU_CLIP}"):
        create_backbone(GELU_CLIP, SMALL_VIT_ARGUMENTS, 32, clip_directory / OPENAI_WEIGHTS)


def test_a_run_that_was_trained_with_gelu_resumes_with_gelu(clip_directory, toy_config, tmp_path, monkeypatch):
    settings = f"model.backbone=local-dir:{clip_directory}", "model.size=32", "pretrain.steps=0", "finetune.steps=0"
    with monkeypatch.context() as patch:
        patch.setattr(networks, "find_architecture", lambda backbone, _: find_architecture(backbone, False))
        train(toy_config(*settings, "train.steps=1", recipe="supervised"), tmp_path / "run")
    train(toy_config(*settings, "train.steps=2", recipe="supervised"), tmp_path / "run")
    stored = load_settings(tmp_path / "run")
    assert (stored.backbone, stored.step) == (GELU_CLIP.partition(".")[0], 2)


def test_a_download_is_retried(hub):
    hub.faults += [500]
    assert create_backbone(QUICKGELU_CLIP, SMALL_VIT_ARGUMENTS, 32, QUICKGELU_CLIP).embed_dim == 24
    assert not hub.faults


def test_a_failed_download_names_the_repository_the_file_and_the_cause(clip_directory, hub):
    shutil.rmtree(clip_directory)
    with pytest.raises(UserError, match=f"could not download {OPENAI_WEIGHTS} of timm/{GELU_CLIP} .*404"):
        create_backbone(QUICKGELU_CLIP, SMALL_VIT_ARGUMENTS, 32, QUICKGELU_CLIP)


def test_a_corrupt_cached_file_is_not_reported_as_a_failed_download(clip_directory, hub):
    (clip_directory / OPENAI_WEIGHTS).write_bytes(b"corrupt")
    with pytest.raises(UserError, match=f"cannot load {OPENAI_WEIGHTS} of timm/{GELU_CLIP}, cached as .*header"):
        create_backbone(QUICKGELU_CLIP, SMALL_VIT_ARGUMENTS, 32, QUICKGELU_CLIP)
