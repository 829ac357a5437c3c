"""The interface between a training method and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.models.detector import Detector

Batches = Mapping[str, Batch]
Metrics = dict[str, Tensor]
ExactInference = Callable[[Tensor], Callable[[], Tensor]]
"""Maps images to a function that computes their float32 logits with the weights at the time of each call."""


class Engine(Protocol):
    """A network with its optimizer. Gradients accumulate over `backward` calls and are averaged over ranks."""

    def __call__(self, *inputs: Tensor) -> Any: ...

    def backward(self, loss: Tensor, last: bool = True) -> None:
        """Accumulate the gradients of `loss`. In a step's `last` pass, each starts its all-reduce once it is ready."""

    def reduce_deferred_gradients(self) -> None: ...

    def step(self, skip: Tensor | None = None) -> Tensor:
        """Update the weights, unless `skip` is true or a gradient is not finite, and return whether they changed."""


class SideStreamProtocol(Protocol):
    def fork(self) -> None: ...

    def active(self) -> Any: ...

    def join(self) -> None: ...


class Tools(Protocol):
    device: torch.device
    overlap: bool
    overlaps_all_reduce: bool
    """Whether `backward` starts an all-reduce that other passes can overlap with."""
    accumulation: int
    step: int
    """The number of completed steps in this stage."""

    def engine(self, name: str, module: nn.Module, capture: bool = True, deferred_fraction: float = 0) -> Engine:
        """Wrap `module` in an engine with its own optimizer.

        With `capture`, the module must take one tensor, and its passes may be captured as CUDA graphs.
        `deferred_fraction` of its gradients are not reduced until `reduce_deferred_gradients` or `step`.
        """

    def inference(self, module: nn.Module) -> Callable[[Tensor], Tensor]: ...

    def exact_inference(self, detector: Detector) -> ExactInference: ...

    def choose_pass_size(self, required_count: int, max_count: int, /) -> int:
        """Return the cheapest batch size, up to `max_count`, for a pass that needs only `required_count` images."""

    def create_side_stream(self) -> SideStreamProtocol: ...

    def mean(self, tensor: Tensor) -> Tensor: ...

    def gather(self, tensor: Tensor) -> Tensor: ...

    def share_of(self, count: int) -> slice: ...


class Method(ABC):
    """Constructed as `method(settings, tools, *detectors)`, with a student, or a teacher and a student."""

    Settings: type[MethodSettings] = MethodSettings
    streams: ClassVar[Mapping[str, Views]]
    """The views that it needs of "labeled" and, if it uses them, "unlabeled" images."""
    teacher_method: ClassVar[type["Method"] | None] = None
    """For a method with a teacher: the method that pretrains the teacher and fine-tunes the student."""
    compilable: ClassVar[bool] = True
    """Whether `torch.compile` may be applied. Compiled layers have no second derivative."""
    needs_pixels: ClassVar[bool] = False
    """If true, the method cannot run on a frozen backbone's cached features."""
    analyzes_pool: ClassVar[bool] = False
    """If true, `state["evidence"]` holds each unlabeled sample's log odds of fake, indexed by `sample_indices`."""

    def __init__(self, settings: MethodSettings, tools: Tools, *detectors: nn.Module) -> None:
        self.settings: Any = settings
        self.tools = tools
        self.state: dict[str, Tensor] = {}
        """Saved and restored by checkpoints, separately for each rank."""

    def get_pseudo_fake_mask(self) -> Tensor | None:
        """Return a mask of the unlabeled samples that calibration should count as fakes, if the method has one."""
        return None

    @abstractmethod
    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        """Take one optimizer step, and return this rank's metrics as device tensors. The trainer averages them."""
