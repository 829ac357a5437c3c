"""The teacher's pseudo labels for unlabeled images, and the student's feedback on them."""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.config.schema import MethodSettings, UnitInterval
from supcon_mpl.data.batch import Batch
from supcon_mpl.methods.base import Engine, ExactInference, Metrics, Tools
from supcon_mpl.methods.losses import REJECTED

FEEDBACK_SIGN = {"descent": 1, "printed": -1, "none": 0}


class PseudoLabelSettings(MethodSettings):
    threshold: UnitInterval = Field(
        default=0.95, description="The minimum confidence at which a pseudo label is accepted."
    )
    feedback: Literal["descent", "printed", "none"] = Field(
        default="descent",
        description="The sign of the student's feedback: `descent`; `printed`, the sign in the paper's Eq. 9; or "
        "`none`, which disables it.",
    )
    pseudo_labels: Literal["argmax", "sampled"] = Field(
        default="argmax",
        description="Whether pseudo labels are the `argmax` of the teacher's probabilities, or `sampled` from them.",
    )
    student_from_teacher: bool = Field(
        default=False,
        description="Initialize the student as a copy of the pretrained teacher. In a short run, a newly initialized "
        "student may stay at chance.",
    )
    fake_share: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The fraction of fakes in the unlabeled data, if known. The teacher's logits are shifted to "
        "predict that fraction in each batch.",
    )


@dataclass(frozen=True)
class PseudoLabels:
    logits: Tensor
    predictions: Tensor
    labels: Tensor
    """`predictions`, with REJECTED where the teacher's confidence is below the threshold."""
    accepted_count: Tensor
    """The number of accepted images, averaged over ranks. It divides losses, so 0 is replaced by 1."""
    none_accepted: Tensor
    metrics: Metrics


def compute_pseudo_labels(
    logits: Tensor, random_values: Tensor, settings: PseudoLabelSettings, tools: Tools
) -> PseudoLabels:
    """Derive pseudo labels from the teacher's `logits`. Every rank must call this.

    `random_values` has a uniform number per image, for sampled labels.
    """
    logits = logits.detach()
    if settings.fake_share is not None:
        logits = _align_logits(logits, settings.fake_share, tools)
    probabilities = logits.softmax(1)
    confidence, predictions = probabilities.max(1)
    if settings.pseudo_labels == "sampled":
        predictions = (random_values < probabilities[:, 1]).long()
    accepted = confidence >= settings.threshold
    accepted_count, fake_count = tools.mean(torch.stack([accepted, accepted & (predictions == 1)]).sum(1).float())
    none_accepted = accepted_count == 0
    return PseudoLabels(
        logits=logits,
        predictions=predictions,
        labels=torch.where(accepted, predictions, REJECTED),
        accepted_count=torch.where(none_accepted, 1, accepted_count),
        none_accepted=none_accepted,
        # NaN when nothing is accepted, which the logged averages ignore.
        metrics={"accepted": accepted_count / len(predictions), "pseudo_fake_share": fake_count / accepted_count},
    )


def _align_logits(logits: Tensor, fake_fraction: float, tools: Tools) -> Tensor:
    """Shift `logits` so that `fake_fraction` of the global batch is predicted fake."""
    margins = tools.gather(logits[:, 1] - logits[:, 0]).sort().values
    real_count = min(max(1, round((1 - fake_fraction) * len(margins))), len(margins) - 1)
    return logits + F.pad(margins[real_count - 1 : real_count + 1].mean(0, keepdim=True), (0, 1))


def step_student_and_measure_h(
    student: Engine, student_inference: ExactInference, labeled: Batch, tools: Tools, skip: Tensor | None = None
) -> Metrics:
    """Update `student`, and return metrics with `h`: the resulting decrease of its loss on `labeled`."""
    compute_logits = student_inference(labeled.plain)
    loss_before = F.cross_entropy(compute_logits(), labeled.labels)
    was_updated = student.step(skip)
    loss_after = F.cross_entropy(compute_logits(), labeled.labels)
    h = torch.where(was_updated, tools.mean(loss_before - loss_after), 0)
    return {"student_labeled_loss": loss_before, "h": h, "h_size": h.abs()}
