"""CUDA graphs. At 64 px a GPU finishes each kernel before Python can launch the next one.

Complete passes are captured and collectives stay outside them, so the graphs work at any world size.
Each graph is validated against the eager pass; one that fails or differs is discarded with a warning.
"""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.engine.backward_segments import split_backward_pass

MAX_RELATIVE_ERROR = 0.05
"""Nonzero, because kernels with a nondeterministic summation order differ from run to run."""


class GraphRecorder:
    """A capture stream and memory pool. Graphs of one recorder share the pool, so only one may run at a time.

    Each recorder has a separate stream: cuBLAS keeps a workspace per stream, which concurrent graphs must not share.
    """

    def __init__(self, drain: Callable[[], None]) -> None:
        """`drain` must block until no other thread has GPU work pending."""
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._drain = drain

    @contextmanager
    def warmup_pass(self, state: Sequence[Tensor] = ()) -> Iterator[None]:
        """Run the block on the capture stream, then restore the tensors in `state` and the RNG state."""
        saved = [tensor.clone() for tensor in state]
        torch.cuda.synchronize()
        try:
            with torch.random.fork_rng([torch.cuda.current_device()]), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()
            for tensor, saved_tensor in zip(state, saved, strict=True):
                tensor.data.copy_(saved_tensor)

    @contextmanager
    def record_graph(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Capture the block into the yielded graph, with the loader idle and garbage collection disabled.

        Any device synchronization invalidates a capture, and both the loader and freeing an old graph cause one.
        """
        self._drain()
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()
        try:
            # Thread-local, because NCCL's watchdog polls its events during the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                yield graph
        finally:
            if was_gc_enabled:
                gc.enable()

    def try_capture(self, capture: Callable[[], Any]) -> Any:
        """Return the result of `capture`, or None with a warning if the pass cannot be captured."""
        stream = torch.cuda.current_stream()
        try:
            return capture()
        except RuntimeError as error:
            # Ending an invalidated capture raises a second error, whose `__context__` is the cause.
            for cause in (error, error.__context__):
                if isinstance(cause, torch.OutOfMemoryError):
                    raise cause from None
            error_description = describe_error(error)
        self._reset_capture_state(stream, error_description)
        print_warning(
            f"a pass runs without a CUDA graph ({error_description}); set runtime.cuda_graphs=false to skip capture"
        )
        return None

    def _reset_capture_state(self, stream: torch.cuda.Stream, error_description: str) -> None:
        """Make `stream` current again and run a trivial capture.

        A failed capture leaves its stream current, and the RNG in capture mode until another capture succeeds.
        """
        torch.cuda.set_stream(stream)
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        try:
            with GraphRecorder(self._drain).record_graph():
                torch.zeros(1, device=stream.device)
        except RuntimeError as error:
            raise UserError(
                f"CUDA graph capture fails on this GPU ({error_description}; then {describe_error(error)}); "
                "set runtime.cuda_graphs=false"
            ) from error


def _check_matches_eager(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    replayed, eager = (
        torch.cat([t.flatten().float() for t in group]).nan_to_num(0, 0, 0) for group in (actual, expected)
    )
    if (replayed - eager).norm() > MAX_RELATIVE_ERROR * eager.norm():
        raise RuntimeError(f"the relative error between graph replay and eager pass exceeds {MAX_RELATIVE_ERROR}")


class GraphedFunction:
    """A function of tensors that needs no gradient, captured once for each set of input shapes."""

    def __init__(self, function: Callable[..., Any], recorder: GraphRecorder) -> None:
        self._function, self._recorder = function, recorder
        self._replays: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._replays:
            self._replays[shapes] = self._recorder.try_capture(lambda: self._capture_graph(inputs)) or self._function
        return self._replays[shapes](*inputs)

    def _capture_graph(self, examples: Sequence[Tensor]) -> Callable[..., Any]:
        static_inputs, recorder = [tensor.clone() for tensor in examples], self._recorder
        with recorder.warmup_pass():  # also lets cuDNN choose its kernels, and torch.compile compile
            expected = self._function(*static_inputs)
        with recorder.record_graph() as graph:
            outputs = self._function(*static_inputs)
        with recorder.warmup_pass():
            graph.replay()
        _check_matches_eager(tree_leaves(outputs), tree_leaves(expected))

        def replay(*inputs: Tensor) -> Any:
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            graph.replay()
            return tree_map(torch.clone, outputs)

        return replay


class GraphedModule(nn.Module):
    """A module's training pass, captured once for each shape of its input.

    A graph holds the activations of one pass. While its backward pass is pending, other passes run eagerly.
    `make_graphed_callables` has no such guard, and releases no gradient until all have been computed.
    """

    def __init__(self, module: nn.Module, recorder: GraphRecorder, segment_elements: float) -> None:
        """Capture the backward pass as one graph per approximately `segment_elements` weight elements."""
        super().__init__()
        self.module, self._recorder, self._segment_elements = module, recorder, segment_elements
        self._passes: dict[torch.Size, _CapturedTrainingPass | None] = {}
        self._last_replay: Callable[[], _ForwardReplay | None] = lambda: None

    def forward(self, images: Tensor) -> Any:
        last_replay = self._last_replay()
        is_backward_pending = last_replay is not None and last_replay.remaining_segment_count > 0
        if is_backward_pending or images.requires_grad or not (self.training and torch.is_grad_enabled()):
            return self.module(images)
        if images.shape not in self._passes:
            self._passes[images.shape] = self._recorder.try_capture(
                lambda: _CapturedTrainingPass(self.module, images, self._recorder, self._segment_elements)
            )
        captured = self._passes[images.shape]
        if captured is None:
            return self.module(images)
        captured.images.copy_(images)
        captured.forward.replay()
        replay = _ForwardReplay(captured)
        self._last_replay = weakref.ref(replay)  # a pass whose outputs are dropped needs no backward
        outputs: tuple[Tensor, ...] = ()
        for index in reversed(range(replay.remaining_segment_count)):
            outputs = _ReplaySegment.apply(replay, index, *captured.weights[index], *outputs)
        return tree_unflatten(outputs, captured.output_spec)


class _CapturedTrainingPass:
    def __init__(self, module: nn.Module, example: Tensor, recorder: GraphRecorder, segment_elements: float) -> None:
        self.images, state = example.clone(), list(module.buffers())
        with recorder.warmup_pass(state):
            outputs = tree_leaves(module(self.images))
            self.output_gradients = [output.detach().sin() for output in outputs]  # arbitrary nonzero values
            self.weights = [segment.weights for segment in split_backward_pass(outputs, segment_elements)]
            all_weights = [weight for weights in self.weights for weight in weights]
            expected_gradients = torch.autograd.grad(outputs, all_weights, self.output_gradients)
            expected = [output.detach() for output in outputs]
        with recorder.record_graph() as self.forward:
            outputs, self.output_spec = tree_flatten(module(self.images))
        self.outputs = [output.detach() for output in outputs]

        self.backward_graphs: list[torch.cuda.CUDAGraph] = []
        self.gradients: list[tuple[Tensor, ...]] = []
        segment_outputs: Any = outputs
        incoming_gradients: Sequence[Tensor] = self.output_gradients
        for segment in split_backward_pass(outputs, segment_elements):
            segment_inputs: list[Any] = [*segment.weights, *segment.end]
            with recorder.record_graph() as graph:
                segment_gradients = torch.autograd.grad(segment_outputs, segment_inputs, incoming_gradients)
            self.backward_graphs.append(graph)
            self.gradients.append(segment_gradients[: len(segment.weights)])
            segment_outputs, incoming_gradients = segment.end, segment_gradients[len(segment.weights) :]

        with recorder.warmup_pass(state):
            for graph in (self.forward, *self.backward_graphs):
                graph.replay()
        _check_matches_eager(self.outputs, expected)
        _check_matches_eager([gradient for gradients in self.gradients for gradient in gradients], expected_gradients)


class _ForwardReplay:
    """State of one forward replay, alive as long as autograd references its outputs."""

    def __init__(self, captured: _CapturedTrainingPass) -> None:
        self.captured, self.remaining_segment_count = captured, len(captured.backward_graphs)


class _ReplaySegment(torch.autograd.Function):
    """Segment 0 returns the pass's outputs. Every other returns an empty link tensor that orders the backward pass."""

    @staticmethod
    def forward(ctx: Any, replay: _ForwardReplay, index: int, *weights_and_link: Tensor) -> tuple[Tensor, ...]:
        ctx.replay, ctx.index = replay, index
        if index > 0:
            return (replay.captured.images.new_empty(0),)
        return tuple(output.clone() for output in replay.captured.outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        replay, captured = ctx.replay, ctx.replay.captured
        if ctx.index != len(captured.backward_graphs) - replay.remaining_segment_count:
            raise RuntimeError("a captured pass supports only one backward call; sum the losses and call backward once")
        if ctx.index == 0:
            torch._foreach_copy_(captured.output_gradients, output_gradients)
        captured.backward_graphs[ctx.index].replay()
        replay.remaining_segment_count -= 1
        link = [captured.images.new_empty(0)] if replay.remaining_segment_count else []
        # Copy, in a few kernel launches, because the next replay would overwrite accumulated gradients.
        return None, None, *torch._foreach_mul(captured.gradients[ctx.index], 1.0), *link
