"""Time `--help`, and a one-step `train` on 200,000 and on 2 million samples: links to a small set's tars."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from copies import write_copies
from faceshards.shardset import ShardSet
from supcon_mpl.common.console import stdout_console

ONE_STEP = "pretrain.steps=0 train.steps=1 finetune.steps=0 model.pretrained=false validation.samples=256"


def time_command(title: str, arguments: str, directory: str) -> None:
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "env": os.environ | {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}}
    _, status, usage = os.wait4(
        subprocess.Popen([sys.executable, "-m", "supcon_mpl", *arguments.split()], cwd=directory, **quiet).pid, 0
    )
    if status:
        raise SystemExit(f"{title} failed with exit status {os.waitstatus_to_exitcode(status)}")
    stdout_console.print(f"{title}: {time.perf_counter() - start:.2f} s, {usage.ru_maxrss >> 10:,} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", required=True)
    shards = ShardSet(parser.parse_args().shards)
    with TemporaryDirectory() as scratch:
        time_command("--help", "--help", scratch)
        for count in (len(shards.samples), 200_000, 2_000_000):  # the first also creates MLflow's store
            write_copies(shards, Path(scratch, f"set{count}"), count)
            arguments = f"train supcon-mpl-cpu data.labeled=set{count} {ONE_STEP} --out run{count}"
            time_command(f"{count:,} samples", arguments, scratch)


if __name__ == "__main__":
    main()
