"""The device of this process, and its hardware profile."""

import ctypes
import os
import platform
import re
import resource
import warnings
from typing import Literal

import torch
from pydantic import ValidationError

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import ConfigSection, Precision
from supcon_mpl.config.yaml_files import find_yaml_file, list_bundled_files, read_yaml

DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CUDA_12_INSTALL_HINT = "install the CUDA 12 build with `make install CUDA=cu12`"


class HardwareProfile(ConfigSection):
    name: str
    cards: str | None = None
    """A regular expression for the names of the GPUs that use this profile."""
    precision: Precision | Literal["auto"]
    gradient_dtype: Literal["fp32", "compute"]
    decoder: Literal["cpu", "gpu"]
    compile: bool | Literal["transformers"] = False
    environment: dict[str, str] = {}


def _is_cpu_requested() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def check_driver() -> None:
    """Raise `UserError` if a GPU is present but unusable. PyTorch counts GPUs even if the driver is too old."""
    with warnings.catch_warnings(action="ignore"):
        is_unusable = not torch.cuda.is_available() and torch.cuda.device_count() > 0
    if is_unusable and not _is_cpu_requested():
        raise UserError(
            f"this node has a GPU that torch {torch.__version__} cannot use; for a driver older than 580, "
            f"{CUDA_12_INSTALL_HINT}; to use the CPU, set CUDA_VISIBLE_DEVICES to an empty string"
        )


def choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available() or _is_cpu_requested():
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if 1 < gpu_count <= local_rank:  # a count of 1 means that Slurm exposes one GPU to each task
        raise UserError(f"local rank {local_rank} has no GPU: this node has {gpu_count}; start fewer ranks per node")
    device = torch.device("cuda", local_rank % gpu_count)
    check_build(get_device_name(device), torch.cuda.get_device_capability(device), torch.cuda.get_arch_list())
    torch.cuda.set_device(device)
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # torch recovers from this in its backward thread
    return device


def check_build(device_name: str, capability: tuple[int, int], architectures: list[str]) -> None:
    min_capability = min(int(re.sub(r"\D", "", name)) for name in architectures)
    if 10 * capability[0] + capability[1] < min_capability:
        raise UserError(f"this build of PyTorch has no kernels for the {device_name}; {CUDA_12_INSTALL_HINT}")


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def load_profile(name: str, device_name: str) -> HardwareProfile:
    """Load `name`: a bundled profile, a YAML file, or "auto" for the profile that matches `device_name`."""
    if name == "auto":
        profiles = (load_profile(bundled_name, device_name) for bundled_name in list_bundled_files("hardware"))
        return next(
            (profile for profile in profiles if profile.cards and re.search(profile.cards, device_name)),
            load_profile("gpu", device_name),
        )
    path = find_yaml_file("hardware", name)
    try:
        return HardwareProfile.model_validate({"name": path.stem} | read_yaml(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(f"{path}: {first_error['loc'][0]}: {first_error['msg']}; correct that key") from error


def get_fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        # Not is_bf16_supported(), which counts emulation and so returns True on a V100.
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def disable_tf32() -> None:
    """Disable TF32: on the RTX 3090 and newer GPUs, cuDNN would round float32 convolutions to a 10-bit mantissa."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def get_peak_memory(device: torch.device) -> int:
    """Return the peak reserved GPU memory in bytes, or on a CPU this process's peak resident set size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def limit_threads(core_count: int) -> None:
    """Cap torch's intra-op threads, which ignore a container's CPU quota, unless OMP_NUM_THREADS is set."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(core_count, torch.get_num_threads()))


def disable_malloc_trim() -> None:
    """Stop glibc from returning each large freed tensor to the kernel, which causes page faults in the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
