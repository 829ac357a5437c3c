"""The loader alone, with no cache, on sets of 20,000 to 2 million faces: links to a small set's tars.

The tars are in the page cache, so this times decoding and views, and not the storage.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from contenders import ToolkitTrainer, Workload
from copies import write_copies
from faceshards.shardset import ShardSet
from supcon_mpl.common.console import print_table
from supcon_mpl.distributed.context import init_distributed

SETTINGS = {"model.backbone": "test_resnet", "batch.labeled": 16, "batch.unlabeled": 112}
STEPS = 150


def measure_loader(shards: str) -> tuple[str, ...]:
    distributed = init_distributed()
    loader = ToolkitTrainer("ours-loader-alone", Workload(shards, STEPS, SETTINGS), distributed)
    loader.train_step()
    start = time.perf_counter()
    for _ in range(STEPS):
        loader.train_step()
    speed = STEPS * (SETTINGS["batch.labeled"] + SETTINGS["batch.unlabeled"]) / (time.perf_counter() - start)
    memory = psutil.Process().memory_info()
    return f"{speed / distributed.core_count:,.0f}", f"{(memory.rss - memory.shared) >> 20:,}", f"{memory.rss >> 20:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", required=True)
    shards, rows = ShardSet(parser.parse_args().shards), []
    with TemporaryDirectory() as scratch:
        for count in (20_000, 200_000, 2_000_000):
            write_copies(shards, Path(scratch, str(count)), count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                rows.append((f"{count:,}", *executor.submit(measure_loader, f"{scratch}/{count}").result()))
    print_table(["faces", "images/s per core", "private MB", "MB with mapped files"], rows)


if __name__ == "__main__":
    main()
