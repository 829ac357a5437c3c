"""An augmentation that preserves forgery artifacts: a small affine transform, a flip, and color jitter."""

import torch
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.data.transforms.augment import Augmentation, compute_pixel_centers

ZOOM_IN, ZOOM_OUT, ANGLE, SHIFT = 0.15, 0.075, 0.09, 0.15
GAIN, TINT = 0.2, 0.05


class MildAugmentation(Augmentation):
    draws = 10

    def view(self, faces: Tensor, draws: Tensor, size: int) -> Tensor:
        signed_values = (2 * draws - 1)[..., None, None]
        zoom, angle, shift_x, shift_y, flip = signed_values[:, :5].unbind(1)
        contrast, brightness, tint = signed_values[:, 5:].split([1, 1, 3], 1)
        scale = 1 + (ZOOM_OUT - ZOOM_IN) / 2 + (ZOOM_OUT + ZOOM_IN) / 2 * zoom
        cos, sin = scale * (ANGLE * angle).cos(), scale * (ANGLE * angle).sin()
        centers = compute_pixel_centers(size, faces.device)
        x, y = torch.where(flip < 0, -centers, centers), centers[:, None]
        grid = torch.stack([cos * x - sin * y + SHIFT * shift_x, sin * x + cos * y + SHIFT * shift_y], -1)
        images = F.grid_sample(faces.float(), grid, padding_mode="border", align_corners=False)
        images += GAIN * contrast * (images - images.mean((1, 2, 3), keepdim=True))
        return images.mul_(1 + GAIN * brightness + TINT * tint).clamp_(0, 255)
