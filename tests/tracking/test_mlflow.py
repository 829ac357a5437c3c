import json
import os
import re
import shutil
import sys
import time

from processes import LocalMlflowServer
from supcon_mpl import api
from supcon_mpl.config.yaml_files import parse_overrides
from supcon_mpl.evaluation.evaluate import evaluate
from supcon_mpl.reports.publish import publish_files
from supcon_mpl.tracking import uploader
from supcon_mpl.tracking.metrics_log import MetricsLog
from supcon_mpl.tracking.run_list import VIEW_TAG
from supcon_mpl.tracking.store import choose_uri, create_client
from supcon_mpl.training.trainer import train
from support.runs import (
    create_cpu_environment,
    find_free_port,
    read_metric_records,
    start_process,
    wait_for_processes,
    wait_until,
)
from support.servers import WholeFileHandler, serve

MAIN_STAGE_ONLY = "pretrain.steps=0", "finetune.steps=0"


def get_only_run(uri):
    client = create_client(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("supcon-mpl").experiment_id])
    return run


def read_metric_history(uri, key):
    return sorted(
        (metric.step, metric.value)
        for metric in create_client(uri).get_metric_history(get_only_run(uri).info.run_id, key)
    )


def test_the_default_store_records_a_run_its_resumption_and_its_evaluation(
    toy_config, toy_shards, tmp_path, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    train(toy_config(*MAIN_STAGE_ONLY), tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    train(toy_config(*MAIN_STAGE_ONLY, "train.steps=8"), tmp_path / "run")
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    end_time = get_only_run(uri).info.end_time
    result = evaluate(tmp_path / "run", toy_shards.location)

    run = get_only_run(uri)
    assert (run.info.end_time, run.data.metrics["auc/test/toy/video"]) == (end_time, result["video"]["auc"])
    assert (run.info.status, run.data.params["method.threshold"]) == ("FINISHED", "0.5")
    assert read_metric_history(uri, "train/h") == [
        (record["step"], record["h"]) for record in read_metric_records(tmp_path / "run")
    ]
    assert read_metric_history(uri, "test/toy/video_auc") == [(0, result["video"]["auc"])]
    newest = json.loads((tmp_path / "run/checkpoints/2-train-000000008/checkpoint.json").read_text())
    assert newest["mlflow_run_id"] == run.info.run_id

    # A copied run must not upload local results to the store that it names.
    evaluate(shutil.copytree(tmp_path / "run", tmp_path / "received"), toy_shards.location, "val")
    assert read_metric_history(uri, "val/toy/video_auc") == []


def test_metrics_logged_during_a_server_outage_are_uploaded_later(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setattr(uploader, "RETRY_INTERVAL_SECONDS", 0.2)
    server, metrics_log = LocalMlflowServer(tmp_path), MetricsLog(tmp_path / "metrics.jsonl")
    server.start()
    try:
        run_uploader = uploader.MlflowUploader(tmp_path, server.uri, "supcon-mpl", {"seed": 0})
        metrics_log.log_metrics("train", 1, {"h": 1.0})
        wait_until(lambda: any(store.sent for store in uploader.read_state(tmp_path).stores.values()))
        server.kill()
        for step in range(2, 1200):
            metrics_log.log_metrics("train", step, {"h": float(step)})
        server.start()
        wait_until(lambda: len(read_metric_history(server.uri, "train/h")) == 1199)
        run_uploader.close("FINISHED")
        assert read_metric_history(server.uri, "train/h") == [(step, step) for step in range(1, 1200)]
        assert get_only_run(server.uri).info.status == "FINISHED"
        check_documented_model_registration(server.uri, pytestconfig.rootpath, tmp_path)
    finally:
        server.kill()


def check_documented_model_registration(uri, project_directory, working_directory):
    """Run the example of docs/serving.md against the caller's server at `uri`, which is slow to start."""
    (working_directory / "detector/mlflow-media").mkdir(parents=True)
    (working_directory / "detector/mlflow-media/MLmodel").write_text("flavors: {}")
    (example,) = re.findall(r"```python(.*?)```", (project_directory / "docs/serving.md").read_text(), re.DOTALL)
    example += "mlflow.artifacts.download_artifacts('models:/detector/1', dst_path='downloaded')"
    environment = create_cpu_environment(MLFLOW_TRACKING_URI=uri)
    wait_for_processes([start_process([sys.executable, "-c", example], cwd=working_directory, env=environment)])
    assert (working_directory / "downloaded/MLmodel").read_text() == "flavors: {}"


def test_artifact_upload_extends_the_timeout_and_retries(tmp_path, monkeypatch, capsys):
    uploads = []

    class SlowProxyHandler(WholeFileHandler):
        def do_GET(self):
            run = {"info": {"run_id": "0", "artifact_uri": "mlflow-artifacts:/0"}}
            self.respond(200, json.dumps({"run": run}).encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(1.5)
            self.respond(503 if len(uploads) == 1 else 200, b"{}")

        def respond(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with serve(SlowProxyHandler) as server:
        stores = {uploader.hash_store_uri(server.url): uploader.UploadProgress(run_id="0")}
        state = uploader.TrackingState(folder=str(tmp_path), uri=server.url, stores=stores)
        (tmp_path / uploader.TRACKING_STATE_FILE).write_text(state.model_dump_json())
        publish_files(tmp_path, {"model.safetensors": b"weights"})
    assert uploads == [b"weights"] * 2
    assert "MLflow artifact upload failed" not in capsys.readouterr().err
    assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "1"


def test_a_run_succeeds_without_a_server_and_stores_no_password(toy_config, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{find_free_port()}")
    train(toy_config(*MAIN_STAGE_ONLY), tmp_path / "run")
    output = "".join(capsys.readouterr())
    assert "run the same command to upload the rest" in output
    assert "hunter2" not in output
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    uri = f"sqlite:///{tmp_path}/later.db"
    train(toy_config(*MAIN_STAGE_ONLY, f"tracking.uri={uri}"), tmp_path / "run")
    assert len(read_metric_history(uri, "train/h")) == 6


def test_a_deleted_run_is_uploaded_again(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    MetricsLog(tmp_path / "metrics.jsonl").log_metrics("train", 1, {"h": 0.5})
    uploader.MlflowUploader(tmp_path, uri, "supcon-mpl", {"seed": 0}).close("FINISHED")
    create_client(uri).delete_run(get_only_run(uri).info.run_id)
    uploader.MlflowUploader(tmp_path, uri, "supcon-mpl", {"seed": 0}).close("FINISHED")
    assert read_metric_history(uri, "train/h") == [(1, 0.5)]


def test_the_store_handles_special_characters_and_a_deleted_experiment(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    directory = tmp_path / "a%20b?c"
    directory.mkdir()
    monkeypatch.chdir(directory)
    uri = choose_uri(None)
    assert choose_uri(uri) == choose_uri(f"sqlite:///{directory}/mlflow.db") == uri
    MetricsLog(directory / "metrics.jsonl").log_metrics("test/faces/after_export (v2)", 1, {"auc": 0.5})
    uploader.MlflowUploader(directory, uri, "supcon-mpl", {"seed": 0}).close("FINISHED")
    assert list(tmp_path.iterdir()) == [directory]
    assert (directory / "mlflow.db").is_file()
    assert read_metric_history(uri, "test/faces/after_export_v2_/auc") == [(1, 0.5)]

    client = create_client(uri)
    client.delete_experiment(get_only_run(uri).info.experiment_id)
    uploader.MlflowUploader(directory, uri, "supcon-mpl").close()
    (run,) = client.search_runs([client.get_experiment_by_name("supcon-mpl-2").experiment_id])
    assert (run.data.params, list(run.data.metrics.values())) == ({"seed": "0"}, [0.5])


def test_a_run_logs_its_artifacts_datasets_and_auc_column(toy_settings, toy_shards, tmp_path, monkeypatch):
    uri, run = f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "run"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)

    def list_artifacts():
        return {path.name: path for path in tmp_path.glob("mlartifacts/*/artifacts/*")}

    settings = parse_overrides([*toy_settings, *MAIN_STAGE_ONLY])
    api.train("supcon-mpl", run, settings)
    assert set(list_artifacts()) == {"config.yaml", "model-card.md"}
    auc = api.evaluate(run, toy_shards.location)["video"]["auc"]
    assert f"{auc:.3f}" in list_artifacts()["report.html"].read_text()
    assert "Not evaluated" not in list_artifacts()["model-card.md"].read_text()
    inputs = get_only_run(uri).inputs.dataset_inputs
    assert {dataset_input.dataset.name: dataset_input.tags[0].value for dataset_input in inputs} == {
        "toy (labeled)": "training",
        "toy (pool)": "training",
        "toy (test)": "evaluation",
    }
    assert {dataset_input.dataset.digest for dataset_input in inputs} == {toy_shards.manifest.fingerprint[:8]}
    assert "metrics.`auc/test/toy/video`" in create_client(uri).get_experiment_by_name("supcon-mpl").tags[VIEW_TAG]

    api.train("supcon-mpl", run, settings | {"train.steps": 7, "tracking.log_model": True})
    assert "no results for the present weights" in list_artifacts()["report.html"].read_text()
    (uploaded_file,) = list_artifacts()["model"].rglob("model.safetensors")
    assert uploaded_file.read_bytes() == (run / "model/model.safetensors").read_bytes()


def test_a_failed_artifact_upload_only_warns(tmp_path, capsys):
    uploader.MlflowUploader(tmp_path, f"sqlite:///{tmp_path}/mlflow.db", "supcon-mpl", {"seed": 0}).close("FINISHED")
    (tmp_path / "mlartifacts").write_text("a user's file")
    publish_files(tmp_path, {"report.html": b""})
    assert "MLflow artifact upload failed" in capsys.readouterr().err
