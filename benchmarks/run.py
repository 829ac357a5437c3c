"""Time SupCon-MPL against plain, tuned and compiled PyTorch, at threshold 0. Run it directly or under any launcher.

Under a launcher, the rows `ours` and `tuned` are also timed on 1, 2, 4... of the ranks, each with the same batch.
"""

import argparse
import json
import multiprocessing
import os
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from contenders import BASELINES, INFERENCE_ROWS, REFERENCE_BASELINES, ROUNDS, TOOLKIT_VARIANTS, Workload, measure_row
from faceshards.shardset import ShardSet
from kernel_profile import KERNEL_PATTERNS
from processes import find_free_port
from supcon_mpl import UserError, shard
from supcon_mpl.common.console import print_table, stderr_console, stdout_console
from supcon_mpl.common.errors import describe_error
from supcon_mpl.common.files import slugify_name
from supcon_mpl.config.schema import RuntimeConfig
from supcon_mpl.config.yaml_files import parse_overrides
from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.tracking.records import add_results
from supcon_mpl.tracking.store import choose_uri
from supcon_mpl.tracking.uploader import MlflowRunInfo, MlflowUploader

MODELS = [
    "resnet50:64",
    "resnet18:64",
    "efficientnet_b0:112",
    "resnet18:224",
    "vit_small_patch14_dinov2:112:frozen_blocks=12",
    "vit_small_patch14_dinov2:112:tune=norms",
]
DEFAULT_ROWS = ["tuned", "ours", "ours-no-cache", "compiled"]
SCALING_ROWS = ("tuned", "ours")
COLUMNS = [
    "model", "batch", "ranks", "", "images/s (range)", "x fastest baseline", "data wait", "peak GB", "of matmul",
    "accepted", "start-up",
]  # fmt: skip
BenchmarkRow = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    on_gpu, row_names = torch.cuda.is_available(), [*BASELINES, *TOOLKIT_VARIANTS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shards", help="default: a temporary synthetic set, which only one node can use")
    add("--models", nargs="+", default=MODELS, metavar="BACKBONE:PX[:KEY=VALUE...]", help="keys of `model`")
    add("--labeled", type=int, default=64 if on_gpu else 16, help="for each rank at 64 px; fewer at larger sizes")
    add("--unlabeled", type=int, default=448 if on_gpu else 112)
    add("--steps", type=int, default=20 if on_gpu else 2, help="in a round")
    add(
        "--only",
        nargs="+",
        choices=row_names,
        default=DEFAULT_ROWS if on_gpu else [*DEFAULT_ROWS, "tuned-fp32", "compiled-fp32"],
    )
    add("--no-scaling", action="store_true", help="time on all ranks only")
    add("--set", nargs="+", default=[], metavar="key=value", help="more settings")
    add("--row-timeout", type=int, default=0, metavar="SECONDS", help="a slower row is reported as failed")
    add("--profile", action="store_true", help="also profile the step by kind of kernel")
    add("--json", type=Path, help="also write the rows here, as they finish")
    add("--local_rank", help=argparse.SUPPRESS)
    return parser.parse_args()


class SubprocessRunner:
    def __init__(self) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["timm", "contenders"])
        self.distributed = init_distributed(RuntimeConfig(timeout=3600))

    def run_in_subprocess(self, function: Any, *arguments: Any) -> Any:
        with ProcessPoolExecutor(1, self._context) as pool:
            return pool.submit(function, *arguments).result()

    def run_on_ranks(self, rank_count: int, function: Any, *arguments: Any) -> BenchmarkRow:
        """Run `function` in a subprocess on the first `rank_count` ranks. Return any rank's error, or rank 0's row."""
        distributed = self.distributed
        port = distributed.run_on_rank_zero(find_free_port)
        rendezvous = {"RANK": distributed.rank, "WORLD_SIZE": rank_count, "LOCAL_RANK": os.environ["LOCAL_RANK"]}
        rendezvous |= {"MASTER_ADDR": os.environ.get("MASTER_ADDR", "localhost"), "MASTER_PORT": port}
        environment = {name: str(value) for name, value in rendezvous.items()}
        row: BenchmarkRow = {}
        try:
            if distributed.rank < rank_count:
                row = self.run_in_subprocess(function, *arguments, environment)
        except Exception as error:  # includes BrokenProcessPool, after a crash or --row-timeout
            traceback.print_exc()
            row = {"error": describe_error(error)}
        rows = distributed.all_gather_object(row)
        return next((row for row in rows if "error" in row), rows[0])


def build_synthetic_shards(directory: Path) -> str:
    from faceshards.synthetic import write_corpus

    write_corpus(directory / "videos")
    return shard(directory / "videos", directory / "shards").location


def time_model(runner: SubprocessRunner, args: argparse.Namespace, model: str) -> Iterator[BenchmarkRow]:
    backbone, *rest = model.split(":")
    size, ranks = int(rest[0]) if rest else 64, runner.distributed.world_size
    labeled, unlabeled = (max(4, 2 * round(n * min(1, 64 / size) ** 2 / 2)) for n in (args.labeled, args.unlabeled))
    settings = {"model.backbone": backbone, "model.size": size, "batch.labeled": labeled, "batch.unlabeled": unlabeled}
    settings |= parse_overrides([*(f"model.{option}" for option in rest[1:]), *args.set])
    workload = Workload(args.shards, args.steps, settings, args.row_timeout, args.profile)
    smaller_world_sizes = [] if args.no_scaling else [2**power for power in range((ranks - 1).bit_length())]
    for rank_count in [ranks, *smaller_world_sizes]:
        for name in (name for name in args.only if rank_count == ranks or name in SCALING_ROWS):
            row_fields = {"model": model, "batch": f"{labeled}+{unlabeled}", "ranks": rank_count, "name": name}
            yield row_fields | runner.run_on_ranks(rank_count, measure_row, name, workload)


def add_ratios(rows: list[BenchmarkRow]) -> None:
    for row in rows:
        baseline_names = [
            f"tuned-{suffix}" for suffix in INFERENCE_ROWS if row["name"].endswith(suffix)
        ] or REFERENCE_BASELINES
        comparable_rows = [other for other in rows if (other["model"], other["ranks"]) == (row["model"], row["ranks"])]
        speeds = [other["images_per_second"] for other in comparable_rows if other["name"] in baseline_names]
        if speeds and not row["name"].endswith("loader-alone"):
            row["times_fastest_baseline"] = row["images_per_second"] / max(speeds)


def report_results(metadata: dict[str, Any], rows: list[BenchmarkRow], scratch: Path) -> None:
    stdout_console.print("; ".join(f"{name} {value}" for name, value in metadata.items()))
    print_table(
        COLUMNS,
        [
            (
                *(row[key] for key in ("model", "batch", "ranks", "name")),
                f"{row['images_per_second']:,.1f} ({row['slowest_round']:,.1f}-{row['fastest_round']:,.1f})",
                f"{row['times_fastest_baseline']:.2f}" if "times_fastest_baseline" in row else "",
                f"{row['data_wait']:.1%}",
                f"{row['peak_gb']:.2f}",
                f"{row['share_of_matmul']:.0%}",
                f"{row['accepted']:.0%}",
                f"{row['start_up_seconds']:.0f} s",
            )
            for row in rows
        ],
    )
    if profiled := [row for row in rows if "kernel_milliseconds" in row]:
        print_table(
            ["ms per step", *(row["name"] for row in profiled)],
            [
                (kind, *(f"{row['kernel_milliseconds'].get(kind, 0):.2f}" for row in profiled))
                for kind in KERNEL_PATTERNS
            ],
        )
    metrics = {
        f"{slugify_name(row['model'])}/{row['ranks']} ranks/{row['name']}": {
            k: v for k, v in row.items() if isinstance(v, float)
        }
        for row in rows
    }
    add_results(scratch, metrics)
    MlflowUploader(scratch, choose_uri(None), "benchmarks", metadata, MlflowRunInfo(name=metadata["device"])).close(
        "FINISHED"
    )


def main() -> None:
    args, runner = parse_arguments(), SubprocessRunner()
    distributed = runner.distributed
    with TemporaryDirectory() as scratch:
        if not args.shards and len(set(distributed.hosts)) > 1:
            raise UserError("on several nodes, pass --shards with a location that all of them can read")
        args.shards = args.shards or distributed.run_on_rank_zero(
            lambda: runner.run_in_subprocess(build_synthetic_shards, Path(scratch))
        )
        metadata = {
            "device": distributed.device_name
            if distributed.device.type == "cuda"
            else f"{torch.get_num_threads()} CPU core(s) a rank",
            "torch": torch.__version__,
            "faces": "synthetic" if ShardSet(args.shards).manifest.synthetic else "real",
            "timing": f"median of {ROUNDS} rounds of {args.steps} steps",
            "settings": " ".join(args.set) or "default",
        }
        rows: list[BenchmarkRow] = []
        failed_rows: list[BenchmarkRow] = []
        for row in (row for model in args.models for row in time_model(runner, args, model)):
            (failed_rows if "error" in row else rows).append(row)
            if distributed.is_main:
                add_ratios(rows)
                outcome = f"FAILED ({row['error']})" if "error" in row else f"{row['images_per_second']:,.1f} images/s"
                stderr_console.print(f"{row['model']} on {row['ranks']} rank(s), {row['name']}: {outcome}")
                if args.json:
                    args.json.write_text(json.dumps(metadata | {"rows": rows, "failed_rows": failed_rows}, indent=1))
        distributed.run_on_rank_zero(lambda: report_results(metadata, rows, Path(scratch)))
    if failed_rows:
        raise SystemExit(f"failed rows: {', '.join(row['name'] for row in failed_rows)}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
