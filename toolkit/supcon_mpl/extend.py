"""The public interface for a custom method, head, forgery, augmentation or layout. See docs/extending.md."""

from pydantic import NonNegativeFloat as Rate
from pydantic import PositiveInt as Count

from faceshards.layouts.custom import Input, Layout
from faceshards.plugins import import_class as trust
from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.config.schema import UnitInterval as Share
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.data.transforms.augment import Augmentation
from supcon_mpl.data.transforms.blending import Blend, Forgery
from supcon_mpl.methods.base import Batches, Engine, Method, Metrics, Tools
from supcon_mpl.methods.losses import REJECTED, cross_entropy_sum, supcon_sum
from supcon_mpl.methods.supcon import SupCon
from supcon_mpl.methods.supcon_mpl import SupConMPL
from supcon_mpl.methods.supervised import Supervised
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.heads import Head

__all__ = [
    "REJECTED", "Augmentation", "Batch", "Batches", "Blend", "Count", "Detector", "Engine", "Forgery", "Head", "Input",
    "Layout", "Method", "MethodSettings", "Metrics", "Rate", "Share", "SupCon", "SupConMPL", "Supervised", "Tools",
    "Views", "cross_entropy_sum", "supcon_sum", "trust",
]  # fmt: skip
