"""Turn a pool's score into an update of the head that keeps the known generators and adds no false positives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import logit, ndtr
from torch import Tensor

from supcon_mpl.adaptation.analysis.group_ridge import GroupRidge, compute_rms_norm
from supcon_mpl.adaptation.analysis.memory import (
    MAX_AUC_DROP,
    NEGLIGIBLE_AUC_DROP,
    RememberedClass,
    compute_generator_aucs,
    compute_weighted_auc,
)
from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos
from supcon_mpl.models.calibration import fit_calibration
from supcon_mpl.models.updates import combine_margins
from supcon_mpl.probing.feature_cache import PLAIN_VIEW
from supcon_mpl.probing.ridge import LinearClassifier

STRENGTHS = (1, 0.7, 0.5, 0.25, 0.1)
TEMPERATURE = 0.5
"""Of the soft maximum, in units of the real videos' std."""
GATE_ROWS_PER_SIDE, GATE_PENALTY, OPEN_GATE_LOG_ODDS = 384, 0.3, 30.0
NEGLIGIBLE_FALSE_POSITIVE_RATE = 1e-3


@dataclass(frozen=True)
class WhitenedUpdate:
    """A `HeadUpdate` on whitened features."""

    gate: LinearClassifier
    score: PoolScore
    temperature: float
    shift: float = 0

    @property
    def coefficients(self) -> Tensor:
        return torch.tensor([self.score.slope, self.temperature, self.shift]).float()

    def update_margins(self, margins: np.ndarray, features: Tensor, scores: np.ndarray | None = None) -> np.ndarray:
        """Return the new margins. `scores`, if given, replace the values of `self.score`."""
        scores = self.score.compute_scores(margins, features) if scores is None else scores
        outputs = torch.stack([self.gate(features), torch.from_numpy(scores - self.score.slope * margins)], 1)
        return combine_margins(torch.from_numpy(margins), outputs, self.coefficients).numpy()

    def update_class(self, entry: RememberedClass) -> np.ndarray:
        return self.update_margins(entry.margins, entry.sample.features[:, PLAIN_VIEW])

    def compute_held_out_margins(self, videos: PoolVideos) -> np.ndarray:
        return self.update_margins(videos.margins, videos.features, self.score.held_out)


@dataclass(frozen=True)
class RealVideos:
    """Real videos of the pool's source, which set the scale of its score and the false positive rate."""

    features: Tensor
    margins: np.ndarray
    scores: np.ndarray
    """The pool's score, held out."""
    weights: np.ndarray

    def compute_mean_and_std(self, values: np.ndarray) -> tuple[float, float]:
        mean = np.average(values, weights=self.weights)
        return float(mean), float(np.average((values - mean) ** 2, weights=self.weights) ** 0.5) or 1.0

    def estimate_positive_rate(self, margins: np.ndarray, threshold: float) -> float:
        """Return the fraction above `threshold`, from a Gaussian kernel density with Scott's bandwidth."""
        bandwidth = self.compute_mean_and_std(margins)[1] * max(1, self.weights.sum()) ** -0.2
        return float(np.average(ndtr((margins - threshold) / bandwidth), weights=self.weights))


def fit_gate(videos: PoolVideos, other_sources: Sequence[RememberedClass]) -> LinearClassifier:
    """Return the log odds that a face is from the source of `videos`, and not from one of `other_sources`."""
    if not other_sources:
        return LinearClassifier(torch.zeros(videos.features.shape[1]), torch.tensor(OPEN_GATE_LOG_ODDS))
    rng = np.random.default_rng(0)
    pool_numbers = np.concatenate(
        [np.full(len(entry.margins), entry.sample.info.pool_number) for entry in other_sources]
    )
    # Each row takes a random view, and each source the same number of rows.
    rows = torch.cat(
        [
            features[np.arange(len(features)), rng.integers(features.shape[1], size=len(features))]
            for features in (entry.sample.features for entry in other_sources)
        ]
    )
    priorities = rng.random(len(rows)) * np.bincount(pool_numbers)[pool_numbers]
    negatives = rows[priorities.argsort()[:GATE_ROWS_PER_SIDE]]
    positives = videos[rng.permutation(len(videos))[:GATE_ROWS_PER_SIDE]]
    features = torch.cat([negatives, positives.features])
    labels = np.repeat([0, 1], [len(negatives), len(positives)])
    mean = features.mean(0)
    scale = 1 / compute_rms_norm(features - mean)
    groups = np.r_[-1 - np.arange(len(negatives)), positives.groups]
    fit = GroupRidge((features - mean) * scale, groups, GATE_PENALTY).fit_targets(labels)
    calibration = fit_calibration(fit.held_out, labels, len(labels))
    weights = calibration.slope * scale * fit.weights
    return LinearClassifier(weights, calibration.bias - mean @ weights)


@dataclass(frozen=True)
class UpdateFitter:
    videos: PoolVideos
    classes: Sequence[RememberedClass]
    gate: LinearClassifier
    threshold: float
    """The margin at which the probability of fake is 0.5."""
    pool_weight: float | None
    """The most weight that the pool's score gets in a soft maximum with the old margin. None replaces that margin."""
    has_known_classes: bool
    """False if no video is known to be real or fake. The pool may then be all fake, so its positive rate is kept."""

    def fit_update(self, score: PoolScore, reals: RealVideos, fake_probabilities: np.ndarray) -> WhitenedUpdate | None:
        """Return the update with the highest sum of AUCs over all generators, or None if each forgets too much."""
        margin_mean, margin_std = reals.compute_mean_and_std(reals.margins)
        score_mean, score_std = reals.compute_mean_and_std(reals.scores)
        factor = margin_std / score_std
        offset = margin_mean - factor * score_mean
        score, real_scores = score.transform_linearly(factor, offset), factor * reals.scores + offset
        aucs_before = compute_generator_aucs(self.classes, lambda entry: entry.margins)
        best_total, best_update = -np.inf, None
        for strength in STRENGTHS:
            update, scaled_real_scores = self._scale_update(score, real_scores, reals, margin_std, strength)
            update = self._fit_shift(update, reals, scaled_real_scores, fake_probabilities)
            aucs = compute_generator_aucs(self.classes, update.update_class)
            total = compute_weighted_auc(update.compute_held_out_margins(self.videos), fake_probabilities)
            total += sum(aucs.values())
            floors = {
                index: min(auc - NEGLIGIBLE_AUC_DROP, max(auc, self.classes[index].sample.info.best_auc) - MAX_AUC_DROP)
                for index, auc in aucs_before.items()
            }
            if total > best_total and all(aucs[index] >= floor for index, floor in floors.items()):
                best_total, best_update = total, update
        return best_update

    def _scale_update(
        self, score: PoolScore, real_scores: np.ndarray, reals: RealVideos, margin_std: float, strength: float
    ) -> tuple[WhitenedUpdate, np.ndarray]:
        if self.pool_weight is None:
            mixed = score.transform_linearly(strength) + PoolScore.from_margins(self.videos).transform_linearly(
                1 - strength
            )
            return WhitenedUpdate(self.gate, mixed, 0), strength * real_scores + (1 - strength) * reals.margins
        temperature = TEMPERATURE * margin_std
        offset = temperature * logit(strength * self.pool_weight)
        return WhitenedUpdate(self.gate, score.transform_linearly(1, offset), temperature), real_scores + offset

    def _fit_shift(
        self, update: WhitenedUpdate, reals: RealVideos, real_scores: np.ndarray, fake_probabilities: np.ndarray
    ) -> WhitenedUpdate:
        """Put the threshold midway between the classes, unless that raises the false positive rate."""
        real_margins = update.update_margins(reals.margins, reals.features, real_scores)
        real_mean, real_std = reals.compute_mean_and_std(real_margins)
        rate = np.average(reals.margins >= self.threshold, weights=reals.weights).item()
        rate = min(rate, reals.estimate_positive_rate(reals.margins, self.threshold))
        if self.pool_weight is None:  # an upper bound from all of the source's videos, which are more than `reals`
            rate = min(rate, (self.videos.margins >= self.threshold).mean().item())
        # Less its standard error, so that the rate on other videos does not rise by chance.
        rate -= min(rate / 2, (rate * (1 - rate) / max(1, reals.weights.sum())) ** 0.5)
        target_rate = np.clip(rate, NEGLIGIBLE_FALSE_POSITIVE_RATE, 1 - NEGLIGIBLE_FALSE_POSITIVE_RATE)
        min_threshold = brentq(
            lambda threshold: reals.estimate_positive_rate(real_margins, threshold) - target_rate,
            real_margins.min() - 10 * real_std,
            real_margins.max() + 10 * real_std,
        )
        fake_mean = np.average(update.compute_held_out_margins(self.videos), weights=fake_probabilities + 1e-12)
        midpoint = (real_mean + fake_mean) / 2 if self.has_known_classes else -np.inf
        if self.pool_weight is not None:  # a higher threshold would miss fakes of the known generators
            midpoint = min(midpoint, self.threshold)
        return replace(update, shift=float(self.threshold - max(midpoint, min_threshold)))
