"""Parallel extraction on all cores, with face detection on GPUs if available."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache

import cv2
import torch

from faceshards.errors import UserError
from faceshards.extract import extract_faces
from faceshards.faces.detect import FaceDetector
from faceshards.options import ShardOptions
from faceshards.ranks import count_usable_cores, get_rank_gpu_indices
from faceshards.source import Source
from faceshards.store.extraction_log import ExtractionLogEntry

MAX_THREADS = 4  # threads start faster than processes, but more than this contend for the GIL
PROCESSES_PER_GPU = 8  # each holds a CUDA context; the remaining cores become video decoder threads
IMAGES_PER_TASK = 16

WorkItem = tuple[Source, int]  # a source and its fingerprint
GpuIndices = tuple[int, ...]
WorkResult = tuple[ExtractionLogEntry, bytes]


def extract_sources(work_items: Iterable[WorkItem], options: ShardOptions) -> Iterator[WorkResult]:
    """Yield results in completion order, with at most two tasks per worker in flight."""
    core_count = options.workers or count_usable_cores()
    gpu_indices = get_rank_gpu_indices(torch.cuda.device_count() if torch.cuda.is_available() else 0, options.node_part)
    worker_count = min(core_count, PROCESSES_PER_GPU * len(gpu_indices) or core_count)
    futures: set[Future[list[WorkResult]]] = set()
    with _create_executor(worker_count, gpu_indices) as executor:
        for task in _group_into_tasks(work_items):
            futures.add(executor.submit(_run_task, task, options, gpu_indices, -(-core_count // worker_count)))
            if len(futures) >= 2 * worker_count:
                yield from _pop_completed_results(futures)
        while futures:
            yield from _pop_completed_results(futures)


def _pop_completed_results(futures: set[Future[list[WorkResult]]]) -> Iterator[WorkResult]:
    for future in wait(futures, return_when=FIRST_COMPLETED).done:
        futures.remove(future)
        yield from future.result()


def _group_into_tasks(work_items: Iterable[WorkItem]) -> Iterator[list[WorkItem]]:
    task: list[WorkItem] = []
    for work_item in work_items:
        task.append(work_item)
        if not work_item[0].is_single_image or len(task) == IMAGES_PER_TASK:
            yield task
            task = []
    if task:
        yield task


@contextmanager
def _create_executor(worker_count: int, gpu_indices: GpuIndices) -> Iterator[Executor]:
    torch_threads, cv2_threads = torch.get_num_threads(), cv2.getNumThreads()
    executor: Executor
    if worker_count <= MAX_THREADS:
        _get_detector(gpu_indices)  # initialize the cache before the threads race for it
        executor = ThreadPoolExecutor(worker_count, initializer=_set_single_threaded)
    else:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        executor = ProcessPoolExecutor(worker_count, context, initializer=_init_worker_process)
    try:
        yield executor
    except BrokenProcessPool as error:
        raise UserError(
            "a worker process died, most likely out of memory; rerun with fewer --workers to resume"
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(cv2_threads)


def _set_single_threaded() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)


def _init_worker_process() -> None:
    _set_single_threaded()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@cache
def _get_detector(gpu_indices: GpuIndices) -> FaceDetector:
    return FaceDetector(f"cuda:{gpu_indices[os.getpid() % len(gpu_indices)]}" if gpu_indices else "cpu")


def _run_task(
    task: list[WorkItem], options: ShardOptions, gpu_indices: GpuIndices, thread_count: int
) -> list[WorkResult]:
    return [
        extract_faces(source, source_fingerprint, options, _get_detector(gpu_indices), thread_count)
        for source, source_fingerprint in task
    ]
