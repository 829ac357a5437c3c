"""Score a pool's videos with two heads: the teacher's, and a discriminator between the pool and real faces.

Features are whitened, so a ridge head is a difference of two means. Each score comes from heads that were fitted
without its group, and without any pseudo label that depends on its group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from faceshards.shardset import UNLABELED
from supcon_mpl.adaptation.analysis.fake_fraction import ReferenceScores
from supcon_mpl.adaptation.analysis.video_features import WeightedFeatures
from supcon_mpl.common.signals import iterate_until_stopped
from supcon_mpl.models.statistics import FOLD_COUNT
from supcon_mpl.probing.ridge import LinearClassifier

REFINEMENT_ROUNDS = 5
POOL_WEIGHT = 0.6
"""The pool's weight in each class mean of the teacher's head, during label refinement."""
MIN_HEAD_WEIGHT = 0.2
DRIFT_Z_SCORE = 2.5
"""The z-score between labeled and validation real faces from which the reference is corrected for drift."""
PRIOR_VIDEO_COUNT = 20
"""The shrinkage prior: a class with this many videos in the pool gets half of the pool's weight."""


@dataclass(frozen=True)
class CrossFittedScores:
    reference: ReferenceScores
    pool: np.ndarray


def _interpolate_mean(labeled_mean: Tensor, pool_sums: tuple[Tensor, Tensor], weight: float) -> Tensor:
    """Move a class's `labeled_mean` toward its mean in the pool. `pool_sums` is a feature sum and a count."""
    total, count = pool_sums
    return labeled_mean + weight * (total - count * labeled_mean) / (count + PRIOR_VIDEO_COUNT)


def _divide_by_count(total: Tensor, count: Tensor) -> Tensor:
    return total / count.clamp(min=1e-9)


class _FoldedFeatures:
    """Features grouped by fold. Per-fold sums give every held-out head at the cost of one."""

    def __init__(self, rows: WeightedFeatures) -> None:
        self.rows, self.folds = rows, rows.folds
        self._indices = [np.flatnonzero(rows.folds == fold) for fold in range(FOLD_COUNT)]
        self._blocks = [rows.features[indices] for indices in self._indices]
        self._fold_sums = self.compute_sums(torch.eye(FOLD_COUNT), rows.weights)

    def compute_sums(self, fold_mask: Tensor, weights: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the sums of the weighted features and of `weights`, for each head. `fold_mask` is [heads, folds]."""
        fold_weights = [torch.from_numpy(weights[indices]).float() for indices in self._indices]
        sums = torch.stack(list(map(torch.matmul, fold_weights, self._blocks)))
        return fold_mask @ sums, fold_mask @ torch.stack(list(map(torch.sum, fold_weights)))[:, None]

    def compute_means(self, fold_mask: Tensor) -> Tensor:
        return _divide_by_count(*(fold_mask @ sums for sums in self._fold_sums))

    def compute_scores(self, heads: Tensor, origins: Tensor) -> np.ndarray:
        """Score each row with the head of its fold."""
        scores = np.empty(len(self.folds))
        for indices, block, head in zip(self._indices, self._blocks, heads, strict=True):
            scores[indices] = (block @ head).numpy()
        return scores - (heads * origins).sum(1).numpy()[self.folds]


class CrossFittedScorer:
    def __init__(
        self,
        fold_shifts: Tensor,
        matched: WeightedFeatures,
        pool: WeightedFeatures,
        drift_sets: Sequence[WeightedFeatures],
        user_labels: np.ndarray,
    ) -> None:
        """Store the inputs. `fold_shifts` are the labeled fakes' means minus the labeled real faces', by fold.

        `matched` are real videos that resemble the pool. `user_labels` has a label or UNLABELED for each video in the
        pool. `drift_sets` is empty, or the plain views of the labeled and of the validation real faces.
        """
        self._matched, self._pool, *self._drift_sets = map(_FoldedFeatures, (matched, pool, *drift_sets))
        self._fold_shifts, self._user_labels = fold_shifts, user_labels
        self._training_folds = 1 - torch.eye(FOLD_COUNT)

    def fit_classifier(self, fake_probabilities: np.ndarray) -> tuple[LinearClassifier, np.ndarray]:
        """Return the classifier of the pool's fakes against all real videos, and the pool's held-out scores."""
        fold_mask = torch.cat([self._training_folds, torch.ones(1, FOLD_COUNT)])
        fake_sums, real_sums = (
            self._pool.compute_sums(fold_mask, weights) for weights in (fake_probabilities, 1 - fake_probabilities)
        )
        matched = self._matched.compute_means(fold_mask)
        heads = _interpolate_mean(matched + self._compute_known_shifts(fold_mask), fake_sums, 1)
        heads -= _interpolate_mean(matched, real_sums, 0.5)
        classifier = LinearClassifier(heads[-1], -heads[-1] @ matched[-1])
        return classifier, self._pool.compute_scores(heads[:-1], matched[:-1])

    def _compute_known_shifts(self, fold_mask: Tensor) -> Tensor:
        return fold_mask @ self._fold_shifts / fold_mask.sum(1, keepdim=True)

    def compute_scores(self) -> CrossFittedScores:
        heads = torch.stack([self._refine_head(fold) for fold in iterate_until_stopped(range(FOLD_COUNT))])
        scores = self._score_held_out(heads, self._training_folds)
        return CrossFittedScores(self._correct_for_drift(scores.reference, heads), scores.pool)

    def _correct_for_drift(self, reference: ReferenceScores, heads: Tensor) -> ReferenceScores:
        """Shift `reference` to unseen real faces, which a fine-tuned backbone scores higher than its training faces."""
        if not self._drift_sets:
            return reference
        origins = self._matched.compute_means(self._training_folds)
        seen, unseen = (
            ReferenceScores(reals.compute_scores(heads, origins), reals.rows.weights, reals.rows.groups)
            for reals in self._drift_sets
        )
        if len(unseen.scores) < 2 or seen.compute_z_score(unseen.scores, unseen.groups) < DRIFT_Z_SCORE:
            return reference
        shifted_scores = unseen.mean + seen.standardize_scores(reference.scores) * max(seen.std, unseen.std)
        return replace(reference, scores=shifted_scores)

    def _refine_head(self, held_out_fold: int) -> Tensor:
        """Alternate pseudo-labeling and fitting on the other folds. The head of `held_out_fold` uses all of them."""
        fold_mask, is_training_row = (
            self._training_folds * self._training_folds[held_out_fold],
            self._pool.folds != held_out_fold,
        )
        heads = self._fit_heads(fold_mask, None, held_out_fold)
        for _ in range(REFINEMENT_ROUNDS):
            scores = self._score_held_out(heads, fold_mask, held_out_fold)
            fake_probabilities = np.zeros(len(is_training_row))
            fake_fraction = scores.reference.estimate_fake_fraction(scores.pool[is_training_row])
            fake_probabilities[is_training_row] = expit(
                scores.reference.compute_log_odds(scores.pool[is_training_row], fake_fraction)
            )
            heads = self._fit_heads(
                fold_mask,
                np.where(self._user_labels == UNLABELED, fake_probabilities, self._user_labels),
                held_out_fold,
            )
        return heads[held_out_fold]

    def _fit_heads(self, fold_mask: Tensor, fake_probabilities: np.ndarray | None, held_out_fold: int) -> Tensor:
        """Return the weighted sum of the teacher's head and the discriminator, for each fold."""
        matched, known_shift = self._matched.compute_means(fold_mask), self._compute_known_shifts(fold_mask)
        if fake_probabilities is None:
            teacher, discriminator = known_shift, self._pool.compute_means(fold_mask) - matched
        else:
            fake_sums, real_sums = (
                self._pool.compute_sums(fold_mask, weights) for weights in (fake_probabilities, 1 - fake_probabilities)
            )
            teacher = _interpolate_mean(matched + known_shift, fake_sums, POOL_WEIGHT)
            teacher -= _interpolate_mean(matched, real_sums, POOL_WEIGHT)
            discriminator = _divide_by_count(*fake_sums) - _interpolate_mean(matched, real_sums, 0.5)
        return self._weight_heads(teacher, fold_mask, held_out_fold) + self._weight_heads(
            discriminator, fold_mask, held_out_fold
        )

    def _weight_heads(self, heads: Tensor, fold_mask: Tensor, held_out_fold: int) -> Tensor:
        """Weight `heads` by the pool's standardized score shift, so that an uninformative head adds little noise."""
        scores = self._score_held_out(heads, fold_mask, held_out_fold)
        shift = scores.reference.standardize_scores(scores.pool[self._pool.folds != held_out_fold]).mean()
        return heads * (max(0, shift) + MIN_HEAD_WEIGHT) / scores.reference.std

    def _compute_reference(self, heads: Tensor, fold_mask: Tensor, held_out_fold: int) -> ReferenceScores:
        matched = self._matched
        is_training_row = matched.folds != held_out_fold
        scores = matched.compute_scores(heads, matched.compute_means(fold_mask))
        return ReferenceScores(
            scores[is_training_row], matched.rows.weights[is_training_row], matched.rows.groups[is_training_row]
        )

    def _score_held_out(self, heads: Tensor, fold_mask: Tensor, held_out_fold: int = -1) -> CrossFittedScores:
        return CrossFittedScores(
            self._compute_reference(heads, fold_mask, held_out_fold),
            self._pool.compute_scores(heads, self._matched.compute_means(fold_mask)),
        )
