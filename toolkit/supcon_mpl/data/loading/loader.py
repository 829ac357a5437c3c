"""Prefetching of decoded faces to the device.

Only the caller's thread submits work, so after `wait_until_idle` nothing runs until the caller requests a batch.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import cache

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.data.loading.jpegs import JpegSource
from supcon_mpl.data.loading.opencv_reader import OpenCvReader
from supcon_mpl.data.loading.readers import MAX_DECODE_THREADS, JpegReader
from supcon_mpl.data.loading.threads import create_background_executor
from supcon_mpl.data.selection.samples import SampleChunk, Samples
from supcon_mpl.data.transforms.augment import compute_decoded_size
from supcon_mpl.data.transforms.degrade import Degradation

PREFETCH_BATCHES = 3
READ_THREAD_COUNT = 8
"""Enough concurrent reads to hide the latency of network storage."""


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy through pinned memory: a copy from pageable memory would wait for all queued GPU work."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class _DecodeWorker:
    """A decoder with a dedicated thread and CUDA stream, so that it never waits for training."""

    def __init__(self, reader: JpegReader, device: torch.device) -> None:
        self.executor = create_background_executor(1)
        self._decode, self._device = reader.create_decoder(), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def decode_chunks(self, chunks: list[SampleChunk], jpeg_futures: list[Future[np.ndarray]]) -> Tensor:
        """Return the faces in the order that the samples had before they were split into `chunks`."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            decoded = [
                self._decode(future.result(), chunk.window) for chunk, future in zip(chunks, jpeg_futures, strict=True)
            ]
            faces = torch.cat(decoded).to(self._device)
            indices = np.concatenate([chunk.indices for chunk in chunks])
            if (np.diff(indices) < 0).any():
                faces = faces[copy_to_device(indices.argsort(), self._device)]
            faces = faces.contiguous(memory_format=torch.channels_last)
        if self._stream:
            self._stream.synchronize()
        return faces


class _DecodedImageCache:
    """A preallocated buffer for all faces of a sample selection, filled on first use."""

    def __init__(self, face_count: int, decoded_size: int, device: torch.device) -> None:
        self.faces = torch.empty(face_count, decoded_size, decoded_size, 3, dtype=torch.uint8, device=device)
        self._requested = np.zeros(face_count, bool)

    def reserve_missing(self, indices: np.ndarray) -> np.ndarray:
        """Return the unique `indices` that were never requested, and mark them as requested."""
        missing_indices = np.unique(indices[~self._requested[indices]])
        self._requested[missing_indices] = True
        return missing_indices


class FaceLoader:
    def __init__(
        self,
        image_size: int,
        device: torch.device,
        core_count: int,
        cache_gb: float = 0,
        degradation: Degradation | None = None,
        decoded_size: int | None = None,
    ) -> None:
        """Create a loader that decodes at `decoded_size`, by default slightly above `image_size`.

        `degradation` applies only to `iter_sequential_batches`.
        """
        self.image_size, self.device = image_size, device
        self.wait_seconds = 0.0
        """Total time for which the caller has blocked on decoding."""
        self._decoded_size, self._free_cache_bytes = decoded_size or compute_decoded_size(image_size), cache_gb * 2**30
        self._get_jpeg_source = cache(JpegSource)
        self.compute_executor = create_background_executor(min(core_count, MAX_DECODE_THREADS))
        """For CPU work on decoded batches."""
        self._read_executor = ThreadPoolExecutor(READ_THREAD_COUNT)
        self._scoring_worker = _DecodeWorker(
            OpenCvReader(self._decoded_size, min(core_count, MAX_DECODE_THREADS), degradation), device
        )
        self._decode_workers = [self._scoring_worker]
        self._scoring_cache: tuple[Samples, _DecodedImageCache | None] | None = None
        self._pending_futures: set[Future[Tensor]] = set()

    def iter_batches(self, reader: JpegReader, samples: Samples, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """Yield uint8 [faces, 3, decoded_size, decoded_size] for each batch of indices into `samples`."""
        self._decode_workers.append(_DecodeWorker(reader, self.device))
        return self._prefetch_batches(self._decode_workers[-1], samples, batches, self._allocate_cache(samples))

    def iter_sequential_batches(self, samples: Samples, batch_size: int) -> Iterator[Tensor]:
        """Yield each of `samples` once, in order, with the same pixels as `predict` decodes."""
        if self._scoring_cache is None or not self._scoring_cache[0].is_equal_to(samples):
            self._scoring_cache = samples, self._allocate_cache(samples)
        batches = (
            np.arange(start, min(start + batch_size, len(samples))) for start in range(0, len(samples), batch_size)
        )
        # Detached during the pass: an abandoned pass leaves entries that are reserved but not filled.
        scoring_cache, self._scoring_cache = self._scoring_cache, None
        yield from self._prefetch_batches(self._scoring_worker, samples, batches, scoring_cache[1])
        self._scoring_cache = scoring_cache

    def _allocate_cache(self, samples: Samples) -> _DecodedImageCache | None:
        """Return a cache for all `samples`, or None: a partial cache of a shuffled set has too low a hit rate."""
        required_bytes = len(samples) * 3 * self._decoded_size**2
        if required_bytes > self._free_cache_bytes:
            return None
        self._free_cache_bytes -= required_bytes
        return _DecodedImageCache(len(samples), self._decoded_size, self.device)

    def _prefetch_batches(
        self,
        worker: _DecodeWorker,
        samples: Samples,
        batches: Iterable[np.ndarray],
        image_cache: _DecodedImageCache | None,
    ) -> Iterator[Tensor]:
        queue: deque[tuple[np.ndarray, np.ndarray, Future[Tensor] | None]] = deque()

        def pop_oldest_batch() -> Tensor:
            batch, decode_indices, future = queue.popleft()
            if future and not image_cache:
                return self._wait_for_batch(future)
            assert image_cache
            if future:
                image_cache.faces.index_copy_(
                    0, copy_to_device(decode_indices, self.device), self._wait_for_batch(future).permute(0, 2, 3, 1)
                )
            return image_cache.faces.index_select(0, copy_to_device(batch, self.device)).permute(0, 3, 1, 2)

        for batch in batches:
            decode_indices = image_cache.reserve_missing(batch) if image_cache else batch
            queue.append(
                (
                    batch,
                    decode_indices,
                    self._submit_batch(worker, samples[decode_indices]) if len(decode_indices) else None,
                )
            )
            if len(queue) > PREFETCH_BATCHES:
                yield pop_oldest_batch()
        while queue:
            yield pop_oldest_batch()

    def _submit_batch(self, worker: _DecodeWorker, samples: Samples) -> Future[Tensor]:
        chunks = samples.split_into_chunks()
        jpeg_futures = [
            self._read_executor.submit(self._get_jpeg_source(chunk.shards).read_rows, chunk.rows) for chunk in chunks
        ]
        future = worker.executor.submit(worker.decode_chunks, chunks, jpeg_futures)
        self._pending_futures.add(future)
        return future

    def _wait_for_batch(self, future: Future[Tensor]) -> Tensor:
        self._pending_futures.remove(future)
        start = time.perf_counter()
        faces = future.result()
        self.wait_seconds += time.perf_counter() - start
        if faces.is_cuda:  # allocated on the worker's CUDA stream, which must not reuse the memory too early
            faces.record_stream(torch.cuda.current_stream())
        return faces

    def wait_until_idle(self) -> None:
        wait(self._pending_futures)

    def close(self) -> None:
        for executor in (
            self._read_executor,
            self.compute_executor,
            *(worker.executor for worker in self._decode_workers),
        ):
            executor.shutdown(cancel_futures=True)


def read_faces(samples: Samples, image_size: int) -> Tensor:
    """Decode a small selection as one batch on the CPU."""
    loader = FaceLoader(image_size, torch.device("cpu"), torch.get_num_threads())
    try:
        return torch.cat(list(loader.iter_sequential_batches(samples, len(samples))))
    finally:
        loader.close()
