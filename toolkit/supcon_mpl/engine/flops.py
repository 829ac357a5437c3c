"""FLOP counts of a network's passes, and the device's matmul throughput."""

import timeit
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from supcon_mpl.distributed.hardware import DTYPES, get_fastest_precision
from supcon_mpl.models.blocks import compute_block_output
from supcon_mpl.models.detector import Detector


class PassCost(NamedTuple):
    """Floating-point operations for one image, with every convolution counted as a direct convolution."""

    forward: int
    frozen: int
    """The part of `forward` that is in frozen blocks."""
    backward: int

    @classmethod
    @torch.no_grad()
    def from_detector(cls, detector: Detector, image_size: int, weight_gradients: bool) -> "PassCost":
        image, encoder = torch.zeros(1, 3, image_size, image_size), detector.eval().encoder
        with FlopCounterMode(display=False) as total_counter:
            encoder(image)
        forward, frozen = total_counter.get_total_flops(), 0
        if detector.frozen_blocks:
            with FlopCounterMode(display=False) as frozen_counter:
                compute_block_output(detector.frozen_blocks[-1], encoder, image)
            frozen = frozen_counter.get_total_flops()
        detector.train()
        return cls(forward, frozen, (forward - frozen) * (2 if weight_gradients else 1))


@cache
def measure_matmul_flops(device: torch.device) -> float:
    """Return the FLOP/s of a large matrix multiplication on `device`, at its fastest precision."""
    matrix_size = 8192 if device.type == "cuda" else 1024
    dtype = DTYPES[get_fastest_precision(device)]
    matrix = torch.linspace(-1, 1, matrix_size * matrix_size, device=device).view(matrix_size, matrix_size).to(dtype)
    return 2 * matrix_size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=5))
