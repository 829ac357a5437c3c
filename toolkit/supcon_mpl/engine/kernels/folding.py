"""BatchNorm folded into the preceding convolution. On a CPU, a pass over a wide feature map costs as much as a matmul.

The result equals BatchNorm's up to rounding. In training mode, a 1x1 convolution that expands the channels is folded
too: the mean and variance of its output follow from the mean and covariance of its narrower input.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from supcon_mpl.engine.kernels.small_maps import SmallMapConv2d

MIN_EXPANSION_RATIO = 4
MIN_PIXELS_PER_CHANNEL = 32
"""With fewer pixels, computing the input's covariance costs more than folding saves."""


def fold_batchnorm(network: nn.Module, image_size: int) -> None:
    """Fold the BatchNorm layers of `network` in place. Parameters and state_dict keys are unchanged."""
    for convolution, norm in _find_foldable_pairs(network, image_size):
        vars(convolution)["forward"] = partial(_convolve_and_normalize, convolution, norm)
        vars(norm)["forward"] = partial(_apply_activation, norm)


def _find_foldable_pairs(network: nn.Module, image_size: int) -> list[tuple[Any, Any]]:
    """Trace a dummy pass, and return each (convolution, BatchNorm) pair in which the norm is the only consumer."""
    producers: dict[Any, nn.Module] = {}
    consumers: list[tuple[nn.Module, Any]] = []
    hooks = []
    for layer in network.modules():
        if type(layer) in (nn.Conv2d, SmallMapConv2d) and layer.bias is None:
            hooks.append(
                layer.register_forward_hook(lambda module, _, output: producers.update({output.grad_fn: module}))
            )
        elif type(layer) in (nn.BatchNorm2d, BatchNormAct2d) and layer.affine and layer.track_running_stats:
            hooks.append(
                layer.register_forward_pre_hook(lambda module, inputs: consumers.append((module, inputs[0].grad_fn)))
            )
    was_training = network.training
    with torch.enable_grad():
        nodes = [network.eval()(torch.zeros(1, 3, image_size, image_size, requires_grad=True)).grad_fn]
    network.train(was_training)
    for hook in hooks:
        hook.remove()

    use_counts = Counter([*producers.values(), *(norm for norm, _ in consumers)])
    while nodes:
        for source, _ in nodes.pop().next_functions:
            use_counts[source] += 1
            if source is not None and use_counts[source] == 1:
                nodes.append(source)
    return [
        (producers[node], norm)
        for norm, node in consumers
        if node in producers and use_counts[node] == use_counts[norm] == use_counts[producers[node]] == 1
    ]


def _apply_activation(norm: Any, inputs: Tensor) -> Tensor:
    return norm.act(norm.drop(inputs)) if isinstance(norm, BatchNormAct2d) else inputs


def _convolve_and_normalize(convolution: Any, norm: Any, images: Tensor) -> Tensor:
    weight = convolution.weight
    pixel_count = images[:, 0].numel() // convolution.stride[0] ** 2
    min_pixel_count = MIN_PIXELS_PER_CHANNEL * convolution.in_channels
    if not norm.training and pixel_count > weight[0].numel():  # otherwise scaling the weights costs more
        mean, variance = norm.running_mean, norm.running_var
    elif norm.training and _is_pointwise_expansion(convolution) and pixel_count >= min_pixel_count:
        mean, variance = _update_batch_statistics(weight.flatten(1), norm, images)
    else:
        return nn.BatchNorm2d.forward(norm, convolution._conv_forward(images, weight, None))
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return convolution._conv_forward(images, weight * scale[:, None, None, None], norm.bias - mean * scale)


def _is_pointwise_expansion(convolution: nn.Conv2d) -> bool:
    shape = convolution.kernel_size, convolution.stride, convolution.padding, convolution.groups
    is_expansion = convolution.out_channels >= MIN_EXPANSION_RATIO * convolution.in_channels
    return is_expansion and shape == ((1, 1), (1, 1), (0, 0), 1) and not torch.is_autocast_enabled("cpu")


class _MeanAndCovariance(torch.autograd.Function):
    """The mean and covariance of rows. Autograd would keep a centered copy, and run two matmuls instead of one."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean = rows.mean(0)
        centered = rows - mean
        ctx.save_for_backward(rows, mean)
        return mean, centered.T @ centered / len(rows)

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_covariance: Tensor) -> Tensor:
        rows, mean = ctx.saved_tensors
        symmetric = (grad_covariance + grad_covariance.T) / len(rows)
        return torch.addmm(grad_mean / len(rows) - mean @ symmetric, rows, symmetric)


def _update_batch_statistics(weight: Tensor, norm: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of the 1x1 convolution's output, and update the running statistics of `norm`."""
    rows = images.permute(0, 2, 3, 1).flatten(0, 2)
    mean, covariance = _MeanAndCovariance.apply(rows)
    mean, variance = weight @ mean, (weight @ covariance * weight).sum(1).clamp(min=0)
    with torch.no_grad():
        norm.num_batches_tracked += 1
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * len(rows) / (len(rows) - 1), norm.momentum)
    return mean, variance
