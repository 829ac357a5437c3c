import shutil

import numpy as np
import pytest
from scipy.stats import beta

import supcon_mpl
from faceshards.build import ShardOptions, build
from shards.shard_media import make_face_frames, make_portrait, save_video
from supcon_mpl.evaluation.threshold import compute_min_group_count, compute_min_threshold, fit_threshold
from supcon_mpl.models.store import SETTINGS_FILE, load_settings


@pytest.mark.parametrize(("rate", "count"), [(0.05, 59), (0.05, 400), (0.01, 299), (0.01, 5000), (0.3, 20)])
def test_threshold_is_the_lowest_that_satisfies_the_bound(rate, count):
    """Of `count` uniform scores, the fraction above the kth highest follows a beta distribution."""
    scores = np.random.default_rng(0).random(count)
    rank = np.count_nonzero(scores >= compute_min_threshold(scores, rate)) + 1
    assert beta.cdf(rate, rank, count + 1 - rank) >= 0.95 > beta.cdf(rate, rank + 1, count - rank)


def test_threshold_requires_the_minimum_group_count_and_exceeds_tied_scores():
    assert (compute_min_group_count(0.05), compute_min_group_count(0.01)) == (59, 299)
    assert compute_min_threshold(np.full(59, 0.3), 0.05) > 0.3
    with pytest.raises(ValueError, match="58 scores"):
        compute_min_threshold(np.zeros(58), 0.05)


def test_seen_videos_are_excluded_from_fitting(trained_run, toy_shards, toy_videos, tmp_path):
    with pytest.raises(supcon_mpl.UserError, match=r"needs 299 real videos.* 12 real videos, of which [1-4] in"):
        supcon_mpl.export(trained_run, tmp_path / "out", false_alarms=0.01, real=toy_shards.location)
    assert not (tmp_path / "out").exists()
    with pytest.raises(supcon_mpl.UserError, match=r"12 real videos, of which [1-4] in"):
        fit_threshold(trained_run, [toy_videos / "real"], 0.01)


@pytest.mark.parametrize("rate", [0, 1, 5, float("nan")])
def test_rate_must_be_between_zero_and_one(trained_run, toy_shards, rate):
    with pytest.raises(supcon_mpl.UserError, match="must be a fraction"):
        fit_threshold(trained_run, [toy_shards.location], rate)


def test_directory_fit_uses_all_faces_and_shard_fit_warns_about_more_faces(trained_run, tmp_path, capsys):
    for number in range(4):
        pair = [np.hstack([frame, make_portrait(number + 10)]) for frame in make_face_frames(number, 3)]
        save_video(tmp_path / f"real/{'abcd'[number]}.mp4", pair)
    fitted = fit_threshold(trained_run, [tmp_path / "real"], 0.55).threshold
    predictions = list(supcon_mpl.predict(trained_run, tmp_path / "real", threshold=fitted.value + 1e-6))
    assert ({prediction.verdict for prediction in predictions}, fitted.most_faces) == ({"real"}, 6)
    assert fitted.value == pytest.approx(max(prediction.fake_probability for prediction in predictions), abs=1e-3)

    shards = build(tmp_path / "real", tmp_path / "shards", ShardOptions(size=96, workers=1))
    model, settings = shutil.copytree(trained_run / "model", tmp_path / "model"), load_settings(trained_run)
    settings.threshold = fit_threshold(trained_run, [shards.location], 0.55).threshold
    (model / SETTINGS_FILE).write_text(settings.model_dump_json())
    list(supcon_mpl.predict(model, tmp_path / "real"))
    assert " ".join(capsys.readouterr().err.split()).count("does not cover videos like this") == 1
