"""The effect of adaptation on the generators that a model remembers, and on the pool's predictions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from supcon_mpl.adaptation.analysis.memory import RememberedClass, compute_generator_aucs
from supcon_mpl.adaptation.pool_learning import compute_margins
from supcon_mpl.adaptation.record import PoolRecord
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.evaluation.scoring import compute_margins_from_cache
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.statistics import FeatureStatistics
from supcon_mpl.models.store import Calibration, StoredModel
from supcon_mpl.probing.feature_cache import PLAIN_VIEW, FeatureCache
from supcon_mpl.probing.video_features import group_by_video

BeforeAndAfter = tuple[float, float]


@dataclass(frozen=True)
class Adaptation:
    run: Path
    pool: str
    """The location of the pool's shards."""
    findings: PoolRecord
    auc: dict[str, BeforeAndAfter]
    """By labeled generator and earlier pool. It is modeled from the means and covariances of their videos."""
    false_alarms: BeforeAndAfter | None
    """The modeled fraction of real validation videos that score 0.5 or more."""
    videos: int
    now_fake: int
    now_real: int
    """`now_fake` and `now_real` count the pool's videos whose prediction changed."""
    called_fake: int
    sheet: Path | None
    to_label: Path | None
    synthetic: bool
    threshold_dropped: bool
    """Whether the initial model had a fitted threshold, which does not hold for the new scores."""


def compute_video_scores(head: Detector, calibration: Calibration, samples: Samples, cache: FeatureCache) -> np.ndarray:
    """Return the mean fake probability of each video in `samples`. Every rank must call this."""
    margins, _ = compute_margins_from_cache(head, samples, cache, view=PLAIN_VIEW)
    video_indices = group_by_video(samples)[1]
    return np.bincount(video_indices, calibration.compute_probabilities(margins)) / np.bincount(video_indices)


def estimate_remembered_metrics(
    model: StoredModel, statistics: FeatureStatistics | None
) -> tuple[dict[str, float], float | None]:
    """Return the AUC of each generator in `statistics`, and the false positive rate on the validation videos."""
    head = model.detector.get_head()
    classes = [
        RememberedClass(sample, compute_margins(head, sample.features[:, PLAIN_VIEW]))
        for sample in (statistics.classes if statistics else ())
        if not sample.info.is_reference
    ]
    aucs = compute_generator_aucs(classes, lambda entry: entry.margins)
    rates = (
        float((entry.margins >= model.settings.calibration.threshold_margin).mean())
        for entry in classes
        if not entry.sample.info.is_fake and not entry.sample.info.pool_number
    )
    return {classes[index].sample.info.name: auc for index, auc in aucs.items()}, next(rates, None)
