"""Matching of each stored fake to its most likely original: the real face of its group at the nearest frame."""

import numpy as np

from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.transforms.blending import fill_missing_landmarks

CANDIDATE_COUNT = 16
"""Real faces to compare around the fake's frame. If a group has several source videos, the landmarks break the tie."""
FRAME_BITS = 31


class OriginalMatcher:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        labels, groups = samples.get_column("label"), samples.get_group_ids()
        self._frame_keys = (groups << FRAME_BITS) + samples.get_column("frame")
        real_indices = np.flatnonzero(labels == REAL)
        self._real_indices = real_indices[np.argsort(self._frame_keys[real_indices], kind="stable")]
        self._real_frame_keys = self._frame_keys[self._real_indices]
        self._is_pairable = np.isin(groups, np.intersect1d(groups[real_indices], groups[labels == FAKE]))

    def find_originals(self, fake_indices: np.ndarray, sampled_real_indices: np.ndarray) -> np.ndarray:
        """Return the original of each of `fake_indices`, to replace its entry of `sampled_real_indices`.

        A sampled real face whose group has no fakes is not replaced, or it would never be trained on.
        """
        frame_keys = self._frame_keys[fake_indices, None]
        nearest = np.searchsorted(self._real_frame_keys, frame_keys) + np.arange(
            -CANDIDATE_COUNT // 2, CANDIDATE_COUNT // 2
        )
        candidates = self._real_indices[nearest.clip(0, len(self._real_indices) - 1)]
        is_same_group = self._frame_keys[candidates] >> FRAME_BITS == frame_keys >> FRAME_BITS
        frame_distances = np.where(is_same_group, abs(self._frame_keys[candidates] - frame_keys), np.inf)
        landmarks = fill_missing_landmarks(
            self._samples[np.c_[fake_indices, candidates].ravel()].get_landmarks()
        ).reshape(len(fake_indices), -1, 10)
        pose_distances = np.linalg.norm(landmarks[:, 1:] - landmarks[:, :1], axis=2)
        best = np.lexsort((pose_distances, frame_distances))[:, 0]
        return np.where(
            self._is_pairable[fake_indices] & self._is_pairable[sampled_real_indices],
            candidates[np.arange(len(fake_indices)), best],
            sampled_real_indices,
        )
