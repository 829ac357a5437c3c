"""Selection of the video frames for the first pass."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from faceshards.media.video import select_evenly_spaced
from faceshards.options import ShardOptions
from supcon_mpl.common.errors import UserError

FrameCount = int | Literal["auto"] | None
"""A fixed number of frames, "auto" for a number that depends on the video's duration, or None for all frames."""
MIN_FRAME_COUNT, DEFAULT_INTERVAL_SECONDS = 32, 1.0


@dataclass(frozen=True)
class FrameSampler:
    frame_count: FrameCount = "auto"
    interval_seconds: float = DEFAULT_INTERVAL_SECONDS

    def __post_init__(self) -> None:
        if self.frame_count != "auto":
            ShardOptions(frames=self.frame_count)  # validates frame_count
        if not 0 < self.interval_seconds < math.inf:
            raise UserError(f"--every must be a number of seconds above 0, got {self.interval_seconds}")

    def __call__(self, seconds: np.ndarray) -> np.ndarray:
        """Return frame numbers, given each frame's time in `seconds`. For a short video they match those of `shard`."""
        if self.frame_count != "auto":
            return select_evenly_spaced(len(seconds), self.frame_count)
        by_index = select_evenly_spaced(len(seconds), MIN_FRAME_COUNT)
        if len(by_index) == len(seconds) or np.diff(seconds[by_index]).max() <= self.interval_seconds:
            return by_index
        count = max(
            MIN_FRAME_COUNT, math.ceil(min((seconds[-1] - seconds[0]) / self.interval_seconds, 2 * len(seconds))) + 1
        )
        by_time = np.unique(np.searchsorted(seconds, np.linspace(seconds[0], seconds[-1], count)))
        return by_time if len(by_time) >= MIN_FRAME_COUNT else np.union1d(by_time, by_index)
