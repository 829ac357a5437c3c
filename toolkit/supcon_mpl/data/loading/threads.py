"""Thread pools that run concurrently with the training step."""

from concurrent.futures import ThreadPoolExecutor

import torch
from threadpoolctl import threadpool_limits


def _limit_openmp_threads() -> None:
    torch.get_num_threads()  # torch sets a thread's count at its first use, which would undo the next line
    threadpool_limits(1, "openmp")


def create_background_executor(thread_count: int) -> ThreadPoolExecutor:
    """Create a pool whose threads start no OpenMP teams: oversubscribed cores delay every operation of the step."""
    return ThreadPoolExecutor(thread_count, initializer=_limit_openmp_threads)
