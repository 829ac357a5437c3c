"""Losses, in float32. Each is a sum over images, so that callers can divide by a count over all ranks."""

import torch
from torch import Tensor
from torch.nn import functional as F

REJECTED = -1
"""The label of an image that is excluded from a loss."""


def cross_entropy_sum(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, ignore_index=REJECTED, reduction="sum")


def supcon_sum(embeddings: Tensor, labels: Tensor, temperature: float, anchors: slice = slice(None)) -> Tensor:
    """Sum the supervised contrastive loss over the `anchors` among the L2-normalized `embeddings`.

    Rejected images are neither anchors nor negatives, and an anchor with no positive adds nothing.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        embeddings = embeddings.float()
        similarity = embeddings[anchors] @ embeddings.T / temperature
    indices = torch.arange(len(labels), device=labels.device)
    contrast_mask = (indices[anchors, None] != indices) & (labels != REJECTED)
    positive_mask = contrast_mask & (labels[anchors, None] == labels)
    positive_counts = positive_mask.sum(1)
    # The fill value is finite, because a row of -inf would make the gradient NaN.
    log_total = similarity.masked_fill(~contrast_mask, -1e30).logsumexp(1)
    losses = log_total - (similarity * positive_mask).sum(1) / positive_counts.clamp(min=1)
    return torch.where(positive_counts > 0, losses, 0).sum()
