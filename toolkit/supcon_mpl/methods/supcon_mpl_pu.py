"""SupCon-MPL whose pseudo labels also use a positive-unlabeled analysis of the pool. See docs/method.md."""

from dataclasses import replace
from typing import Self

import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.data.batch import Batch
from supcon_mpl.methods.pseudo_labels import PseudoLabels
from supcon_mpl.methods.supcon_mpl import StudentBatch, SupConMPL, SupConMPLSettings
from supcon_mpl.methods.supervised import Supervised


class SupConMPLPUSettings(SupConMPLSettings):
    teacher_say: NonNegativeFloat = Field(
        default=1,
        description="The maximum that the teacher adds to or subtracts from a sample's log odds. This method needs "
        "`method.threshold` above 0.5.",
    )

    @model_validator(mode="after")
    def _check_pseudo_label_settings(self) -> Self:
        if self.threshold <= 0.5 or self.fake_share is not None:
            raise ValueError(
                f"supcon-mpl-pu needs method.threshold above 0.5 (got {self.threshold:g}), and estimates "
                f"method.fake_share itself, so that must be unset (got {self.fake_share})"
            )
        return self


class SupConMPLPU(SupConMPL):
    Settings = SupConMPLPUSettings
    teacher_method = Supervised
    analyzes_pool = True
    backprop_classifier_loss = True

    def get_pseudo_fake_mask(self) -> Tensor:
        return self.state["evidence"] > 0

    def _compute_pool_logits(self, teacher_logits: Tensor, unlabeled: Batch) -> Tensor:
        """Add the teacher's clamped log odds to those of the pool analysis.

        They are clamped because the teacher is most confident where it is wrong: on an unseen generator.
        """
        bound = self.settings.teacher_say
        log_odds = self.state["evidence"][unlabeled.sample_indices] + teacher_logits.diff()[:, 0].clamp(-bound, bound)
        return F.pad(log_odds.nan_to_num(0)[:, None], (1, 0))

    def _build_student_batch(self, labeled: Batch, unlabeled: Batch, pseudo: PseudoLabels) -> StudentBatch:
        """Include the labeled images, so that the student does not forget the known generators."""
        labels = torch.cat([labeled.labels, pseudo.labels])
        combined_batch = replace(unlabeled, views=torch.cat([labeled.views, unlabeled.views]), labels=labels)
        return StudentBatch(combined_batch, labels, pseudo.accepted_count + len(labeled))
