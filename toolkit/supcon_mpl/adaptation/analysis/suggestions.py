"""Choose the videos of a pool whose labels would help most."""

from collections.abc import Collection

import numpy as np

from faceshards.shardset import UNLABELED
from supcon_mpl.adaptation.analysis.learner import PoolResult
from supcon_mpl.adaptation.analysis.pool_analysis import PoolVerdict
from supcon_mpl.probing.video_features import count_earlier_occurrences

SUGGESTION_COUNT = 20
RANDOM_FRACTION = 0.25


def suggest_videos(result: PoolResult, count: int, excluded_indices: Collection[int] = ()) -> np.ndarray:
    """Return the indices of up to `count` unlabeled videos, from as many groups as possible.

    Most are the highest-scoring ones, since fakes are rare, or the most uncertain if the fakes have been found already.
    The rest are random, so that fakes with low scores are found too.
    """
    videos = result.videos
    candidates = np.setdiff1d(np.flatnonzero(videos.labels == UNLABELED), list(excluded_indices)).astype(int)
    keys = abs(result.fake_probabilities - 0.5) if result.verdict == PoolVerdict.FAKES else -result.ranking_scores
    ranked = candidates[np.argsort(keys[candidates], kind="stable")]
    ranked_count = count - int(RANDOM_FRACTION * count)
    ranked = _spread_over_groups(ranked, videos.groups)
    order = np.r_[ranked[:ranked_count], np.random.default_rng(len(candidates)).permutation(ranked[ranked_count:])]
    return _spread_over_groups(order, videos.groups)[:count]


def _spread_over_groups(indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return indices[np.argsort(count_earlier_occurrences(groups[indices]), kind="stable")]
