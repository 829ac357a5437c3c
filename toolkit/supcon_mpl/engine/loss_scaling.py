"""Loss scaling and step skipping on the device, without host synchronization."""

import torch
from torch import Tensor, nn

INITIAL_SCALE = 2.0**14
GROWTH_INTERVAL = 1000
MIN_SCALE, LOW_SCALE, LOW_GROWTH_INTERVAL = 1.0, 128.0, 8
"""Steps also fail for reasons other than the scale. A low scale makes gradients underflow, so it grows sooner."""


class LossScale:
    """Dynamic loss scaling for fp16.

    DeepSpeed's scaler neither reports a skipped step at ZeRO 0 nor decreases at ZeRO 1 and 2.
    `GradScaler` has no minimum scale.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(INITIAL_SCALE, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        should_grow = good_steps >= torch.where(self.value < LOW_SCALE, LOW_GROWTH_INTERVAL, GROWTH_INTERVAL)
        self.value.mul_(torch.where(overflowed, 0.5, torch.where(should_grow, 2.0, 1.0))).clamp_(min=MIN_SCALE)
        self.good_steps.copy_(torch.where(should_grow, 0, good_steps))


class BufferSnapshot:
    """A copy of a module's buffers (BatchNorm statistics), which a skipped step must leave unchanged."""

    def __init__(self, module: nn.Module) -> None:
        buffers = list(module.buffers())
        # With one contiguous block per dtype, saving and restoring take one or two kernel launches.
        self._blocks = [
            _pack_tensors([buffer for buffer in buffers if buffer.dtype == dtype])
            for dtype in {buffer.dtype for buffer in buffers}
        ]
        self._saved = [block.clone() for block in self._blocks]

    def commit_or_restore(self, keep: Tensor) -> None:
        """Commit the finite buffer changes since the last call if `keep` is true, and revert all others."""
        for block, saved in zip(self._blocks, self._saved, strict=True):
            torch.where(keep & block.isfinite(), block, saved, out=saved)
            block.copy_(saved)


def _pack_tensors(tensors: list[Tensor]) -> Tensor:
    padded = [nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % 16)) for tensor in tensors]
    block = torch.cat(padded)
    for tensor, part in zip(tensors, block.split([len(part) for part in padded]), strict=True):
        tensor.data = part[: tensor.numel()].view(tensor.shape)
    return block
