"""FixMatch (Sohn et al. 2020): train on a strong view with the weak view's prediction, where that is confident."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from supcon_mpl.config.schema import MethodSettings, UnitInterval
from supcon_mpl.data.batch import Views
from supcon_mpl.methods.base import Batches, Method, Metrics, Tools
from supcon_mpl.methods.losses import REJECTED, cross_entropy_sum
from supcon_mpl.models.detector import Detector


class FixMatchSettings(MethodSettings):
    threshold: UnitInterval = Field(
        default=0.95, description="The minimum confidence at which a pseudo label is accepted."
    )
    unlabeled_weight: NonNegativeFloat = Field(default=1, description="The weight of the loss on pseudo labels.")


class FixMatch(Method):
    Settings: type[MethodSettings] = FixMatchSettings
    streams = {"labeled": Views(weak=True), "unlabeled": Views(weak=True, augmented=1)}

    def __init__(self, settings: MethodSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools)
        self.network = tools.engine("network", nn.Sequential(detector.encoder, detector.classifier))
        self.compute_logits = tools.inference(detector)

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        labeled, unlabeled, micro_batch_count = batches["labeled"], batches["unlabeled"], self.tools.accumulation
        probabilities = self.compute_logits(unlabeled.weak).softmax(1)
        confidence, predictions = probabilities.max(1)
        accepted = confidence >= self.compute_thresholds(probabilities)[predictions]
        pseudo_labels = torch.where(accepted, predictions, REJECTED)

        totals = confidence.new_zeros(2)
        for labeled_images, labels, (strong_images, targets, last) in zip(
            labeled.weak.chunk(micro_batch_count),
            labeled.labels.chunk(micro_batch_count),
            unlabeled.micro_batches(pseudo_labels, micro_batch_count),
            strict=True,
        ):
            labeled_logits, strong_logits = self.network(torch.cat([labeled_images, strong_images])).split(
                [len(labeled_images), len(strong_images)]
            )
            supervised = cross_entropy_sum(labeled_logits, labels) / len(labeled)
            consistency = cross_entropy_sum(strong_logits, targets) / len(unlabeled)
            loss = supervised + self.settings.unlabeled_weight * consistency
            self.network.backward(
                loss + self.compute_penalty(strong_logits, targets != REJECTED) / micro_batch_count, last
            )
            totals += torch.stack([supervised, consistency]).detach()
        self.network.step()

        accepted_fraction, fake_fraction = self.tools.mean(torch.stack([accepted, pseudo_labels == 1]).float().mean(1))
        return {
            "cross_entropy": totals[0],
            "consistency": totals[1],
            "accepted": accepted_fraction,
            "pseudo_fake_share": fake_fraction / accepted_fraction,
        }

    def compute_thresholds(self, probabilities: Tensor) -> Tensor:
        """Return each class's confidence threshold, given the `probabilities` of this step's weak views."""
        return probabilities.new_full((2,), self.settings.threshold)

    def compute_penalty(self, strong_logits: Tensor, accepted: Tensor) -> Tensor | float:
        return 0
