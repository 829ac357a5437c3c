import base64
import io
import json
import os
import re
import shutil
import signal
from contextlib import contextmanager
from urllib.error import URLError
from urllib.request import Request, urlopen

import numpy as np
import onnxruntime
import pandas
import psutil
import pytest
import torch
from PIL import Image

import supcon_mpl
from shards.shard_media import make_portrait, save_video
from supcon_mpl.cli import main
from supcon_mpl.inference import export
from supcon_mpl.inference.serving import ServedModel
from supcon_mpl.models.store import load_settings
from supcon_mpl.tracking.store import create_client
from support.runs import SCRIPTS_DIRECTORY, create_cpu_environment, find_free_port, start_process, wait_until


@pytest.fixture(scope="module")
def exported(trained_run, toy_shards, other_shards, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    supcon_mpl.evaluate(shutil.copytree(trained_run, directory / "run"), toy_shards.location)
    threshold = "--false-alarms", "0.5", "--real", other_shards.location
    main(["export", str(directory / "run"), "--out", str(directory / "out"), *threshold])
    return directory / "out"


@pytest.fixture(scope="module")
def expected(trained_run, toy_shards):
    predictor = supcon_mpl.Predictor(trained_run)
    pixels = predictor.decode_jpegs(map(toy_shards.read_jpeg, range(7)))
    return pixels.numpy(), predictor.compute_probabilities(pixels)


@pytest.mark.parametrize("batch", [1, 7])
def test_onnx_runtime_matches_pytorch(exported, expected, batch):
    (actual,) = onnxruntime.InferenceSession(exported / "model.onnx").run(None, {"faces": expected[0][:batch]})
    assert actual == pytest.approx(expected[1][:batch], abs=1e-4)


@pytest.mark.skipif(psutil.virtual_memory().total < 16 * 2**30, reason="needs 16 GB of memory")
def test_a_network_above_two_gigabytes_is_exported(trained_run, expected, tmp_path, monkeypatch):
    class LargeNetwork(export.CalibratedDetector):
        def __init__(self, model):
            super().__init__(model)
            self.register_buffer("table", torch.zeros(2**29 + 1))

        def forward(self, faces):
            return super().forward(faces) + self.table[faces[:, 0, 0, 0].long()]

    monkeypatch.setattr(export, "CalibratedDetector", LargeNetwork)
    output_directory = supcon_mpl.export(trained_run, tmp_path / "out")
    for directory in (output_directory, output_directory / "mlflow"):
        assert (directory / "model.onnx.data").stat().st_size > 2**31
        (actual,) = onnxruntime.InferenceSession(directory / "model.onnx").run(None, {"faces": expected[0]})
        assert actual == pytest.approx(expected[1], abs=1e-4)
    shutil.rmtree(output_directory)


def test_model_card_lists_results_and_its_example_runs(exported, expected, toy_shards, tmp_path, monkeypatch):
    model_card, names = (exported / "README.md").read_text(), {}
    assert "| toy (synthetic) | test | swap | labeled |" in model_card
    assert re.search(r"\| toy \| \w{8} \| with labels \|", model_card)
    assert "at most 50% of real videos" in model_card
    monkeypatch.chdir(shutil.copytree(exported, tmp_path / "copy"))
    (tmp_path / "copy/face.jpg").write_bytes(toy_shards.read_jpeg(0))
    exec(re.search(r"```python(.*?)```", model_card, re.DOTALL)[1], names)
    assert names["fake_probability"] == pytest.approx(expected[1][:1], abs=1e-3)


@contextmanager
def serve_model(model):
    """Yield a function that sends `inputs` to an MLflow server for `model` and returns its `predictions`."""
    port = find_free_port()
    command = [SCRIPTS_DIRECTORY / "mlflow", "models", "serve", "-m", model, "--env-manager", "local", "-p", port]
    server = start_process(command, env=create_cpu_environment(), start_new_session=True)

    def is_ready():
        assert server.poll() is None, server.stdout.read()
        try:
            return urlopen(f"http://127.0.0.1:{port}/ping").status == 200
        except URLError as error:
            assert isinstance(error.reason, ConnectionError), error.read()
            return False

    def post_inputs(inputs):
        body, headers = json.dumps({"inputs": inputs}).encode(), {"Content-Type": "application/json"}
        return json.load(urlopen(Request(f"http://127.0.0.1:{port}/invocations", body, headers)))["predictions"]

    try:
        wait_until(is_ready)
        yield post_inputs
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def test_the_registered_mlflow_model_is_served_and_matches_pytorch(exported, expected, mlflow_uri):
    client = create_client(mlflow_uri)
    client.create_registered_model("detector")
    client.create_model_version("detector", str(exported / "mlflow"))
    with serve_model("models:/detector/1") as post_inputs:
        assert post_inputs({"faces": expected[0].tolist()})["fake_probability"] == pytest.approx(expected[1], abs=1e-4)


def test_served_model_matches_predict_and_rejects_invalid_files(exported, toy_videos, tmp_path):
    def encode_row(data):
        return {"file": base64.b64encode(data).decode()}

    photo, huge = tmp_path / "a.jpg", io.BytesIO()
    Image.fromarray(make_portrait(0)).save(photo)
    Image.new("1", (8000, 8000)).save(huge, "PNG")
    long = save_video(tmp_path / "long.mp4", [make_portrait(0)] * 2, times=[0, 25 * 400])
    rejected_requests = {
        "megapixels": encode_row(huge.getvalue()),
        "too long": encode_row(long.read_bytes()),
        "50 MB": encode_row(bytes(50_100_000)),
        "not an image or a video": encode_row(b"text"),
        "cannot decode": encode_row(photo.read_bytes()[:900]),
        "opens no path": {"file": str(photo)},
    }
    with serve_model(exported / "mlflow-media") as post_inputs:
        for cause, request in rejected_requests.items():
            assert cause in post_inputs([request])[0]["error"]
        assert "32 files" in post_inputs([encode_row(b"text")] * 33)[0]["error"]
        paths = photo, toy_videos / "real/0000.mp4"
        predictions = post_inputs([encode_row(path.read_bytes()) | {"name": str(path)} for path in paths])
    for prediction, expected_prediction in zip(predictions, supcon_mpl.predict(exported, paths), strict=True):
        assert prediction.keys() == expected_prediction.model_dump(exclude_none=True).keys()
        assert (prediction["path"], prediction["verdict"], prediction["threshold"]) == (
            expected_prediction.path,
            expected_prediction.verdict,
            expected_prediction.threshold,
        )
        assert prediction["fake_probability"] == pytest.approx(expected_prediction.fake_probability, abs=1e-5)


def test_request_past_its_deadline_is_not_processed(trained_run, toy_videos, monkeypatch):
    monkeypatch.setenv("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", "0")
    file = base64.b64encode((toy_videos / "real/0000.mp4").read_bytes()).decode()
    (prediction,) = ServedModel(str(trained_run)).predict(pandas.DataFrame({"file": [file]}))
    assert "timed out" in prediction["error"]


def test_threshold_is_exported_and_its_fitting_groups_count_as_seen(exported, other_shards):
    threshold = load_settings(exported).threshold
    reals = [prediction for prediction in supcon_mpl.predict(exported, other_shards.location) if prediction.label == 0]
    assert {prediction.threshold for prediction in reals} == {threshold.value}
    assert threshold.real_groups >= 5
    with pytest.raises(supcon_mpl.UserError, match="has seen every group"):
        supcon_mpl.evaluate(exported, other_shards.location, "train")


def test_export_is_standalone_and_contains_no_face_pickle_or_path(exported, trained_run, toy_videos):
    video = toy_videos / "real/0000.mp4"
    from_export, from_run = (list(supcon_mpl.predict(model, video, threshold=0.5)) for model in (exported, trained_run))
    assert from_export == from_run
    files = [path for path in exported.rglob("*") if path.is_file()]
    assert not [path for path in files if path.suffix in (".pkl", ".pt", ".pth") or "templates" in path.name]
    assert not [path for path in files if re.search(rb"site-packages|pytest-", path.read_bytes())]
    with pytest.raises(supcon_mpl.UserError, match="not empty"):
        supcon_mpl.export(trained_run, exported)


def test_templates_are_exported_on_request(trained_run, toy_videos, tmp_path):
    ost, video = supcon_mpl.OstOptions(), toy_videos / "real/0000.mp4"
    output_directory = supcon_mpl.export(trained_run, tmp_path / "out", ost)
    assert "holds faces of real people" in (output_directory / "README.md").read_text()
    assert len(np.load(output_directory / "templates.npz")["labels"]) > 8
    from_export, from_run = (
        next(supcon_mpl.predict(model, video, ost=ost)).fake_probability for model in (output_directory, trained_run)
    )
    assert from_export == pytest.approx(from_run, abs=1e-3)


def test_export_records_template_groups_as_seen(trained_run, other_shards, tmp_path):
    output_directory = supcon_mpl.export(
        trained_run, tmp_path / "out", supcon_mpl.OstOptions(templates=other_shards.location)
    )
    with pytest.raises(supcon_mpl.UserError, match="has seen every group"):
        supcon_mpl.evaluate(output_directory, other_shards.location, "train", supcon_mpl.OstOptions())
