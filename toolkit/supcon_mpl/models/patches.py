"""A check that the image size is a multiple of the backbone's patch size."""

from torch import nn

from supcon_mpl.common.errors import UserError
from supcon_mpl.models.detector import ModelSpec

MIN_IMAGE_SIZE = 32


def check_patch_divisibility(model_spec: ModelSpec) -> None:
    """Raise if the patches leave a remainder. Call it only for new networks: existing ones must load and resume."""
    backbone, image_size, modules = (
        model_spec.backbone,
        model_spec.size,
        model_spec.build_uninitialized().encoder.modules(),
    )
    first_convolution = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    if (
        first_convolution is None
        or first_convolution.kernel_size != first_convolution.stride
        or first_convolution.padding != (0, 0)
    ):
        return
    patch_size = first_convolution.stride[0]
    if remainder := image_size % patch_size:
        nearest_sizes = [
            candidate
            for candidate in (image_size - remainder, image_size - remainder + patch_size)
            if candidate >= MIN_IMAGE_SIZE
        ]
        raise UserError(
            f"{backbone} splits images into patches of {patch_size} px, "
            f"and would ignore the last {remainder} rows and columns of {image_size}; "
            f"set {' or '.join(f'model.size={candidate}' for candidate in nearest_sizes)}"
        )
