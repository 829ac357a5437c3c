"""A backbone as a sequence of blocks. The output of a frozen prefix can be computed once and reused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

CONTAINERS = (nn.Sequential, nn.ModuleList)


def list_blocks(backbone: nn.Module) -> list[nn.Module]:
    """Return, in forward order, the multi-layer modules in the backbone's top-level containers."""

    def iter_blocks(module: nn.Module) -> Iterator[nn.Module]:
        if isinstance(module, CONTAINERS):
            for child in module.children():
                yield from iter_blocks(child)
        elif sum(next(child.parameters(), None) is not None for child in module.children()) > 1:
            yield module

    return [block for child in backbone.children() if isinstance(child, CONTAINERS) for block in iter_blocks(child)]


def freeze_through_block(backbone: nn.Module, last_block: nn.Module) -> None:
    """Freeze `last_block` and all preceding modules, including the stem, and lock them in evaluation mode."""
    last_block_modules, has_reached_last = set(last_block.modules()), False
    for module in backbone.modules():
        if has_reached_last and module not in last_block_modules:
            break
        has_reached_last = has_reached_last or module is last_block
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(False)
        if module is last_block or last_block not in set(module.modules()):
            vars(module.eval())["train"] = _ignore_train_mode


def _ignore_train_mode(mode: bool = True) -> None:
    pass


class _StopForward(Exception):
    pass


def compute_block_output(block: nn.Module, encoder: nn.Module, images: Tensor) -> Tensor:
    """Run `encoder` up to `block`, and return that block's output."""

    def stop_forward(_: nn.Module, __: Any, output: Tensor) -> None:
        raise _StopForward(output)

    with block.register_forward_hook(stop_forward):
        try:
            encoder(images)
        except _StopForward as stop:
            return stop.args[0]
    raise LookupError(f"the encoder's forward pass never called the block {type(block).__name__}")


@contextmanager
def skip_blocks(blocks: Sequence[nn.Module], output: Tensor) -> Iterator[None]:
    """Make `blocks` skip their computation and return `output`, the precomputed output of the last of them."""
    original_forwards: list[Callable[..., Any] | None] = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        vars(block)["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        for block, forward in zip(blocks, original_forwards, strict=True):
            del vars(block)["forward"]
            if forward:
                vars(block)["forward"] = forward
