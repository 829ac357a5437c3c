"""The rule of `adapt` on Gaussian features with known labels."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from faceshards.shardset import UNLABELED
from supcon_mpl.adaptation.analysis.fake_fraction import ReferenceScores
from supcon_mpl.adaptation.analysis.group_ridge import INTERCEPT_FEATURE, GroupRidge
from supcon_mpl.adaptation.analysis.held_out import check_held_out
from supcon_mpl.adaptation.analysis.pool_analysis import PoolVerdict
from supcon_mpl.adaptation.analysis.suggestions import suggest_videos
from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos
from supcon_mpl.models.statistics import mix_rows
from support.pools import (
    BLUR_SHIFT,
    CAMERA_SHIFT,
    NO_SHIFT,
    SHIFTS,
    THRESHOLD,
    GaussianModel,
    create_unlabeled_parts,
    draw_features,
)

KNOWN_SHIFT, NEW_SHIFT = SHIFTS[0], SHIFTS[2]


@pytest.mark.parametrize("fake_count", [100, 250])
@pytest.mark.parametrize("seed", range(2))
def test_unknown_generator_is_estimated_and_learned_without_labels(fake_count, seed):
    model = GaussianModel(seed)
    known_auc, false_positive_rate = model.compute_auc(KNOWN_SHIFT), model.compute_false_positive_rate()
    result = model.adapt(*create_unlabeled_parts(500 - fake_count, fake_count, NEW_SHIFT))
    assert result.verdict == PoolVerdict.FAKES
    assert result.fake_fraction == pytest.approx(fake_count / 500, abs=0.1)
    assert model.compute_auc(NEW_SHIFT) > 0.9
    assert model.compute_auc(KNOWN_SHIFT) > known_auc - 0.015
    assert model.compute_false_positive_rate() <= false_positive_rate


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("parts", "verdict"),
    [
        ([(500, 0)], PoolVerdict.NOTHING),
        ([(500, BLUR_SHIFT)], PoolVerdict.NOTHING),
        ([(250, 0), (250, CAMERA_SHIFT)], PoolVerdict.PART_DIFFERS),
        ([(3, 0), (3, NEW_SHIFT)], PoolVerdict.TOO_FEW),
    ],
    ids=["same camera", "blurred", "two cameras", "tiny"],
)
def test_unreliable_pool_changes_nothing(parts, verdict, seed):
    result = GaussianModel(seed).adapt(*((count, shift, UNLABELED) for count, shift in parts))
    assert (result.verdict, result.update, result.fake_fraction) == (verdict, None, None)


def test_drift_of_unseen_real_faces_is_not_classified_as_fake():
    drift = 0.3 * KNOWN_SHIFT
    assert GaussianModel(validation_shift=drift).adapt((500, drift, UNLABELED)).verdict == PoolVerdict.NOTHING


@pytest.mark.parametrize("label", [0, 1])
def test_labels_decide_what_a_distant_part_is(label):
    model = GaussianModel()
    auc_before = model.compute_auc(CAMERA_SHIFT)
    result = model.adapt((250, 0, UNLABELED), (240, CAMERA_SHIFT, UNLABELED), (10, CAMERA_SHIFT, label))
    assert (result.verdict == PoolVerdict.FAKES) == label
    assert model.compute_auc(CAMERA_SHIFT) > 0.95 if label else model.compute_auc(CAMERA_SHIFT) <= auc_before


@pytest.mark.parametrize("knowledge", ["labels", "trusted"])
def test_generator_of_another_source_is_learned_and_the_old_source_is_unchanged(knowledge):
    """Self-training starts from the old score, so this generator slightly resembles a known one."""
    model, shift = GaussianModel(), NEW_SHIFT + 0.15 * KNOWN_SHIFT
    old_scores, false_positive_rate = model.score_test_faces(NO_SHIFT), model.compute_false_positive_rate(CAMERA_SHIFT)
    auc_before = model.compute_auc(shift, CAMERA_SHIFT)
    parts = create_unlabeled_parts(300, 130, shift, CAMERA_SHIFT)
    if knowledge == "labels":
        result = model.adapt(*parts, (40, CAMERA_SHIFT, 0), (20, CAMERA_SHIFT + shift, 1))
        assert result.check.after - result.check.before > result.check.gain_interval[0] > 0
    else:
        model.adapt(*parts, trusted=draw_features(100, CAMERA_SHIFT))
    assert model.compute_auc(shift, CAMERA_SHIFT) > 0.85 > auc_before + 0.15
    # The rate is set from 100 real videos or more, which cannot resolve less than half of one in 100.
    assert model.compute_false_positive_rate(CAMERA_SHIFT) <= max(false_positive_rate, 0.005)
    assert np.quantile(abs(model.score_test_faces(NO_SHIFT) - old_scores), 0.99) < 0.05


def test_known_generator_on_another_source_gains_without_labels():
    """This source varies widely along a direction that the old head partly reads."""
    model = GaussianModel()

    def draw_shifts(count, label):
        return CAMERA_SHIFT + label * 0.6 * KNOWN_SHIFT + torch.randn(count, 1) * (0.3 * KNOWN_SHIFT + NEW_SHIFT)

    faces, labels = (
        torch.cat([draw_features(2000, draw_shifts(2000, label)) for label in (0, 1)]),
        np.repeat([0, 1], 2000),
    )
    auc_before = roc_auc_score(labels, model.compute_margins(faces))
    result = model.adapt((450, draw_shifts(450, 0), UNLABELED), (100, draw_shifts(100, 1), UNLABELED))
    assert result.verdict == PoolVerdict.ALL_DIFFERS
    assert roc_auc_score(labels, model.compute_margins(faces)) > auc_before + 0.01


def test_pool_of_only_fakes_from_another_source_is_still_predicted_fake():
    model, shift = GaussianModel(), CAMERA_SHIFT + 1.2 * KNOWN_SHIFT
    assert model.adapt((400, shift, UNLABELED)).verdict == PoolVerdict.ALL_DIFFERS
    assert (model.score_test_faces(shift) >= THRESHOLD).mean() > 0.95


def test_update_that_is_worse_on_held_out_labels_is_rejected(monkeypatch):
    def fit_inverted_score(videos, *_):
        return PoolScore.from_margins(videos).transform_linearly(-1)

    monkeypatch.setattr("supcon_mpl.adaptation.analysis.learner.fit_residual", fit_inverted_score)
    monkeypatch.setattr("supcon_mpl.adaptation.analysis.update_fitting.STRENGTHS", (1,))
    result = GaussianModel().adapt((3, CAMERA_SHIFT, 0), (3, CAMERA_SHIFT + KNOWN_SHIFT, 1))
    assert (result.verdict, result.update) == (PoolVerdict.WORSE, None)
    assert result.check.after < result.check.before


def test_pool_that_would_cost_a_known_generator_too_much_is_rejected():
    """The known generator is weak, and already far below its best AUC."""
    model = GaussianModel()
    model.statistics.classes[2].info.best_auc, model.statistics.classes[2].features[:] = (
        1,
        draw_features(200, 0.3 * KNOWN_SHIFT)[:, None],
    )
    result = model.adapt(*create_unlabeled_parts(250, 250, NEW_SHIFT))
    assert (result.verdict, result.update) == (PoolVerdict.HARMS, None)


@settings(max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 999), st.permutations(["new", "empty", "camera", "new", "labeled camera", "new"]))
def test_no_generator_is_forgotten_in_six_months(seed, months):
    model = GaussianModel(seed)
    best_aucs = {(index, False): model.compute_auc(SHIFTS[index]) for index in (0, 1)}
    for index, month in enumerate(months, 2):
        source = CAMERA_SHIFT if "camera" in month else NO_SHIFT
        parts = create_unlabeled_parts(300, 0 if month in ("empty", "camera") else 150, SHIFTS[index], source)
        if month == "labeled camera":
            parts += (40, source, 0), (20, source + SHIFTS[index], 1)
        model.adapt(*parts)
        if month in ("new", "labeled camera"):
            best_aucs[index, "camera" in month] = 0.8
        for (generator, is_foreign), best_auc in best_aucs.items():
            auc = model.compute_auc(SHIFTS[generator], CAMERA_SHIFT if is_foreign else NO_SHIFT)
            assert auc > best_auc - 0.02, (month, generator)
            best_aucs[generator, is_foreign] = max(auc, best_auc)


@given(st.integers(0, 999), st.floats(0, 0.9))
def test_fake_fraction_of_a_separable_mixture_is_estimated(seed, fake_fraction):
    rng, fake_count = np.random.default_rng(seed), round(4000 * fake_fraction)
    reference = ReferenceScores(rng.normal(size=4000), np.ones(4000), np.arange(4000))
    pool = rng.normal(size=4000) + 6 * (np.arange(4000) < fake_count)
    assert reference.estimate_fake_fraction(pool) == pytest.approx(fake_fraction, abs=0.02 + 0.15 * (1 - fake_fraction))


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([3, 30]))
def test_held_out_scores_equal_those_of_a_refit_without_the_group(seed, width):
    rng = np.random.default_rng(seed)
    features, targets, groups = rng.normal(size=(12, width)) / width**0.5, rng.random(12), rng.integers(6, size=12)
    fit = GroupRidge(torch.from_numpy(features).float(), groups, 0.3).fit_targets(targets)
    is_held_out = groups == groups[0]
    rows = np.c_[features, np.full(12, INTERCEPT_FEATURE)]
    weights = Ridge(0.3, fit_intercept=False).fit(rows[~is_held_out], targets[~is_held_out]).coef_[:-1]
    assert fit.held_out[is_held_out] == pytest.approx(features[is_held_out] @ weights, abs=1e-3)


def test_interval_of_the_held_out_gain_covers_the_true_gain_with_twenty_labels():
    rng, labels, covered = np.random.default_rng(0), np.repeat([0, 1], [14, 6]), []
    for _ in range(300):
        before, after = rng.normal(size=20) + rng.normal(size=(2, 20)) + labels
        check = check_held_out(PoolVideos(None, before, np.arange(20), np.zeros(20, bool), labels), after)
        assert check.after == pytest.approx(roc_auc_score(labels, after))
        covered.append(check.gain_interval[0] <= 0 <= check.gain_interval[1])
    assert np.mean(covered) >= 0.95


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(3, 40))
def test_mixed_rows_keep_the_mean_and_covariance_and_do_not_depend_on_the_rows_otherwise(seed, count):
    features = torch.randn(count, 10, generator=torch.Generator().manual_seed(seed))
    mixed = mix_rows(features, 0)
    torch.testing.assert_close((mixed.mean(0), mixed.T.cov()), (features.mean(0), features.T.cov()), atol=1e-4, rtol=0)
    torch.testing.assert_close(mix_rows(mix_rows(features, 1), 0), mixed, atol=1e-2, rtol=0)


def test_suggestions_are_unlabeled_new_and_from_distinct_groups():
    result = GaussianModel().adapt(*create_unlabeled_parts(200, 200, NEW_SHIFT), (30, NEW_SHIFT, 1))
    result.videos.groups[:] //= 2
    first_round = suggest_videos(result, 20)
    second_round = suggest_videos(result, 20, first_round)
    assert len(set(result.videos.groups[first_round])) == len(set(second_round) - set(first_round)) == 20
    assert max(*first_round, *second_round) < 400
