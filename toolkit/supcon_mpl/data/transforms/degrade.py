"""Batched degradations that are typical of online distribution: blur, downscaling and JPEG compression.

Training applies them at random, and the robustness sweep applies them at fixed strengths.
"""

import io
import math
from collections.abc import Callable
from functools import cache, partial

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

Degradation = Callable[[Tensor], Tensor]
RANDOM_VALUE_COUNT = 4
REFERENCE_IMAGE_SIZE = 256
"""The sweep's blur sigmas are in pixels of a crop of this size."""
TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def apply_gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur each image with its entry of `sigmas`, a standard deviation in pixels."""
    positions = torch.arange(images.shape[-1], device=images.device)
    kernel = (
        (-0.5 * ((positions[:, None] - positions) / sigmas[:, None, None, None]).square()).clamp(min=-30).softmax(3)
    )
    return kernel @ images @ kernel.mT


@cache
def _get_jpeg_constants(device: torch.device) -> tuple[Tensor, ...]:
    """Return the standard quantization tables, the block DCT matrix, and the color transform and its inverse."""
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG", quality=50)  # at 50 the tables are unscaled
    luma, chroma = Image.open(buffer).quantization.values()  # type: ignore[attr-defined]
    dct = torch.cos(torch.arange(8)[:, None] * (torch.arange(8) + 0.5) * math.pi / 8) / 2
    dct[0] /= math.sqrt(2)
    color_matrix = torch.tensor(TO_YCBCR)
    constants = (
        torch.tensor([luma, chroma, chroma]).view(3, 1, 1, 64),
        torch.kron(dct, dct),
        color_matrix,
        color_matrix.inverse(),
    )
    return tuple(constant.to(device) for constant in constants)


def simulate_jpeg(images: Tensor, qualities: Tensor) -> Tensor:
    """Apply JPEG's quantization loss at each image's entry of `qualities`, without chroma subsampling."""
    tables, dct, color_matrix, inverse = _get_jpeg_constants(images.device)
    image_size = images.shape[-1]
    padded = F.pad(images - 128, (0, -image_size % 8, 0, -image_size % 8), mode="replicate")
    blocks = (
        (color_matrix @ padded.flatten(2)).unflatten(2, (padded.shape[2] // 8, 8, -1, 8)).transpose(3, 4).flatten(4)
    )
    scale = torch.where(qualities < 50, 50 / qualities, 2 - qualities / 50).view(-1, 1, 1, 1, 1)
    steps = (tables * scale + 0.5).floor().clamp(1, 255)
    lossy = ((blocks @ dct.T / steps).round() * steps @ dct).unflatten(4, (8, 8)).transpose(3, 4)
    return (inverse @ lossy.flatten(2)).view(padded.shape)[..., :image_size, :image_size] + 128


def apply_random_degradations(faces: Tensor, random_values: Tensor, probability: float) -> Tensor:
    """Apply blur and JPEG compression independently, each with `probability`. Input and output are uint8."""
    if not probability:
        return faces
    blur_value, sigma, jpeg_value, quality = random_values.T
    images = apply_gaussian_blur(
        faces.float(), torch.where(blur_value < probability, sigma, 0) * faces.shape[-1] / 128 + 0.01
    )
    return to_uint8(
        torch.where(jpeg_value.view(-1, 1, 1, 1) < probability, simulate_jpeg(images, 30 + 70 * quality), images)
    )


def to_uint8(images: Tensor) -> Tensor:
    return images.round().clamp(0, 255).to(torch.uint8)


def _blur_images(images: Tensor, sigma: float) -> Tensor:
    return apply_gaussian_blur(images, images.new_full((1,), sigma * images.shape[-1] / REFERENCE_IMAGE_SIZE))


def _compress_images(images: Tensor, quality: int) -> Tensor:
    return simulate_jpeg(images, images.new_full((1,), quality))


def _downscale_images(images: Tensor, factor: int) -> Tensor:
    return F.interpolate(F.avg_pool2d(images, factor), images.shape[2:], mode="bicubic")


DEGRADATIONS: dict[str, Degradation] = {
    **{f"jpeg {quality}": partial(_compress_images, quality=quality) for quality in (70, 40, 10)},
    **{f"blur {sigma}": partial(_blur_images, sigma=sigma) for sigma in (1, 2, 4)},
    **{f"downscale {factor}": partial(_downscale_images, factor=factor) for factor in (2, 4, 8)},
}
"""They take float images at the stored resolution."""
