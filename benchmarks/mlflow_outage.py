"""Kill a real local `mlflow server` during a run, and measure the effect on training speed.

Speed is wall-clock time from metrics.jsonl, so a stall anywhere would show. The data is synthetic.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from faceshards.build import ShardOptions, build
from faceshards.synthetic import write_corpus
from processes import MODULE, LocalMlflowServer, read_metric_records, wait_until
from supcon_mpl.tracking.store import create_client

MEASUREMENT_SECONDS = 30
SETTINGS = ["pretrain.steps=0", "finetune.steps=0", "train.steps=100000", "method.threshold=0", "log.every=2"]
SETTINGS += ["validation.every=100000", "checkpoint.every=100000"]


def measure_steps_per_second(run: Path) -> float:
    start = time.time()
    time.sleep(MEASUREMENT_SECONDS)
    first, *_, last = (record for record in read_metric_records(run) if record["time"] > start)
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def main() -> None:
    with TemporaryDirectory() as scratch:
        directory, server = Path(scratch), LocalMlflowServer(Path(scratch))
        run = directory / "run"
        write_corpus(directory / "videos", people=12, frames=4)
        build(directory / "videos", directory / "shards", ShardOptions(size=96, workers=1))
        server.start()
        command = [*MODULE, "train", "demo", "data.labeled=shards", f"tracking.uri={server.uri}", *SETTINGS]
        training = subprocess.Popen([*command, "--out", run], cwd=directory, env=os.environ)
        try:
            wait_until(lambda: len(read_metric_records(run)) > 20)
            speed_before = measure_steps_per_second(run)
            server.kill()
            speed_during = measure_steps_per_second(run)
            server.start()
            time.sleep(MEASUREMENT_SECONDS)  # the server's start-up and the backlog share this machine's cores
            speed_after = measure_steps_per_second(run)
            training.send_signal(signal.SIGTERM)
            training.wait()
            run_id = json.loads(next(run.glob("checkpoints/*/checkpoint.json")).read_text())["mlflow_run_id"]
            uploaded = sorted(
                (metric.step, metric.value)
                for metric in create_client(server.uri).get_metric_history(run_id, "train/h")
            )
            complete = uploaded == [(record["step"], record["h"]) for record in read_metric_records(run)]
        finally:
            training.kill()
            server.kill()
    print(
        f"steps per second: {speed_before:.2f} with the server up, {speed_during:.2f} down, {speed_after:.2f} up again"
    )
    print(f"down over up: {2 * speed_during / (speed_before + speed_after):.3f}")
    print(f"MLflow has all {len(uploaded)} logged steps, once each" if complete else "MLflow's copy is INCOMPLETE")
    sys.exit(not complete)


if __name__ == "__main__":
    main()
