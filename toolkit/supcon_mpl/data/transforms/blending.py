"""Batched forgeries that blend a face onto itself or onto another face.

After Li et al. (2020) and Shiohara and Yamasaki (2022). No shape or branch depends on the data.
Points are (x, y), from -1 to 1 across the crop.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from faceshards.faces.framing import UPRIGHT_TEMPLATE
from faceshards.plugins import resolve_class
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.transforms.augment import compute_pixel_centers
from supcon_mpl.data.transforms.degrade import apply_gaussian_blur

DEFAULT_SCALE, DEFAULT_Y_OFFSET = 0.52, 0.13
"""The placement of `UPRIGHT_TEMPLATE` in an aligned crop, for faces whose landmarks are unknown."""
OUTLINE_HALF_WIDTH, OUTLINE_TOP, OUTLINE_BOTTOM = 1.0, 1.05, 1.2
"""The outline, from the brows to the chin, in interocular distances."""
WAVE_COUNT = 4


class BlendRandomValues(NamedTuple):
    """Uniform random values, each [images, 1, 1, 1]."""

    radius: Tensor
    region: Tensor
    feather: Tensor
    strength: Tensor
    poisson: Tensor
    blur: Tensor
    zoom: Tensor
    shift_x: Tensor
    shift_y: Tensor
    gain: Tensor
    contrast: Tensor


RANDOM_VALUE_COUNT = len(BlendRandomValues._fields) + 3 + 2 * WAVE_COUNT
"""Per forgery: `BlendRandomValues`, a tint per channel, and the amplitude and phase of each wave in the outline."""


def normalize_landmarks(landmarks: np.ndarray, image_size: int | np.ndarray) -> np.ndarray:
    """Map pixel coordinates in a crop of `image_size` to [-1, 1]. Unknown or degenerate landmarks become NaN."""
    normalized = ((2 * landmarks + 1) / image_size - 1).astype(np.float32)
    is_valid = np.ptp(normalized, 1).min(1) > 0.05
    return np.where(is_valid[:, None, None], normalized, np.nan)


def fill_missing_landmarks(landmarks: np.ndarray) -> np.ndarray:
    default_landmarks = DEFAULT_SCALE * np.c_[UPRIGHT_TEMPLATE.real, UPRIGHT_TEMPLATE.imag] + [0, DEFAULT_Y_OFFSET]
    return np.where(np.isnan(landmarks), default_landmarks.astype(np.float32), landmarks)


def blend_faces(
    faces: Tensor, landmarks: Tensor, donors: Tensor, donor_landmarks: Tensor, random_values: Tensor
) -> Tensor:
    """Blend each of `donors` onto the corresponding one of `faces`, [images, 3, size, size] from 0 to 255."""
    scalar_values, tint, waves = random_values[..., None, None].split(
        [len(BlendRandomValues._fields), 3, 2 * WAVE_COUNT], 1
    )
    blend_values, target, image_size = BlendRandomValues(*scalar_values.split(1, 1)), faces.float(), faces.shape[-1]
    centers = compute_pixel_centers(image_size, faces.device)
    x, y = _FacePose.from_landmarks(landmarks).to_face_coordinates(centers, centers[:, None])
    mask = _create_mask(x, y, blend_values, waves)

    zoom = 1 + 0.1 * (blend_values.zoom - 0.5)
    jittered = zoom * x + 0.12 * (blend_values.shift_x - 0.5), zoom * y + 0.12 * (blend_values.shift_y - 0.5)
    grid = torch.stack(_FacePose.from_landmarks(donor_landmarks).to_image_coordinates(*jittered), -1)[:, 0]
    source = F.grid_sample(donors.float(), grid, "bicubic", padding_mode="border", align_corners=False)
    source = _match_colors(_blur_source(source, blend_values.blur), target, mask, blend_values, tint)

    difference = source - target
    difference = torch.where(blend_values.poisson < 0.25, _solve_poisson(difference, mask), difference)
    strength = (0.4 + blend_values.strength).clamp(max=1)
    return torch.addcmul(target, difference, mask * strength).clamp_(0, 255).round_().to(faces.dtype)


class Forgery(ABC):
    draws: int
    """The number of uniform random values per forgery. They must be its only source of randomness."""

    @abstractmethod
    def forge(self, faces: Tensor, landmarks: Tensor, donors: Tensor, donor_landmarks: Tensor, draws: Tensor) -> Tensor:
        """Return a fake of each of `faces`. Input and output are uint8 [images, 3, size, size]."""


class Blend(Forgery):
    draws = RANDOM_VALUE_COUNT

    def forge(self, faces: Tensor, landmarks: Tensor, donors: Tensor, donor_landmarks: Tensor, draws: Tensor) -> Tensor:
        return blend_faces(faces, landmarks, donors, donor_landmarks, draws)


def choose_forgery(data: DataConfig) -> Forgery:
    return resolve_class(data.forgery, Forgery, {"blend": Blend}, "data.forgery")()


class _FacePose(NamedTuple):
    """A face's center, and the vector from one eye to the other; each [images, 1, 1, 1]."""

    x: Tensor
    y: Tensor
    cos: Tensor
    sin: Tensor

    @classmethod
    def from_landmarks(cls, landmarks: Tensor) -> "_FacePose":
        """Fit the least-squares similarity transform from `UPRIGHT_TEMPLATE` to `landmarks`."""
        points = landmarks[..., None, None, None]
        weights = UPRIGHT_TEMPLATE.conj() / np.vdot(UPRIGHT_TEMPLATE, UPRIGHT_TEMPLATE).real
        real, imaginary = (  # Python scalars, because a CUDA graph cannot capture a copy from the host
            torch.stack([weight * points[:, index] for index, weight in enumerate(component.tolist())]).sum(0)
            for component in (weights.real, weights.imag)
        )
        cos, sin = real[:, 0] - imaginary[:, 1], imaginary[:, 0] + real[:, 1]
        center = (points.sum(1) - points[:, 2]) / 4
        # Under yaw, the nose moves away from the center of the visible face.
        return cls(center[:, 0] - 0.5 * (points[:, 2, 0] - center[:, 0]), center[:, 1], cos, sin)

    def to_face_coordinates(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        squared_scale = self.cos.square() + self.sin.square()
        x, y = (x - self.x) / squared_scale, (y - self.y) / squared_scale
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x

    def to_image_coordinates(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.x + self.cos * x - self.sin * y, self.y + self.sin * x + self.cos * y


def _create_mask(x: Tensor, y: Tensor, blend_values: BlendRandomValues, waves: Tensor) -> Tensor:
    """Return 1 inside a perturbed outline of the face or its lower part, and exactly 0 beyond the feathered edge."""
    is_lower_face = (blend_values.region < 0.2).float()
    x, y = x / (1 - 0.15 * is_lower_face), (y - 0.5 * is_lower_face) / (1 - 0.4 * is_lower_face)
    normalized_x = x / (OUTLINE_HALF_WIDTH - 0.15 * y.clamp(0, OUTLINE_BOTTOM))  # a face narrows to the chin
    normalized_y = torch.where(y < 0, y / OUTLINE_TOP, y / OUTLINE_BOTTOM)
    radius = (
        torch.hypot(normalized_x, normalized_y) + torch.hypot(normalized_x.square(), normalized_y.square()).sqrt()
    ) / 2
    amplitude, phase = waves.split(WAVE_COUNT, 1)
    order = torch.arange(2, 2 + WAVE_COUNT, device=x.device).view(-1, 1, 1)
    ripple = (0.1 * amplitude / order * torch.sin(order * torch.atan2(y, x) + 2 * math.pi * phase)).sum(1, keepdim=True)
    inside = ((0.78 + 0.24 * blend_values.radius + ripple - radius) / (0.05 + 0.3 * blend_values.feather) + 0.3).clamp(
        0, 1
    )
    return inside.square() * (3 - 2 * inside)


def _blur_source(source: Tensor, blur: Tensor) -> Tensor:
    """Imitate a generator's upscaled output. Never sharpen: the model would learn that sharp faces are fake."""
    return apply_gaussian_blur(source, source.shape[-1] * (0.002 + 0.012 * blur.flatten()))


def _match_colors(
    source: Tensor, target: Tensor, mask: Tensor, blend_values: BlendRandomValues, tint: Tensor
) -> Tensor:
    """Match each channel's mean and std within `mask` (Reinhard et al. 2001), with a small random error."""
    weights = mask / mask.sum((2, 3), keepdim=True).clamp(min=1)

    def compute_moments(images: Tensor) -> tuple[Tensor, Tensor]:
        mean = (images * weights).sum((2, 3), keepdim=True)
        return mean, ((images - mean).square() * weights).sum((2, 3), keepdim=True).sqrt() + 1

    (source_mean, source_std), (target_mean, target_std) = compute_moments(source), compute_moments(target)
    scale = (target_std / source_std).clamp(0.5, 2) * (1 + 0.3 * (blend_values.contrast - 0.5))
    return (source - source_mean) * scale + target_mean * (1 + 0.16 * (blend_values.gain - 0.5)) + 14 * (tint - 0.5)


def _solve_poisson(difference: Tensor, mask: Tensor) -> Tensor:
    """Solve for the image with the gradients of `difference` inside `mask` and none outside (Perez et al. 2003).

    The solver is a discrete sine transform.
    """
    image_size = difference.shape[-1]
    gradients = (
        F.pad(difference.diff(dim=3) * mask[..., 1:], (1, 1)),
        F.pad(difference.diff(dim=2) * mask[..., 1:, :], (0, 0, 1, 1)),
    )
    divergence = gradients[0].diff(dim=3) + gradients[1].diff(dim=2)
    frequencies = torch.arange(1, image_size + 1, device=difference.device)
    angles = frequencies * (math.pi / (image_size + 1))
    sines, eigenvalues = (
        torch.sin(frequencies[:, None] * angles) * math.sqrt(2 / (image_size + 1)),
        -4 * (angles / 2).sin().square(),
    )
    return sines @ (sines @ divergence @ sines / (eigenvalues[:, None] + eigenvalues)) @ sines
