import pytest
import timm
import torch

from supcon_mpl.common.errors import UserError
from supcon_mpl.models.class_token import skip_unused_tokens
from supcon_mpl.models.detector import ModelSpec
from supcon_mpl.training.trainer import train


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_small_050", "test_efficientnet", "test_vit"])
def test_the_encoder_is_the_backbone_on_pixels_scaled_once(backbone):
    detector = ModelSpec(backbone, 64).build().eval()
    defaults = timm.data.resolve_model_data_config(detector.encoder.backbone)
    images = 255 * torch.rand(2, 3, 64, 64)
    mean, std = (torch.tensor(defaults[name]).view(3, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(detector.encoder(images), detector.encoder.backbone((images / 255 - mean) / std))
    assert detector(images).shape == (2, 2)


def test_a_size_that_the_backbone_cannot_take_names_one_that_it_can():
    with pytest.raises(UserError, match=r"model\.size=299"):
        ModelSpec("inception_v3", 32).build()


def test_a_size_that_splits_a_patch_is_refused_for_a_new_run(toy_config, tmp_path):
    with pytest.raises(UserError, match=r"last 8 rows and columns of 40; set model\.size=32 or model\.size=48"):
        train(toy_config("model.backbone=vit_tiny_patch16_224"), tmp_path)


def test_weights_that_fit_one_size_only_are_not_reported_as_a_failed_download(monkeypatch):
    stored = timm.create_model("resmlp_12_224").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: stored)
    with pytest.raises(UserError, match=r"fit only 224 px images, not 64; set model\.size=224"):
        ModelSpec("resmlp_12_224", 64).build("resmlp_12_224")


@pytest.mark.parametrize(
    ("arguments", "expected_token_count"),
    [({}, 1), ({"reg_tokens": 2, "init_values": 0.5}, 1), ({"global_pool": "avg"}, 5)],
)
def test_skipping_unused_tokens_changes_neither_logits_nor_gradients(arguments, expected_token_count):
    detector, images = ModelSpec("test_vit", 32, arguments=arguments).build(), 255 * torch.rand(3, 3, 32, 32)
    weights, token_counts = list(detector.encoder.parameters()), []
    detector.encoder.backbone.blocks[-1].mlp.register_forward_pre_hook(
        lambda _, inputs: token_counts.append(inputs[0].shape[1])
    )

    def run_forward_backward():
        logits = detector(images)
        return logits, torch.autograd.grad(logits.square().sum(), weights)

    expected = run_forward_backward()
    skip_unused_tokens(detector)
    torch.testing.assert_close(run_forward_backward(), expected, rtol=1e-4, atol=1e-5)
    assert token_counts[-1] == expected_token_count
