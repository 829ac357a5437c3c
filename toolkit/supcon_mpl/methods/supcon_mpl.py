"""SupCon-MPL (Moon, Ok and Lee 2024). The numbers in comments are the steps of docs/method.md."""

from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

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
from supcon_mpl.methods.supcon import (
    ContrastiveNetwork,
    SupCon,
    SupConSettings,
    backward_contrastive_loss,
    compute_accepted_pass_sizes,
)
from supcon_mpl.methods.teacher_stream import DEFERRED_FRACTION, TeacherStream
from supcon_mpl.models.detector import Detector


class SupConMPLSettings(SupConSettings, PseudoLabelSettings):
    skip_rejected: bool = Field(
        default=False,
        description="Exclude rejected images from the student's pass; on a GPU or when compiled, in multiples of a "
        "quarter of the batch. This changes its BatchNorm statistics.",
    )


class StudentBatch(NamedTuple):
    """The student's images and labels for one step."""

    batch: Batch
    labels: Tensor
    labeled_count: Tensor
    """The number of images with a label, averaged over ranks."""


class SupConMPL(Method):
    """The teacher has two engines, since only its classifier has to wait for `h`."""

    Settings = SupConMPLSettings
    streams = {"labeled": Views(plain=True, augmented=2), "unlabeled": Views(plain=True, augmented=2)}
    teacher_method: ClassVar[type[Method]] = SupCon
    backprop_classifier_loss = False

    def __init__(self, settings: SupConMPLSettings, tools: Tools, teacher: Detector, student: Detector) -> None:
        super().__init__(settings, tools)
        self.teacher_encoder = tools.engine(
            "teacher_encoder", ContrastiveNetwork(teacher, classify=False), deferred_fraction=DEFERRED_FRACTION
        )
        self.teacher_classifier = tools.engine("teacher_classifier", teacher.classifier)
        self.student = tools.engine(
            "student", ContrastiveNetwork(student, backprop_classifier_loss=self.backprop_classifier_loss)
        )
        self.compute_teacher_features = tools.inference(teacher.encoder)
        self.student_inference = tools.exact_inference(student)
        self.teacher_stream = TeacherStream(tools, self.teacher_encoder, self._encode_batches, self._backward_encoder)

    def step(self, batches: Batches, upcoming: Batches) -> Metrics:
        labeled, unlabeled = batches["labeled"], batches["unlabeled"]
        features = self.teacher_stream.get_features(batches)  # 1
        logits = self.teacher_classifier(features)
        pool_logits = self._compute_pool_logits(logits[len(labeled) :], unlabeled)
        pseudo = compute_pseudo_labels(pool_logits, unlabeled.chance, self.settings, self.tools)
        student_batch = self._build_student_batch(labeled, unlabeled, pseudo)
        pass_sizes = (
            compute_accepted_pass_sizes(self, student_batch.batch, student_batch.labels)
            if self.settings.skip_rejected
            else None
        )
        with self.teacher_stream.overlap_with_student(batches, upcoming) as after_collectives:
            student_losses = backward_contrastive_loss(
                self, self.student, *student_batch, pass_sizes, after_collectives
            )  # 2
        feedback_metrics = step_student_and_measure_h(  # 3, 4
            self.student, self.student_inference, labeled, self.tools, pseudo.none_accepted
        )
        teacher_losses = self.teacher_stream.finish_update()  # 5
        classifier_metrics = self._update_classifier(
            features, logits, labeled.labels, pseudo, feedback_metrics["h"]
        )  # 6
        return {
            "teacher_supcon": teacher_losses["supcon"],
            "student_supcon": student_losses["supcon"],
            "student_cross_entropy": student_losses["cross_entropy"],
            **feedback_metrics,
            **classifier_metrics,
            **pseudo.metrics,
        }

    def _compute_pool_logits(self, teacher_logits: Tensor, unlabeled: Batch) -> Tensor:
        return teacher_logits

    def _build_student_batch(self, labeled: Batch, unlabeled: Batch, pseudo: PseudoLabels) -> StudentBatch:
        return StudentBatch(unlabeled, pseudo.labels, pseudo.accepted_count)

    def _encode_batches(self, batches: Batches) -> Tensor:
        return self.compute_teacher_features(torch.cat([batches["labeled"].plain, batches["unlabeled"].plain]))

    def _backward_encoder(self, batches: Batches) -> Metrics:
        labeled = batches["labeled"]
        return backward_contrastive_loss(self, self.teacher_encoder, labeled, labeled.labels, len(labeled))

    def _update_classifier(
        self, features: Tensor, logits: Tensor, labels: Tensor, pseudo: PseudoLabels, h: Tensor
    ) -> Metrics:
        labeled_count = len(labels)
        weight = FEEDBACK_SIGN[self.settings.feedback] * h / pseudo.accepted_count
        supervised = cross_entropy_sum(logits[:labeled_count], labels) / labeled_count
        self.teacher_classifier.backward(supervised + weight * cross_entropy_sum(logits[labeled_count:], pseudo.labels))
        self.teacher_classifier.step()

        # With two classes, each term's gradient is one row and its negative.
        targets = torch.cat([labels, pseudo.labels])
        errors = (logits.detach().softmax(1)[:, 1] - targets) * (targets != REJECTED)
        gradient_rows = [
            errors[:labeled_count] @ features[:labeled_count] / labeled_count,
            errors[labeled_count:] @ features[labeled_count:] * weight,
        ]
        norms = self.tools.mean(torch.stack(gradient_rows)).norm(dim=1)
        return {"teacher_cross_entropy": supervised.detach(), "feedback_share": norms[1] / norms.sum()}
