"""Conversion of decoded frames to display form: square pixels, the display matrix applied, standard-range RGB."""

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from faceshards.media.hdr import HLG, PQ, apply_tone_mapping
from faceshards.media.images import check_image_size, convert_to_rgb

UNSPECIFIED_COLORSPACE = 2
HD_LONG_EDGE, SD_SHORT_EDGE = 1280, 576


class FrameRenderer:
    def __init__(self, pixel_aspect: float) -> None:
        self._pixel_aspect = pixel_aspect
        self._reformatter = VideoReformatter()
        self._rotation: int | None = None
        self._matrix = np.eye(2)

    def render_frame(self, frame: av.VideoFrame) -> np.ndarray:
        if frame.rotation != self._rotation:  # only on change: reading side data keeps its frame from being freed
            self._rotation, self._matrix = frame.rotation, _get_display_matrix(frame)
        return _apply_display_matrix(self._convert_to_rgb(frame), self._matrix)

    def _convert_to_rgb(self, frame: av.VideoFrame) -> np.ndarray:
        width = round(frame.width * self._pixel_aspect)
        check_image_size(width, frame.height)

        def reformat_frame(pixel_format: str) -> np.ndarray:
            colorspace = _infer_colorspace(frame)
            return self._reformatter.reformat(frame, width, None, pixel_format, colorspace, threads=1).to_ndarray()

        if frame.color_trc in (HLG, PQ):
            return apply_tone_mapping(reformat_frame("rgb48le"), frame.color_trc)
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            return convert_to_rgb(Image.fromarray(reformat_frame("rgba")))
        return reformat_frame("rgb24")


def _infer_colorspace(frame: av.VideoFrame) -> str | None:
    """Return the YUV matrix that players assume for an untagged frame, or None for FFmpeg's choice."""
    if frame.colorspace != UNSPECIFIED_COLORSPACE:
        return None
    if frame.color_trc in (HLG, PQ):
        return "BT2020"
    short_edge, long_edge = sorted((frame.width, frame.height))
    return "ITU709" if long_edge >= HD_LONG_EDGE or short_edge > SD_SHORT_EDGE else None


def _get_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the rotation and reflection that map stored (x, y) coordinates to display coordinates."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].T.astype(float)


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if matrix.all():  # not a multiple of 90 degrees
        return _warp_frame(pixels, matrix / np.linalg.norm(matrix, axis=0))
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[:, ::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _warp_frame(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    stored_size = np.array(pixels.shape[1::-1])
    display_size = np.ceil(abs(matrix) @ stored_size).astype(int)
    check_image_size(*display_size.tolist())
    shift = (display_size - 1 - matrix @ (stored_size - 1)) / 2
    return cv2.warpAffine(pixels, np.c_[matrix, shift], display_size.tolist(), flags=cv2.INTER_CUBIC)
