"""An exponential moving average of a network's weights and statistics, which is validated and saved instead of it."""

import torch
from torch import Tensor, nn


def _get_mutable_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the trainable parameters and floating-point buffers of `network`, by name."""
    trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    return trainable | {name: buffer for name, buffer in network.named_buffers() if buffer.is_floating_point()}


class WeightAverage:
    """Used instead of `AveragedModel`, which synchronizes with the host at every update and copies frozen weights."""

    def __init__(self, network: nn.Module, average: nn.Module, decay: float) -> None:
        """Track `network` in `average`. Both must be on the device already: moving a module replaces its buffers."""
        current, averaged = _get_mutable_tensors(network), _get_mutable_tensors(average)
        self._current, self._average, self._decay = list(current.values()), [averaged[name] for name in current], decay

    @torch.no_grad()
    def update_average(self, completed_steps: int) -> None:
        """Update the average with Adam's bias correction, so that the initial weights do not contribute to it."""
        torch._foreach_lerp_(self._average, self._current, (1 - self._decay) / (1 - self._decay**completed_steps))
