"""An append-only log of extraction results, so that a killed run resumes and several machines can build one set.

Each run appends to two files: first the face data, then the JSON line that commits it. Nothing is
rewritten and no file has two writers, so this is safe on network storage.
"""

import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from pydantic import BaseModel

from faceshards.filesystem.outputs import OutputDirectory
from faceshards.media.decode_warnings import DecodeWarning
from faceshards.store.manifest import SIGNATURE_DTYPE, WORK_DIRECTORY

FACE_DTYPE = np.dtype(
    [
        ("size", "<i4"),
        ("frame", "<i4"),
        ("landmarks", "<f4", (5, 2)),
        ("signature", SIGNATURE_DTYPE),
        ("look", "<u8", 8),  # the perceptual hash; field names are part of each source's fingerprint
    ]
)
SYNC_INTERVAL_SECONDS = 1.0


class ExtractionLogEntry(BaseModel):
    """The result for one input. Its faces are stored as `count` `FACE_DTYPE` rows followed by their JPEGs."""

    stamp: int  # fingerprint of the input and the options; a change to either invalidates the entry
    count: int = 0
    offset: int = 0
    contents: list[int] = []
    problems: list[tuple[str, str]] = []  # (file within the input, or "" for the entire input; skip reason)
    notices: set[DecodeWarning] = set()
    width: int = 0
    height: int = 0
    codec: str = ""
    jpeg_quality: int = 0
    face_size: float = 0


class ExtractionLog:
    def __init__(self, directory: OutputDirectory) -> None:
        stem = f"{WORK_DIRECTORY}/{uuid.uuid4().hex}"
        self.faces_file = directory.reserve_file(f"{stem}.faces").open("xb")
        self.entries_file = directory.reserve_file(f"{stem}.jsonl").open("xb")
        self.pending_lines: list[str] = []
        self.last_sync_time = time.monotonic()

    def append_entry(self, entry: ExtractionLogEntry, faces: bytes) -> None:
        entry.offset = self.faces_file.tell()
        self.faces_file.write(faces)
        self.pending_lines.append(entry.model_dump_json() + "\n")
        if time.monotonic() - self.last_sync_time > SYNC_INTERVAL_SECONDS:
            self._sync_files()

    def _sync_files(self) -> None:
        self.faces_file.flush()
        os.fsync(self.faces_file.fileno())
        self.entries_file.write("".join(self.pending_lines).encode())
        self.entries_file.flush()
        self.pending_lines, self.last_sync_time = [], time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self.faces_file, self.entries_file:
            self._sync_files()


def read_entries(directory: OutputDirectory) -> Iterator[tuple[Path, ExtractionLogEntry]]:
    """Yield the path of the face data file and the entry, for every entry of every run."""
    for name in directory.list_files(WORK_DIRECTORY):
        path, faces_path = directory.path / name, (directory.path / name).with_suffix(".faces")
        if path.suffix != ".jsonl" or not (path.is_file() and faces_path.is_file()):
            continue
        with path.open("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):  # otherwise the run was killed while writing this line
                    yield faces_path, ExtractionLogEntry.model_validate_json(line)
