"""A network's state across ranks: the weights are replicated, and the BatchNorm statistics are local to each rank."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.tuning import merge_lora_weights
from supcon_mpl.training.checkpoints import Checkpoint

ROLES = ("teacher", "student")
AVERAGE = "average"
Weights = dict[str, Tensor]


def _copy_to_host(tensors: Iterable[tuple[str, Tensor]]) -> Weights:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors
    }


def copy_weights(network: Detector) -> Weights:
    return _copy_to_host(network.state_dict().items())


def _copy_statistics(network: Detector) -> Weights:
    parameters = dict(network.named_parameters(remove_duplicate=False))
    return _copy_to_host(item for item in network.state_dict().items() if item[0] not in parameters)


def _average_statistics(by_rank: list[Weights]) -> Weights:
    return {
        name: torch.stack([statistics[name] for statistics in by_rank]).mean(0) if first.is_floating_point() else first
        for name, first in by_rank[0].items()
    }


def load_synchronized_weights(network: Detector, target: Detector, distributed: DistributedContext) -> Detector:
    """Load `target` with the weights and the ranks' mean BatchNorm statistics. Every rank must call this."""
    target.load_state_dict(
        merge_lora_weights(network.state_dict())
        | _average_statistics(distributed.all_gather_object(_copy_statistics(network)))
    )
    return target.eval()


def gather_checkpoint_tensors(networks: Mapping[str, Detector], distributed: DistributedContext) -> Weights:
    """Return one copy of the weights and each rank's statistics, on rank 0. Every rank must call this."""
    tensors: Weights = {}
    for role, network in networks.items():
        by_rank = distributed.all_gather_object(_copy_statistics(network))
        if distributed.is_main:
            weights = _copy_to_host(item for item in network.state_dict().items() if item[0] not in by_rank[0])
            tensors |= {f"weights/{role}/{name}": tensor for name, tensor in weights.items()}
            for rank, statistics in enumerate(by_rank):
                tensors |= {f"statistics/{rank}/{role}/{name}": tensor for name, tensor in statistics.items()}
    return tensors


def restore_weights(checkpoint: Checkpoint, distributed: DistributedContext) -> dict[str, Weights]:
    """Return the weights in `checkpoint` by role. If the world size changed, use the mean of the ranks' statistics."""
    restored = {}
    for role in (*ROLES, AVERAGE):
        if weights := checkpoint.get_tensors(f"weights/{role}/"):
            by_rank = [checkpoint.get_tensors(f"statistics/{rank}/{role}/") for rank in range(checkpoint.record.ranks)]
            restored[role] = weights | (
                by_rank[distributed.rank] if len(by_rank) == distributed.world_size else _average_statistics(by_rank)
            )
    return restored
