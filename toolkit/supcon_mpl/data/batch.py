"""The views that a method requests, and the batch that it receives."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Views:
    plain: bool = False
    augmented: int = 0
    weak: bool = False
    """A flip, and a shift by up to an eighth of the image size."""


@dataclass(frozen=True)
class Batch:
    """This rank's images of one step, as float RGB from 0 to 255, or their features under `model.tune=head`."""

    plain: Tensor
    """[images, 3, size, size], or empty if it was not requested."""
    views: Tensor
    """[images, views, 3, size, size]"""
    labels: Tensor
    """All -1 in an unlabeled stream, even if the shards have labels."""
    chance: Tensor
    """A uniform random value per image, independent of the world size."""
    landmarks: Tensor
    """[images, 5, 2] in the plain view, from -1 to 1."""
    weak: Tensor
    """Same shape as `plain`, or empty if it was not requested."""
    sample_indices: Tensor = field(default_factory=lambda: torch.empty(0))
    """In an unlabeled stream, each image's index into the stream's samples."""

    def __len__(self) -> int:
        return len(self.labels)

    def micro_batches(self, labels: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Split the augmented views into `count` chunks, and yield (views, per-view `labels`, is_last) for each."""
        for chunk_number, (views, chunk_labels) in enumerate(
            zip(self.views.chunk(count), labels.chunk(count), strict=True), 1
        ):
            yield views.flatten(0, 1), chunk_labels[:, None].expand(views.shape[:2]).flatten(), chunk_number == count
