"""Score a network on the validation samples during training."""

from collections.abc import Callable
from functools import partial

import numpy as np

from supcon_mpl.common.errors import UserError
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.evaluation.metrics import LabeledScores
from supcon_mpl.evaluation.scoring import compute_margins_and_features, compute_margins_from_cache
from supcon_mpl.inference.significance import run_permutation_test
from supcon_mpl.models.calibration import fit_calibration
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.store import Calibration
from supcon_mpl.probing.feature_cache import PLAIN_VIEW, FeatureCache
from supcon_mpl.training.provenance import ValidationResult


def can_validate(samples: Samples) -> bool:
    return len(np.unique(samples.get_column("label"))) == 2


def validate_detector(
    detector: Detector,
    samples: Samples,
    loader: FaceLoader,
    distributed: DistributedContext,
    extra_fakes: Samples | None = None,
) -> ValidationResult:
    """Compute the AUC on `samples`, and calibrate on them and `extra_fakes`. Every rank must call this.

    Without `extra_fakes`, a new generator could rank above the real faces and still score below the threshold.
    """

    def compute_margins(subset: Samples) -> tuple[np.ndarray, np.ndarray]:
        return compute_margins_and_features(detector, subset, loader, distributed)

    return _score_and_calibrate(
        samples, compute_margins, compute_margins(extra_fakes)[0] if extra_fakes else np.empty(0)
    )


def validate_from_cache(
    head_network: Detector, samples: Samples, cache: FeatureCache, extra_fakes: Samples | None = None
) -> ValidationResult:
    compute_margins = partial(compute_margins_from_cache, head_network, cache=cache)
    return _score_and_calibrate(
        samples, compute_margins, compute_margins(extra_fakes, view=PLAIN_VIEW)[0] if extra_fakes else np.empty(0)
    )


def compute_auc_from_cache(head_network: Detector, samples: Samples, cache: FeatureCache) -> float | None:
    if not can_validate(samples):
        return None
    return _compute_auc(samples, compute_margins_from_cache(head_network, samples, cache)[0])


def _compute_auc(samples: Samples, margins: np.ndarray) -> float:
    scores = LabeledScores(samples.get_column("label").astype(int), margins, samples.get_video_ids())
    return scores.compute_metrics()["auc"]


def _score_and_calibrate(
    samples: Samples,
    compute_margins: Callable[[Samples], tuple[np.ndarray, np.ndarray]],
    extra_fake_margins: np.ndarray,
) -> ValidationResult:
    if not can_validate(samples):
        return ValidationResult(None, Calibration())
    margins, _ = compute_margins(samples)
    if not np.isfinite(margins).all():
        raise UserError("training has diverged: the network's outputs are not finite; lower optimizer.lr in a new run")
    labels = samples.get_column("label").astype(int)
    video_ids = samples.get_video_ids()
    auc = _compute_auc(samples, margins)
    calibration_data = np.r_[margins, extra_fake_margins], np.r_[labels, np.ones(len(extra_fake_margins), int)]
    return ValidationResult(
        auc,
        fit_calibration(*calibration_data, len(np.unique(video_ids))),
        run_permutation_test(margins, labels, video_ids),
    )
