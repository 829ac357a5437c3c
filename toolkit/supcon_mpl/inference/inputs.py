"""Conversion of paths, bytes, files and arrays to the predictor's inputs: images, videos and shard sets."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
from PIL import Image

from faceshards.errors import UnreadableInputError, UserError, get_skip_reason
from faceshards.layouts.tree import SourceTree
from faceshards.media.images import MAX_IMAGE_BYTES, Frame, convert_to_frame, decode_image
from faceshards.media.kinds import is_static_image, is_video
from faceshards.media.video import can_open_video
from faceshards.options import DEFAULT_SHARD_OPTIONS
from faceshards.shardset import ShardSet
from faceshards.source import ImageRef, escape_filename
from faceshards.store.manifest import MANIFEST_FILENAME, SKIPPED_FILENAME
from supcon_mpl.inference.prediction import Prediction


@dataclass(frozen=True)
class ImageInput:
    name: str
    read: Callable[[], Frame]


@dataclass(frozen=True)
class VideoInput:
    name: str
    path: Path


PredictionInput = ImageInput | VideoInput | ShardSet | Prediction
"""A `Prediction` represents an input that has already failed."""


def iterate_inputs(arguments: Iterable[Any]) -> Iterator[PredictionInput]:
    """Yield the inputs in `arguments` lazily, flattening nested iterables.

    An input without a path is named by its 1-based position, and is valid only until the iterator advances.
    """
    input_numbers = count(1)

    def expand_item(item: Any) -> Iterator[PredictionInput]:
        if isinstance(item, str | os.PathLike):
            next(input_numbers)
            yield from _expand_path(Path(item))
        elif isinstance(item, ShardSet | ImageInput | VideoInput):
            yield item
        elif isinstance(item, bytes | bytearray | memoryview):
            yield from open_bytes(f"<input {next(input_numbers)}>", bytes(item))
        elif isinstance(item, Image.Image):
            yield ImageInput(f"<input {next(input_numbers)}>", partial(convert_to_frame, item))
        elif hasattr(item, "read") and isinstance(data := item.read(), bytes):
            yield from expand_item(data)
        elif hasattr(item, "__array__") and _is_numeric(array := _to_array(item)):
            for image in array if array.ndim == 4 else [array]:
                yield from expand_item(_to_image(image))
        elif isinstance(item, Iterable) and not isinstance(item, Mapping) and not hasattr(item, "read"):
            for element in item:
                yield from expand_item(element)
        else:
            raise UserError(
                f"cannot score a {type(item).__name__}; pass paths, bytes, files opened with 'rb', PIL images, "
                "RGB arrays, or lists of them"
            )

    return expand_item(arguments)


def open_file(path: Path) -> ImageInput | VideoInput:
    name = escape_filename(str(path))
    return VideoInput(name, path) if is_video(path) else ImageInput(name, partial(_read_image, path))


def open_bytes(name: str, data: bytes) -> Iterator[ImageInput | VideoInput | Prediction]:
    """Yield one input. A video is read several times, so it stays in a temporary file until the iterator advances."""
    if not data or is_static_image(data):
        yield ImageInput(name, partial(decode_image, data))
        return
    with NamedTemporaryFile(prefix="supcon-mpl-") as file:
        file.write(data)
        file.flush()
        if can_open_video(file.name, min_frame_count=1):
            yield VideoInput(name, Path(file.name))
        else:
            yield Prediction.from_error(name, "not an image or a video in a known format, or too damaged to open")


def check_regular_file(path: Path) -> None:
    if path.exists() and not path.is_file():  # a pipe would block forever
        raise UnreadableInputError("not a regular file")


def _read_image(path: Path) -> Frame:
    check_regular_file(path)
    return decode_image(ImageRef(str(path)).read_bytes(MAX_IMAGE_BYTES))


def _expand_path(path: Path) -> Iterator[PredictionInput]:
    if not os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises on a long name
        yield open_file(path)
        return
    try:
        is_shard_set = (path / MANIFEST_FILENAME).is_file() and (path / SKIPPED_FILENAME).is_file()
    except OSError as error:
        yield Prediction.from_error(escape_filename(str(path)), get_skip_reason(error))
        return
    yield from [ShardSet(path)] if is_shard_set else _scan_directory(path)


def _scan_directory(path: Path) -> Iterator[PredictionInput]:
    tree = SourceTree(path, DEFAULT_SHARD_OPTIONS)
    files = [
        directory.path / name for directory in tree.directories for name in sorted(directory.videos + directory.images)
    ]
    yield from map(open_file, files)
    yield from (Prediction.from_error(escape_filename(str(path / skip.path)), skip.reason) for skip in tree.skipped)
    if not files and not tree.skipped:
        yield Prediction.from_error(escape_filename(str(path)), "the directory contains no image or video")


def _to_array(item: Any) -> np.ndarray:
    return np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)


def _is_numeric(array: np.ndarray) -> bool:
    """Return False for an array of strings or objects, such as paths, which is iterated like a list."""
    return array.dtype.kind not in "OSU"


def _to_image(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise UserError(f"an array of shape {array.shape} is not an image; pass height x width x RGB, channels last")
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255.0).round().astype(np.uint8)
    if array.dtype != np.uint8:  # guessing another range would give plausible but wrong scores
        raise UserError(f"cannot infer the range of {array.dtype} pixels; pass uint8, or floats from 0 to 1")
    return Image.fromarray(array)
