"""The `Tools` from which a method builds its step: engines, inference passes, a side stream and collectives."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from supcon_mpl.config.schema import Config
from supcon_mpl.distributed import gradient_buckets as buckets
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.distributed.hardware import DTYPES, disable_tf32
from supcon_mpl.distributed.precision import resolve_gradient_dtype, resolve_precision
from supcon_mpl.distributed.sync_batchnorm import synchronize_batchnorm
from supcon_mpl.engine.compilation import can_compile, compile_blocks, is_transformer
from supcon_mpl.engine.cuda_graphs import GraphedFunction, GraphedModule, GraphRecorder
from supcon_mpl.engine.deepspeed_engine import DeepSpeedEngine, EngineSettings
from supcon_mpl.engine.flops import PassCost
from supcon_mpl.engine.frozen_layers import cast_frozen_layers, share_frozen_weights
from supcon_mpl.engine.kernels.attention import use_plain_attention
from supcon_mpl.engine.kernels.folding import fold_batchnorm
from supcon_mpl.engine.kernels.linear import use_onednn_linear
from supcon_mpl.engine.kernels.small_maps import use_small_map_convolutions
from supcon_mpl.engine.side_stream import SideStream
from supcon_mpl.models.blocks import compute_block_output, skip_blocks
from supcon_mpl.models.class_token import skip_unused_tokens
from supcon_mpl.models.detector import Detector

FIXED_SHAPE_COUNT = 4
"""Number of pass sizes for a partial batch, where each input shape costs a CUDA graph or a compilation."""
PASS_SIZE_MULTIPLE = 8
"""Granularity of pass sizes otherwise: enough images for BatchNorm, and few enough sizes to keep kernels cached."""


class _AutocastModule(nn.Module):
    """Autocast inside the module, because a DeepSpeed engine disables any enclosing autocast."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype

    def forward(self, *inputs: Tensor) -> Any:
        with _create_autocast(inputs[0].device, self.dtype):
            return self.module(*inputs)


def _create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)


class Backend:
    """Implementation of `Tools`. Each stage has one instance, which holds that stage's engines."""

    def __init__(
        self, config: Config, distributed: DistributedContext, drain: Callable[[], None] = lambda: None
    ) -> None:
        """`drain` must block until the data loader is idle; it is called before each CUDA graph capture."""
        self.distributed, self.device, self.on_gpu = distributed, distributed.device, distributed.on_gpu
        self.engines: dict[str, DeepSpeedEngine] = {}
        self.mean, self.gather, self.share_of = (
            distributed.all_reduce_mean,
            distributed.all_gather,
            distributed.get_rank_slice,
        )
        self.overlap = config.runtime.overlap
        self.overlaps_all_reduce = self.overlap and distributed.world_size > 1
        self.accumulation = config.batch.accumulation or 1
        self.precision = resolve_precision(config.runtime, distributed)
        self.step = 0
        self.flop_count = 0
        """Cumulative floating-point operations of this rank's passes."""
        self._model_settings, self._drain, self._dtype = config.model, drain, DTYPES[self.precision]
        self._cost = PassCost(0, 0, 0)
        self._sync_batchnorm = config.model.sync_batchnorm and distributed.world_size > 1
        self._cpu_kernels = config.runtime.cpu_kernels and not self.on_gpu
        self._use_graphs = self.on_gpu and config.runtime.cuda_graphs
        # Synchronized BatchNorm runs collectives inside the pass, and activation checkpointing reads the RNG state.
        self._use_training_graphs = self._use_graphs and not self._sync_batchnorm and not config.model.checkpointing
        # The compiler autotunes its kernels by timing them, so two runs may round differently.
        default_compile_setting = False if config.deterministic else distributed.profile.compile
        self._compile_setting = default_compile_setting if config.runtime.compile is None else config.runtime.compile
        self._is_compiled = False
        self._engine_settings = EngineSettings(
            zero=config.runtime.zero or 0,
            scale_loss=self.precision == "fp16",
            gradient_dtype=resolve_gradient_dtype(config.runtime, distributed, self.precision),
            overlap=self.overlap,
            weight_decay=config.optimizer.weight_decay,
            clip=config.optimizer.clip or 0,
            optimizer=config.optimizer.name,
        )
        _set_determinism(config.deterministic)

    def prepare_models(self, networks: Sequence[Detector], compilable: bool = True) -> None:
        """Optimize `networks` in place and move them from the host to the device."""
        if self._model_settings.tune != "head":  # with model.tune=head the networks have no backbone
            self._optimize_models(networks, compilable)
        for network in networks:
            network.to(self.distributed.device)

    def _optimize_models(self, networks: Sequence[Detector], compilable: bool) -> None:
        image_size = self._model_settings.size
        self._cost = PassCost.from_detector(
            networks[0], image_size, weight_gradients=self._model_settings.tune == "all"
        )
        if self._compile_setting == "transformers":
            should_compile = is_transformer(networks[0].encoder)
        else:
            should_compile = bool(self._compile_setting)
        self._is_compiled = should_compile and compilable and not self._sync_batchnorm and can_compile(self.device)
        for network in networks:
            skip_unused_tokens(network)
            if self._sync_batchnorm:
                synchronize_batchnorm(network, self.distributed)
            if self._cpu_kernels and not self._is_compiled:
                use_small_map_convolutions(network)
                if not self._sync_batchnorm:
                    fold_batchnorm(network, image_size)
            if self._cpu_kernels and self.precision != "fp32":
                use_plain_attention(network)
            if self.precision != "fp32":
                cast_frozen_layers(network, image_size, self._dtype)
            if self._is_compiled:
                compile_blocks(network.encoder.get_submodule("backbone"))
        share_frozen_weights(networks)

    def engine(
        self, name: str, module: nn.Module, capture: bool = True, deferred_fraction: float = 0
    ) -> DeepSpeedEngine:
        module = _AutocastModule(module, self._dtype)
        if capture and self._use_training_graphs:
            segment_elements = buckets.BUCKET_ELEMENTS if self.overlaps_all_reduce else math.inf
            module = GraphedModule(module, GraphRecorder(self._drain), segment_elements)
        if capture:
            training_flops = self._cost.forward + self._cost.backward
            module.register_forward_pre_hook(lambda _, inputs: self._count_flops(inputs[0], training_flops))
        self.engines[name] = DeepSpeedEngine(module, self._engine_settings, self.distributed, deferred_fraction)
        return self.engines[name]

    def inference(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        """Return a function that runs `module` in evaluation mode without gradients, one micro-batch at a time."""
        return self._create_inference_function(module, module, self._dtype, self._cost.forward)

    def exact_inference(self, detector: Detector) -> Callable[[Tensor], Callable[[], Tensor]]:
        """Return a function that maps images to a closure, which computes their logits with the current weights.

        Trainable layers run in float32: one update changes a loss by little more than the 16-bit rounding error.
        """
        frozen_blocks, encoder, cost = detector.frozen_blocks, detector.encoder, self._cost
        if not frozen_blocks:
            run_detector = self._create_inference_function(detector, detector, torch.float32, cost.forward)
            return lambda images: partial(run_detector, images)

        def forward_trainable_blocks(images: Tensor, frozen_output: Tensor) -> Tensor:
            with skip_blocks(frozen_blocks, frozen_output.float()):
                return detector(images)

        run_frozen = self._create_inference_function(
            partial(compute_block_output, frozen_blocks[-1], encoder), encoder, self._dtype, cost.frozen
        )
        run_trainable = self._create_inference_function(
            forward_trainable_blocks, detector, torch.float32, cost.forward - cost.frozen
        )
        return lambda images: partial(run_trainable, images, run_frozen(images))

    def _create_inference_function(
        self, function: Callable[..., Tensor], module: nn.Module, dtype: torch.dtype, flops_per_image: int
    ) -> Callable[..., Tensor]:
        @torch.no_grad()
        def infer(*inputs: Tensor) -> Tensor:
            micro_batches = zip(*(tensor.chunk(self.accumulation) for tensor in inputs), strict=True)
            module.eval()
            try:
                with _create_autocast(self.distributed.device, dtype):
                    return torch.cat([function(*micro_batch) for micro_batch in micro_batches])
            finally:
                module.train()

        graphed_infer = self.capture_graph(infer)

        def count_and_infer(*inputs: Tensor) -> Tensor:
            self._count_flops(inputs[0], flops_per_image)
            return graphed_infer(*inputs)

        return count_and_infer

    def _count_flops(self, inputs: Tensor, flops_per_image: int) -> None:
        if inputs.dim() == 4:  # images, not cached features
            self.flop_count += len(inputs) * flops_per_image

    def capture_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` in CUDA graphs, if they are enabled.

        `function` must take and return tensors, need no gradient, and never read a tensor's value on the host.
        """
        return GraphedFunction(function, GraphRecorder(self._drain)) if self._use_graphs else function

    def choose_pass_size(self, required_count: int, max_count: int) -> int:
        if self._sync_batchnorm:  # it requires the same number of images on every rank
            return max_count
        stride = PASS_SIZE_MULTIPLE
        if self.on_gpu or self._is_compiled:
            stride = max(stride, math.ceil(max_count / FIXED_SHAPE_COUNT))
        return min(max_count, stride * max(1, math.ceil(required_count / stride)))

    def create_side_stream(self) -> SideStream:
        # ZeRO's collectives run on the caller's stream, and two streams must not use the communicator at once.
        use_separate_stream = self.on_gpu and self.overlap and not self._engine_settings.zero
        return SideStream(torch.cuda.Stream() if use_separate_stream else None)


def prepare_for_inference(network: nn.Module, image_size: int, device: torch.device) -> None:
    """Optimize `network` in place for float32 passes in evaluation mode, and move it to `device`."""
    disable_tf32()
    skip_unused_tokens(network)
    if device.type == "cpu":
        use_small_map_convolutions(network)
        use_onednn_linear(network)
        fold_batchnorm(network, image_size)
    network.eval().to(device).to(memory_format=torch.channels_last)


def _set_determinism(deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    torch.backends.cudnn.benchmark = not deterministic
    disable_tf32()
