"""BatchNorm over the images of all ranks. timm's `convert_sync_batchnorm` creates layers that do not run on a CPU."""

from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from supcon_mpl.distributed.context import DistributedContext


def synchronize_batchnorm(network: nn.Module, distributed: DistributedContext) -> None:
    """Convert the BatchNorm layers of `network` in place. Parameters and state_dict keys are unchanged."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            vars(layer)["forward"] = partial(_forward_synchronized, layer, distributed)


def _forward_synchronized(layer: Any, distributed: DistributedContext, inputs: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, inputs)
    local_statistics = torch.var_mean(inputs.float(), [0, *range(2, inputs.dim())], correction=0)
    # Every rank has the same number of images, so the statistics need no weights.
    variances, means = distributed.all_gather(torch.stack(local_statistics)[None]).unbind(1)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    with torch.no_grad():
        count = distributed.world_size * inputs.numel() / len(mean)
        layer.num_batches_tracked += 1
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)

    scale = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    shift = (layer.bias if layer.affine else 0) - mean * scale
    broadcast_shape = (-1, *[1] * (inputs.dim() - 2))
    outputs = torch.addcmul(shift.view(broadcast_shape), inputs, scale.view(broadcast_shape)).to(inputs.dtype)
    return layer.act(layer.drop(outputs)) if isinstance(layer, BatchNormAct2d) else outputs
