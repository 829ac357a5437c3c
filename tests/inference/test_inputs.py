import io

import numpy as np
import pytest
import torch
from PIL import Image

import supcon_mpl
from faceshards.media.video import read_video


@pytest.fixture(scope="module")
def predictor(trained_run):
    return supcon_mpl.Predictor(trained_run)


def test_image_score_is_independent_of_the_input_type(predictor, toy_videos, tmp_path):
    pixels, path = next(read_video(toy_videos / "real/0000.mp4", 1)).pixels, tmp_path / "a.png"
    Image.fromarray(pixels).save(path)
    representations = [path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path), pixels, pixels / 255]
    predictions = list(predictor(path, representations, torch.tensor(pixels), np.stack([pixels] * 2)))
    assert [prediction.path for prediction in predictions] == [
        str(path),
        *(f"<input {number}>" for number in range(2, 10)),
    ]
    assert [prediction.fake_probability for prediction in predictions] == pytest.approx(
        [predictions[0].fake_probability] * 9, abs=1e-5
    )


def test_video_bytes_are_scored_and_corrupt_bytes_give_errors(predictor, toy_videos):
    path = toy_videos / "real/0000.mp4"
    from_path, from_bytes, *corrupt = predictor(path, path.read_bytes(), b"", b"not an image", path.read_bytes()[:900])
    assert from_bytes.faces == from_path.faces != []
    assert [prediction.verdict for prediction in corrupt] == ["error"] * 3


@pytest.mark.parametrize(
    ("invalid_input", "cause"),
    [
        (np.zeros((3, 64, 64), np.uint8), "channels last"),
        (np.full((64, 64, 3), 200.0), "range"),
        (np.full((64, 64, 3), np.nan), "range"),
        ({"file": "a.jpg"}, "cannot score a dict"),
        (None, "cannot score a NoneType"),
    ],
)
def test_ambiguous_input_is_rejected(predictor, invalid_input, cause):
    with pytest.raises(supcon_mpl.UserError, match=cause):
        list(predictor(invalid_input))


def test_shard_predictions_match_source_videos_and_include_labels(predictor, toy_videos, toy_shards):
    stored = {
        prediction.path.removeprefix(f"{toy_shards.location}/"): prediction
        for prediction in predictor(toy_shards.location)
    }
    assert len(stored) == len(toy_shards.videos)
    for name, label in (("real/0003.mp4", 0), ("fake/grid/0003_grid.mp4", 1)):
        assert stored[name].label == label
        assert stored[name].fake_probability == pytest.approx(
            next(predictor(toy_videos / name)).fake_probability, abs=1e-4
        )
