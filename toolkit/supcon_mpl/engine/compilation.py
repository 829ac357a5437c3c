"""Per-block `torch.compile`. Identical blocks share kernels, and gradients still become ready block by block."""

import logging
import warnings
from functools import cache

import torch
from torch import nn

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import describe_error
from supcon_mpl.models.blocks import list_blocks

MAX_RECOMPILATIONS = 512
"""Per block class; each width, batch size, mode and precision counts as one. Past the limit, blocks run eagerly."""


@cache
def can_compile(device: torch.device) -> bool:
    """Test `torch.compile` on `device`. It needs a C compiler and Python's headers, which compute nodes often lack."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # on a CPU it warns about missing CUDA
    try:
        torch.compile(lambda values: values.relu() + 1)(torch.ones(8, device=device))
    except Exception as error:  # toolchain errors have no common base class
        print_warning(
            f"torch.compile failed on {device} ({describe_error(error)}); set runtime.compile=false to disable it"
        )
        return False
    return True


def is_transformer(encoder: nn.Module) -> bool:
    """Return whether `encoder` has attention layers and at most one convolution (the patch embedding)."""
    layers = list(encoder.modules())
    convolution_count = sum(isinstance(layer, nn.Conv2d) for layer in layers)
    return convolution_count <= 1 and any(hasattr(layer, "fused_attn") for layer in layers)


def compile_blocks(backbone: nn.Module) -> None:
    """Compile each block of `backbone` in place. Parameters and state_dict keys are unchanged."""
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = MAX_RECOMPILATIONS
    torch._dynamo.config.suppress_errors = True  # a block that fails to compile runs eagerly
    warnings.filterwarnings("ignore", "TensorFloat32")  # TF32 is disabled intentionally
    for block in list_blocks(backbone):
        vars(block)["forward"] = torch.compile(block.forward, dynamic=False)
