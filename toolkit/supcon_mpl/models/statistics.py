"""What a model remembers of its training data, so that it can be adapted without that data.

It consists of means and covariances of features, each over several videos. It has no pixels and no file names.
"""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic import BaseModel, TypeAdapter
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

FORMAT_VERSION = 1
STATISTICS_FILE = "statistics.safetensors"
FOLD_COUNT = 8
"""The folds of groups by which a pool's analysis holds out reference videos."""
MIN_MIXED_ROWS = 3
"""The mean and the covariance of fewer videos would determine each one's features, so they are not stored."""


class ClassInfo(BaseModel):
    name: str
    """`real`, or the name of a generator."""
    is_fake: bool = False
    is_reference: bool = False
    """Whether these are known real videos that a pool is compared with. The other classes measure forgetting."""
    videos_per_group: float = 1
    """Rows do not belong to groups once they are mixed, so this gives their effective number."""
    pool_number: int = 0
    """The 1-based number of the head update whose pool they came from, or 0 for the labeled data."""
    best_auc: float = 0
    """For fakes, their highest AUC so far, against the real class with the same `pool_number`."""


@dataclass(frozen=True)
class ClassSample:
    """Synthetic rows with the mean and the covariance of one class's features."""

    info: ClassInfo
    features: Tensor
    """[rows, views, width]"""
    folds: Tensor
    """Each row's fold. Rows are mixed only within a fold."""

    @classmethod
    def from_videos(cls, info: ClassInfo, features: Tensor, folds: Tensor | None = None) -> "ClassSample":
        """Mix the rows of `features`. Without `folds`, mix all of them together, and assign folds afterwards."""
        blocks = torch.zeros(len(features), dtype=torch.long) if folds is None else folds
        block_ids = (blocks.bincount() >= MIN_MIXED_ROWS).nonzero()[:, 0].tolist()
        rows = torch.cat([features[:0], *(mix_rows(features[blocks == block], block) for block in block_ids)])
        if folds is None:
            return cls(info, rows, torch.arange(len(rows)) % FOLD_COUNT)
        return cls(info, rows, folds[torch.isin(folds, torch.tensor(block_ids))].sort().values)


class LabelHistory(BaseModel):
    """The label rounds on the most recent pool, by video index in its shards."""

    fingerprint: str = ""
    labels: dict[int, int] = {}
    suggested: list[int] = []
    has_update: bool = False
    """Whether the head's last update is from this pool."""


@dataclass(frozen=True)
class FeatureStatistics:
    mean: Tensor
    std: Tensor
    correlations: Tensor
    """The upper triangle of the labeled faces' correlation matrix, in float16."""
    video_count: Tensor
    """The number of videos behind `mean`, `std` and `correlations`."""
    generator_shifts: Tensor
    """[generators, width]: the mean of each labeled generator minus that of the real faces."""
    fold_shifts: Tensor
    """[FOLD_COUNT, width]: the mean of the fakes minus that of the real faces, in each fold."""
    classes: list[ClassSample]
    history: LabelHistory = field(default_factory=LabelHistory)

    def save(self, directory: Path) -> None:
        tensors = {name: value.contiguous() for name, value in vars(self).items() if isinstance(value, Tensor)}
        for index, sample in enumerate(self.classes):
            tensors[f"class-{index}"] = ((sample.features - self.mean) / self.std).half()
            tensors[f"folds-{index}"] = sample.folds
        description = {
            "format_version": FORMAT_VERSION,
            "classes": [sample.info.model_dump() for sample in self.classes],
            "history": self.history.model_dump(),
            "crc32": _compute_checksum(tensors),
        }
        (directory / STATISTICS_FILE).write_bytes(save(tensors, {"description": json.dumps(description)}))

    @classmethod
    def load(cls, directory: Path) -> "FeatureStatistics":
        with safe_open(directory / STATISTICS_FILE, "pt") as file:
            description = json.loads(file.metadata()["description"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{STATISTICS_FILE} was written by a newer release")
        if description["crc32"] != _compute_checksum(tensors):
            raise ValueError(f"the CRC-32 of {STATISTICS_FILE} does not match its content")
        classes = [
            ClassSample(
                info, tensors.pop(f"class-{index}") * tensors["std"] + tensors["mean"], tensors.pop(f"folds-{index}")
            )
            for index, info in enumerate(TypeAdapter(list[ClassInfo]).validate_python(description["classes"]))
        ]
        return cls(**tensors, classes=classes, history=LabelHistory.model_validate(description["history"]))


def _compute_checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().tobytes(), checksum)
    return checksum


def pack_symmetric_matrix(matrix: Tensor) -> Tensor:
    return matrix[torch.ones_like(matrix, dtype=torch.bool).triu()].half()


def unpack_symmetric_matrix(values: Tensor, size: int) -> Tensor:
    upper = torch.zeros(size, size).masked_scatter(torch.ones(size, size, dtype=torch.bool).triu(), values.float())
    return upper + upper.triu(1).T


def mix_rows(features: Tensor, seed: int) -> Tensor:
    """Return random orthogonal mixtures of the rows of `features`, with the same mean and covariance.

    The rows are first reduced to the singular vectors of their scatter matrix, so the result is a function of those
    two statistics and `seed` alone.
    """
    mean = features.mean(0)
    centered = (features - mean).flatten(1).double()
    principal_rows = torch.linalg.eigh(centered @ centered.T).eigenvectors[:, 1:].T @ centered
    principal_rows *= principal_rows.sum(1, keepdim=True).sign()
    noise = torch.randn(len(features), len(features) - 1, generator=torch.Generator().manual_seed(seed)).double()
    mixed = torch.linalg.qr(noise - noise.mean(0)).Q @ principal_rows
    return mean + mixed.float().reshape(features.shape)
