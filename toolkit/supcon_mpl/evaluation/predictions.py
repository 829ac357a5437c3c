"""A model's score for each face of a split, stored with the run so that comparing runs needs no shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.evaluation.exposure import LABELED, NOT_LABELED
from supcon_mpl.evaluation.metrics import LabeledScores

EVALUATIONS_DIRECTORY = "evaluations"
LEVELS = ("frame", "video")
FACE_DTYPE = np.dtype(
    [("face", "<i8"), ("video", "<i8"), ("group", "<i8"), ("domain", "<i4"), ("label", "i1"), ("score", "<f8")]
)
ROW_BITS = 32
"""A face, video or group ID has its index in the set in these low bits, and the set's fingerprint above them."""


def _create_empty_strings() -> np.ndarray:
    return np.array([], str)


@dataclass(frozen=True)
class Predictions:
    """Scores on one or more shard sets. The field names are the keys of the stored `.npz` file."""

    faces: np.ndarray
    domains: np.ndarray
    """Domain names, indexed by each face's `domain`."""
    met: np.ndarray
    """For each domain, the model's training exposure to its fakes, as a constant of `exposure`."""
    embedded: np.ndarray
    """The IDs of the faces that have an embedding, in ascending order."""
    embeddings: np.ndarray
    """The features of the faces in `embedded`."""
    synthetic: np.ndarray
    """For each set, whether its faces are synthetic."""
    weights: np.ndarray = field(default_factory=_create_empty_strings)
    """For each set, the digest of the model that scored it. Release 0.1.0 stored neither this nor `shortcuts`."""
    shortcuts: np.ndarray = field(default_factory=_create_empty_strings)
    """The shortcuts that the audit found in the sets."""
    locations: np.ndarray = field(default_factory=_create_empty_strings)
    """The location of each set, so that `compare` can evaluate an external detector on it."""
    by_video: np.ndarray = field(default_factory=lambda: np.array([], bool))
    """True if each face has only its video's score, so that there are no frame-level metrics."""
    named_videos: np.ndarray = field(default_factory=lambda: np.array([], np.int64))
    video_names: np.ndarray = field(default_factory=lambda: np.array([], np.uint8))
    """The names of `named_videos`, as null-terminated UTF-8. Release 0.1.0 stored none."""

    def __getitem__(self, index: np.ndarray | slice) -> "Predictions":
        return replace(self, faces=self.faces[index])

    @property
    def known(self) -> np.ndarray:
        return self.met == LABELED

    @classmethod
    def from_concatenation(cls, per_set: Sequence["Predictions"]) -> "Predictions":
        """Concatenate one model's predictions on different sets."""
        combined = cls(
            *(
                np.concatenate([getattr(predictions, array_field.name) for predictions in per_set])
                for array_field in fields(cls)
            )
        )
        domain_offsets = np.cumsum([0, *(len(predictions.domains) for predictions in per_set[:-1])])
        combined.faces["domain"] += np.repeat(domain_offsets, [len(predictions.faces) for predictions in per_set])
        return combined

    def filter_fakes(self, domain_mask: np.ndarray) -> "Predictions":
        """Return the real faces, and the fakes of the domains for which `domain_mask` is true."""
        return self[(self.faces["label"] == 0) | domain_mask[self.faces["domain"]]]

    def get_video_names(self) -> dict[int, str]:
        names = self.video_names.tobytes().decode(errors="replace").split("\0")
        return dict(zip(self.named_videos.tolist(), names, strict=False))

    def get_generators(self) -> np.ndarray:
        return np.unique(self.faces["domain"][self.faces["label"] == 1])

    def get_scores(self, level: str) -> LabeledScores:
        frames = LabeledScores(
            self.faces["label"].astype(int), self.faces["score"], self.faces["group"], self.faces["video"]
        )
        return frames if level == "frame" else frames.aggregate_by_video(self.faces["video"])

    def compute_flat_metrics(self) -> dict[str, float]:
        return {
            f"{level}_{name}": value
            for level in LEVELS
            for name, value in self.get_scores(level).compute_available_metrics().items()
        }

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        try:
            with np.load(path, allow_pickle=False) as arrays:
                stored = {
                    array_field.name: arrays[array_field.name]
                    for array_field in fields(cls)
                    if array_field.name in arrays
                }
                if "met" not in stored:  # release 0.1.0 stored only whether the model had seen labels
                    stored["met"] = np.where(arrays["known"], LABELED, NOT_LABELED)
                return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
            raise UserError(f"{path} is damaged ({describe_error(error)}); remove it, and evaluate again") from error


def get_set_prefix(shards: ShardSet) -> int:
    return int(shards.manifest.fingerprint[:7], 16) << ROW_BITS


def build_predictions(shards: ShardSet, rows: np.ndarray, scores: np.ndarray) -> Predictions:
    """Build the predictions for `rows` of `shards`, with `NOT_LABELED` exposure and no embeddings."""
    records, prefix = shards.samples[rows], get_set_prefix(shards)
    faces = np.empty(len(records), FACE_DTYPE)
    for name, numbers in (("face", rows), ("video", records["video"]), ("group", records["group"])):
        faces[name] = numbers.astype(np.int64) + prefix
    faces["domain"], faces["label"], faces["score"] = records["domain"], records["label"], scores
    domains, synthetic = np.array(shards.manifest.domains), np.array([shards.manifest.synthetic])
    exposures = np.full(len(domains), NOT_LABELED)
    videos = np.unique(records["video"]).astype(np.int64)
    names = "".join(name.replace("\0", "") + "\0" for name in shards.get_video_names(videos))
    predictions = Predictions(faces, domains, exposures, faces["face"][:0], np.empty((0, 0)), synthetic)
    return replace(predictions, named_videos=videos + prefix, video_names=np.frombuffer(names.encode(), np.uint8))
