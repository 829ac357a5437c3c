"""Time two nodes on a slow link: two network namespaces, one core each, on a veth pair that `tc` throttles.

Needs root. The rate is set so that the toolkit's step without overlap spends a third of its time communicating.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from scaling import count_gradient_bits, estimate_step_seconds
from supcon_mpl.common.console import print_table, stdout_console

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # inside namespaces that reach only each other
NAMESPACES = [f"supcon-bench-{os.getpid()}-{node}" for node in range(2)]
BACKBONE, IMAGES_PER_RANK = "resnet50", 64


def run_ip_command(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def create_two_nodes() -> Iterator[None]:
    try:
        for name in NAMESPACES:
            run_ip_command(f"netns add {name}")
        run_ip_command(f"-n {NAMESPACES[0]} link add eth0 type veth peer name eth0 netns {NAMESPACES[1]}")
        for name, address in zip(NAMESPACES, ADDRESSES, strict=True):
            for arguments in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run_ip_command(f"-n {name} {arguments}")
        yield
    finally:
        for name in NAMESPACES:
            subprocess.run(["ip", "netns", "delete", name])


def measure_step_seconds(shards: str, method: str, row_names: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        timings, cores = Path(scratch, "timings.json"), sorted(os.sched_getaffinity(0))
        command = [
            sys.executable, Path(__file__).with_name("run.py"), "--shards", shards, "--models", f"{BACKBONE}:64",
            "--labeled", IMAGES_PER_RANK // 8, "--unlabeled", IMAGES_PER_RANK * 7 // 8,
            "--no-scaling", "--json", timings,
            "--set", "runtime.gradient_dtype=bf16", f"method.name={method}", "--steps", 1, "--only", *row_names,
        ]  # fmt: skip
        environment = {
            "WORLD_SIZE": "2",
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/db",
        }
        nodes = [
            subprocess.Popen(
                list(map(str, ["ip", "netns", "exec", name, "taskset", "-c", cores[rank], *command])),
                env=os.environ | environment | {"RANK": str(rank)},
                stdout=subprocess.DEVNULL,
            )
            for rank, name in enumerate(NAMESPACES)
        ]
        if sum(abs(node.wait()) for node in nodes):
            raise SystemExit(f"run.py failed for method={method}: exit statuses {[node.returncode for node in nodes]}")
        return {
            row["name"]: 2 * IMAGES_PER_RANK / row["images_per_second"]
            for row in json.loads(timings.read_text())["rows"]
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", required=True)
    parser.add_argument("--methods", nargs="+", default=["supcon-mpl", "supcon", "supervised"])
    parser.add_argument("--baselines", nargs="+", default=["tuned"], help="rows of run.py")
    args = parser.parse_args()
    with create_two_nodes():
        (compute_seconds,) = measure_step_seconds(args.shards, "supcon-mpl", ["ours-no-overlap"]).values()
        rate = 2 * count_gradient_bits(BACKBONE) / (compute_seconds / 2)
        for name in NAMESPACES:
            run_ip_command(
                f"netns exec {name} tc qdisc add dev eth0 root tbf rate {rate:.0f}bit burst 512kb latency 100ms"
            )
        row_names = [*args.baselines, "ours-no-overlap", "ours"]
        timings = {method: measure_step_seconds(args.shards, method, row_names) for method in args.methods}
    stdout_console.print(
        f"SupCon-MPL takes {compute_seconds:.2f} s per step on the unthrottled link, "
        f"which was then limited to {rate / 1e6:.0f} Mb/s."
    )
    modeled = {
        (
            "supcon-mpl",
            name,
        ): f"{estimate_step_seconds(compute_seconds, count_gradient_bits(BACKBONE), 2, rate, overlap):.2f}"
        for name, overlap in (("ours", True), ("ours-no-overlap", False))
    }
    rows = []
    for method, seconds in timings.items():
        fastest = min(seconds[name] for name in args.baselines)
        for name, duration in seconds.items():
            ratios = (f"{other / duration:.2f}" for other in (fastest, seconds["ours-no-overlap"]))
            rows.append((method, name, f"{duration:.2f}", modeled.get((method, name), ""), *ratios))
    print_table(["method", "", "seconds per step", "modeled", "x DDP", "x no overlap"], rows)


if __name__ == "__main__":
    main()
