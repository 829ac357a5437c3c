"""JPEG decoding with OpenCV. All scoring uses this decoder, so a face has the same score on every code path."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.data.loading.threads import create_background_executor
from supcon_mpl.data.selection.samples import FULL_WINDOW, Window
from supcon_mpl.data.transforms.degrade import Degradation, to_uint8


def crop_and_resize(faces: Tensor, window: Window, decoded_size: int) -> Tensor:
    """Crop uint8 [faces, 3, height, width] on the CPU to `window`, and resize it to `decoded_size`."""
    left, top, right, bottom = np.rint(np.multiply(window, faces.shape[-1])).astype(int)
    return F.interpolate(
        faces[..., top:bottom, left:right], (decoded_size, decoded_size), mode="bilinear", antialias=True
    )


def _stack_images(images: Any) -> Tensor:
    return torch.from_numpy(np.array(list(images))).permute(0, 3, 1, 2)


def decode_jpegs(jpegs: Sequence[bytes], decoded_size: int) -> Tensor:
    """Decode JPEGs of equal dimensions to uint8 [faces, 3, decoded_size, decoded_size]."""
    images = (cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB) for jpeg in jpegs)
    return crop_and_resize(_stack_images(images), FULL_WINDOW, decoded_size).contiguous()


class OpenCvReader:
    name = "OpenCV, decoding on the CPU"

    def __init__(self, decoded_size: int, thread_count: int, degradation: Degradation | None = None) -> None:
        self._decoded_size, self._degradation, self._thread_count = decoded_size, degradation, thread_count
        self._executor = create_background_executor(thread_count)

    def create_decoder(self) -> "OpenCvReader":
        return self

    def __call__(self, jpegs: np.ndarray, window: Window) -> Tensor:
        chunks = np.array_split(jpegs, min(self._thread_count, len(jpegs)))
        return torch.cat(list(self._executor.map(self._decode_chunk, chunks, repeat(window))))

    def _decode_chunk(self, jpegs: np.ndarray, window: Window) -> Tensor:
        faces = _stack_images(map(cv2.imdecode, jpegs, repeat(cv2.IMREAD_COLOR_RGB)))
        if self._degradation:
            faces = to_uint8(self._degradation(faces.float()))
        return crop_and_resize(faces, window, self._decoded_size)
