"""A trained model on disk: safetensors and JSON, so that loading one runs no code."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load, save
from scipy.special import expit
from torch import Tensor

from faceshards.plugins import is_plugin, was_imported
from faceshards.store.manifest import CropSpec
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.common.tables import format_with_interval
from supcon_mpl.config.schema import Readout
from supcon_mpl.models.detector import Detector, ModelSpec
from supcon_mpl.models.heads import HEADS
from supcon_mpl.models.statistics import STATISTICS_FILE, FeatureStatistics

FORMAT_VERSION = 2
"""Version 2 adds `classifier.updates.*`. A model of version 1 is one without updates."""
WEIGHTS_FILE, SETTINGS_FILE, GROUPS_FILE = "model.safetensors", "settings.json", "groups.npz"
MODEL_FILES = WEIGHTS_FILE, SETTINGS_FILE, GROUPS_FILE
DEFAULT_THRESHOLD = 0.5


class Calibration(BaseModel):
    """P(fake) = sigmoid(slope * (fake logit - real logit) + bias)."""

    slope: float = 1
    bias: float = 0

    @property
    def threshold_margin(self) -> float:
        """The margin at which the probability is 0.5."""
        return -self.bias / self.slope

    def compute_probabilities(self, margins: np.ndarray) -> np.ndarray:
        return expit(self.slope * margins + self.bias)


class SignificanceTest(BaseModel):
    """The sample size and significance of a validation AUC."""

    real_videos: int
    fake_videos: int
    p_value: float
    """The probability of an AUC at least this high under random scoring."""


class RejectedModel(BaseModel):
    """A student that was not selected, because its validation AUC was clearly below its teacher's."""

    stage: str
    step: int | None
    val_auc: float | None

    @classmethod
    def from_settings(cls, student: "ModelSettings") -> "RejectedModel":
        return cls(stage=student.stage, step=student.step, val_auc=student.val_auc)


class DecisionThreshold(BaseModel):
    """The minimum score at which a file is classified as fake, fitted on real videos that the model never saw."""

    value: float
    false_alarms: float
    """An upper bound on the false positive rate on such videos, which holds with probability `confidence`."""
    confidence: float
    real_videos: int
    real_groups: int
    """The sample size of the bound, because the videos of one group are not independent."""
    shards: list[str] = []
    """The fingerprints of the sets that those videos came from."""
    most_faces: int | None = None
    """The maximum face count in any of those videos. A video with more faces is more likely to be a false positive."""

    def describe(self) -> str:
        return (
            f"{self.value:.4g}, at which at most {100 * self.false_alarms:g}% of real videos are called fake, with "
            f"{self.confidence:.0%} confidence, if they are like the {self.real_videos:,} "
            f"(in {self.real_groups:,} groups) that it was fitted on"
        )


class HeldOutCheck(BaseModel):
    """The video AUC on a pool's labeled videos, each scored by an update that was fitted without its group."""

    before: float
    after: float
    gain_interval: list[float] | None
    """The paired 95% interval of `after - before`, over groups."""
    real_videos: int
    fake_videos: int

    def describe(self) -> str:
        gain = format_with_interval(self.after - self.before, self.gain_interval, "+.3f")
        return (
            f"AUC {self.before:.3f} before and {self.after:.3f} after, a change of {gain}, on {self.real_videos:,} "
            f"real and {self.fake_videos:,} fake held-out videos"
        )


class PoolOutcome(BaseModel):
    verdict: str
    learnt: bool
    labels: int
    """The number of the pool's videos that the user labeled."""
    labeled_fakes: int = 0
    trusted_videos: int = 0
    """The number of videos that were given as real with `--real`."""
    check: HeldOutCheck | None = None

    @property
    def outcome(self) -> str:
        return "learned" if self.learnt else "unchanged"

    def describe(self) -> str:
        trusted = f" and {self.trusted_videos:,} trusted real videos" if self.trusted_videos else ""
        check = f"; {self.check.describe()}" if self.check else ""
        return f"with {self.labels:,} labels{trusted}; verdict: {self.verdict}; outcome: {self.outcome}{check}"


class DataProvenance(BaseModel):
    """The subset of a shard set that a run trained on."""

    name: str
    fingerprint: str
    role: Literal["labeled", "pool"]
    faces: int
    videos: int
    domains: list[str]
    """The generators of its fakes. A pool's are known only where its shards have labels, which the run hid."""
    unlabeled_faces: int
    """The number of faces that have no label in the shards."""
    adaptation: PoolOutcome | None = None
    """For a pool, what `adapt` learned from it."""


class ModelSettings(BaseModel):
    format_version: int = FORMAT_VERSION
    backbone: str
    size: int
    classifier: str = "linear"
    backbone_arguments: dict[str, Any] = {}
    readouts: tuple[Readout, ...] = ()
    crop: CropSpec
    """The framing of the training faces."""
    calibration: Calibration
    threshold: DecisionThreshold | None = None
    method: str
    stage: str
    seed: int
    domains: list[str]
    """The generators whose fakes it saw with labels."""
    shards: list[str]
    """The fingerprints of the sets that its run trained on."""
    labeled_shards: list[str] = []
    """The fingerprints of the sets whose labels it saw."""
    data: list[DataProvenance] = []
    """The training data of its run and of that run's ancestors."""
    data_is_complete: bool = False
    """False if one of those runs did not record its data."""
    folds: int | None = None
    fold: int = 0
    """The test fold of the labeled sets, if their groups were assigned to folds."""
    step: int | None = None
    val_auc: float | None = None
    evidence: SignificanceTest | None = None
    instead_of: RejectedModel | None = None
    shortcuts: list[str] = []
    """The audit's findings in the sets whose labels it saw."""
    digest: str | None = None
    """`StoredModel.digest` at the time of saving."""
    synthetic: bool
    as_published: bool
    published_leaks: dict[str, list[int]] | None = None
    """By fingerprint, the groups that it saw only because published lists put them in two splits."""

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.backbone, self.size, self.classifier, self.backbone_arguments, self.readouts)

    @property
    def is_calibrated(self) -> bool:
        return self.calibration != Calibration()

    @property
    def effective_threshold(self) -> float:
        """The minimum score that is classified as fake."""
        return self.threshold.value if self.threshold else DEFAULT_THRESHOLD


@dataclass(frozen=True)
class SeenGroups:
    """The identities of a model's training groups, of the labeled ones among them, and of its validation groups."""

    trained: np.ndarray
    labeled: np.ndarray
    validated: np.ndarray

    @classmethod
    def from_labeled(cls, labeled: np.ndarray, validated: np.ndarray) -> "SeenGroups":
        return cls(labeled, labeled, validated)

    def __or__(self, other: "SeenGroups") -> "SeenGroups":
        return SeenGroups(*map(_compute_union, vars(self).values(), vars(other).values()))

    def save(self, directory: Path) -> None:
        np.savez(directory / GROUPS_FILE, **vars(self))


def _compute_union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(np.concatenate([first, second]).view(f"V{first.itemsize}")).view(first.dtype)


@dataclass(frozen=True)
class StoredModel:
    detector: Detector
    settings: ModelSettings
    seen_groups: SeenGroups
    digest: str = ""
    """A hash of the weights and calibration as loaded. Results record it to identify their model."""


def _compute_digest(weights: bytes, calibration: Calibration) -> str:
    digest = hashlib.sha256(weights)
    digest.update(repr((calibration.slope, calibration.bias)).encode() if calibration != Calibration() else b"")
    return digest.hexdigest()[:32]


def _to_half_if_lossless(tensor: Tensor) -> Tensor:
    """Store a matrix as float16 if that is exact, as for the frozen weights of CLIP, published in 16 bits."""
    is_candidate = (
        tensor.dtype == torch.float32 and tensor.dim() == 2 and torch.equal(tensor[0].half().float(), tensor[0])
    )
    return tensor.half() if is_candidate and torch.equal(tensor.half().float(), tensor) else tensor


def save_model(model: StoredModel, directory: Path) -> None:
    """Write `model` into `directory`, which must be empty."""
    weights = save(
        {name: _to_half_if_lossless(tensor.cpu().contiguous()) for name, tensor in model.detector.state_dict().items()}
    )
    settings = model.settings.model_copy(
        update={"digest": _compute_digest(weights, model.settings.calibration), "format_version": FORMAT_VERSION}
    )
    (directory / WEIGHTS_FILE).write_bytes(weights)
    (directory / SETTINGS_FILE).write_text(settings.model_dump_json(indent=2), encoding="utf-8")
    model.seen_groups.save(directory)


def find_model(path: Path) -> Path:
    """Return the model directory for `path`, which is a run directory or a model directory."""
    for directory in (path / "model", path):
        if (directory / WEIGHTS_FILE).is_file():
            return directory
    if (path / "config.yaml").is_file():
        raise UserError(f"{path} has not finished training; run its train command again to resume it")
    raise UserError(f"no trained model in {path}; pass the directory that `train --out` wrote")


@contextmanager
def translate_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError, ValueError, KeyError, TypeError, RuntimeError, EOFError, SafetensorError, BadZipFile, zlib.error,
    ) as error:  # fmt: skip
        cause = describe_error(error)
        raise UserError(f"the model in {directory} is damaged ({cause}); copy the entire directory again") from error


def load_settings(path: Path) -> ModelSettings:
    directory = find_model(path)
    with translate_read_errors(directory):
        stored = json.loads((directory / SETTINGS_FILE).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{directory} was written by a newer release (format_version={stored['format_version']}); "
                "upgrade supcon-mpl"
            )
        return ModelSettings.model_validate(stored)


def load_digest(path: Path) -> str:
    directory = find_model(path)
    with translate_read_errors(directory):
        return _compute_digest((directory / WEIGHTS_FILE).read_bytes(), load_settings(path).calibration)


def load_seen_groups(directory: Path) -> SeenGroups:
    with translate_read_errors(directory), np.load(directory / GROUPS_FILE, allow_pickle=False) as groups:
        return SeenGroups(groups["trained"], groups["labeled"], groups["validated"])


def load_statistics(path: Path) -> FeatureStatistics | None:
    """Return the feature statistics of the model at `path`, or None: a stage's model and older ones have none."""
    directory = find_model(path)
    with translate_read_errors(directory):
        return FeatureStatistics.load(directory) if (directory / STATISTICS_FILE).is_file() else None


def _check_head_is_trusted(directory: Path, head: str) -> None:
    if head in HEADS or was_imported(head):
        return
    if not is_plugin(head):
        raise UserError(
            f"the model in {directory} has a classifier that this release does not support; upgrade supcon-mpl"
        )
    raise UserError(
        f"the model in {directory} needs the code of {head}, which is not imported by default; if you trust it, add "
        f"--trust {head} (to train from it, model.classifier={head}; in Python, supcon_mpl.extend.trust('{head}'))"
    )


def load_model(path: Path) -> StoredModel:
    directory, settings = find_model(path), load_settings(path)
    _check_head_is_trusted(directory, settings.classifier)
    with translate_read_errors(directory):
        detector = settings.model_spec.build_uninitialized()
        weights = (directory / WEIGHTS_FILE).read_bytes()
        detector.load_state_dict(load(weights))
        return StoredModel(
            detector.eval(), settings, load_seen_groups(directory), _compute_digest(weights, settings.calibration)
        )
