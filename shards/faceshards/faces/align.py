"""Alignment of a detected face to an upright square crop."""

from typing import NamedTuple

import cv2
import numpy as np

from faceshards.faces.framing import fit_upright_template
from faceshards.store.manifest import LANDMARK_ALIGNMENT, CropSpec


class Face(NamedTuple):
    box: np.ndarray  # left, top, right, bottom
    landmarks: np.ndarray  # 5 x (x, y)
    confidence: float

    @property
    def center(self) -> np.ndarray:
        return (self.box[:2] + self.box[2:]) / 2

    @property
    def extent(self) -> float:
        return float((self.box[2:] - self.box[:2]).max())


def align_face(pixels: np.ndarray, face: Face, crop: CropSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned crop of `face`, and its landmarks in crop coordinates."""
    anchor, eye_vector = fit_upright_template(face.landmarks)
    center, extent = face.center, face.extent * crop.margin
    if crop.alignment == LANDMARK_ALIGNMENT and crop.framing:
        anchor = anchor + eye_vector * complex(0.5 - crop.framing.x, 0.5 - crop.framing.y) / crop.framing.scale
        center, extent = np.array([anchor.real, anchor.imag]), float(abs(eye_vector)) / crop.framing.scale
    square, matrix = extract_square(pixels, center, extent, crop.size, float(np.angle(eye_vector)), cv2.INTER_CUBIC)
    return square, face.landmarks @ matrix[:, :2].T + matrix[:, 2]


def extract_square(
    pixels: np.ndarray,
    center: np.ndarray,
    extent: float,
    size: int,
    angle: float = 0.0,
    interpolation: int = cv2.INTER_LINEAR,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a rotated square of `extent` frame pixels at `size`, and the affine matrix from frame to square."""
    # A warp does not antialias, so a large face is warped at a multiple of `size` and then area-downscaled.
    factor = max(1, int(extent / size + 0.75))
    if factor > 2:  # downscaling hides the kernel's effect, and the cubic kernel is slow
        interpolation = cv2.INTER_LINEAR
    matrix = compute_crop_matrix(center, extent, size * factor, angle)
    square = cv2.warpAffine(pixels, matrix, (size * factor,) * 2, None, interpolation, cv2.BORDER_REPLICATE)
    matrix[:, 2] -= (factor - 1) / 2
    return resize_image(square, size, size), matrix / factor


def compute_crop_matrix(center: np.ndarray, extent: float, size: int, angle: float) -> np.ndarray:
    matrix: np.ndarray = cv2.getRotationMatrix2D((0, 0), np.degrees(angle), size / extent)
    matrix[:, 2] = (size - 1) / 2 - matrix[:, :2] @ center
    return matrix


def crop_center(pixels: np.ndarray, size: int) -> np.ndarray:
    """Return the central square resized to `size`, for inputs that are already face crops."""
    height, width = pixels.shape[:2]
    extent = min(height, width)
    top, left = (height - extent) // 2, (width - extent) // 2
    return resize_image(pixels[top : top + extent, left : left + extent], size, size)


def map_center_crop_to_image(points: np.ndarray, size: int, width: int, height: int) -> np.ndarray:
    """Map `points` from the output of `crop_center` to the coordinates of the `width` x `height` image."""
    extent = min(height, width)
    return (points + 0.5) * extent / size - 0.5 + [(width - extent) // 2, (height - extent) // 2]


def resize_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    is_downscaling = width < pixels.shape[1]
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_CUBIC)
