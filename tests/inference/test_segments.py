import csv
import json
import shutil

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import expit, logit

import supcon_mpl
from faceshards.media.video import read_video
from shards.shard_media import save_video
from supcon_mpl.cli import main
from supcon_mpl.inference.prediction import FaceObservation
from supcon_mpl.inference.sampling import FrameSampler
from supcon_mpl.inference.verdicts import DecisionRule, FileAnalysis
from supcon_mpl.models.store import SETTINGS_FILE, Calibration, load_settings

FRAME_RATE = 25


def run_both_passes(people, threshold=0.5):
    """Analyze synthetic probabilities, with a row per person and a column per frame. NaN means no detection."""

    def build_timelines(requests):
        timelines = {}
        for frame, person_id in requests:
            if not np.isnan(score := people[person_id][frame]):
                position = {"frame": frame, "seconds": frame / FRAME_RATE, "box": (0, 0, 99, 99)}
                timelines.setdefault(person_id, []).append(
                    FaceObservation(**position, fake_probability=score, adapted=False)
                )
        return timelines

    first_pass_frames = FrameSampler()(np.arange(len(people[0])) / FRAME_RATE).tolist()
    timelines = build_timelines((frame, person_id) for frame in first_pass_frames for person_id in range(len(people)))
    analysis = FileAnalysis(timelines, DecisionRule(threshold), [frame / FRAME_RATE for frame in first_pass_frames])
    max_score = analysis.compute_max_score()
    second_pass = {
        (round(seconds * FRAME_RATE), person_id)
        for seconds, person_ids in analysis.plan_second_pass().items()
        for person_id in person_ids
    }
    second_pass = sorted(request for request in second_pass if request[0] not in first_pass_frames)
    analysis.add_second_pass(build_timelines(second_pass), [frame / FRAME_RATE for frame, _ in second_pass])
    return analysis.build_prediction(""), max_score


def sample_correlated_noise(rng, seconds, std=1.0):
    """Sample AR(1) noise in logits, with a correlation time of one second, like the errors that a pose causes."""
    decay = np.exp(-1 / FRAME_RATE)
    return (
        std
        * lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=(seconds + 5) * FRAME_RATE))[5 * FRAME_RATE :]
    )


@pytest.mark.parametrize("seconds", [12, 20, 120])
def test_three_second_segment_is_localized_within_the_face_budget(seconds):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        logits, start = sample_correlated_noise(rng, seconds, 0.5) - 3, rng.integers(0, (seconds - 3) * FRAME_RATE)
        logits[start : start + 3 * FRAME_RATE] += 6
        prediction, _ = run_both_passes([expit(logits)])
        (segment,) = prediction.segments
        assert (prediction.verdict, prediction.faces[0].mean < 0.5) == ("fake", True)
        assert (segment.start, segment.end) == pytest.approx((start / FRAME_RATE, start / FRAME_RATE + 3), abs=0.25)
        assert len(prediction.faces[0].timeline) <= max(32, seconds + 2) + 24


def test_weak_segment_is_detected_on_a_constant_baseline_but_not_an_oscillating_one():
    constant = np.full(20 * FRAME_RATE, 0.1)
    oscillating = expit(np.sin(np.arange(20 * FRAME_RATE) / 5) - 1.5)
    constant[200:275] = oscillating[200:275] = 0.62
    assert [run_both_passes([probabilities])[0].verdict for probabilities in (constant, oscillating)] == [
        "fake",
        "real",
    ]


def test_short_spike_is_not_a_segment():
    probabilities = np.full(60 * FRAME_RATE, 0.05)
    sampled_frame = FrameSampler()(np.arange(len(probabilities)) / FRAME_RATE)[30]
    probabilities[sampled_frame - 2 : sampled_frame + 3] = 0.9999
    prediction, _ = run_both_passes([probabilities])
    assert (prediction.verdict, prediction.segments) == ("real", [])


def test_segment_is_attributed_to_its_person():
    people = np.full((2, 20 * FRAME_RATE), 0.05)
    people[1, : 8 * FRAME_RATE] = people[1, 11 * FRAME_RATE :] = np.nan
    people[1, 8 * FRAME_RATE : 11 * FRAME_RATE] = 0.97
    prediction, _ = run_both_passes(people)
    assert [person.verdict for person in prediction.faces] == ["real", "fake"]
    assert (prediction.verdict, [segment.face for segment in prediction.segments]) == ("fake", [2])


def test_long_real_videos_have_no_more_false_positives_than_short_ones():
    def count_false_positives(seconds):
        rngs = map(np.random.default_rng, range(150))
        videos = (expit(rng.normal(-1.5, 1) + sample_correlated_noise(rng, seconds)) for rng in rngs)
        return sum(run_both_passes([video])[0].verdict == "fake" for video in videos)

    assert count_false_positives(10) >= count_false_positives(300) > 0


def test_first_pass_max_score_bounds_the_prediction():
    decided_by_segment = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        seconds = int(rng.integers(1, 60))
        people = [expit(sample_correlated_noise(rng, seconds, 3) - 2) for _ in range(rng.integers(1, 4))]
        for other in people[1:]:
            other[sample_correlated_noise(rng, seconds) > rng.normal()] = np.nan
        threshold = rng.uniform(0.2, 0.9)
        prediction, max_score = run_both_passes(people, threshold)
        assert prediction.fake_probability <= max_score + 1e-12
        assert run_both_passes(people, max_score + 1e-9)[0].verdict == "real"
        decided_by_segment += prediction.verdict == "fake" and all(
            person.mean < threshold for person in prediction.faces
        )
    assert decided_by_segment > 10


def test_frames_are_sampled_by_time_at_a_variable_frame_rate():
    seconds = np.r_[np.arange(0, 10, 0.01), np.arange(10, 100, 0.2)]
    assert np.diff(seconds[FrameSampler()(seconds)]).max() <= 1.2
    assert len(FrameSampler()(np.arange(300) / FRAME_RATE)) == 32
    assert len(FrameSampler(frame_count=5)(seconds)) == 5


def test_a_spliced_video_is_reported_in_every_format(trained_run, toy_videos, tmp_path, capsys):
    generators = "blur", "grid", "lipsync"  # a swap would be tracked as a second person
    paths = toy_videos / "real/0000.mp4", *(toy_videos / f"fake/{name}/0000_{name}.mp4" for name in generators)
    real, *fakes = (next(read_video(path, 1)).pixels for path in paths)
    # The toy model differs between processors, and may separate some fake from `real` by less than codec noise does.
    fake = fakes[np.argmax([prediction.fake_probability for prediction in supcon_mpl.predict(trained_run, *fakes)])]
    save_video(tmp_path / "in/a-plain.mp4", [real] * 10)
    spliced = save_video(tmp_path / "in/b.mp4", [real] * 125 + [fake] * 75 + [real] * 100, options={"crf": "10"})
    # Rescale the calibration so that these two faces have logits of -4 and 4.
    model, settings = shutil.copytree(trained_run / "model", tmp_path / "model"), load_settings(trained_run)
    low, high = (logit(prediction.fake_probability) for prediction in supcon_mpl.predict(model, real, fake))
    calibration, scale = settings.calibration, 8 / (high - low)
    settings.calibration = Calibration(slope=calibration.slope * scale, bias=(calibration.bias - low) * scale - 4)
    (model / SETTINGS_FILE).write_text(settings.model_dump_json())

    def run_predict(path, *options):
        main(["predict", str(model), str(path), "--threshold", "0.5", *options])
        return capsys.readouterr().out.splitlines()

    (segment,) = json.loads(run_predict(spliced, "--json")[0])["segments"]
    assert (segment["start"], segment["end"], segment["peak"]) == pytest.approx((5, 8, 1), abs=0.25)
    (row,) = csv.DictReader(run_predict(spliced, "--csv-segments"))
    assert (row["verdict"], float(row["start"]), float(row["end"])) == ("fake", segment["start"], segment["end"])
    _, first_pass_frames, segment_line, second, totals = run_predict(tmp_path / "in", "--sort")
    assert (first_pass_frames.split()[0], second.split()[0]) == ("fake", "real")
    assert f"looks fake from {segment['start']:.1f} to {segment['end']:.1f} s" in segment_line
    assert totals == "2 file(s): 1 fake, 1 real (threshold 0.5)"
