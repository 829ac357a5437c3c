"""Grouping of the images in a flat directory into videos: filenames give candidates, and pixels confirm them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
from statistics import median
from typing import NamedTuple

import numpy as np

from faceshards.errors import UnreadableInputError
from faceshards.faces.align import resize_image
from faceshards.layouts.tree import ScannedDirectory, get_stem
from faceshards.media.images import MAX_IMAGE_BYTES, decode_image
from faceshards.media.video import select_evenly_spaced
from faceshards.source import ImageRef

NUMBER = re.compile(r"(\d+)")
FRAME_NUMBER_PREFIX = re.compile(r"[\W_]*(frame|img|(?<![a-z])f)?[\W_]*$", re.IGNORECASE)
FACE_INDEX = re.compile(r"[\W_]*(?:face)?[\W_]*(\d)", re.IGNORECASE)
# Candidate indices of the frame number among the numbers in a filename, most likely first.
FRAME_FIELD_INDICES = (-1, -2, -3, 0, 1, -4, -5, -6)
MIN_FRAME_CORRELATION = 0.65  # between thumbnails
MAX_DISTANCE_RATIO = 0.7  # 1 - correlation within a sequence, divided by that between sequences
SEQUENCE_SAMPLE_COUNT, FRAME_SAMPLE_COUNT = 7, 4


class ImageSequence(NamedTuple):
    """Images in one directory that may be the frames of one video."""

    directory: ScannedDirectory
    name: str  # the common part of the filenames; empty for an entire directory
    files: list[str]
    frame_numbers: list[int] | None = None  # None means the last number in each filename
    video: str = ""  # `name` without the face index; common to the sequences of all faces in one video

    def list_frames(self) -> tuple[ImageRef, ...]:
        if self.frame_numbers is None or len(set(self.frame_numbers)) < len(self.files):
            return self.directory.create_frames_source(self.files, 0).images
        numbered = sorted(zip(self.frame_numbers, self.files, strict=True))
        return tuple(ImageRef(f"{self.directory.path}/{file}", number) for number, file in numbered)


def split_by_name(directory: ScannedDirectory, files: list[str], compare_images: bool) -> list[ImageSequence]:
    """Group `files` into sequences by name.

    With `compare_images`, return the first candidate grouping that thumbnail correlation confirms. Otherwise, or if
    none is confirmed, group by the text before the last number.
    """
    default_grouping = _group_by_name(directory, files, -1, use_prefix=True, use_suffix=False)
    if compare_images:
        for sequences in _iterate_candidate_groupings(directory, files):
            within_correlation, between_correlation = _measure_correlations(
                [sequence for sequence in sequences if len(sequence.files) > 1]
            )
            if within_correlation >= MIN_FRAME_CORRELATION and 1 - within_correlation <= MAX_DISTANCE_RATIO * (
                1 - between_correlation
            ):
                return sequences
    return default_grouping


def are_video_frames(sequences: Sequence[ImageSequence]) -> bool:
    """Return whether consecutive images are correlated, estimated from a sample of `sequences`."""
    return (
        _measure_correlations([sequence for sequence in sequences if len(sequence.files) > 1])[0]
        >= MIN_FRAME_CORRELATION
    )


def is_one_scene(sequence: ImageSequence) -> bool:
    """Return whether evenly spaced images of `sequence` all correlate with the first."""
    images = sequence.list_frames()
    thumbnails = _load_thumbnails([images[index] for index in select_evenly_spaced(len(images), SEQUENCE_SAMPLE_COUNT)])
    return len(thumbnails) > 1 and all(thumbnails[0] @ other >= MIN_FRAME_CORRELATION for other in thumbnails[1:])


def _iterate_candidate_groupings(directory: ScannedDirectory, files: list[str]) -> Iterator[list[ImageSequence]]:
    """Yield a grouping for each possible position of the frame number and the video name.

    The video name may precede the frame number, follow it, or both. The remaining text may vary between frames.
    """
    max_number_count = max(len(NUMBER.findall(get_stem(file))) for file in files)
    for (use_prefix, use_suffix), field_index in product(
        [(True, True), (True, False), (False, True)], FRAME_FIELD_INDICES
    ):
        if -max_number_count <= field_index < max_number_count and (
            sequences := _group_by_name(directory, files, field_index, use_prefix, use_suffix)
        ):
            yield sequences


def _group_by_name(
    directory: ScannedDirectory, files: list[str], field_index: int, use_prefix: bool, use_suffix: bool
) -> list[ImageSequence]:
    """Group `files` by the text around the number at `field_index`.

    Return [] unless this yields several sequences that average at least two images.
    """
    frames_by_name: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for file in files:
        parts = NUMBER.split(get_stem(file))
        index = 2 * field_index + 1 if field_index >= 0 else len(parts) + 2 * field_index
        if not 0 < index < len(parts):
            frames_by_name[file, ""].append((0, file))
            continue
        prefix = FRAME_NUMBER_PREFIX.sub("", "".join(parts[:index]), count=1) if use_prefix else ""
        suffix = "".join(parts[index + 1 :]) if use_suffix else ""
        key = _get_sequence_and_video_names(prefix, suffix) if prefix or suffix else (file, "")
        frames_by_name[key].append((int(parts[index][-9:]), file))
    names = {name for name, _ in frames_by_name}
    if not 1 < len(frames_by_name) <= len(files) / 2 or names <= {"0", "1"}:  # 0 and 1 are face indices
        return []
    return [
        ImageSequence(directory, name, [file for _, file in frames], [number for number, _ in frames], video)
        for (name, video), frames in frames_by_name.items()
    ]


def _get_sequence_and_video_names(prefix: str, suffix: str) -> tuple[str, str]:
    """Return the sequence name and the video name, which omits a face index in `suffix`."""
    if prefix and (face_index := FACE_INDEX.fullmatch(suffix)):
        return prefix if face_index[1] == "0" else prefix + suffix, prefix
    name = (prefix + suffix).strip("_-. ") or prefix + suffix
    return name, name


def _measure_correlations(sequences: Sequence[ImageSequence]) -> tuple[float, float]:
    """Return the median thumbnail correlation between consecutive images, and between different sequences."""
    neighbor_correlations, first_thumbnails = [], []
    for sequence in (sequences[index] for index in select_evenly_spaced(len(sequences), SEQUENCE_SAMPLE_COUNT)):
        if not sequence.name and len({NUMBER.sub("", get_stem(file)) for file in sequence.files}) > 1:
            neighbor_correlations += [0.0] * (FRAME_SAMPLE_COUNT - 1)  # frame filenames differ only in their numbers
            continue
        middle = max(0, (len(sequence.files) - FRAME_SAMPLE_COUNT) // 2)
        thumbnails = _load_thumbnails(sequence.list_frames()[middle : middle + FRAME_SAMPLE_COUNT])
        neighbor_correlations += [a @ b for a, b in pairwise(thumbnails)]
        first_thumbnails += thumbnails[:1]
    return median(neighbor_correlations or [0.0]), median([a @ b for a, b in pairwise(first_thumbnails)] or [0.0])


def _load_thumbnails(images: Sequence[ImageRef]) -> list[np.ndarray]:
    thumbnails = []
    for image in images:
        with suppress(UnreadableInputError, OSError):
            thumbnail = resize_image(decode_image(image.read_bytes(MAX_IMAGE_BYTES)).pixels, 16, 16).astype(float)
            thumbnail = (thumbnail - thumbnail.mean(axis=(0, 1))).ravel()
            thumbnails.append(thumbnail / (np.linalg.norm(thumbnail) + 1e-6))
    return thumbnails
