"""Kill a two-rank training run with SIGKILL at random times, then compare it with an uninterrupted run.

About a third of the kills wait for a checkpoint to be half written. The data is synthetic.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from faceshards.build import ShardOptions, build
from faceshards.synthetic import write_corpus
from processes import find_free_port, read_metric_records

SETTINGS = [
    "deterministic=true",
    "batch.labeled=8",
    "batch.unlabeled=16",
    "method.threshold=0.5",
    "model.size=40",
]
SETTINGS += ["log.every=1", "checkpoint.every=3", "validation.every=10"]


def start_training(directory: Path, run: str, ranks: int, steps: int) -> list[subprocess.Popen]:
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "WORLD_SIZE": str(ranks)}
    command = [
        sys.executable,
        "-m",
        "supcon_mpl",
        "train",
        "demo",
        "data.labeled=shards",
        *SETTINGS,
        "--out",
        run,
    ]
    command += [f"{stage}.steps={steps}" for stage in ("pretrain", "train", "finetune")]
    env = os.environ | rendezvous | {"OMP_NUM_THREADS": "1", "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db"}
    with (directory / "output.log").open("a") as log:
        return [
            subprocess.Popen(
                command,
                cwd=directory,
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            for rank in range(ranks)
        ]


def read_logged_steps(run: Path) -> list[tuple[str, int]]:
    return [(record["stage"], record["step"]) for record in read_metric_records(run)]


def kill_once(run: Path, processes: list[subprocess.Popen], trigger: str, rng: random.Random, target_step: int) -> str:
    """Kill `processes` at start-up or after `target_step` logged steps. Return the phase that was interrupted."""
    earlier_temporary_files = set(run.glob("checkpoints/.draft-*/*"))

    def is_saving() -> bool:
        return bool(set(run.glob("checkpoints/.draft-*/*")) - earlier_temporary_files)

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            if any(process.poll() is not None for process in processes):
                sys.exit(f"a rank exited before it was killed:\n{(run.parent / 'output.log').read_text()[-3000:]}")
            time.sleep(0.0005)

    if trigger == "start-up":
        time.sleep(rng.uniform(0, 9))
    else:
        wait_until(lambda: len(read_logged_steps(run)) >= target_step)
        wait_until(is_saving) if trigger == "save" else time.sleep(rng.uniform(0, 0.1))
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
    return "mid-save" if is_saving() else "start-up" if trigger == "start-up" else read_logged_steps(run)[-1][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, steps = random.Random(args.seed), 10 + 2 * args.kills
    target_steps = sorted(rng.sample(range(1, 3 * steps - 20), args.kills))
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        write_corpus(directory / "videos", people=12, frames=4)
        build(directory / "videos", directory / "shards", ShardOptions(size=96, workers=1))
        triggers = rng.choices(["save", "step", "start-up"], [2, 3, 1], k=args.kills)
        kills_by_phase = Counter(
            kill_once(
                directory / "killed", start_training(directory, "killed", args.ranks, steps), trigger, rng, target_step
            )
            for trigger, target_step in zip(triggers, target_steps, strict=True)
        )
        statuses = [
            process.wait()
            for run in ("killed", "uninterrupted")
            for process in start_training(directory, run, args.ranks, steps)
        ]
        models = {(directory / run / "model" / "model.safetensors").read_bytes() for run in ("killed", "uninterrupted")}
        checks = {
            "the run finished": not any(statuses),
            "the final weights are the same, bit for bit": len(models) == 1,
            "every step is logged once": read_logged_steps(directory / "killed")
            == read_logged_steps(directory / "uninterrupted"),
        }
    print(f"{args.kills} kills of {args.ranks} ranks, seed {args.seed}: {dict(kills_by_phase)}")
    for description, passed in checks.items():
        print(f"{'yes' if passed else 'NO '}  {description}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
