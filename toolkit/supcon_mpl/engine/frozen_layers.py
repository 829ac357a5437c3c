"""Device storage of frozen weights: in the 16-bit compute dtype, and shared between networks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class HalfLinear(nn.Linear):
    """A 16-bit linear layer, which saves a cast per pass. Its state_dict holds the float32 weight, kept on the host."""

    original: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        is_autocast = torch.is_autocast_enabled(inputs.device.type)
        return F.linear(inputs, self.weight if is_autocast else self.weight.float(), self.bias)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.original


def cast_frozen_layers(network: nn.Module, image_size: int, dtype: torch.dtype) -> None:
    """Cast the frozen linear layers of `network` to `dtype` in place.

    Only layers that a dummy pass calls are cast, because some backbones read a layer's weight directly.
    """
    frozen_layers = [
        layer for layer in network.modules() if type(layer) is nn.Linear and not layer.weight.requires_grad
    ]
    if not frozen_layers:
        return
    called_layers: set[Any] = set()
    hooks = [layer.register_forward_hook(lambda module, *_: called_layers.add(module)) for layer in frozen_layers]
    with torch.no_grad():
        network.eval()(torch.zeros(1, 3, image_size, image_size))
    network.train()
    for hook in hooks:
        hook.remove()
    for layer in called_layers:
        layer.__class__, layer.original = HalfLinear, layer.weight.data
        layer.weight.data = layer.original.to(dtype)


def share_frozen_weights(networks: Sequence[nn.Module]) -> None:
    """Tie, in place, each frozen weight of `networks[1:]` to its counterpart in `networks[0]` if they are equal."""
    first_modules = dict(networks[0].named_modules())
    for network in networks[1:]:
        for name, layer in network.named_modules():
            for key, weight in list(layer.named_parameters(recurse=False)):
                reference = getattr(first_modules.get(name), key, None)
                if (
                    reference is not None
                    and not (weight.requires_grad or reference.requires_grad)
                    and torch.equal(weight, reference)
                ):
                    setattr(layer, key, reference)
