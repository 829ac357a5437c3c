"""OST's inner step (Chen et al. 2022): adapt to two support faces, score a query, and discard the update."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from supcon_mpl.models.detector import Detector


def compute_adapted_logits(
    detector: Detector,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    lr: float,
    steps: int,
    second_order: bool = False,
    limit: float = 0,
) -> Tensor:
    """Return the float32 logits of `query` after gradient steps on `support`, with BatchNorm statistics frozen.

    With a `limit`, a step is scaled down until it would remove at most that fraction of the loss, to first order.
    The weights of `detector` are never modified. Gradients flow to them if the caller has gradients enabled.
    """
    weights: dict[str, Tensor] = {
        name: weight
        for name, weight in detector.eval().named_parameters()
        if weight.requires_grad and not name.startswith("projection.")
    }
    kernels = [SDPBackend.MATH]
    if not second_order:  # the fused attention kernels have no second derivative
        kernels += [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with torch.autocast(query.device.type, enabled=False), sdpa_kernel(kernels):
        for _ in range(steps):
            with torch.enable_grad():
                current_weights = [weight.requires_grad_() for weight in weights.values()]
                loss = detector.classifier.compute_loss(
                    functional_call(detector, weights, support, tie_weights=False), labels
                )
                gradients = torch.autograd.grad(
                    loss, current_weights, create_graph=second_order, materialize_grads=True
                )
            step_size = min(lr, limit * _compute_polyak_step_size(loss, gradients)) if limit else lr
            weights = dict(zip(weights, torch._foreach_add(current_weights, gradients, alpha=-step_size), strict=True))
        return functional_call(detector, weights, query, tie_weights=False)


def _compute_polyak_step_size(loss: Tensor, gradients: Sequence[Tensor]) -> float:
    """Return the step size that removes all of `loss`, to first order.

    It is a hundred times smaller for a probe on CLIP than for a fine-tuned CNN.
    """
    return (loss / nn.utils.get_total_norm(gradients).square().clamp(min=1e-30)).item()
