"""The files and schemas of a shard set, as specified in docs/shard-format.md.

Version 1 must remain readable: add fields with defaults, and never rename or reinterpret one.
"""

from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

FORMAT_VERSION = 1
MANIFEST_FILENAME = "manifest.json"
SKIPPED_FILENAME = "skipped.json"
WORK_DIRECTORY = "unfinished"
SYNTHETIC_MARKER = "SYNTHETIC.txt"

# A square centered on the detector's box; and a square that reproduces the landmark positions of external crops.
BOX_ALIGNMENT, LANDMARK_ALIGNMENT = "mtcnn-upright-1", "landmarks-upright-1"

SPLITS = ("train", "val", "test")
REAL, FAKE, UNLABELED = 0, 1, -1
LABEL_NAMES = {REAL: "real", FAKE: "fake", UNLABELED: "unlabeled"}

SAMPLE_DTYPE = np.dtype(
    [
        ("tar", "<i4"),
        ("offset", "<i8"),
        ("size", "<i4"),
        ("crc32", "<u4"),  # of the JPEG; training readers verify it to identify a corrupt tar
        ("label", "i1"),
        ("split", "i1"),
        ("domain", "<i2"),
        ("video", "<i4"),
        ("group", "<i4"),
        ("frame", "<i4"),
        ("landmarks", "<f4", (5, 2)),
    ]
)
VIDEO_DTYPE = np.dtype(
    [
        ("name_start", "<i8"),
        ("name_end", "<i8"),
        ("width", "<i4"),
        ("height", "<i4"),
        ("codec", "S16"),
        ("jpeg_quality", "<i2"),
        ("face_size", "<f4"),
    ]
)
SIGNATURE_DTYPE = np.dtype(("<u8", (2, 4)))  # see duplicates.py and perceptual_hash.py in grouping/
IDENTITY_DTYPE = np.dtype([("identity", "<u8"), ("signature", SIGNATURE_DTYPE), ("group", "<i4")])


class Framing(BaseModel, frozen=True):
    """The position and scale of a face, as fractions of the crop size."""

    scale: float = Field(gt=0, allow_inf_nan=False)  # the interocular distance of the fitted upright template
    x: FiniteFloat  # the centroid of the five landmarks
    y: FiniteFloat


class CropSpec(BaseModel, frozen=True):
    """The parameters that determine a sample's pixels, so that new inputs can be cropped identically."""

    size: int = 256
    margin: float = 1.3
    alignment: str = BOX_ALIGNMENT
    jpeg_quality: int = 95
    framing: Framing | None = None  # measured; None without landmarks, and in sets from release 0.1.0


class ShardInfo(BaseModel):
    name: str
    split: str
    samples: int
    bytes: int


class AuditFinding(BaseModel):
    kind: Literal["leak", "shortcut"]
    detail: str


class SkippedInput(BaseModel):
    path: str
    reason: str
    label: int = UNLABELED
    broken: bool = False  # unreadable or without a face, as opposed to excluded by a rule


class Manifest(CropSpec, frozen=True):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    job: str = ""  # hash of the inputs and options; a part that starts late uses it to recognize a finished set
    layouts: list[str]
    frames: int | None
    cropped: bool
    seed: int
    synthetic: bool
    as_published: bool
    domains: list[str]
    tars: list[ShardInfo]
    notes: list[str]
    findings: list[AuditFinding]


def format_sample_key(video: int, frame: int) -> str:
    """Return the sample's key. It is numeric because a dot or a space breaks WebDataset or DALI's index."""
    return f"{video:07d}_{frame:06d}"
