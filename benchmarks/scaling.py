"""A MODEL, not a measurement, of SupCon-MPL's speed on many GPUs: ResNet-50 at 64 px, 64 + 448 images on each.

`network.py` checks its form on two CPU nodes. Give --images-per-second from `run.py` on one of your GPUs.
"""

import argparse
import math
from functools import cache

from supcon_mpl.common.console import print_table, stdout_console
from supcon_mpl.models.detector import ModelSpec

IMAGES_PER_GPU, STEP_FLOP = 512, 2.45e12
# Fractions of a step's FLOPs, in passes out of 3,712, that overlap each network's gradient all-reduce. Each gets half
# of the student's backward pass. The teacher's also gets its forward pass; the student's, the next pseudo-labeling.
TEACHER_OVERLAP_FRACTION, STUDENT_OVERLAP_FRACTION = (896 + 1792 / 2) / 3712, (1792 / 2 + 512 + 64) / 3712
LINK_EFFICIENCY = 0.95
"""The fraction of the bandwidth that remains after Ethernet and TCP headers."""
GPUS = {"V100": (125e12, 80e9), "RTX 3090": (71e12, 40e9)}
"""The vendor's 16-bit FLOP/s with 32-bit accumulation, and an assumed bit/s between a node's GPUs, over PCIe."""
ASSUMED_UTILIZATION = {"V100": 0.15, "RTX 3090": 0.25}
"""Fraction of peak FLOP/s. The one measurement is an H100 at 7%; these GPUs have more memory bandwidth per FLOP."""
GPUS_PER_NODE = 4


@cache
def count_gradient_bits(backbone: str) -> int:
    """Return the size in bits of one network's 16-bit gradients."""
    return 16 * sum(weight.numel() for weight in ModelSpec(backbone, 64).build().parameters())


def estimate_step_seconds(
    compute_seconds: float, bits: int, ranks: int, link_bits_per_second: float, overlap: bool
) -> float:
    """Model a step with two ring all-reduces at the slowest link's speed. Latency and stragglers are ignored."""
    transfer = 2 * (ranks - 1) / ranks * bits / (LINK_EFFICIENCY * link_bits_per_second)
    overlap_fractions = (TEACHER_OVERLAP_FRACTION, STUDENT_OVERLAP_FRACTION) if overlap else (0, 0)
    return compute_seconds + sum(max(0, transfer - fraction * compute_seconds) for fraction in overlap_fractions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images-per-second", type=float, help="on one GPU, instead of the assumed speed")
    measured, counts, rows = parser.parse_args().images_per_second, [2**power for power in range(7)], []
    for gpu, (flops, within_node) in GPUS.items():
        compute_seconds = IMAGES_PER_GPU / measured if measured else STEP_FLOP / (ASSUMED_UTILIZATION[gpu] * flops)
        for gigabits in (10, 25, 100):
            links = [min(within_node, 1e9 * gigabits if count > GPUS_PER_NODE else math.inf) for count in counts]
            seconds = (
                estimate_step_seconds(compute_seconds, count_gradient_bits("resnet50"), *configuration, True)
                for configuration in zip(counts, links, strict=True)
            )
            rows.append(
                [
                    gpu,
                    gigabits,
                    *(
                        f"{round(n * IMAGES_PER_GPU / duration, -2):,.0f}"
                        for n, duration in zip(counts, seconds, strict=True)
                    ),
                ]
            )
    stdout_console.print(
        f"Modeled images per second, by the number of GPUs ({GPUS_PER_NODE} per node). None of these is measured."
    )
    print_table(["GPU", "Gb/s", *map(str, counts)], rows)


if __name__ == "__main__":
    main()
