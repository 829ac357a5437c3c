"""Selection of the JPEG reader for training, from the settings and the hardware profile. All ranks use the same."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.loading.jpegs import JpegSource
from supcon_mpl.data.loading.opencv_reader import OpenCvReader
from supcon_mpl.data.selection.samples import FULL_WINDOW, Samples, Window
from supcon_mpl.data.transforms.augment import compute_decoded_size

CHECK_FACE_COUNT = 32
MAX_DECODE_THREADS = 16
MAX_MEAN_PIXEL_ERROR = 2.0
"""In gray levels, for the worst face. Two correct JPEG decoders differ by less than 1."""

DecodeFunction = Callable[[np.ndarray, Window], Tensor]
"""Decodes rows of JPEGs of equal dimensions, cropped to the window, to uint8 [faces, 3, decoded_size, decoded_size].

The result is on the decoding device.
"""


class JpegReader(Protocol):
    name: str

    def create_decoder(self) -> DecodeFunction:
        """Create a decoder that one batch iterator uses for its lifetime."""


class ReaderContext(Protocol):
    device: torch.device
    core_count: int
    decoder: str
    """The decoding device that the hardware profile prefers."""

    def any_rank(self, flag: bool) -> bool: ...


def choose_reader(settings: DataConfig, image_size: int, context: ReaderContext, check_samples: Samples) -> JpegReader:
    """Return the reader for a model input of `image_size`. Every rank must call this.

    GPU decoding is validated against CPU decoding on the first few `check_samples`.
    """
    decoded_size, thread_count = compute_decoded_size(image_size), min(context.core_count, MAX_DECODE_THREADS)
    if settings.reader == "opencv":
        return OpenCvReader(decoded_size, thread_count)
    dali_reader_class = _import_dali()
    if context.any_rank(dali_reader_class is None) or dali_reader_class is None:
        if settings.reader == "dali":
            raise UserError(
                "data.reader=dali, but DALI is not installed; install the cu13 or cu12 extra, or set data.reader=auto"
            )
        return OpenCvReader(decoded_size, thread_count)

    cpu_reader = dali_reader_class(decoded_size, thread_count, torch.device("cpu"))
    decoder = context.decoder if settings.decoder == "auto" else settings.decoder
    if context.any_rank(decoder == "cpu"):
        return cpu_reader
    if context.device.type != "cuda":
        raise UserError(
            f"data.decoder={settings.decoder} selects GPU decoding, but the device is {context.device}; "
            "set data.decoder=cpu"
        )
    chunk = check_samples[:CHECK_FACE_COUNT].split_into_chunks()[0]
    return validate_or_fall_back(
        dali_reader_class(decoded_size, thread_count, context.device),
        cpu_reader,
        JpegSource(chunk.shards).read_rows(chunk.rows),
        context,
    )


def _import_dali() -> Callable[[int, int, torch.device], JpegReader] | None:
    try:
        from supcon_mpl.data.loading.dali_reader import DaliReader
    except ModuleNotFoundError:
        return None
    return DaliReader


def validate_or_fall_back(
    candidate: JpegReader, reference: JpegReader, jpegs: np.ndarray, context: ReaderContext
) -> JpegReader:
    decode_error = find_decode_error(candidate, reference, jpegs)
    if decode_error:
        print_warning(f"{candidate.name}, failed its check ({decode_error}); every rank uses {reference.name}")
    return reference if context.any_rank(decode_error is not None) else candidate


def find_decode_error(candidate: JpegReader, reference: JpegReader, jpegs: np.ndarray) -> str | None:
    """Describe how `candidate` fails on `jpegs`, or return None if its pixels match those of `reference`."""
    expected = reference.create_decoder()(jpegs, FULL_WINDOW).float()
    try:
        pixel_error = float(
            (candidate.create_decoder()(jpegs, FULL_WINDOW).cpu() - expected).abs().mean((1, 2, 3)).max()
        )
    except Exception as error:  # any exception is the candidate's: the reference has just decoded the same JPEGs
        return describe_error(error)
    return None if pixel_error <= MAX_MEAN_PIXEL_ERROR else f"mean pixel error of {pixel_error:.1f} gray levels"
