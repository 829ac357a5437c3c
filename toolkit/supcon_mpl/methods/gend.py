"""GenD (Yermakov et al. 2025): cross-entropy, with alignment and uniformity losses on L2-normalized features."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.data.batch import Views
from supcon_mpl.methods.base import Batches, Method, Metrics, Tools
from supcon_mpl.methods.losses import cross_entropy_sum
from supcon_mpl.models.detector import Detector


class GenDSettings(MethodSettings):
    alignment_weight: NonNegativeFloat = Field(default=0.1, description="The weight of the alignment loss.")
    uniformity_weight: NonNegativeFloat = Field(default=0.5, description="The weight of the uniformity loss.")


def compute_alignment_and_uniformity(unit_features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two losses of Wang and Isola (2020). Any two samples of the same class are a positive pair."""
    distances = 2 - 2 * unit_features @ unit_features.T
    pairs = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positive_pairs = pairs & (labels[:, None] == labels)
    alignment = (distances * positive_pairs).sum() / positive_pairs.sum().clamp(min=1)
    return alignment, (((-2 * distances).exp() * pairs).sum() / pairs.sum()).log()


class _GenDNetwork(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.encoder, self.classifier = detector.encoder, detector.classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images)
        return F.normalize(features), self.classifier(features)


class GenD(Method):
    Settings = GenDSettings
    streams = {"labeled": Views(augmented=1)}

    def __init__(self, settings: GenDSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools)
        self.network = tools.engine("network", _GenDNetwork(detector))

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        batch, tools, settings = batches["labeled"], self.tools, self.settings
        totals = batch.views.new_zeros(3)
        for views, labels, last in batch.micro_batches(batch.labels, tools.accumulation):
            unit_features, logits = self.network(views)
            alignment, uniformity = compute_alignment_and_uniformity(tools.gather(unit_features), tools.gather(labels))
            supervised = cross_entropy_sum(logits, labels) / len(labels)
            loss = supervised + settings.alignment_weight * alignment + settings.uniformity_weight * uniformity
            self.network.backward(loss / tools.accumulation, last)
            totals += torch.stack([supervised, alignment, uniformity]).detach() / tools.accumulation
        self.network.step()
        return {"cross_entropy": totals[0], "alignment": totals[1], "uniformity": totals[2]}
