import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms.v2 import functional as TF

from supcon_mpl.data.transforms import augment
from supcon_mpl.data.transforms.augment import (
    OPERATIONS,
    RANDOM_VALUE_COUNT,
    OperationChoice,
    apply_color_operations,
    create_augmented_views,
    create_plain_view,
)

PILLOW_OPERATIONS = {
    "identity": lambda image, factor: image,
    "brightness": lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    "color": lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    "contrast": lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    "sharpness": lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    "posterize": lambda image, factor: ImageOps.posterize(image, 7),
    "solarize": lambda image, factor: ImageOps.solarize(image, 178.5),
    "autocontrast": lambda image, factor: ImageOps.autocontrast(image),
    "equalize": lambda image, factor: ImageOps.equalize(image),
}


def get_random_value(name):
    return (OPERATIONS.index(name) + 0.5) / len(OPERATIONS)


def create_image(seed=0):
    coarse = torch.randint(40, 220, (1, 3, 12, 12), generator=torch.Generator().manual_seed(seed))
    return create_plain_view(coarse, 64).round().byte()


def create_full_crop_values(operation="identity", sign=1.0, flip=1.0):
    return torch.tensor(
        [[[1, 0.5, 0.5, 0.5, flip, get_random_value(operation), sign, get_random_value("identity"), 0]]]
    )


@pytest.mark.parametrize(("sign", "factor"), [(0.0, 0.73), (0.9, 1.27)])
@pytest.mark.parametrize("flat", [False, True])
def test_per_image_color_operations_match_pillow(sign, factor, flat):
    faces = torch.cat([create_image(seed) for seed in range(len(PILLOW_OPERATIONS))])
    if flat:
        faces.fill_(90)
    choice = OperationChoice(
        torch.tensor([get_random_value(name) for name in PILLOW_OPERATIONS]),
        torch.full((len(PILLOW_OPERATIONS),), sign),
    )
    for name, face, actual in zip(PILLOW_OPERATIONS, faces, apply_color_operations(faces.float(), choice), strict=True):
        expected = PILLOW_OPERATIONS[name](Image.fromarray(face.permute(1, 2, 0).numpy()), factor)
        assert np.abs(actual.permute(1, 2, 0).numpy() - np.asarray(expected)).max() <= 1, name


@pytest.mark.parametrize(
    ("name", "affine_arguments"),
    [
        ("identity", {}),
        ("rotate", {"angle": -9}),
        ("translate_x", {"translate": [-64 * augment.SHIFT, 0]}),
        ("translate_y", {"translate": [0, -64 * augment.SHIFT]}),
        ("shear_x", {"shear": [np.degrees(np.arctan(0.09)), 0]}),
        ("shear_y", {"shear": [0, np.degrees(np.arctan(0.09))]}),
    ],
)
def test_geometric_operations_match_torchvision(name, affine_arguments):
    arguments = {"angle": 0, "translate": [0, 0], "scale": 1, "shear": [0, 0]} | affine_arguments
    expected = TF.affine(create_image().float(), **arguments, interpolation=TF.InterpolationMode.BILINEAR)
    actual = create_augmented_views(create_image(), create_full_crop_values(name), 64)[:, 0]
    assert (actual - expected)[..., 12:-12, 12:-12].abs().max() <= 1


def test_flip_and_the_smallest_crop():
    assert torch.equal(
        create_augmented_views(create_image(), create_full_crop_values(flip=0), 64)[:, 0],
        create_image().flip(3).float(),
    )
    random_values = create_full_crop_values()
    random_values[..., 0], random_values[..., 2:4] = 0, 0
    ramp = torch.arange(0, 256, 4).byte().expand(1, 3, 64, 64)
    assert create_augmented_views(ramp, random_values, 64).max() == pytest.approx(255 * 0.5**0.5, abs=4)


def test_a_view_depends_only_on_its_image_and_random_values():
    faces = torch.cat([create_image(seed) for seed in range(40)])
    random_values = torch.rand(40, 2, RANDOM_VALUE_COUNT, generator=torch.Generator().manual_seed(0))
    views = create_augmented_views(faces, random_values, 48)
    single_image_views = torch.cat(
        [
            create_augmented_views(face[None], face_values[None, 1:], 48)
            for face, face_values in zip(faces, random_values, strict=True)
        ]
    )
    assert torch.equal(views[:, 1:], single_image_views)
    assert views.min() >= 0
    assert views.max() <= 255
    assert (views[:, 0] != views[:, 1]).flatten(1).any(1).all()


def test_dynamic_shapes_give_the_same_pixels_as_fixed_shapes():
    generator = torch.Generator().manual_seed(0)
    faces = torch.randint(20, 230, (100, 3, 20, 20), dtype=torch.uint8, generator=generator)
    random_values = torch.rand(100, 2, RANDOM_VALUE_COUNT, generator=generator)
    assert torch.equal(
        create_augmented_views(faces, random_values, 16, fixed_shapes=False),
        create_augmented_views(faces, random_values, 16),
    )
