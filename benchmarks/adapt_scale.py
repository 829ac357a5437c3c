"""Time and peak memory of `train probe` and `adapt` at the paper's size, with random features in place of a backbone.

Every face is its own video, which is the worst case. A fifth of the pool is shifted along one direction.
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

import supcon_mpl
from copies import write_copies
from faceshards.shardset import UNLABELED, ShardSet
from faceshards.store.manifest import FAKE
from faceshards.synthetic import write_corpus, write_pool
from supcon_mpl.common.console import print_table
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.probing.feature_cache import FeatureCache

WIDTH, SHIFT = 3072, 6
MODEL = {"model.backbone": "test_vit", "model.pretrained": False, "model.size": 32, "model.readouts": ["mean-1"] * 48}


def draw_features(cache: FeatureCache, encoder: Any, samples: Samples, view: int, loader: Any) -> np.ndarray:
    labels = samples.get_column("label")
    rng = np.random.default_rng([view + 1, int(labels[0] == UNLABELED), samples.rows[0]])
    features = rng.standard_normal((len(samples), WIDTH), np.float32)
    features[:, 0] += SHIFT * (labels == FAKE)
    features[:, 1] += SHIFT * ((labels == UNLABELED) & (samples.rows % 5 == 0))
    return features


def write_distinct_copies(shards: ShardSet, output_directory: Path, train_count: int) -> str:
    """Replicate `shards` up to `train_count` training samples, with random identities so that no two groups match."""
    write_copies(shards, output_directory, round(train_count / (shards.samples["split"] == 0).mean()))
    identities = np.load(output_directory / "identities.npy")
    rng = np.random.default_rng(list(output_directory.name.encode()))
    for field in ("identity", "signature"):
        identities[field] = rng.integers(2**64, size=identities[field].shape, dtype=np.uint64) * (
            identities[field] != 0
        )
    np.save(output_directory / "identities.npy", identities)
    return str(output_directory)


def measure_command(name: str, *arguments: Any) -> tuple[str, str, str]:
    with patch.object(FeatureCache, "_compute_features", draw_features):
        start, cpu_start = time.perf_counter(), time.process_time()
        result = getattr(supcon_mpl, name)(*arguments)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{time.perf_counter() - start:.0f} ({time.process_time() - cpu_start:.0f})",
        f"{peak_gb:.1f}",
        result.findings.describe() if name == "adapt" else "",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labeled", type=int, default=200_000)
    parser.add_argument("--unlabeled", type=int, nargs="+", default=[18_000, 180_000])
    args, rows = parser.parse_args(), []

    def run_command(name: str, face_count: int, *arguments: Any) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            rows.append((name, f"{face_count:,}", *executor.submit(measure_command, name, *arguments).result()))

    with TemporaryDirectory() as temporary_directory:
        scratch, options = Path(temporary_directory), supcon_mpl.ShardOptions(size=64, workers=1)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch}/mlflow.db"
        write_corpus(scratch / "labeled-videos", people=20, frames=1)
        write_pool(scratch / "pool-videos", "grid", people=50, frames=1)
        labeled, pool = (
            supcon_mpl.shard(scratch / f"{name}-videos", scratch / name, options) for name in ("labeled", "pool")
        )
        settings = MODEL | {"data.labeled": write_distinct_copies(labeled, scratch / "labeled-copies", args.labeled)}
        run_command("train", args.labeled, "probe", scratch / "probe", settings)
        for count in args.unlabeled:
            # The copies share a fingerprint, so each run is placed where it cannot find another's features.
            location = write_distinct_copies(pool, scratch / f"pool-{count}", count)
            run_command("adapt", count, scratch / "probe", location, scratch / f"runs-{count}" / "adapted")
    print_table(["command", "faces", "seconds (CPU)", "peak GB", "result"], rows)


if __name__ == "__main__":
    main()
