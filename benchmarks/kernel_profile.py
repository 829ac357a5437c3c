"""The time of a training step by kind of kernel: CUDA kernels on a GPU, and ATen operators on a CPU."""

import re
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

PROFILED_STEPS = 3
KERNEL_PATTERNS = {
    "communication": "nccl|gloo",
    "image decoding": "dali|jpeg|nvimg",
    "attention": "attention|flash|fmha|sdpa",
    "compiled": "triton|cpp_fused",
    "optimizer": "adam|sgd|multi_tensor|foreach",
    "normalization": "batch_?norm|layer_?norm|group_?norm|bn_",
    "copy": "memcpy|memset|copy|nchwToNhwc|nhwcToNchw|::cat",
    "convolution": "conv(?!ert)|fprop|dgrad|wgrad",
    "matrix product": "gemm|nvjet|cutlass|mm$|linear$",
    "sampling": "grid_sampler|upsample|index|gather|scatter",
    "reduction": "reduce|softmax|pool|sort|sum$|mean$",
    "elementwise and other": "",
}
"""The first pattern that matches a kernel's name gives its kind."""


def classify_kernel(name: str) -> str:
    return next(kind for kind, pattern in KERNEL_PATTERNS.items() if re.search(pattern, name, re.IGNORECASE))


def profile_step(run_step: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Return milliseconds per call of `run_step` by kind. Concurrent streams can add up to more than the wall time."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        for _ in range(PROFILED_STEPS):
            run_step()
        if on_gpu:
            torch.cuda.synchronize()
    microseconds: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation:
            duration = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            microseconds[classify_kernel(event.key)] += duration
    return {kind: duration / 1000 / PROFILED_STEPS for kind, duration in microseconds.most_common()}
