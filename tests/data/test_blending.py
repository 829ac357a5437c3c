import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from supcon_mpl.data.batch import Views
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.data.transforms import blending, degrade
from supcon_mpl.inference.ost_templates import OstFaces
from supcon_mpl.training.trainer import train
from support.runs import read_metric_records
from support.streams import create_batch_iterator


@pytest.fixture(scope="module")
def faces(toy_shards):
    ost_faces = OstFaces.from_samples(
        Samples.from_sets([(toy_shards, np.flatnonzero(toy_shards.samples["label"] == 0)[:8])]), 64
    )
    return ost_faces.images.round().byte(), torch.from_numpy(ost_faces.landmarks)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(0, 1))
def test_a_forgery_differs_at_the_mouth_and_nowhere_beyond_the_face(faces, seed, shift):
    images, landmarks = faces
    random_values = torch.rand(8, blending.RANDOM_VALUE_COUNT, generator=torch.Generator().manual_seed(seed))
    forged = blending.blend_faces(images, landmarks, images.roll(shift, 0), landmarks.roll(shift, 0), random_values)
    for changed, points in zip((forged != images).any(1), (landmarks + 1) * 32, strict=True):
        changed_pixels, eye_distance = changed.nonzero().flip(1) + 0.5, (points[1] - points[0]).norm()
        assert (changed_pixels - points.mean(0)).norm(dim=1).max() < 1.9 * eye_distance
        assert (changed_pixels - points[3:].mean(0)).norm(dim=1).min() < 3
    single_forgery = blending.blend_faces(
        images[:1], landmarks[:1], images[-shift][None], landmarks[-shift][None], random_values[:1]
    )
    assert (single_forgery.int() - forged[:1]).abs().max() <= 1


def test_the_pose_transform_maps_landmarks_between_faces(faces):
    _, landmarks = faces
    transformed = 0.8 * landmarks @ torch.tensor([[0.96, 0.28], [-0.28, 0.96]]) + 0.1
    x, y = blending._FacePose.from_landmarks(transformed).to_image_coordinates(
        *blending._FacePose.from_landmarks(landmarks).to_face_coordinates(*landmarks.permute(2, 0, 1)[:, :, None, None])
    )
    assert torch.stack([x, y], -1)[:, 0, 0].numpy() == pytest.approx(transformed.numpy(), abs=0.02)


def test_poisson_blending_keeps_detail_and_drops_an_offset():
    mask, detail = torch.zeros(1, 1, 32, 32), torch.zeros(1, 3, 32, 32)
    mask[..., 6:26, 6:26], detail[..., 12:18, 10:20] = 1, torch.rand(6, 10)
    torch.testing.assert_close(blending._solve_poisson(detail + 40, mask), detail, atol=1e-3, rtol=0)


@pytest.mark.parametrize("quality", [10, 40, 90])
def test_simulated_jpeg_matches_libjpeg(faces, quality):
    image, buffer = faces[0][0, :, :60, :60], io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(buffer, "JPEG", quality=quality, subsampling=0)
    expected = torch.tensor(np.asarray(Image.open(buffer))).permute(2, 0, 1).float()
    actual = degrade.to_uint8(degrade.simulate_jpeg(image[None].float(), torch.tensor([float(quality)])))
    assert (actual - expected).abs().mean() < 0.5 * (image - expected).abs().mean()


def get_first_batch(config, rank_slice):
    samples = select_data(config.data, needs_unlabeled=False).labeled
    iterator = create_batch_iterator(samples, 16, rank_slice, views=Views(True, 1), data=config.data, image_size=40)
    return next(iterator.iter_batches(3))


def test_the_forged_fraction_of_fakes_follows_its_originals_on_any_rank(toy_config):
    config = toy_config("data.forgeries=0.5", "data.self_blend=1", "data.degrade=0.5", "data.operations=identity")
    batch, half_batch = get_first_batch(config, slice(0, 16)), get_first_batch(config, slice(8, 16))
    assert batch.labels.tolist() == [0, 1] * 8
    paired = (batch.landmarks[0::2] == batch.landmarks[1::2]).flatten(1).all(1)
    assert paired.tolist() == [False, True] * 4
    assert (batch.views[2::4, ..., 0, 0] - batch.views[3::4, ..., 0, 0]).abs().mean() < 1
    assert not torch.equal(batch.plain[2], batch.plain[3])
    assert (half_batch.views - batch.views[8:]).abs().mean() < 0.01


@pytest.mark.parametrize("method", ["supervised", "supcon-mpl", "ost"])
def test_real_faces_alone_can_be_trained_on(toy_config, real_shards, tmp_path, method):
    settings = f"data.labeled={real_shards.location}", "data.forgeries=0.5", "batch.labeled=2", "batch.unlabeled=2"
    train(
        toy_config(f"method.name={method}", *settings, "pretrain.steps=0", "train.steps=2", "finetune.steps=0"),
        tmp_path,
    )
    assert [record["skipped"] for record in read_metric_records(tmp_path)] == [0, 0]
