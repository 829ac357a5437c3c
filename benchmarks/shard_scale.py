"""Peak memory and time per sample of `shard` with its audit, on a set and on one ten times as large.

    python benchmarks/shard_scale.py [--samples 20000] [--per-input 32] [--scratch DIRECTORY]

The inputs are small random images treated as crops, so that the part that grows with the set
(listing, work log, grouping, duplicate search, shuffling, writing) dominates.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np

from supcon_mpl.common.console import print_table

IMAGE_SIZE = 32


def write_inputs(directory: Path, count: int, frames: int) -> None:
    """Write `count` random videos, or images if `frames` is 1."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / ("real", "fake")[index % 2] / f"{index // 2:07d}"
        path.parent.mkdir(parents=True, exist_ok=True)
        scene = rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE + frames, 3), np.uint8)
        if frames == 1:
            cv2.imwrite(f"{path}.jpg", scene[:, :IMAGE_SIZE])
            continue
        with av.open(f"{path}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", 25)
            stream.codec_context.width = stream.codec_context.height = IMAGE_SIZE
            for shift in range(frames):
                pixels = np.ascontiguousarray(scene[:, shift : shift + IMAGE_SIZE])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode())


def measure_sharding(source: Path, output_directory: Path) -> tuple[int, float, float, float]:
    """Return the sample count, seconds, and peak MB before and after. Timing imports would favor the large set."""
    import faceshards.workers  # noqa: F401
    from faceshards.build import ShardOptions, build
    from faceshards.grouping.audit import audit_shard_set

    initial_mb, start = get_peak_megabytes(), time.perf_counter()
    shards = build(source, output_directory, ShardOptions(size=IMAGE_SIZE, frames=None, cropped=True))
    audit_shard_set(shards)
    return len(shards.samples), time.perf_counter() - start, initial_mb, get_peak_megabytes()


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="in the smaller set")
    parser.add_argument("--per-input", type=int, default=32, help="frames per video; 1 writes images")
    parser.add_argument("--scratch", type=Path, help="where to put the data (about 2 GB)")
    args = parser.parse_args()
    runs = []
    for samples in (args.samples, 10 * args.samples):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            write_inputs(Path(scratch, "inputs"), samples // args.per_input, args.per_input)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                runs.append(
                    executor.submit(measure_sharding, Path(scratch, "inputs"), Path(scratch, "shards")).result()
                )
    rows = [
        (f"{count:,}", f"{seconds:.1f}", f"{1000 * seconds / count:.2f}", f"{peak:.0f}", f"{peak - initial_mb:.0f}")
        for count, seconds, initial_mb, peak in runs
    ]
    (small_count, small_seconds, _, small_peak), (large_count, large_seconds, _, large_peak) = runs
    rows.append(
        (
            "ratio",
            "",
            f"{large_seconds / large_count / (small_seconds / small_count):.2f}x",
            f"{large_peak / small_peak:.2f}x",
            "",
        )
    )
    print_table(["samples", "seconds", "ms per sample", "peak MB of the main process", "above the imports"], rows)


if __name__ == "__main__":
    main()
