"""Batched per-image augmentation: a resized crop, a flip, and RandAugment.

With `fixed_shapes`, no shape or branch depends on the data, as a CUDA graph requires. Without it, a color operation
runs only on the images that selected it. Both give the same pixels.
An image's geometric operations are composed into one resampling, which precedes its color operations.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.config.schema import Operation

OPERATIONS: tuple[str, ...] = get_args(Operation)
ROUNDS = 2
MAGNITUDE = 9 / 30
CROP_RANDOM_VALUE_COUNT = 5
RANDOM_VALUE_COUNT = CROP_RANDOM_VALUE_COUNT + 2 * ROUNDS
"""Random values per view: the crop's area, aspect ratio, x, y and flip, then each round's operation and sign."""

WEAK_RANDOM_VALUE_COUNT, WEAK_SHIFT = 3, 0.125
MIN_AREA_FRACTION = 0.5
SHEAR, SHIFT, ANGLE = 0.3 * MAGNITUDE, 150 / 331 * MAGNITUDE, math.radians(30) * MAGNITUDE
ENHANCEMENT = 0.9 * MAGNITUDE
POSTERIZE_STEP = 2 ** round(4 * MAGNITUDE)
SOLARIZE_THRESHOLD = 255 * (1 - MAGNITUDE)


def compute_decoded_size(size: int) -> int:
    """Return a size slightly above the model's input `size`, so that crops keep their detail."""
    return size * 5 // 4


def create_plain_view(faces: Tensor, size: int) -> Tensor:
    return F.interpolate(faces.to(torch.float32, memory_format=torch.channels_last), (size, size), mode="bilinear")


def create_weak_view(faces: Tensor, random_values: Tensor, size: int) -> Tensor:
    """Flip and shift, with reflection padding. `random_values` is uniform [images, WEAK_RANDOM_VALUE_COUNT]."""
    shift_x, shift_y, flip = random_values.T[..., None, None]
    centers = compute_pixel_centers(size, faces.device)
    x = torch.where(flip < 0.5, -centers, centers) + 2 * WEAK_SHIFT * (2 * shift_x - 1)
    y = centers[:, None] + 2 * WEAK_SHIFT * (2 * shift_y - 1)
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    return F.grid_sample(faces.float(), grid, padding_mode="reflection", align_corners=False)


def compute_pixel_centers(size: int, device: torch.device) -> Tensor:
    return (torch.arange(size, device=device) + 0.5) * 2 / size - 1


class Augmentation(ABC):
    draws: int
    """The number of uniform random values per view. They must be its only source of randomness."""

    @abstractmethod
    def view(self, faces: Tensor, draws: Tensor, size: int) -> Tensor:
        """Map uint8 [images, 3, height, width] and [images, draws] to float [images, 3, size, size] from 0 to 255."""

    def create_views(self, faces: Tensor, random_values: Tensor, size: int, fixed_shapes: bool) -> Tensor:
        return torch.stack([self.view(faces, view_values, size) for view_values in random_values.unbind(1)], 1)

    def restrict_random_values(self, random_values: np.ndarray) -> np.ndarray:
        """Adjust `random_values` before they are copied to the device. The default changes nothing."""
        return random_values


class RandAugment(Augmentation):
    draws = RANDOM_VALUE_COUNT

    def __init__(self, operations: Sequence[str] = ()) -> None:
        """Restrict the augmentation to `operations`. An empty sequence allows all."""
        self._bin_centers = (np.array([OPERATIONS.index(name) for name in operations]) + 0.5) / len(OPERATIONS)

    def view(self, faces: Tensor, draws: Tensor, size: int) -> Tensor:
        return create_augmented_views(faces, draws[:, None], size)[:, 0]

    def create_views(self, faces: Tensor, random_values: Tensor, size: int, fixed_shapes: bool) -> Tensor:
        return create_augmented_views(faces, random_values, size, fixed_shapes)

    def restrict_random_values(self, random_values: np.ndarray) -> np.ndarray:
        if len(self._bin_centers):
            bin_indices = (random_values[..., CROP_RANDOM_VALUE_COUNT::2] * np.float64(len(self._bin_centers))).astype(
                int
            )
            random_values[..., CROP_RANDOM_VALUE_COUNT::2] = self._bin_centers[bin_indices]
        return random_values


def create_augmented_views(faces: Tensor, random_values: Tensor, size: int, fixed_shapes: bool = True) -> Tensor:
    """Map uint8 [images, 3, height, width] to float [images, views, 3, size, size].

    `random_values` is uniform [images, views, RANDOM_VALUE_COUNT].
    """
    leading_shape = random_values.shape[:2]
    random_values = random_values.flatten(0, 1)
    rounds = [OperationChoice(*pair.T) for pair in random_values[:, CROP_RANDOM_VALUE_COUNT:].split(2, 1)]

    # Every step is affine, so three points determine the source position of every pixel of the view.
    _, x, y = torch.eye(3, device=faces.device).view(3, 1, 1, 3)
    for choice in reversed(rounds):
        x, y = _invert_warp(x, y, choice)
    is_inside = _compute_sampling_grid(x, y, size, 1).abs_().amax(2) <= 1
    grid = _compute_sampling_grid(*_invert_crop(x, y, random_values[:, :CROP_RANDOM_VALUE_COUNT]), size, 2).view(
        len(faces), -1, size, 2
    )
    sampled = F.grid_sample(faces.float(), grid, padding_mode="border", align_corners=False)
    views = sampled.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1).round_().mul_(is_inside[:, None])
    for choice in rounds:
        views = apply_color_operations(views, choice, fixed_shapes)
    return views.unflatten(0, leading_shape)


def _compute_sampling_grid(x: Tensor, y: Tensor, size: int, axis: int) -> Tensor:
    """Return each pixel's source position. `x` and `y`, [images, 1, 3], are those of (0, 0), (1, 0) and (0, 1).

    The result is [images, row, 2, column] for `axis` 1, and [images, row, column, 2] for `axis` 2.
    """
    centers = compute_pixel_centers(size, x.device)
    starts = torch.stack(
        [coordinates[..., 0] + (coordinates[..., 1] - coordinates[..., 0]) * centers for coordinates in (x, y)], axis
    )
    slopes = torch.stack([(coordinates[..., 2] - coordinates[..., 0]).expand(-1, size) for coordinates in (x, y)], axis)
    return torch.addcmul(starts[:, None], slopes[:, None], centers.view(-1, 1, 1))


class OperationChoice:
    """One round's operation for each image. Its masks and signs have the shape [images, 1, 1]."""

    def __init__(self, operation: Tensor, sign: Tensor) -> None:
        self._random_values = operation, sign
        operation_indices = torch.arange(len(OPERATIONS), device=operation.device).view(-1, 1, 1, 1)
        self._is_selected = (operation * len(OPERATIONS)).long().view(-1, 1, 1) == operation_indices
        self._signs = self._is_selected * torch.where(sign < 0.5, -1.0, 1.0).view(-1, 1, 1)

    def __getitem__(self, images: Tensor) -> "OperationChoice":
        operation, sign = self._random_values
        return OperationChoice(operation[images], sign[images])

    def get_mask(self, name: str) -> Tensor:
        return self._is_selected[OPERATIONS.index(name)]

    def get_sign(self, name: str) -> Tensor:
        """Return 1 or -1 for the images that selected the operation `name`, and 0 for the others."""
        return self._signs[OPERATIONS.index(name)]


def _invert_warp(x: Tensor, y: Tensor, choice: OperationChoice) -> tuple[Tensor, Tensor]:
    angle = ANGLE * choice.get_sign("rotate")
    cos, sin = angle.cos(), angle.sin()
    shift_x, shift_y = 2 * SHIFT * choice.get_sign("translate_x"), 2 * SHIFT * choice.get_sign("translate_y")
    return (
        (cos * x + shift_x) + (SHEAR * choice.get_sign("shear_x") - sin) * y,
        (cos * y + shift_y) + (SHEAR * choice.get_sign("shear_y") + sin) * x,
    )


def _invert_crop(x: Tensor, y: Tensor, random_values: Tensor) -> tuple[Tensor, Tensor]:
    area, aspect, left, top, flip = random_values.T[..., None, None]
    area = MIN_AREA_FRACTION + (1 - MIN_AREA_FRACTION) * area
    ratio = torch.exp((2 * aspect - 1) * math.log(4 / 3)).clamp(area, 1 / area)  # so that the crop fits
    width, height = (area * ratio).sqrt(), (area / ratio).sqrt()
    return (
        torch.addcmul((2 * left - 1) * (1 - width), torch.where(flip < 0.5, -width, width), x),
        torch.addcmul((2 * top - 1) * (1 - height), height, y),
    )


def apply_color_operations(images: Tensor, choice: OperationChoice, fixed_shapes: bool = True) -> Tensor:
    """Apply each image's color operation, if any, to integer-valued pixels. `images` may be overwritten."""
    for names, apply_operation in COLOR_OPERATIONS.items():
        if fixed_shapes:
            images = apply_operation(images, choice)
            continue
        (rows,) = torch.stack([choice.get_mask(name).flatten() for name in names]).any(0).nonzero(as_tuple=True)
        if len(rows):
            images.index_copy_(0, rows, apply_operation(images.index_select(0, rows), choice[rows]))
    return images


def _quantize_pixels(images: Tensor) -> Tensor:
    return images.clamp_(0, 255).round_()


def _to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _adjust_saturation(images: Tensor, choice: OperationChoice) -> Tensor:
    return _quantize_pixels(images.lerp(_to_grayscale(images), -ENHANCEMENT * choice.get_sign("color")[..., None]))


def _adjust_sharpness(images: Tensor, choice: OperationChoice) -> Tensor:
    """Extrapolate from a 3x3 blur with a center weight of 5/13, as PIL does. The border is unchanged."""
    rows = images[..., :-2, :] + images[..., 1:-1, :] + images[..., 2:, :]
    box = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    strength, result = ENHANCEMENT * choice.get_sign("sharpness")[..., None], images.clone()
    result[..., 1:-1, 1:-1].addcmul_(box.sub_(images[..., 1:-1, 1:-1], alpha=9), strength / -13)
    return _quantize_pixels(result)


def _apply_tone_curves(images: Tensor, choice: OperationChoice) -> Tensor:
    levels = images.flatten(2).long()
    curves = _compute_tone_curves(levels, _to_grayscale(images).mean((2, 3))[..., None], choice)
    return _quantize_pixels(curves).gather(2, levels).view(images.shape)


COLOR_OPERATIONS: dict[tuple[str, ...], Callable[[Tensor, OperationChoice], Tensor]] = {
    ("brightness", "contrast", "posterize", "solarize", "autocontrast", "equalize"): _apply_tone_curves,
    ("color",): _adjust_saturation,
    ("sharpness",): _adjust_sharpness,
}
"""Each function is the identity on images that selected none of its operations."""


def _compute_histograms(levels: Tensor) -> Tensor:
    counts = torch.zeros(*levels.shape[:2], 256, device=levels.device)
    ones = counts.new_ones(()).expand_as(levels)
    if not levels.is_cuda:
        return counts.scatter_add_(2, levels, ones)
    # The counts do not depend on the summation order, and CUDA's deterministic scatter would sort every pixel.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    counts.scatter_add_(2, levels, ones)
    torch.set_deterministic_debug_mode(mode)
    return counts


def _compute_tone_curves(levels: Tensor, mean_gray: Tensor, choice: OperationChoice) -> Tensor:
    """Return lookup tables, [images, 3, 256], for the operations that remap the levels of each channel."""
    level = torch.arange(256.0, device=levels.device)
    counts = _compute_histograms(levels)
    min_level = torch.where(counts > 0, level, 255).amin(2, keepdim=True)
    max_level = torch.where(counts > 0, level, 0).amax(2, keepdim=True)
    cumulative_counts = counts.int().cumsum(2) - counts
    step = (cumulative_counts.gather(2, max_level.long()) / 255).floor()

    curve = level * (1 + ENHANCEMENT * choice.get_sign("brightness"))
    curve = curve + ENHANCEMENT * choice.get_sign("contrast") * (level - mean_gray)
    for mask, operation_curve in (
        (choice.get_mask("posterize"), level - level % POSTERIZE_STEP),
        (choice.get_mask("solarize") & (level >= SOLARIZE_THRESHOLD), 255 - level),
        (
            choice.get_mask("autocontrast") & (max_level > min_level),
            (level - min_level) * 255 / (max_level - min_level),
        ),
        (choice.get_mask("equalize") & (step > 0), ((cumulative_counts + (step / 2).floor()) / step).floor()),
    ):
        curve = torch.where(mask, operation_curve, curve)
    return curve
