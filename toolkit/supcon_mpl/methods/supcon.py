"""SupCon for the encoder, and cross-entropy for a classifier on detached features."""

from collections.abc import Callable

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from supcon_mpl.config.schema import MethodSettings
from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.methods.base import Batches, Engine, Method, Metrics, Tools
from supcon_mpl.methods.losses import REJECTED, cross_entropy_sum, supcon_sum
from supcon_mpl.models.detector import Detector


class SupConSettings(MethodSettings):
    temperature: PositiveFloat = Field(default=0.1, description="The temperature of the SupCon loss.")
    contrast_weight: NonNegativeFloat = Field(default=1, description="The weight of the SupCon loss.")


class ContrastiveNetwork(nn.Module):
    """Maps images to embeddings and, with `classify`, to logits.

    The logits' loss reaches the encoder only with `backprop_classifier_loss`.
    """

    def __init__(self, detector: Detector, classify: bool = True, backprop_classifier_loss: bool = False) -> None:
        super().__init__()
        self.encoder, self.projection = detector.encoder, detector.projection
        self.classifier = detector.classifier if classify else None
        self.backprop_classifier_loss = backprop_classifier_loss

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.encoder(images)
        embeddings = self.projection(features)
        if not self.classifier:
            return (embeddings,)
        return embeddings, self.classifier(features if self.backprop_classifier_loss else features.detach())


def compute_accepted_pass_sizes(method: Method, batch: Batch, labels: Tensor) -> list[int]:
    """Return, for each micro-batch, a pass size that covers its accepted views.

    This is the step's only device-to-host synchronization.
    """
    micro_batch_count, view_count = method.tools.accumulation, batch.views.shape[1]
    accepted_counts = (labels != REJECTED).view(micro_batch_count, -1).sum(1).tolist()
    return [
        method.tools.choose_pass_size(count * view_count, len(batch) * view_count // micro_batch_count)
        for count in accepted_counts
    ]


def _forward_accepted(network: Engine, views: Tensor, labels: Tensor, pass_size: int) -> list[Tensor]:
    """Run `network` on `pass_size` views that include all accepted ones. The outputs of the others are zero."""
    selected_indices = (labels == REJECTED).byte().argsort(stable=True)[:pass_size]
    return [
        output.new_zeros(len(views), output.shape[1]).index_copy(0, selected_indices, output)
        for output in network(views[selected_indices])
    ]


def backward_contrastive_loss(
    method: Method,
    network: Engine,
    batch: Batch,
    labels: Tensor,
    labeled_count: Tensor | int,
    pass_sizes: list[int] | None = None,
    after_collectives: Callable[[], None] | None = None,
) -> Metrics:
    """Accumulate the gradients of a `ContrastiveNetwork`'s losses, as means over the global batch; return the losses.

    `labeled_count` is the number of images with a label, averaged over ranks. `pass_sizes` come from
    `compute_accepted_pass_sizes`. `after_collectives` is called within the last backward pass, once the losses'
    collectives have finished.
    """
    tools, totals = method.tools, Metrics()
    for index, (views, view_labels, last) in enumerate(batch.micro_batches(labels, tools.accumulation)):
        embeddings, *logits = (
            _forward_accepted(network, views, view_labels, pass_sizes[index]) if pass_sizes else network(views)
        )
        if last and after_collectives:
            embeddings.register_hook(lambda _: after_collectives())
        global_embeddings = tools.gather(embeddings)
        anchors = tools.share_of(len(global_embeddings))
        sums = {
            "supcon": supcon_sum(global_embeddings, tools.gather(view_labels), method.settings.temperature, anchors)
        }
        if logits:
            sums["cross_entropy"] = cross_entropy_sum(logits[0], view_labels)
        losses = {name: value / (2 * labeled_count) for name, value in sums.items()}
        network.backward(method.settings.contrast_weight * losses["supcon"] + losses.get("cross_entropy", 0), last)
        totals = {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
    return totals


class SupCon(Method):
    Settings = SupConSettings
    streams = {"labeled": Views(augmented=2)}

    def __init__(self, settings: SupConSettings, tools: Tools, detector: Detector) -> None:
        super().__init__(settings, tools)
        self.network = tools.engine("network", ContrastiveNetwork(detector))

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        batch = batches["labeled"]
        losses = backward_contrastive_loss(self, self.network, batch, batch.labels, len(batch))
        self.network.step()
        return losses
