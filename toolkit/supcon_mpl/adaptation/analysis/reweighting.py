"""Reweight parts of the known generators' classifiers by the skewness of a pool's scores.

Fakes are a minority that scores high, so they skew the pool along the direction that detects them. With so few free
parameters, the result cannot learn who is shown.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos
from supcon_mpl.probing.ridge import LinearClassifier, Whitening

PART_COUNT = 3
STEP_SIZE, STEP_COUNT, MAX_Z_SCORE, RIDGE = 2.0, 20, 3.0, 2.0


def split_directions(directions: Tensor, whitening: Whitening) -> Tensor:
    """Cut each column of the whitened `directions` into ranges of raw features, and return those as columns."""
    weights = torch.linalg.solve_triangular(whitening.factor.T, directions, upper=True)
    part_masks = F.one_hot(torch.arange(len(weights)) * PART_COUNT // len(weights))
    return whitening.factor.T @ (weights[:, :, None] * part_masks[:, None]).flatten(1)


def reweight_by_skewness(videos: PoolVideos, score: PoolScore, directions: Tensor) -> PoolScore:
    """Return `score` plus a mixture of the scores along `directions`, which is [width, scores], with a std of 1."""
    scores = torch.column_stack([torch.from_numpy(score.held_out).float(), videos.features @ directions])
    std = scores.std(0).clamp(min=1e-6)
    standardized = (scores - scores.mean(0)) / std
    precision = (standardized.T.cov() + RIDGE * torch.eye(len(std))).inverse()
    weights = start = F.one_hot(torch.tensor(0), len(std)).float()
    for _ in range(STEP_COUNT):
        projections = standardized @ weights
        squares = (projections / projections.std().clamp(min=1e-6)).clamp(-MAX_Z_SCORE, MAX_Z_SCORE).square()
        weights = start + STEP_SIZE * precision @ (squares @ standardized) / len(squares)
    weights = weights / std
    classifier = LinearClassifier(directions @ weights[1:], torch.zeros(()))
    mixture = PoolScore(0.0, classifier, classifier(videos.features).double().numpy())
    return (score.transform_linearly(weights[0].item()) + mixture).standardize()
