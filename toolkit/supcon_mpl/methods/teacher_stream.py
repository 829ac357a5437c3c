"""Scheduling of the teacher encoder's passes. Nothing here changes the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.profiler import record_function

from supcon_mpl.methods.base import Batches, Engine, Metrics, Tools

DEFERRED_FRACTION = 0.5
"""The fraction of the encoder's gradients whose all-reduce waits for the collectives of the student's loss.

They use the same communicator, and the student's forward pass overlaps with only about half of the all-reduce.
"""


class TeacherStream:
    """Overlaps the encoder's update and next pass with the student's step: the encoder trains on labeled data only."""

    def __init__(
        self, tools: Tools, encoder: Engine, encode: Callable[[Batches], Tensor], backward: Callable[[Batches], Metrics]
    ) -> None:
        self._tools, self._encoder, self._encode, self._backward = tools, encoder, encode, backward
        self._stream = tools.create_side_stream()
        self._prefetched_features: Tensor | None = None
        self._losses = Metrics()

    def get_features(self, batches: Batches) -> Tensor:
        return self._encode(batches) if self._prefetched_features is None else self._prefetched_features

    @contextmanager
    def overlap_with_student(self, batches: Batches, upcoming: Batches) -> Iterator[Callable[[], None]]:
        """Reduce the teacher's gradients while the student computes, and the student's while the teacher computes."""
        self._stream.fork()
        with self._stream.active():
            self._losses = self._backward(batches)
            if not self._tools.overlaps_all_reduce:  # frees them before the student's pass, where memory peaks
                self._encoder.step()
        with record_function("student stream"):
            yield self._reduce_deferred_gradients
        with self._stream.active():
            if self._tools.overlaps_all_reduce:
                self._encoder.step()
            if self._tools.overlap:
                self._prefetched_features = self._encode(upcoming)

    def _reduce_deferred_gradients(self) -> None:
        """Start the deferred all-reduce. Call this between the student's last collective and its backward pass."""
        with self._stream.active():
            self._encoder.reduce_deferred_gradients()

    def finish_update(self) -> Metrics:
        self._stream.join()
        return self._losses
