import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from supcon_mpl.common.errors import UserError
from supcon_mpl.data.loading.batch_sampler import BalancedBatchSampler
from supcon_mpl.data.loading.loader import read_faces
from supcon_mpl.data.selection.subsets import is_in_split
from supcon_mpl.data.transforms.augment import create_plain_view
from supcon_mpl.evaluation.evaluate import evaluate
from supcon_mpl.inference.export import CalibratedDetector, _export_onnx
from supcon_mpl.models.detector import ModelSpec
from supcon_mpl.models.store import load_model
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.probe import cross_validate_ridge
from supcon_mpl.probing.ridge import FOLD_COUNT, WeightedMoments, assign_group_folds
from supcon_mpl.training.configuration import load_config, override_config
from supcon_mpl.training.trainer import train
from support.runs import MODULE, assert_same_weights, load_run_weights, start_ranks, train_until, wait_for_processes
from support.streams import get_all_samples

VIT = [
    "model.backbone=test_vit", "model.pretrained=false", "model.size=64",
    "model.readouts=[mean-2,mouth-3,class-4]", "runtime.precision=fp32", "log.every=1",
]  # fmt: skip
STEPS = ["method.name=supcon-mpl", "method.threshold=0.5", "batch.labeled=8", "batch.unlabeled=8"]
STEPS += ["pretrain.steps=4", "train.steps=4"]


@pytest.fixture(scope="module")
def settings(toy_shards):
    return [*VIT, f"data.labeled={toy_shards.location}"]


@pytest.fixture(scope="module")
def probe_run(settings, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("probe") / "run"
    train(load_config("probe", settings), output_directory)
    return output_directory


@pytest.fixture
def computed_counts(monkeypatch):
    """The number of faces in each call of `FeatureCache._compute_features`."""
    counts, compute = [], FeatureCache._compute_features

    def count_and_compute(cache, encoder, samples, *arguments):
        counts.append(len(samples))
        return compute(cache, encoder, samples, *arguments)

    monkeypatch.setattr(FeatureCache, "_compute_features", count_and_compute)
    return counts


@given(st.integers(0, 99), st.integers(1, 59), st.sampled_from([0.03, 1, 10]))
def test_summed_moments_match_the_ridge_of_scikit_learn(seed, split_index, ridge):
    rng = np.random.default_rng(seed)
    features = torch.tensor(100 + rng.normal(size=(60, 9)) * rng.uniform(0.1, 5, 9)).float()
    targets, weights = torch.tensor(rng.choice([-1.0, 1.0], 60)).float(), torch.tensor(rng.uniform(1, 2, 60))
    weights = (weights / weights.sum()).float()
    first, second = (
        WeightedMoments.from_features(features[part], targets[part], weights[part], features[0])
        for part in (slice(split_index), slice(split_index, 60))
    )
    centered = features - weights @ features
    standardized = centered / (weights @ centered.square()).sqrt()
    expected = Ridge(ridge).fit(standardized, targets, weights).predict(standardized)
    np.testing.assert_allclose((first + second).fit_ridge(ridge)(features), expected, atol=2e-3)


def test_penalty_is_selected_on_held_out_groups():
    """Each group's faces are near duplicates, so folds that split groups would reward memorization."""
    torch.manual_seed(0)
    groups, targets = np.arange(400) // 10, (torch.arange(400) // 10 % 2 * 2.0 - 1)
    features = torch.randn(40, 100)[groups] + 0.01 * torch.randn(400, 100) + 0.25 * targets[:, None]

    def select_ridge(folds):
        parts = [
            WeightedMoments.from_features(features[folds == fold], targets[folds == fold], torch.ones(100), features[0])
            for fold in range(FOLD_COUNT)
        ]
        return cross_validate_ridge(parts, (0.03, 10))[1]

    assert (select_ridge(assign_group_folds(groups, 0)), select_ridge(np.arange(400) % FOLD_COUNT)) == (10, 0.03)


def test_blocks_after_the_last_readout_are_dropped():
    detector = ModelSpec("test_vit", 64, readouts=("mean-2", "centre-3", "class-3")).build()
    assert len(detector.encoder.backbone.blocks) == 3
    assert detector.encoder(torch.rand(2, 3, 64, 64)).shape == (2, 3 * detector.encoder.backbone.embed_dim)
    with pytest.raises(UserError, match="only a ViT"):
        ModelSpec("test_resnet", 64, readouts=("mean-2",)).build()


def test_probe_fits_the_train_split_and_its_saved_model_reproduces_the_validation_auc(probe_run, toy_shards):
    settings = load_model(probe_run).settings
    assert settings.stage == "probe"
    model, faces = load_model(probe_run), get_all_samples(toy_shards)[is_in_split(toy_shards, "train")]
    margins = model.detector(create_plain_view(read_faces(faces, 64), 64)).diff()[:, 0].detach()
    assert roc_auc_score(faces.get_column("label"), margins) > 0.65
    assert evaluate(probe_run, toy_shards.location, "val")["frame"]["auc"] == pytest.approx(settings.val_auc)


def test_probe_has_one_classifier_per_generator_and_exports_to_onnx(probe_run, toy_shards):
    model = load_model(probe_run)
    assert model.detector.classifier.weight.any(1).sum() == len(model.settings.domains) > 1
    network, faces = CalibratedDetector(model).eval(), read_faces(get_all_samples(toy_shards)[:5], 64).float()
    session = onnxruntime.InferenceSession(
        _export_onnx(network, faces.shape[-1], "test_vit").model_proto.SerializeToString()
    )
    assert session.run(None, {"faces": faces.numpy()})[0] == pytest.approx(network(faces).detach().numpy(), abs=1e-4)


@pytest.mark.parametrize("corrupt", [lambda _: b"truncated", lambda content: content[:-400] + bytes(400)])
def test_features_are_recomputed_only_for_a_corrupt_file(corrupt, probe_run, settings, computed_counts, tmp_path):
    shutil.copytree(probe_run / "features", tmp_path / "features")
    config = load_config("probe", [*settings, f"data.feature_cache={tmp_path / 'features'}"])
    train(config, tmp_path / "again")
    assert not computed_counts
    path = next((tmp_path / "features").glob("*/*.safetensors"))
    path.write_bytes(corrupt(path.read_bytes()))
    train(config, tmp_path / "recomputed")
    assert len(computed_counts) == 1
    assert_same_weights(load_run_weights(tmp_path / "recomputed"), load_run_weights(probe_run))


@pytest.mark.parametrize(
    "change", ["seed=1", "model.size=48", "model.readouts=[mean-2,mean-3,class-4]", "data.degrade=0.1"]
)
def test_cached_features_are_not_reused_for_different_settings(change, probe_run, settings, tmp_path):
    shutil.copytree(probe_run / "features", tmp_path / "features")
    train(load_config("probe", [*settings, change, f"data.feature_cache={tmp_path / 'features'}"]), tmp_path / "shared")
    train(load_config("probe", [*settings, change, "data.cache_gb=0"]), tmp_path / "uncached")
    assert_same_weights(load_run_weights(tmp_path / "shared"), load_run_weights(tmp_path / "uncached"))
    assert not (tmp_path / "uncached" / "features").exists()


def test_features_beyond_the_memory_limit_are_stored_and_steps_on_them_fail_before_any_work(
    settings, computed_counts, tmp_path
):
    config = load_config("probe", [*settings, "data.cache_gb=1e-6", f"data.feature_cache={tmp_path / 'features'}"])
    with pytest.raises(UserError, match=r"more than data\.cache_gb"):
        train(override_config(config, {"train.steps": 1}), tmp_path / "steps")
    assert not computed_counts
    train(config, tmp_path / "first")
    computed_counts.clear()
    train(config, tmp_path / "second")
    assert not computed_counts


def test_probe_on_two_ranks_matches_one_rank(probe_run, settings, tmp_path):
    wait_for_processes(start_ranks([*MODULE, "train", "probe", *settings, "--out", tmp_path / "two"], 2))
    assert_same_weights(load_run_weights(tmp_path / "two"), load_run_weights(probe_run), 1e-3)


@pytest.mark.parametrize("tune", ["head", "norms"])
def test_steps_after_a_probe_resume_exactly(tune, settings, tmp_path):
    config = load_config("probe", [*settings, *STEPS, f"model.tune={tune}", "validation.deliver=student"])
    train(config, tmp_path / "uninterrupted")
    train_until(config, tmp_path / "resumed", "pretrain", 2)
    train_until(config, tmp_path / "resumed", "train", 3)
    train(config, tmp_path / "resumed")
    assert_same_weights(load_run_weights(tmp_path / "resumed"), load_run_weights(tmp_path / "uninterrupted"))


def test_a_frozen_run_does_not_resume_on_another_backbone(probe_run, settings, tmp_path):
    initial_model = tmp_path / "start"
    shutil.copytree(probe_run / "model", initial_model)
    config = load_config("probe", [*settings, *STEPS, f"model.init={initial_model}"])
    train_until(config, tmp_path / "run", "pretrain", 2)
    train(load_config("probe", [*settings, "seed=1"]), tmp_path / "other")
    shutil.copytree(tmp_path / "other" / "model", initial_model, dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"model\.weights has different contents"):
        train(config, tmp_path / "run")


@given(st.integers(0, 99), st.sampled_from([0, 0.5]))
def test_paired_fake_follows_its_original_and_uses_the_same_views(toy_shards, seed, forgeries):
    samples = get_all_samples(toy_shards)
    sampler = BalancedBatchSampler(samples, True, 16, [seed], forgeries, paired=True)
    batch, fakes = samples[next(sampler.iter_batches(seed))], np.flatnonzero(sampler.kinds == 1)
    assert batch.get_column("label")[fakes - 1].sum() == 0
    for column in ("group", "frame"):
        assert np.array_equal(batch.get_column(column)[fakes], batch.get_column(column)[fakes - 1])
    assert np.array_equal(sampler.view_source_indices[fakes], fakes - 1)
