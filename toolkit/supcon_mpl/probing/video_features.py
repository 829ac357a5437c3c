"""The mean features of each video. A linear score of that mean equals the mean of the frames' scores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.probing.feature_cache import PLAIN_VIEW, FeatureCache
from supcon_mpl.probing.ridge import WeightedMoments

MAX_FRAMES_PER_VIDEO = 8


def group_by_video(samples: Samples) -> tuple[Samples, np.ndarray]:
    """Return the first sample of each video, and for each sample the index of its video among those."""
    _, first_indices, video_indices = np.unique(samples.get_video_ids(), return_index=True, return_inverse=True)
    return samples[first_indices], video_indices


def count_earlier_occurrences(ids: np.ndarray) -> np.ndarray:
    """Return, for each element of `ids`, the number of equal elements before it."""
    order, counts = np.argsort(ids, kind="stable"), np.empty(len(ids), int)
    counts[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return counts


def limit_frames(samples: Samples) -> Samples:
    """Keep `MAX_FRAMES_PER_VIDEO` of each video. Storage order is shuffled, so the first are an unbiased sample."""
    return samples[count_earlier_occurrences(samples.get_video_ids()) < MAX_FRAMES_PER_VIDEO]


class VideoFeatureReader:
    """A reader of per-video features that also accumulates the moments of the faces, on rank 0."""

    def __init__(self, cache: FeatureCache, is_main: bool, moments: WeightedMoments | None = None) -> None:
        self._cache, self._is_main, self.moments = cache, is_main, moments

    def read_videos(
        self, samples: Samples, views: Sequence[int] = (PLAIN_VIEW,), updates_moments: bool = True
    ) -> Tensor:
        """Return [videos, views, width], in the order of `group_by_video`. Every rank must call this."""
        video_indices = torch.from_numpy(group_by_video(samples)[1])
        frame_counts = video_indices.bincount()
        means = torch.zeros(len(frame_counts), len(views), self._cache.width)
        for view_index, view in enumerate(views):
            for indices, features in self._cache.iterate_chunks(samples, view):
                weights = 1 / frame_counts[video_indices[indices]]
                means[:, view_index].index_add_(0, video_indices[indices], features * weights[:, None])
                if self._is_main and updates_moments:
                    self._accumulate_moments(features, weights / len(views))
        return means

    def _accumulate_moments(self, features: Tensor, weights: Tensor) -> None:
        origin = self.moments.origin if self.moments else features.mean(0)
        moments = WeightedMoments.from_features(features, torch.zeros(len(features)), weights, origin)
        self.moments = self.moments + moments if self.moments else moments
