"""The extraction log of all inputs, loaded into compact arrays."""

import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from faceshards.filesystem.outputs import OutputDirectory
from faceshards.grouping.groups import GROUP_KEY_DTYPE
from faceshards.media.decode_warnings import DecodeWarning, summarize_warnings
from faceshards.source import Source
from faceshards.store.extraction_log import FACE_DTYPE, read_entries
from faceshards.store.manifest import VIDEO_DTYPE, SkippedInput

FACE_SPAN_DTYPE = np.dtype([("file", "<i4"), ("offset", "<i8"), ("count", "<i4")])
VIDEO_METADATA_FIELDS = ("width", "height", "codec", "jpeg_quality", "face_size")


@dataclass
class ExtractionResults:
    """Per-source arrays and `source_indices` follow the order of the list of sources."""

    videos: np.ndarray  # VIDEO_DTYPE, per source, without the name offsets
    face_counts: np.ndarray  # per source
    content_hashes: np.ndarray  # GROUP_KEY_DTYPE: the hashes of each source's files
    skipped: list[SkippedInput]
    faces: np.ndarray  # FACE_DTYPE, ordered by source
    source_indices: np.ndarray  # per face
    files: list[Path]
    file_indices: np.ndarray  # per source: the index in `files` of the file with its JPEGs
    jpeg_offsets: np.ndarray  # per face: the byte offset of its JPEG in that file
    notes: list[str]

    def read_jpeg(self, face_index: int) -> bytes:
        with self.files[self.file_indices[self.source_indices[face_index]]].open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.faces["size"][face_index], self.jpeg_offsets[face_index])


def load_extraction_results(
    directory: OutputDirectory, sources: Sequence[Source], source_fingerprints: np.ndarray
) -> ExtractionResults:
    order = np.argsort(source_fingerprints)
    sorted_fingerprints = source_fingerprints[order]
    is_loaded = np.zeros(len(sources), bool)
    videos, spans = np.zeros(len(sources), VIDEO_DTYPE), np.zeros(len(sources), FACE_SPAN_DTYPE)
    metadata = videos[list(VIDEO_METADATA_FIELDS)]
    files: dict[Path, int] = {}
    keys, key_source_indices, skipped = array("Q"), array("i"), []
    names_by_warning: dict[DecodeWarning, list[str]] = defaultdict(list)
    for path, entry in read_entries(directory):
        index = int(order[sorted_fingerprints.searchsorted(np.uint64(entry.stamp)) % len(order)])
        if source_fingerprints[index] != entry.stamp or is_loaded[index]:
            continue
        is_loaded[index] = True
        spans[index] = files.setdefault(path, len(files)), entry.offset, entry.count
        metadata[index] = tuple(getattr(entry, field) for field in VIDEO_METADATA_FIELDS)
        keys.extend(entry.contents)
        key_source_indices.extend([index] * len(entry.contents))
        name, label = sources[index].name, sources[index].label
        for warning in entry.notices:
            names_by_warning[warning].append(name)
        for member, reason in entry.problems:
            skipped.append(
                SkippedInput(path=f"{name}/{member}" if member else name, reason=reason, label=label, broken=not member)
            )

    content_hashes = np.empty(len(keys), GROUP_KEY_DTYPE)
    content_hashes["key"], content_hashes["owner"] = keys, key_source_indices
    faces, jpeg_offsets = _read_faces(list(files), spans)
    source_indices = np.repeat(np.arange(len(sources), dtype=np.int32), spans["count"])
    content_hashes = content_hashes[np.argsort(content_hashes["owner"], kind="stable")]
    notes = summarize_warnings(names_by_warning)
    return ExtractionResults(
        videos,
        spans["count"],
        content_hashes,
        skipped,
        faces,
        source_indices,
        list(files),
        spans["file"],
        jpeg_offsets,
        notes,
    )


def _read_faces(files: list[Path], spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = spans["count"].cumsum()
    faces, offsets = np.empty(ends[-1], FACE_DTYPE), np.empty(ends[-1], np.int64)
    for file_index, path in enumerate(files):
        with path.open("rb", buffering=0) as file:
            for index in np.flatnonzero((spans["file"] == file_index) & (spans["count"] > 0)):
                _, offset, count = spans[index].tolist()
                file.seek(offset)
                rows = np.frombuffer(file.read(count * FACE_DTYPE.itemsize), FACE_DTYPE)
                span = slice(ends[index] - count, ends[index])
                faces[span] = rows
                offsets[span] = offset + rows.nbytes + rows["size"].cumsum() - rows["size"]
    return faces, offsets
