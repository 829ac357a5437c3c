"""Float32 linear layers through oneDNN. PyTorch dispatches them to MKL, which takes twice as long on AMD CPUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MIN_ROWS = 32
"""With fewer rows, the conversion to oneDNN's layout takes longer than the matmul."""


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for CPU tensors. Double backward is not supported."""
    is_too_small = inputs.numel() < MIN_ROWS * weight.shape[1] or not weight.numel()
    if is_too_small or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.is_available():
        return F.linear(inputs, weight, bias)
    return F.linear(inputs.to_mkldnn(), weight, bias).to_dense()


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def use_onednn_linear(network: nn.Module) -> None:
    """Convert the linear layers of `network` in place. Parameters and state_dict keys are unchanged."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDnnLinear
