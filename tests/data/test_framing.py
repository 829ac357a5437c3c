"""Faces from any shard set or image are framed as in the model's training."""

import shutil

import cv2
import numpy as np
import pytest

from faceshards.build import ShardOptions, build
from faceshards.faces.framing import measure_framing
from faceshards.grouping.audit import audit_shard_set
from faceshards.shardset import ShardSet
from faceshards.store.manifest import BOX_ALIGNMENT, LANDMARK_ALIGNMENT, MANIFEST_FILENAME
from shards.shard_media import save_image, write_texture_images
from supcon_mpl import api
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.framing import (
    MAX_SHIFT_FRACTION,
    compute_common_crop,
    compute_window,
    is_framing_shifted,
)
from supcon_mpl.data.selection.samples import FULL_WINDOW
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.evaluation.splits import UnseenSplit
from supcon_mpl.inference.predictor import Predictor
from supcon_mpl.models.store import load_model
from supcon_mpl.training.trainer import train

ONE_STEP_OVERRIDES = "pretrain.steps=0", "train.steps=1", "finetune.steps=0"


def read_stored_pixels(shards, row):
    return cv2.imdecode(np.frombuffer(shards.read_jpeg(row), np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def approximate_framing(framing):
    return pytest.approx([framing.scale, framing.x, framing.y], abs=0.02)


def measure_sample_framing(samples):
    return list(measure_framing((samples.get_landmarks() + 1) / 2 * 1000, 1000).model_dump().values())


@pytest.fixture(scope="module")
def tight_shards(other_shards, tmp_path_factory):
    """Another tool's crops: tight and off-center."""
    directory = tmp_path_factory.mktemp("tight")
    for row in np.unique(other_shards.samples["video"], return_index=True)[1]:
        name = other_shards.get_video_names(other_shards.samples["video"][[row]])[0]
        save_image(directory / "in" / name.replace(".mp4", ".png"), read_stored_pixels(other_shards, row)[12:82, 15:85])
    return build(directory / "in", directory / "out", ShardOptions(size=96, cropped=True, workers=1))


@pytest.fixture(scope="module")
def tight_run(tight_shards, toy_config, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "tight"
    train(toy_config(*ONE_STEP_OVERRIDES, f"data.labeled={tight_shards.location}", recipe="supervised"), run_directory)
    return run_directory


def test_a_set_records_its_framing(tight_shards, other_shards, tmp_path):
    assert (tight_shards.manifest.alignment, other_shards.manifest.alignment) == (LANDMARK_ALIGNMENT, BOX_ALIGNMENT)
    assert tight_shards.manifest.framing.scale == pytest.approx(other_shards.manifest.framing.scale * 96 / 70, rel=0.05)
    legacy_directory = shutil.copytree(tight_shards.location, tmp_path / "old")
    manifest = tight_shards.manifest.model_copy(update={"alignment": BOX_ALIGNMENT, "margin": 1.3})
    (legacy_directory / MANIFEST_FILENAME).write_text(manifest.model_dump_json(exclude={"framing", "job"}))
    assert ShardSet(legacy_directory).crop == tight_shards.crop


def test_predict_crops_a_video_with_the_training_framing(tight_shards, tight_run, toy_videos):
    predictor = Predictor(tight_run)
    faces = list(predictor.extract_faces(toy_videos / "real/0000.mp4"))
    actual = measure_framing(np.array([face.landmarks for face in faces]), 96)
    assert [actual.scale, actual.x, actual.y] == approximate_framing(tight_shards.crop.framing)


def test_predict_narrows_wide_crops_and_rejects_tight_ones(tight_shards, tight_run, toy_run, toy_shards, tmp_path):
    wide_image = save_image(tmp_path / "wide.png", read_stored_pixels(toy_shards, 0))
    (face,) = Predictor(tight_run, cropped=True).extract_faces(wide_image)
    assert list(measure_framing(face.landmarks[None], 96).model_dump().values()) == approximate_framing(
        tight_shards.crop.framing
    )
    tight_image = save_image(tmp_path / "close.png", read_stored_pixels(toy_shards, 0)[20:82, 17:79])
    (prediction,) = Predictor(toy_run, cropped=True)(tight_image)
    assert "cropped more tightly" in prediction.error


def test_evaluation_narrows_wide_crops_and_rejects_tight_ones(tight_shards, tight_run, toy_run, toy_shards):
    assert measure_sample_framing(
        UnseenSplit.from_model(load_model(tight_run), toy_shards, "train").samples
    ) == approximate_framing(tight_shards.crop.framing)
    with pytest.raises(UserError, match=r"cropped more tightly than the model's.*data.framed_like="):
        UnseenSplit.from_model(load_model(toy_run), tight_shards, "test")


def test_training_converts_its_sets_to_the_tightest_framing(tight_shards, toy_config):
    data = select_data(toy_config(f"data.unlabeled={tight_shards.location}").data, needs_unlabeled=True)
    assert data.crop == tight_shards.crop
    assert measure_sample_framing(data.labeled) == approximate_framing(
        tight_shards.crop.framing
    ) and measure_sample_framing(data.unlabeled) == approximate_framing(tight_shards.crop.framing)


def test_a_model_can_be_framed_for_a_set_that_it_does_not_train_on(tight_shards, toy_config, toy_shards):
    data = select_data(toy_config(f"data.framed_like={tight_shards.location}").data, needs_unlabeled=True)
    assert data.crop == tight_shards.crop and {shards.location for shards in data.sets} == {toy_shards.location}


def test_an_experiment_rejects_tight_test_crops_before_it_trains(tight_shards, toy_shards, tmp_path):
    roles = {"shards.ffpp": toy_shards.location, "shards.celebdf": tight_shards.location}
    domain_keys = "domains.DF", "domains.F2F", "domains.FS", "domains.NT"
    with pytest.raises(UserError, match="cropped more tightly"):
        api.experiment("cross-dataset", tmp_path, roles | dict.fromkeys(domain_keys, "swap"))
    assert not (tmp_path / "runs").exists()


def test_margins_give_an_exact_window(toy_shards, toy_videos, tmp_path):
    wide_crops = build(toy_videos / "real/0000.mp4", tmp_path, ShardOptions(size=32, margin=2.6, workers=1))
    assert compute_common_crop([wide_crops, toy_shards]) == toy_shards.crop
    assert compute_window(wide_crops, toy_shards.crop) == pytest.approx((0.25, 0.25, 0.75, 0.75))


def test_crops_with_opposite_offsets_use_their_intersection(tight_shards):
    sets = [ShardSet(tight_shards.location) for _ in range(2)]
    for shards, x in zip(sets, (0.4, 0.6), strict=True):
        shards.crop = tight_shards.crop.model_copy(
            update={"framing": tight_shards.crop.framing.model_copy(update={"x": x})}
        )
    windows = [compute_window(shards, compute_common_crop(sets)) for shards in sets]
    assert np.array(windows) == pytest.approx(np.array([[0, 0.1, 0.8, 0.9], [0.2, 0.1, 1, 0.9]]))


def test_a_set_without_landmarks_cannot_be_combined_with_another(toy_shards, tmp_path):
    faceless = build(write_texture_images(tmp_path / "in", 2), tmp_path / "out", ShardOptions(size=32, cropped=True))
    with pytest.raises(UserError, match="has landmarks"):
        compute_common_crop([toy_shards, faceless])


def test_differently_framed_classes_are_a_shortcut(toy_shards, tmp_path):
    for row in range(4):
        save_image(tmp_path / f"in/real/{row}.png", read_stored_pixels(toy_shards, row))
        save_image(tmp_path / f"in/fake/{row}.png", read_stored_pixels(toy_shards, row)[12:84, 12:84])
    shards = build(tmp_path / "in", tmp_path / "out", ShardOptions(size=96, cropped=True, workers=1))
    assert any("framed differently" in finding.detail for finding in audit_shard_set(shards).findings)


def test_slightly_shifted_crops_are_accepted_for_scoring_but_not_for_training(tight_shards):
    framing = tight_shards.crop.framing
    shifted, far_shifted = (
        tight_shards.crop.model_copy(update={"framing": framing.model_copy(update={"y": framing.y + offset})})
        for offset in (0.1, 0.2)
    )
    assert compute_window(tight_shards, shifted, MAX_SHIFT_FRACTION) == FULL_WINDOW
    assert is_framing_shifted(tight_shards, shifted) and not is_framing_shifted(tight_shards, tight_shards.crop)
    for crop, *tolerance in ([shifted], [far_shifted, MAX_SHIFT_FRACTION]):
        with pytest.raises(UserError, match="cropped more tightly"):
            compute_window(tight_shards, crop, *tolerance)
