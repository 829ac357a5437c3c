"""Cross-entropy through the entire network."""

from torch import Tensor, nn

from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.methods.base import Batches, Engine, Method, Metrics, Tools
from supcon_mpl.methods.losses import cross_entropy_sum
from supcon_mpl.models.detector import Detector


def backward_cross_entropy(method: Method, network: Engine, batch: Batch, labels: Tensor) -> Tensor:
    """Accumulate the gradient of the mean cross-entropy in `network`, and return that loss."""
    total = batch.views.new_zeros(())
    for views, view_labels, last in batch.micro_batches(labels, method.tools.accumulation):
        loss = cross_entropy_sum(network(views), view_labels) / len(batch)
        network.backward(loss, last)
        total += loss.detach()
    return total


class Supervised(Method):
    streams = {"labeled": Views(augmented=1)}

    def __init__(self, settings: MethodSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools)
        self.network = tools.engine("network", nn.Sequential(detector.encoder, detector.classifier))

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        batch = batches["labeled"]
        loss = backward_cross_entropy(self, self.network, batch, batch.labels)
        self.network.step()
        return {"cross_entropy": loss}
