"""A network and its optimizer, as a DeepSpeed engine."""

import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Precision
from supcon_mpl.distributed.context import DistributedContext, get_world_group
from supcon_mpl.distributed.gradient_buckets import GradientBuckets
from supcon_mpl.distributed.hardware import DTYPES
from supcon_mpl.engine.loss_scaling import MIN_SCALE, BufferSnapshot, LossScale

ZERO_BUCKET_ELEMENTS = 25_000_000
OPTIMIZERS: dict[str, Any] = {"adam": torch.optim.AdamW, "sgd": partial(torch.optim.SGD, momentum=0.9)}
MOMENT_KEYS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


@dataclass(frozen=True)
class EngineSettings:
    zero: int
    scale_loss: bool
    gradient_dtype: Precision
    overlap: bool
    weight_decay: float
    clip: float
    optimizer: str = "adam"


@cache
def import_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        import deepspeed
    except ModuleNotFoundError as error:
        raise UserError(f"training needs {error.name}; install supcon-mpl's cu13 or cu12 extra") from error
    # Reading this attribute probes the compiler for every op, and shm_comm is then built if compatible. No op is used.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.utils.groups._WORLD_GROUP = get_world_group()  # otherwise DeepSpeed creates a second communicator
    return deepspeed


def build_deepspeed_config(settings: EngineSettings) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # only used for counting; DeepSpeed's data loader is not used
        "managed_gradient_accumulation": False,  # every step() is an update
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,  # for SGD
        "communication_data_type": settings.gradient_dtype,
        "zero_optimization": {
            "stage": settings.zero,
            "compute_grad_norm": not settings.zero,  # ZeRO would read the norm on the host, which synchronizes
            "reduce_bucket_size": ZERO_BUCKET_ELEMENTS,
            "allgather_bucket_size": ZERO_BUCKET_ELEMENTS,
        },
        "timers": {"throughput": {"enabled": False}},  # the timers synchronize the device
    }


class DeepSpeedEngine:
    """Implementation of `Engine`. A step with a non-finite gradient, or with `skip` set, leaves the model unchanged."""

    def __init__(
        self, module: nn.Module, settings: EngineSettings, distributed: DistributedContext, deferred_fraction: float = 0
    ) -> None:
        self._settings, self._distributed = settings, distributed
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._optimizer = OPTIMIZERS[settings.optimizer](self._weights, weight_decay=settings.weight_decay, fused=True)
        # DeepSpeed's initial broadcast does not support channels_last weights, and ZeRO 1 and 2 never do.
        _set_memory_format(list(module.parameters()), torch.contiguous_format)
        # By default DeepSpeed selects GPU number LOCAL_RANK, which may not exist in a task that sees only one GPU.
        device_arguments = SimpleNamespace(device_rank=distributed.device.index or 0)
        self._engine, *_ = import_deepspeed(distributed.device.type).initialize(
            args=device_arguments, model=module, optimizer=self._optimizer, config=build_deepspeed_config(settings)
        )
        _set_memory_format(
            [w for w in module.parameters() if not (settings.zero and w.requires_grad)], torch.channels_last
        )
        self._buckets: GradientBuckets | None = None
        if settings.zero == 0:
            self._engine.enable_backward_allreduce = False
            if distributed.world_size > 1:
                self._buckets = GradientBuckets(
                    self._weights, DTYPES[settings.gradient_dtype], distributed, deferred_fraction
                )
        self._optimizer.register_step_pre_hook(self._prepare_optimizer_step)
        self._buffer_snapshot = BufferSnapshot(module)
        self._scale = LossScale(distributed.device) if settings.scale_loss else None
        self._false = torch.zeros((), dtype=torch.bool, device=distributed.device)
        self._skip = self.overflowed = self._false
        self.gradient_norm = torch.zeros((), device=distributed.device)
        """Gradient norm of the last step, before clipping."""

    def __call__(self, *inputs: Tensor) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor, last: bool = True) -> None:
        overlapping_buckets = self._buckets if last and self._settings.overlap else None
        if self._buckets:
            self._buckets.discard_reductions()
        with overlapping_buckets.overlap_reductions() if overlapping_buckets else nullcontext():
            self._engine.backward(loss * self._scale.value if self._scale else loss)

    def reduce_deferred_gradients(self) -> None:
        if self._buckets and self._settings.overlap:
            self._buckets.reduce_remaining_buckets()

    def step(self, skip: Tensor | None = None) -> Tensor:
        if self._buckets:
            self._buckets.finish_reductions()
        self._skip = self._false if skip is None else skip
        self._engine.step()
        applied = ~(self.overflowed | self._skip)
        self._buffer_snapshot.commit_or_restore(keep=applied)
        if self._scale:
            self._scale.update(self.overflowed)
        return applied

    def set_lr(self, lr: float) -> None:
        self._optimizer.param_groups[0]["lr"] = lr

    def _prepare_optimizer_step(self, optimizer: Any, *_: object) -> None:
        """Set `grad_scale` and `found_inf` on `optimizer`, to unscale, clip or skip without a host read.

        A fused optimizer divides the gradients by `grad_scale`, and skips the update when `found_inf` is set.
        """
        for weight in optimizer.param_groups[0]["params"] if self._settings.optimizer == "sgd" else ():
            if weight not in optimizer.state:  # a skipped first step would leave the buffer uninitialized
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in optimizer.param_groups[0]["params"] if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if self._settings.zero:
            norm = (self._distributed.all_reduce_mean(norm.square()) * self._distributed.world_size).sqrt()
        self.overflowed = ~norm.isfinite()
        divisor = self._scale.value if self._scale else None
        self.gradient_norm = norm if divisor is None else norm / divisor
        if self._settings.clip:
            divisor = (norm / self._settings.clip).clamp(min=1 if divisor is None else divisor)
        optimizer.grad_scale, optimizer.found_inf = divisor, (self.overflowed | self._skip).float()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimizer state and the loss scale. Every rank must call this.

        The format is the same for every ZeRO stage and world size.
        """
        state = {"scale": self._scale.value, "good_steps": self._scale.good_steps} if self._scale else {}
        local_weights = self._optimizer.param_groups[0]["params"]
        if not self._optimizer.state:
            return state
        state["step"] = next(iter(self._optimizer.state.values())).get("step", torch.zeros(()))
        for moment in MOMENT_KEYS[self._settings.optimizer]:
            parts = [self._optimizer.state[w][moment] if w in self._optimizer.state else 0 * w for w in local_weights]
            flat = torch.cat([part.detach().flatten() for part in parts])
            gathered = self._distributed.all_gather(flat) if self._settings.zero else flat
            state[moment] = gathered[: sum(weight.numel() for weight in self._weights)]
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self._scale and "scale" in state:
            self._scale.value.copy_(state["scale"].clamp(min=MIN_SCALE))
            self._scale.good_steps.copy_(state["good_steps"])
        if "step" not in state:
            return
        local_weights = self._optimizer.param_groups[0]["params"]
        sizes = [weight.numel() for weight in local_weights]
        for moment in MOMENT_KEYS[self._settings.optimizer]:
            flat = state[moment]
            if self._settings.zero:  # each rank holds an equal slice of the weights, padded at the end
                flat = nn.functional.pad(flat, (0, sizes[0] * self._distributed.world_size - len(flat)))
                flat = flat[self._distributed.get_rank_slice(len(flat))]
            for weight, part in zip(local_weights, flat.split(sizes), strict=True):
                self._optimizer.state[weight][moment] = torch.empty_like(weight).copy_(part.view(weight.shape))
        for weight in local_weights:
            self._optimizer.state[weight]["step"] = state["step"].to(weight.device, copy=True)


def _set_memory_format(weights: list[nn.Parameter], memory_format: torch.memory_format) -> None:
    for weight in weights:
        if weight.dim() == 4:
            weight.data = weight.data.clone(memory_format=memory_format)
