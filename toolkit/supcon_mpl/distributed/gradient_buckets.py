"""Bucketed gradient all-reduce that overlaps the backward pass. DeepSpeed's ZeRO 0 reduces only after the pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from supcon_mpl.distributed.context import DistributedContext

BUCKET_ELEMENTS = 2_000_000
"""Small, because the last bucket's all-reduce overlaps nothing; at a few MB, latency is still a minor cost."""


class GradientBuckets:
    def __init__(
        self, weights: list[nn.Parameter], dtype: torch.dtype, distributed: DistributedContext, deferred_fraction: float
    ) -> None:
        """Defer the last `deferred_fraction` of the buckets until `reduce_remaining_buckets`."""
        self._dtype, self._distributed = dtype, distributed
        self._buckets: list[list[nn.Parameter]] = [[]]
        for weight in reversed(weights):  # approximately the order in which their gradients become ready
            if sum(map(Tensor.numel, self._buckets[-1])) >= BUCKET_ELEMENTS:
                self._buckets.append([])
            self._buckets[-1].append(weight)
            weight.register_post_accumulate_grad_hook(self._on_gradient)
        self._early_bucket_count = round(len(self._buckets) * (1 - deferred_fraction))
        self._ready_weights: set[Tensor] | None = None
        self._reductions: list[tuple[Tensor, Callable[[], None]]] = []

    @contextmanager
    def overlap_reductions(self) -> Iterator[None]:
        """Start each bucket's all-reduce as soon as the enclosed backward pass has computed its gradients."""
        self._ready_weights = set()
        try:
            yield
        finally:
            self._ready_weights = None
        while len(self._reductions) < self._early_bucket_count:
            self._reduce_next_bucket()

    def discard_reductions(self) -> None:
        """Wait for the started all-reduces and discard their results. Call this before a backward pass.

        The buffers are copies of the gradients, so a bucket that was reduced too early is reduced again later.
        """
        for _, wait in self._reductions:
            wait()
        self._reductions = []

    def finish_reductions(self) -> None:
        """Replace each gradient with its mean over ranks."""
        self.reduce_remaining_buckets()
        for bucket, (buffer, wait) in zip(self._buckets, self._reductions, strict=True):
            wait()
            gradients, slices = _pair_gradients_with_slices(bucket, buffer)
            if gradients:
                torch._foreach_copy_(gradients, slices)
        self._reductions = []

    def _on_gradient(self, weight: Tensor) -> None:
        if self._ready_weights is None:
            return
        self._ready_weights.add(weight)
        # Always in the buckets' order, which is the same on every rank.
        for bucket in self._buckets[len(self._reductions) : self._early_bucket_count]:
            if not self._ready_weights.issuperset(bucket):
                break
            self._reduce_next_bucket()

    def reduce_remaining_buckets(self) -> None:
        while len(self._reductions) < len(self._buckets):
            self._reduce_next_bucket()

    def _reduce_next_bucket(self) -> None:
        bucket = self._buckets[len(self._reductions)]
        buffer = bucket[0].new_zeros(sum(map(Tensor.numel, bucket)), dtype=self._dtype)
        gradients, slices = _pair_gradients_with_slices(bucket, buffer)
        if gradients:
            torch._foreach_copy_(slices, gradients)
        wait = self._distributed.start_all_reduce(buffer.div_(self._distributed.world_size))
        self._reductions.append((buffer, wait))


def _pair_gradients_with_slices(bucket: list[nn.Parameter], buffer: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Return the gradients in `bucket` that are not None, and their slices of `buffer`."""
    slices = buffer.split([weight.numel() for weight in bucket])
    gradients = [_flatten_in_memory_order(weight.grad) for weight in bucket if weight.grad is not None]
    return gradients, [
        buffer_slice for weight, buffer_slice in zip(bucket, slices, strict=True) if weight.grad is not None
    ]


def _flatten_in_memory_order(tensor: Tensor) -> Tensor:
    """Return a flat view of the dense `tensor`, in any memory format."""
    return tensor.as_strided((tensor.numel(),), (1,))
