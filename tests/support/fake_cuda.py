"""A fake of the CUDA API on a CPU, which enforces CUDA's capture constraints on the real training step.

A graph records the operations that run while it is captured, and replays them into the same memory.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

SYNCHRONIZING_OPERATIONS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero", "_unique2")
SYNCHRONIZING_METHODS = ("tolist", "numpy", "cpu")


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _alias_tensors(tree):
    """Replace each tensor in `tree` with an alias of its memory that autograd does not track."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


def _get_storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


class _OperationRecorder(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        uses_boolean_mask = name in ("index", "index_put_") and any(
            index.dtype == torch.bool for index in _list_tensors(args[1])
        )
        if operation.namespace == "c10d":
            group = next(ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject))
            self.events.append(("collective", group.group_name, _list_tensors(args)[0].numel()))
        elif name in SYNCHRONIZING_OPERATIONS or uses_boolean_mask:
            self.events.append(("host read", name))
        elif name == "convolution_backward":
            self.events.append(("convolution backward",))
        return operation(*args, **kwargs or {})


class _MethodRecorder(TorchFunctionMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if getattr(function, "__name__", "") in SYNCHRONIZING_METHODS:
            self.events.append(("host read", function.__name__))
        return function(*args, **kwargs or {})


@contextmanager
def record_events(events):
    """Append to `events` this thread's collectives, convolution backward passes and host-device synchronizations."""
    with _MethodRecorder(events), _OperationRecorder(events):
        yield


class FakeCudaGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.saved_storages, self.seen_addresses = [], [], set()

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        inputs = _alias_tensors((args, kwargs or {}))
        for tensor in _list_tensors(inputs):
            if _get_storage_address(tensor) not in self.seen_addresses:
                self.seen_addresses.add(_get_storage_address(tensor))
                self.saved_storages.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        outputs = operation(*args, **kwargs or {})
        self.seen_addresses |= set(map(_get_storage_address, _list_tensors(outputs)))
        self.operations.append((operation, inputs, _alias_tensors(outputs)))
        return outputs

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, inputs, outputs in self.operations:
                args, kwargs = _alias_tensors(inputs)
                for static_output, new_output in zip(
                    _list_tensors(outputs), _list_tensors(operation(*args, **kwargs)), strict=False
                ):
                    if _get_storage_address(static_output) != _get_storage_address(new_output):
                        static_output.copy_(new_output)


class FakeCudaStream:
    device = torch.device("cpu")

    def wait_stream(self, other):
        pass


def install_fake_cuda(monkeypatch, distributed):
    """Patch `torch.cuda` and return a fake GPU: its captured `graphs`, and a replaceable `during_capture` callback."""
    fake_gpu = SimpleNamespace(graphs=[], during_capture=lambda: None)

    @contextmanager
    def capture(graph, *_, **__):
        events, rng_state = [], torch.get_rng_state()
        try:
            fake_gpu.during_capture()
            with record_events(events), graph:
                yield
        finally:  # a capture computes nothing
            torch.set_rng_state(rng_state)
            for storage, saved_storage in graph.saved_storages:
                storage.copy_(saved_storage)
        if forbidden := [event for event in events if event[0] in ("host read", "collective")]:
            raise RuntimeError(f"operation not permitted when stream is capturing: {forbidden[0]}")
        fake_gpu.graphs.append(graph)

    calls = {
        "CUDAGraph": FakeCudaGraph,
        "graph": capture,
        "Stream": FakeCudaStream,
        "current_stream": FakeCudaStream,
        "stream": nullcontext,
    }
    calls |= {"current_device": lambda: 0}
    for name in (
        "synchronize",
        "set_stream",
        "graph_pool_handle",
        "get_rng_state",
        "set_rng_state",
        "set_sync_debug_mode",
    ):
        calls[name] = lambda *_, **__: None
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    monkeypatch.setattr(distributed, "on_gpu", True)
    return fake_gpu
