import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from supcon_mpl.evaluation import metrics
from supcon_mpl.evaluation.metrics import LabeledScores
from supcon_mpl.models.calibration import fit_calibration

items = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20)), max_size=200)


@given(items)
def test_metrics_match_scikit_learn_with_ties(rows):
    labels, twentieths = np.array([(0, 11), (1, 8), *rows]).T
    scores = (twentieths + 0.5) / 21
    fpr, tpr, _ = sk.roc_curve(labels, scores, drop_intermediate=False)
    fakes, predicted = calibration_curve(labels, scores, n_bins=10)
    counts = np.histogram(scores, 10, (0, 1))[0]
    expected = {
        "auc": sk.roc_auc_score(labels, scores),
        "ap": sk.average_precision_score(labels, scores),
        "eer": np.interp(1, fpr + tpr, fpr),
        "accuracy": sk.accuracy_score(labels, scores >= 0.5),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, scores >= 0.5),
        "f1": sk.f1_score(labels, scores >= 0.5),
        "tpr_at_1_fpr": tpr[fpr <= 0.01].max(),
        "tpr_at_5_fpr": tpr[fpr <= 0.05].max(),
        "calibration_error": np.average(abs(fakes - predicted), weights=counts[counts > 0]),
    }
    actual = LabeledScores(labels, scores, labels).compute_metrics()
    if 10 in twentieths:  # 0.5 lies on a bin's edge, which scikit-learn assigns to the lower bin
        del expected["calibration_error"], actual["calibration_error"]
    assert actual == pytest.approx(expected)


def test_calibration_error_by_bins():
    labeled_scores = LabeledScores(np.array([0, 0, 1, 1]), np.array([0.11, 0.93, 0.95, 0.65]), np.arange(4))
    assert labeled_scores.compute_metrics()["calibration_error"] == pytest.approx((0.11 + 0.88 + 0.35) / 4)


def test_auc_intervals_have_nominal_coverage():
    rng, labels, covered = np.random.default_rng(0), np.arange(120) % 2, 0
    for _ in range(60):
        scores = norm.cdf(rng.standard_normal(120) + labels)
        low, high = LabeledScores(labels, scores, np.arange(120) // 2).summarize_metrics()["auc_interval"]
        covered += low <= norm.cdf(0.5**0.5) <= high
    assert 53 <= covered <= 60


def test_merging_score_levels_preserves_intervals(monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(3000) % 2
    labeled_scores = LabeledScores(labels, norm.cdf(rng.standard_normal(3000) + labels), np.arange(3000) // 10)
    pooled = labeled_scores.summarize_metrics()
    monkeypatch.setattr(metrics, "MAX_BOOTSTRAP_LEVELS", 3000)
    for name, value in labeled_scores.summarize_metrics().items():
        assert pooled[name] == pytest.approx(value, abs=0.003)


def test_bootstrap_weights_of_a_group_are_independent_of_other_groups():
    labels, groups = np.array([1, 1, 0, 0]), np.array([3, 700, 1, 900])
    labeled_scores = LabeledScores(labels, np.array([0.9, 0.1, 0.2, 0.2]), groups)
    fake_accuracy, tpr_on_all = (
        labeled_scores[labels == 1].bootstrap_metrics()["accuracy"],
        labeled_scores.bootstrap_metrics()["tpr_at_1_fpr"],
    )
    defined = np.isfinite(tpr_on_all)
    assert tpr_on_all[defined] == pytest.approx(fake_accuracy[defined])


def test_video_score_is_the_mean_of_its_frames():
    frames = LabeledScores(np.array([1, 0, 1, 0]), np.array([0.9, 0.1, 0.3, 0.2]), np.zeros(4))
    videos = frames.aggregate_by_video(np.array([7, 2, 7, 2]))
    assert (videos.labels.tolist(), videos.scores.tolist()) == ([0, 1], pytest.approx([0.15, 0.6]))


def test_more_frames_of_the_same_groups_do_not_narrow_an_interval():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    single_frames = LabeledScores(labels, 0.2 * labels + 0.8 * rng.random(40), np.arange(40) // 2)
    summary, repeated = single_frames.summarize_metrics(), single_frames[np.tile(np.arange(40), 30)].summarize_metrics()
    assert summary["auc_interval"][0] < summary["auc"] < summary["auc_interval"][1]
    assert repeated["auc_interval"] == pytest.approx(summary["auc_interval"])


def test_one_class_has_an_accuracy_and_no_auc():
    summary = LabeledScores(np.ones(4, int), np.array([0.9, 0.8, 0.7, 0.1]), np.arange(4)).summarize_metrics()
    assert (summary["auc"], summary["auc_interval"], summary["accuracy"]) == (None, None, 0.75)


def test_calibration_centers_the_threshold_under_class_imbalance():
    labels = (np.arange(5000) % 5 > 0).astype(int)
    margins = 30 + 4 * labels + 2 * np.random.default_rng(0).standard_normal(5000)
    calibration = fit_calibration(margins, labels, video_count=5000)
    assert (calibration.slope, -calibration.bias / calibration.slope) == pytest.approx((1, 32), abs=0.1)


def test_calibration_preserves_ranking_and_is_regularized_for_few_videos():
    labels = np.arange(200) % 2
    assert fit_calibration(-1.0 * labels, labels, video_count=4).slope > 0
    assert fit_calibration(1.0 * labels, labels, video_count=4).compute_probabilities(np.ones(1)) == pytest.approx(
        0.75, abs=0.01
    )
