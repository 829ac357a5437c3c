"""The augmentations, by name."""

from faceshards.plugins import resolve_class
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.transforms.augment import Augmentation, RandAugment
from supcon_mpl.data.transforms.mild import MildAugmentation


def choose_augmentation(data: DataConfig) -> Augmentation:
    bundled = {"randaugment": lambda: RandAugment(data.operations), "mild": MildAugmentation}
    return resolve_class(data.augmentation, Augmentation, bundled, "data.augmentation")()
