import csv
import json
import os
import shutil
import struct
import sys
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import supcon_mpl
from faceshards.media.video import read_video
from shards.shard_media import corrupt_packet, make_face_frames, make_portrait, save_video
from supcon_mpl.cli import main
from supcon_mpl.inference.prediction import FaceObservation
from supcon_mpl.inference.verdicts import DecisionRule, FileAnalysis
from support.runs import start_process, wait_for_processes

SPECIAL_CHARACTER_NAME = "=1+1 <script>\"q' $x^$\x1b[0m.png"


@pytest.fixture(scope="module")
def predictor(trained_run):
    return supcon_mpl.Predictor(trained_run)


@pytest.mark.parametrize("ost", [None, supcon_mpl.OstOptions()])
def test_video_score_matches_its_shards(trained_run, toy_videos, toy_shards, tmp_path, ost):
    run = shutil.copytree(trained_run, tmp_path / "run")
    table = Path(supcon_mpl.evaluate(run, toy_shards.location, ost=ost)["scores"])
    rows = list(csv.DictReader(table.read_text().splitlines()))
    means = {row["video"]: np.mean([float(r["score"]) for r in rows if r["video"] == row["video"]]) for row in rows}
    assert np.ptp(list(means.values())) > 0.1
    predictions = supcon_mpl.predict(run, *(toy_videos / name for name in means), ost=ost)
    assert [prediction.fake_probability for prediction in predictions] == pytest.approx(list(means.values()), abs=1e-4)


def test_each_person_gets_a_timeline(predictor, toy_videos, tmp_path):
    paths = toy_videos / "real/0000.mp4", toy_videos / "fake/grid/0001_grid.mp4"
    frames = [
        np.hstack([left.pixels, right.pixels]) for left, right in zip(*(read_video(p, 4) for p in paths), strict=True)
    ]
    with av.open(str(tmp_path / "two.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "10"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    Image.fromarray(frames[0]).save(tmp_path / "two.png")
    video, image = predictor(tmp_path)
    for prediction, times in ((video, [0, 0.1, 0.2, 0.3]), (image, [None])):
        assert [[observation.seconds for observation in person.timeline] for person in prediction.faces] == [times] * 2
        assert sorted(tuple({observation.box[0] // 128 for observation in p.timeline}) for p in prediction.faces) == [
            (0,),
            (1,),
        ]
        assert prediction.fake_probability == max(person.fake_probability for person in prediction.faces)


def test_small_or_brief_face_is_listed_but_does_not_affect_the_verdict():
    def create_timeline(size, frames, score):
        return [
            FaceObservation(frame=n, seconds=n, box=(0, 0, size, size), fake_probability=score, adapted=False)
            for n in range(frames)
        ]

    people = [
        create_timeline(100, 32, 0.1),
        create_timeline(30, 32, 0.9),
        create_timeline(400, 2, 0.6),
        create_timeline(70, 20, 0.3),
    ]
    prediction = FileAnalysis(dict(enumerate(people)), DecisionRule(0.5), range(32)).build_prediction("")
    assert [person.prominent for person in prediction.faces] == [True, False, False, True]
    assert (prediction.verdict, prediction.fake_probability) == ("real", pytest.approx(0.3))


@pytest.fixture
def input_directory(toy_videos, tmp_path):
    input_directory = tmp_path / "inputs"
    (input_directory / "nested").mkdir(parents=True)
    shutil.copy(toy_videos / "real/0000.mp4", input_directory / "nested/good.MP4")
    Image.fromarray(next(read_video(toy_videos / "real/0001.mp4", 1)).pixels).save(
        input_directory / SPECIAL_CHARACTER_NAME
    )
    Image.new("RGB", (200, 100), "blue").save(input_directory / "blank.jpg")
    (input_directory / "cut.mp4").write_bytes((toy_videos / "real/0000.mp4").read_bytes()[:900])
    (input_directory / os.fsdecode(b"empty\xff.png")).touch()
    header = b"IHDR" + struct.pack(">IIBBBBB", 12000, 12000, 8, 2, 0, 0, 0)  # with no pixels after it
    chunks = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (header, b"IDAT"))
    (input_directory / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return input_directory


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_every_file_gets_a_prediction_or_an_error(trained_run, input_directory, tmp_path, capsys):
    main(
        [
            "predict",
            str(trained_run),
            str(input_directory),
            str(tmp_path / "missing.mp4"),
            "--json",
            "--pictures",
            str(tmp_path / "p"),
        ]
    )
    lines = {Path(line["path"]).name: line for line in map(json.loads, capsys.readouterr().out.splitlines())}
    assert len(lines) == 7
    assert all(("error" in line) != ("fake_probability" in line) for line in lines.values())
    assert (lines["blank.jpg"]["verdict"], lines["cut.mp4"]["verdict"]) == ("no face", "error")
    assert "over 120 megapixels" in lines["huge.png"]["error"]
    assert "No such file" in lines["missing.mp4"]["error"]
    assert [Image.open(lines[name]["picture"]).width for name in (SPECIAL_CHARACTER_NAME, "good.MP4")] == [1080] * 2


@pytest.mark.parametrize("format_flag", ["--csv", "--csv-frames"])
def test_file_name_is_escaped_in_output(trained_run, input_directory, capsys, monkeypatch, format_flag):
    monkeypatch.chdir(input_directory)
    main(["predict", str(trained_run), SPECIAL_CHARACTER_NAME, "blank.jpg", format_flag])
    scored, blank = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (scored["path"], blank["verdict"], blank["fake_probability"]) == (
        f"'{SPECIAL_CHARACTER_NAME}",
        "no face",
        "",
    )
    main(["predict", str(trained_run), SPECIAL_CHARACTER_NAME])
    assert "\x1b" not in capsys.readouterr().out


def test_predict_fails_without_a_readable_input(trained_run, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["predict", str(trained_run), str(tmp_path)])


def test_prediction_needs_no_training_library(trained_run, toy_videos):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['deepspeed', 'nvidia.dali', 'mlflow', 'peft', 'onnx']));"
        "from supcon_mpl.cli import main; main()"
    )
    (output,) = wait_for_processes(
        [start_process([sys.executable, "-c", script, "predict", trained_run, toy_videos / "real/0000.mp4", "--ost"])]
    )
    assert output.splitlines()[-1].split()[0] == "undecided"


def test_batched_images_match_unbatched_scores(predictor, toy_shards, tmp_path):
    for row in range(40):
        (tmp_path / f"{row:02}.jpg").write_bytes(b"" if row == 5 else toy_shards.read_jpeg(row))
    batched = list(predictor(tmp_path))
    unbatched = [next(predictor(path)) for path in sorted(tmp_path.iterdir())]
    assert [(prediction.path, prediction.error) for prediction in batched] == [
        (prediction.path, prediction.error) for prediction in unbatched
    ]
    scores = [prediction.fake_probability for prediction in unbatched]
    assert len(set(scores)) > 20
    assert [prediction.fake_probability for prediction in batched] == pytest.approx(scores, abs=1e-4)


def test_scene_cut_separates_people_and_the_first_is_reidentified(predictor, tmp_path):
    (prediction,) = predictor(
        save_video(tmp_path / "a.mp4", make_face_frames(0, 4) + make_face_frames(2, 3) + make_face_frames(0, 3))
    )
    frames = [[observation.frame for observation in person.timeline] for person in prediction.faces]
    assert frames == [[0, 1, 2, 3, 7, 8, 9], [4, 5, 6]]
    assert prediction.fake_probability == max(person.fake_probability for person in prediction.faces)


def test_animations_phone_photos_and_damaged_videos_are_scored(trained_run, tmp_path, capsys):
    fading = [Image.fromarray((make_portrait(0) * brightness).astype(np.uint8)) for brightness in (0, 0.5, 0.75, 1)]
    fading[0].save(tmp_path / "a.gif", save_all=True, append_images=fading[1:], duration=100)
    fading[-1].save(tmp_path / "b.heic")
    corrupt_packet(save_video(tmp_path / "c.mp4", make_face_frames(0, 6), options={"g": "1"}), 4)
    main(["predict", str(trained_run), str(tmp_path), "--json"])
    printed = capsys.readouterr()
    lines = [json.loads(line) for line in printed.out.splitlines()]
    frames = [
        [[observation["frame"] for observation in person["timeline"]] for person in line["faces"]] for line in lines
    ]
    assert frames == [[[1, 2, 3]], [[0]], [[0, 1, 2, 3, 5]]]
    assert ["note" in line for line in lines] == [False, False, True]
    assert "c.mp4: damaged" in printed.err
