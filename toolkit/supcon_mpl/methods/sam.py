"""Sharpness-aware minimization (Foret et al. 2021), as in SBI: step with the gradient at perturbed weights."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.data.batch import Views
from supcon_mpl.methods.base import Batches, Method, Metrics, Tools
from supcon_mpl.methods.losses import cross_entropy_sum
from supcon_mpl.models.detector import Detector


class SAMSettings(MethodSettings):
    radius: NonNegativeFloat = Field(default=0.05, description="The L2 norm of the weight perturbation.")


class SAM(Method):
    """Each micro-batch on each rank has a separate perturbation, so a step needs no extra communication."""

    Settings = SAMSettings
    streams = {"labeled": Views(augmented=1)}
    compilable = False

    def __init__(self, settings: SAMSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools)
        self._module = nn.Sequential(detector.encoder, detector.classifier)
        self.network = tools.engine("network", self._module)
        self._weights = [weight for weight in self._module.parameters() if weight.requires_grad]

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        batch = batches["labeled"]
        total, original_weights = batch.views.new_zeros(()), [weight.detach().clone() for weight in self._weights]
        for views, labels, last in batch.micro_batches(batch.labels, self.tools.accumulation):
            total += self._perturb_weights(views, labels) / len(batch)
            self.network.backward(cross_entropy_sum(self.network(views), labels) / len(batch), last)
            torch._foreach_copy_([weight.data for weight in self._weights], original_weights)
        self.network.step()
        return {"cross_entropy": total}

    def _perturb_weights(self, views: Tensor, labels: Tensor) -> Tensor:
        """Move the weights by `radius` along the gradient, and return the loss at the original weights.

        This runs in float32 and outside the engine, which must not accumulate this gradient.
        """
        loss = cross_entropy_sum(self._module(views), labels)
        gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        perturbations = torch._foreach_mul(gradients, self.settings.radius / (norm + 1e-12))
        torch._foreach_add_([weight.data for weight in self._weights], perturbations)
        return loss.detach()
