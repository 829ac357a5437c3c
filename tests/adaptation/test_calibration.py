import numpy as np

from supcon_mpl.training.validation import _score_and_calibrate
from support.streams import get_all_samples


def test_new_generator_near_the_real_faces_is_calibrated_as_fake(toy_shards):
    samples, new_margins = get_all_samples(toy_shards), np.full(192, 8.0)
    margins = np.random.default_rng(0).normal(size=len(samples)) + 20 * samples.get_column("label")
    without_new, with_new = (
        _score_and_calibrate(samples, lambda _: (margins, margins), extra_margins)
        for extra_margins in (new_margins[:0], new_margins)
    )
    assert (
        without_new.calibration.compute_probabilities(new_margins).max()
        < 0.5
        < with_new.calibration.compute_probabilities(new_margins).min()
    )
    assert with_new.calibration.compute_probabilities(margins[samples.get_column("label") == 0]).max() < 0.5
    assert with_new.auc == without_new.auc
