"""Compare the margins before and after an update on the labeled videos of its pool."""

import numpy as np
from scipy.special import stdtrit

from faceshards.shardset import UNLABELED
from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.adaptation.analysis.video_features import PoolVideos
from supcon_mpl.models.store import HeldOutCheck


def check_held_out(videos: PoolVideos, margins: np.ndarray) -> HeldOutCheck | None:
    """Compare the held-out `margins` with the old ones. Return None unless the labels have both classes.

    The interval is DeLong's, clustered by group, with Student's t for the smaller class: a bootstrap over the few
    videos of one round would be too narrow.
    """
    is_labeled = (videos.labels != UNLABELED) & ~videos.is_trusted  # those may differ from the pool in other ways
    labels, groups = videos.labels[is_labeled], np.unique(videos.groups[is_labeled], return_inverse=True)[1]
    group_count = min(len(np.unique(groups[labels == label])) for label in (REAL, FAKE))
    if not group_count:
        return None
    before, after = (_compute_placements(scores[is_labeled], labels) for scores in (videos.margins, margins))
    auc_before, auc_after = (float(placements[labels == FAKE].mean()) for placements in (before, after))
    gain, interval = auc_after - auc_before, None
    variance = np.square(np.bincount(groups, (after - before - gain) / np.bincount(labels)[labels])).sum()
    if group_count > 1 and variance > 1e-12:
        half_width = stdtrit(group_count - 1, 0.975) * np.sqrt(variance * group_count / (group_count - 1))
        interval = np.clip([gain - half_width, gain + half_width], -auc_before, 1 - auc_before).tolist()
    return HeldOutCheck(
        before=auc_before,
        after=auc_after,
        gain_interval=interval,
        real_videos=int((labels == REAL).sum()),
        fake_videos=int((labels == FAKE).sum()),
    )


def _compute_placements(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each video, the fraction of the other class that it is ranked correctly against."""
    placements = np.empty(len(scores))
    for label, sign in ((FAKE, 1), (REAL, -1)):
        values, others = sign * scores[labels == label], np.sort(sign * scores[labels != label])
        placements[labels == label] = (
            (others.searchsorted(values) + others.searchsorted(values, "right")) / 2 / len(others)
        )
    return placements
