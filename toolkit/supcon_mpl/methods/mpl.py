"""Meta Pseudo Labels (Pham et al. 2021), with UDA (Xie et al. 2020) for the teacher."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from supcon_mpl.data.batch import Batch, Views
from supcon_mpl.methods.base import Batches, Method, Metrics, Tools
from supcon_mpl.methods.losses import REJECTED, cross_entropy_sum
from supcon_mpl.methods.pseudo_labels import (
    FEEDBACK_SIGN,
    PseudoLabels,
    PseudoLabelSettings,
    compute_pseudo_labels,
    step_student_and_measure_h,
)
from supcon_mpl.methods.supervised import Supervised, backward_cross_entropy
from supcon_mpl.models.detector import Detector


class MPLSettings(PseudoLabelSettings):
    uda_weight: NonNegativeFloat = Field(default=8, description="The weight of the UDA loss.")
    uda_temperature: PositiveFloat = Field(default=0.7, description="The temperature that sharpens UDA's targets.")
    uda_ramp: PositiveInt = Field(default=1000, description="The number of steps over which UDA's weight ramps up.")


class MPL(Method):
    """The student trains on every pseudo label; the threshold only selects the images for the UDA loss."""

    Settings = MPLSettings
    streams = {"labeled": Views(plain=True, augmented=1), "unlabeled": Views(plain=True, augmented=1)}
    teacher_method = Supervised

    def __init__(self, settings: MPLSettings, tools: Tools, teacher: Detector, student: Detector) -> None:
        super().__init__(settings, tools)
        self.teacher = tools.engine("teacher", nn.Sequential(teacher.encoder, teacher.classifier))
        self.student = tools.engine("student", nn.Sequential(student.encoder, student.classifier))
        self.compute_teacher_logits, self.student_inference = tools.inference(teacher), tools.exact_inference(student)

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        labeled, unlabeled = batches["labeled"], batches["unlabeled"]
        pseudo = compute_pseudo_labels(
            self.compute_teacher_logits(unlabeled.plain), unlabeled.chance, self.settings, self.tools
        )
        student_loss = backward_cross_entropy(self, self.student, unlabeled, pseudo.predictions)
        feedback_metrics = step_student_and_measure_h(self.student, self.student_inference, labeled, self.tools)
        teacher_metrics = self._backward_teacher(labeled, unlabeled, pseudo, feedback_metrics["h"])
        self.teacher.step()
        return {"student_cross_entropy": student_loss, **teacher_metrics, **feedback_metrics, **pseudo.metrics}

    def _backward_teacher(self, labeled: Batch, unlabeled: Batch, pseudo: PseudoLabels, h: Tensor) -> Metrics:
        settings, micro_batch_count = self.settings, self.tools.accumulation
        uda_weight = settings.uda_weight * min(1, (self.tools.step + 1) / settings.uda_ramp)
        sharpened = (pseudo.logits / settings.uda_temperature).softmax(1) * (pseudo.labels != REJECTED)[:, None]
        totals = h.new_zeros(2)
        for (labeled_views, labels, last), (unlabeled_views, predictions, _), targets in zip(
            labeled.micro_batches(labeled.labels, micro_batch_count),
            unlabeled.micro_batches(pseudo.predictions, micro_batch_count),
            sharpened.chunk(micro_batch_count),
            strict=True,
        ):
            labeled_logits, unlabeled_logits = self.teacher(torch.cat([labeled_views, unlabeled_views])).split(
                [len(labeled_views), len(unlabeled_views)]
            )
            supervised = cross_entropy_sum(labeled_logits, labels) / len(labeled)
            consistency = F.cross_entropy(unlabeled_logits, targets, reduction="sum") / len(unlabeled)
            feedback_loss = (
                FEEDBACK_SIGN[settings.feedback] * h * cross_entropy_sum(unlabeled_logits, predictions) / len(unlabeled)
            )
            self.teacher.backward(supervised + uda_weight * consistency + feedback_loss, last)
            totals += torch.stack([supervised, consistency]).detach()
        return {"teacher_cross_entropy": totals[0], "teacher_uda": totals[1]}
