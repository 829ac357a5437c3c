"""Meta-training for one-shot test-time training (Chen et al. 2022), by MAML."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.data.batch import Views
from supcon_mpl.data.transforms import blending
from supcon_mpl.methods.base import Batches, Method, Metrics, Tools
from supcon_mpl.methods.ost_inner_step import compute_adapted_logits
from supcon_mpl.models.detector import Detector


class OstSettings(MethodSettings):
    inner_lr: NonNegativeFloat = Field(default=5e-4, description="The learning rate of MAML's inner loop.")
    inner_steps: PositiveInt = Field(default=1, description="The number of steps in MAML's inner loop.")
    second_order: bool = Field(default=True, description="Differentiate through the gradients of MAML's inner loop.")


class MetaTaskLoss(nn.Module):
    """The query loss on a face and a forgery, after inner steps on a support set of a template and another forgery."""

    def __init__(self, detector: Detector, settings: OstSettings) -> None:
        super().__init__()
        self.detector, self.settings = detector, settings
        detector.projection.requires_grad_(False)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        inner_loop_arguments = self.settings.inner_lr, self.settings.inner_steps, self.settings.second_order
        logits = compute_adapted_logits(self.detector, images[:2], labels[:2], images[2:], *inner_loop_arguments)
        return self.detector.classifier.compute_loss(logits, labels[2:])


class OST(Method):
    """Each face of the batch is the query of one task, with another face of the batch as its template."""

    Settings = OstSettings
    streams = {"labeled": Views(plain=True)}
    compilable = False
    needs_pixels = True

    def __init__(self, settings: OstSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools)
        self.network = tools.engine("network", MetaTaskLoss(detector, settings), capture=False)

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        batch = batches["labeled"]
        shift = 1 + self.tools.step % (len(batch) - 1)  # so that templates are of either class
        templates, template_landmarks, template_labels = (
            tensor.roll(shift, 0) for tensor in (batch.plain, batch.landmarks, batch.labels)
        )
        random_values = torch.rand(2, len(batch), blending.RANDOM_VALUE_COUNT, device=batch.plain.device)
        support_forgeries, query_forgeries = (
            blending.blend_faces(batch.plain, batch.landmarks, templates, template_landmarks, values)
            for values in random_values
        )
        fake_labels, total = torch.ones_like(template_labels), batch.plain.new_zeros(())
        tasks = torch.stack([templates, support_forgeries, batch.plain, query_forgeries], 1)
        for index, labels in enumerate(torch.stack([template_labels, fake_labels, batch.labels, fake_labels], 1)):
            loss = self.network(tasks[index], labels) / len(batch)
            self.network.backward(loss, last=index == len(batch) - 1)
            total += loss.detach()
        self.network.step()
        return {"query_loss": total}
