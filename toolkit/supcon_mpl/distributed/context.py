"""The process groups of a distributed run, and their collectives.

All tensors on the device go through one communicator, in one order: NCCL can deadlock when two are busy at once.
Host-side objects go through gloo, and never wait for the GPU.
"""

import atexit
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from faceshards.ranks import count_cores_per_rank
from supcon_mpl.common.errors import RankLostError, StoppedBySignal, UserError, describe_error
from supcon_mpl.common.signals import should_interrupt
from supcon_mpl.config.schema import RuntimeConfig
from supcon_mpl.distributed import hardware
from supcon_mpl.distributed.launcher import read_rank_info

T = TypeVar("T")
HEARTBEATS_PER_TIMEOUT = 4


class DistributedContext:
    """The rank, device and collectives of this process. Get the single instance from `init_distributed`."""

    def __init__(self, settings: RuntimeConfig) -> None:
        rank_info = read_rank_info()
        self.rank, self.world_size = rank_info.rank, rank_info.world_size
        hardware.check_driver()
        self.device = hardware.choose_device(rank_info.local_rank)
        self.on_gpu = self.device.type == "cuda"
        self.device_name = hardware.get_device_name(self.device)
        self.profile = hardware.load_profile(settings.hardware, self.device_name)
        self.decoder: str = self.profile.decoder
        for variable, value in self.profile.environment.items():
            os.environ.setdefault(variable, value)
        self._timeout = settings.timeout
        self._pending_work: list[Any] = []
        self._init_process_groups(timedelta(seconds=settings.timeout))
        self.hosts = self.all_gather_object(socket.gethostname())
        self.core_count = count_cores_per_rank(self.hosts.count(self.hosts[self.rank]))
        hardware.limit_threads(self.core_count)
        if self.device.type == "cpu":
            hardware.disable_malloc_trim()

    def _init_process_groups(self, timeout: timedelta) -> None:
        if self.world_size == 1:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            return
        try:
            if not dist.is_initialized():
                store, _, _ = next(dist.rendezvous("env://", self.rank, self.world_size, timeout=timeout))
                store.set_timeout(timeout)
                if self.on_gpu:
                    self._check_gpus_are_distinct(dist.PrefixStore("gpus", store))
                dist.init_process_group(
                    "nccl" if self.on_gpu else "gloo",
                    store=dist.PrefixStore("default_pg", store),
                    rank=self.rank,
                    world_size=self.world_size,
                    timeout=timeout,
                )
            self._host_group: Any = dist.new_group(backend="gloo", timeout=timeout)
        except (RuntimeError, ValueError) as error:
            address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            raise UserError(
                f"init_process_group failed on rank {self.rank} (world_size={self.world_size}, address={address}, "
                f"timeout={timeout.total_seconds():g} s): {describe_error(error)}; start every rank, open that port, "
                "and on nodes with several network interfaces set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
            ) from error

    def _check_gpus_are_distinct(self, store: dist.Store) -> None:
        """Compare GPUs through `store`, since NCCL connects, and fails on a shared GPU, in `init_process_group`."""
        store.set(f"id/{self.rank}", f"{socket.gethostname()}/{torch.cuda.get_device_properties(self.device).uuid}")
        gpu_count = len({store.get(f"id/{rank}") for rank in range(self.world_size)})
        if gpu_count < self.world_size:
            store.set(f"done/{self.rank}", "")
            if self.is_main:  # it may host the store, so it exits last
                store.wait([f"done/{rank}" for rank in range(self.world_size)])
            raise UserError(f"{self.world_size} ranks have only {gpu_count} GPU(s); start one rank per GPU")

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def get_rank_slice(self, count: int) -> slice:
        """Return this rank's contiguous slice of `count` items."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor.detach()
        total = tensor.detach().clone()
        self.run_collective(dist.all_reduce, total)
        return total / self.world_size

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate `tensor` from all ranks in rank order. Gradients propagate to each row's source rank."""
        return tensor if self.world_size == 1 else _AllGather.apply(tensor, self)

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], None]:
        """Start an asynchronous in-place sum of `tensor` over ranks, and return a function that waits for it."""
        with RankLostError.wrap_runtime_errors():
            work: Any = dist.all_reduce(tensor, async_op=True)
        self._pending_work.append(work)

        def wait() -> None:
            with RankLostError.wrap_runtime_errors():
                work.wait()
            self._pending_work = [other for other in self._pending_work if other is not work]

        return wait

    def run_collective(self, collective: Callable[..., Any], *tensors: Any) -> None:
        """Run `collective` on `tensors` after the pending all-reduces.

        NCCL enforces this order anyway. Waiting explicitly makes CPU timings include the same delay.
        """
        with RankLostError.wrap_runtime_errors():
            while self._pending_work:
                self._pending_work.pop(0).wait()
            # Asynchronous, so that it runs on the communicator's stream, whichever stream is current.
            collective(*tensors, async_op=True).wait()

    def any_rank(self, flag: bool) -> bool:
        if self.world_size == 1:
            return flag
        flag_count = torch.tensor(int(flag))
        with RankLostError.wrap_runtime_errors():
            dist.all_reduce(flag_count, group=self._host_group)
        return bool(flag_count)

    def iterate_until_stopped(self, batches: Iterable[T], total_count: int, batch_size: int) -> Iterator[T]:
        """Yield this rank's `batches` of a pass over `total_count` samples. Every rank must call this.

        Raises `StoppedBySignal` on all ranks once any has received a stop signal, unless the pass is still in its
        grace period.
        """
        common_batch_count = total_count // self.world_size // batch_size
        start_time = time.monotonic()
        for index, batch in enumerate(batches):
            if index < common_batch_count and self.any_rank(should_interrupt(start_time)):
                raise StoppedBySignal("stopped during a pass over the faces; run the same command to resume")
            yield batch

    def all_gather_object(self, value: T) -> list[T]:
        """Return the `value` of each rank, in rank order. Every rank must call this."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with RankLostError.wrap_runtime_errors():
                dist.all_gather_object(values, value, group=self._host_group)
        return values

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on all ranks. Every rank must call this.

        Its `UserError` or `StoppedBySignal` is raised on all ranks. The others wait as long as rank 0 is alive.
        """
        outcome: list[Any] = []
        if self.is_main:
            try:
                with self._send_heartbeats():
                    outcome = [function()]
            except (UserError, StoppedBySignal) as error:
                outcome = [error]
        outcome = self._broadcast_object(outcome)
        while not outcome:
            outcome = self._broadcast_object(outcome)
        if isinstance(outcome[0], UserError | StoppedBySignal):
            raise outcome[0]
        return outcome[0]

    def _broadcast_object(self, value: T) -> T:
        objects = [value]
        if self.world_size > 1:
            with RankLostError.wrap_runtime_errors():
                dist.broadcast_object_list(objects, group=self._host_group)
        return objects[0]

    @contextmanager
    def _send_heartbeats(self) -> Iterator[None]:
        """Broadcast empty outcomes while the block runs, so that the other ranks' wait does not time out."""
        done = threading.Event()

        def send_until_done() -> None:
            with suppress(RankLostError):  # the final broadcast reports it
                while not done.wait(self._timeout / HEARTBEATS_PER_TIMEOUT):
                    self._broadcast_object([])

        thread = threading.Thread(target=send_until_done)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextmanager
    def synchronized_exit(self, close: Callable[[str], None]) -> Iterator[None]:
        """Call `close` with the block's MLflow status on exit. Every rank must call this.

        No rank exits before `close` returns on rank 0, because the launcher would then terminate rank 0.
        """
        try:
            yield
        except StoppedBySignal:
            self.run_on_rank_zero(lambda: close("KILLED"))
            raise
        except BaseException:  # possibly on this rank only, so no collective is safe
            close("FAILED")
            raise
        self.run_on_rank_zero(lambda: close("FINISHED"))


class _AllGather(torch.autograd.Function):
    """Differentiable all-gather. PyTorch's is deprecated, and would bypass `DistributedContext.run_collective`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, distributed: DistributedContext) -> Tensor:
        ctx.distributed = distributed
        parts = [torch.empty_like(tensor) for _ in range(distributed.world_size)]
        distributed.run_collective(dist.all_gather, parts, tensor.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = ctx.distributed.all_reduce_mean(gradient) * ctx.distributed.world_size
        return total[ctx.distributed.get_rank_slice(len(total))], None


_context: DistributedContext | None = None


def get_world_group() -> Any:
    """Return the default process group, which carries all tensors on the device."""
    return dist.group.WORLD


def _destroy_process_group() -> None:
    if dist.get_backend() == "nccl":
        signal.alarm(60)  # after an error on this rank only, NCCL may wait forever for the other ranks to exit
    dist.destroy_process_group()


def init_distributed(settings: RuntimeConfig | None = None) -> DistributedContext:
    """Initialize the process groups on the first call. Later calls return the same context and ignore `settings`."""
    global _context
    if _context is None:
        _context = DistributedContext(settings or RuntimeConfig())
        atexit.register(_destroy_process_group)
    return _context
