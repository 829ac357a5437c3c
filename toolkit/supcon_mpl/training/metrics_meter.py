"""Metric means since the last logged step. Computing them is the only host-device synchronization."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.distributed.hardware import get_peak_memory
from supcon_mpl.engine.backend import Backend
from supcon_mpl.engine.flops import measure_matmul_flops
from supcon_mpl.methods.base import Metrics


class MetricsMeter:
    def __init__(self, images_per_step: int, loader: FaceLoader, backend: Backend) -> None:
        self._images_per_step, self._loader = images_per_step, loader
        self._backend, self._distributed = backend, backend.distributed
        self._matmul_flops_per_second = measure_matmul_flops(self._distributed.device)
        self._metric_names: list[str] = []
        self.reset_window()

    def reset_window(self) -> None:
        self._step_values: list[Tensor] = []
        self._start_time, self._start_wait_seconds = time.perf_counter(), self._loader.wait_seconds
        self._start_flops = self._backend.flop_count

    def __len__(self) -> int:
        return len(self._step_values)

    def add_step(self, metrics: Metrics) -> None:
        self._metric_names = list(metrics)
        self._step_values.append(torch.stack([value.detach().float() for value in metrics.values()]))

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        self._step_values[-1].cpu()  # synchronize, so that queued kernels count as step time
        start = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - start

    def compute_means(self) -> dict[str, float]:
        """Return each metric's mean over its finite values, and the throughput. Every rank must call this."""
        step_values = self._distributed.all_reduce_mean(torch.stack(self._step_values)).cpu()
        means = torch.where(step_values.isfinite(), step_values, torch.nan).nanmean(0)
        elapsed_seconds = time.perf_counter() - self._start_time
        wait_seconds = self._loader.wait_seconds - self._start_wait_seconds
        flop_count = self._backend.flop_count - self._start_flops
        local_statistics = (
            wait_seconds / elapsed_seconds,
            get_peak_memory(self._distributed.device) / 2**30,
            flop_count / elapsed_seconds / self._matmul_flops_per_second,
        )
        wait_fractions, peak_memories, matmul_fractions = zip(
            *self._distributed.all_gather_object(local_statistics), strict=True
        )
        metrics = dict(zip(self._metric_names, means.tolist(), strict=True))
        metrics["images_per_second"] = len(step_values) * self._images_per_step / elapsed_seconds
        metrics |= {"data_wait": max(wait_fractions), "peak_memory_gb": max(peak_memories)}
        if flop_count:  # forward passes that a method runs directly are not counted
            metrics["share_of_matmul"] = fmean(matmul_fractions)
        return metrics
