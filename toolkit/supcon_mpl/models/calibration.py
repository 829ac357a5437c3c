"""Platt scaling, fitted on validation data, so that 0.5 is an unbiased threshold for equally likely classes."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from supcon_mpl.models.store import Calibration

MIN_SLOPE = 0.01
"""Per standard deviation of the margins. A negative slope would invert the detector's ranking."""


def fit_calibration(margins: np.ndarray, labels: np.ndarray, video_count: int) -> Calibration:
    """Fit the slope and bias. Targets are smoothed by `video_count`, because a video's frames are not independent."""
    mean, std = margins.mean(), margins.std() or 1.0
    standardized = (margins - mean) / std
    smoothing = 1 / (video_count / 2 + 2)
    targets = np.where(labels == 1, 1 - smoothing, smoothing)
    weights = 0.5 / np.bincount(labels)[labels]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = parameters[0] * standardized + parameters[1]
        errors = weights * (expit(logits) - targets)
        return weights @ (np.logaddexp(0, logits) - targets * logits), np.array([errors @ standardized, errors.sum()])

    slope, bias = minimize(compute_loss_and_gradient, [1.0, 0.0], jac=True, bounds=[(MIN_SLOPE, None), (None, None)]).x
    return Calibration(slope=slope / std, bias=bias - slope * mean / std)
