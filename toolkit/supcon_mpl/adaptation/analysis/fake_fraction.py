"""Estimate the fraction of a pool that is not real, from its scores and those of known real faces."""

from dataclasses import dataclass

import numpy as np

PENALTY_STANDARD_ERRORS = 0.5
"""The penalty on a bin's uncertainty. Without it, a bin of a few videos could be selected by chance."""
REPORTING_STANDARD_ERRORS = 2.0
"""The penalty for the fraction that is reported. The smaller one errs high, which suits pseudo labels."""
MIN_CLASS_DISTANCE = 0.5


def count_effective_groups(groups: np.ndarray, weights: np.ndarray) -> float:
    """Return the effective sample size of the weighted `groups`."""
    group_weights = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    return float(group_weights.sum() ** 2 / (group_weights**2).sum())


@dataclass(frozen=True)
class ReferenceScores:
    """Held-out scores of real videos."""

    scores: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    @property
    def mean(self) -> float:
        return float(np.average(self.scores, weights=self.weights))

    @property
    def std(self) -> float:
        return float(np.average((self.scores - self.mean) ** 2, weights=self.weights) ** 0.5) or 1.0

    @property
    def effective_count(self) -> float:
        return count_effective_groups(self.groups, self.weights)

    def standardize_scores(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.mean) / self.std

    def compute_z_score(self, scores: np.ndarray, groups: np.ndarray) -> float:
        """Return the number of standard errors by which the mean of `scores` exceeds the reference mean."""
        return float(
            self.standardize_scores(scores).mean() / np.sqrt(1 / len(np.unique(groups)) + 1 / self.effective_count)
        )

    def estimate_fake_fraction(self, scores: np.ndarray, standard_errors: float = PENALTY_STANDARD_ERRORS) -> float:
        """Estimate the fraction of fakes among `scores` by best bin estimation (Garg et al. 2021).

        Low scores are all real, so their frequency relative to the reference gives the fraction of reals.
        """
        order, thresholds = self.scores.argsort(), np.sort(scores)
        cumulative_weights = np.r_[0, self.weights[order].cumsum()] / self.weights.sum()
        real_cdf = cumulative_weights[np.searchsorted(self.scores[order], thresholds, "right")].clip(1e-9)
        ratios = np.arange(1, len(thresholds) + 1) / len(thresholds) / real_cdf
        penalty = standard_errors * (len(thresholds) ** -0.5 + ratios * self.effective_count**-0.5) / real_cdf
        return float(max(0, 1 - ratios[np.argmin(ratios + penalty)]))

    def compute_log_odds(self, scores: np.ndarray, fake_fraction: float) -> np.ndarray:
        """Return the log odds of fake, if `fake_fraction` of `scores` are fakes with the reference's variance."""
        standardized, fake_fraction = self.standardize_scores(scores), float(np.clip(fake_fraction, 0.02, 0.98))
        distance = max(MIN_CLASS_DISTANCE, standardized.mean() / fake_fraction)
        return distance * (standardized - distance / 2) + np.log(fake_fraction / (1 - fake_fraction))
