"""A second CUDA stream, for work that overlaps the main stream."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


class SideStream:
    """An optional CUDA stream. On a CPU its work runs sequentially, and only its communication overlaps other work."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream

    def fork(self) -> None:
        """Make the side stream wait for all work enqueued on the current stream so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    @contextmanager
    def active(self) -> Iterator[None]:
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with stream, torch.profiler.record_function("teacher stream"):
            yield

    def join(self) -> None:
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
