from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from supcon_mpl.models.detector import Detector
from supcon_mpl.models.encoders import FeatureStandardizer
from supcon_mpl.probing.mixture import MAX_GENERATORS, assign_classifiers, fit_mixture
from supcon_mpl.probing.probe import set_head
from supcon_mpl.probing.ridge import WeightedMoments

WIDTH = 20


def fit_heads(reals, *generators):
    """Return the pooled linear classifier and the mixture."""
    fakes = torch.cat(generators)
    real_moments, fake_moments = (
        WeightedMoments.from_features(
            rows, torch.full((len(rows),), target), torch.full((len(rows),), 0.5 / len(rows)), reals[0]
        )
        for rows, target in ((reals, -1.0), (fakes, 1.0))
    )
    total, means = real_moments + fake_moments, torch.stack([rows.mean(0) for rows in generators])
    priors = torch.ones(len(means)) / len(means)
    return total.fit_ridge(0.3), fit_mixture(
        total.fit_ridge(0.3), total.compute_whitening(0.3), real_moments, real_moments.mean, means, priors
    )


@given(st.integers(0, 99), st.sampled_from([1, 2, 50]))
def test_mixture_of_one_generator_equals_the_linear_classifier(seed, real_count):
    torch.manual_seed(seed)
    classifier, mixture = fit_heads(3 + torch.randn(real_count, WIDTH), 4 + torch.randn(50, WIDTH))
    faces = 3 + torch.randn(30, WIDTH)
    torch.testing.assert_close(mixture(faces), classifier(faces), atol=1e-3, rtol=1e-3)


def test_mixture_detects_generators_whose_artifacts_cancel_in_a_linear_classifier():
    torch.manual_seed(0)
    artifact = 3 * torch.eye(WIDTH)[0]
    train_features, test_features = (
        [torch.randn(500, WIDTH) + shift for shift in (0, artifact, -artifact)] for _ in range(2)
    )
    linear_auc, mixture_auc = (
        roc_auc_score(np.arange(1500) >= 500, head(torch.cat(test_features))) for head in fit_heads(*train_features)
    )
    assert linear_auc < 0.55
    assert mixture_auc > 0.93


def test_detector_matches_its_mixture_and_unused_components_get_no_gradient():
    torch.manual_seed(0)
    _, mixture = fit_heads(*(torch.randn(50, WIDTH) + shift for shift in (0, 1, -1)))
    head_network, faces = Detector(FeatureStandardizer(WIDTH), WIDTH, "mixture"), torch.randn(9, WIDTH)
    head_network.encoder.centre.normal_()
    head_network.encoder.scale.uniform_(0.5, 2)
    set_head(head_network, mixture)
    margins = head_network(faces).diff()[:, 0]
    torch.testing.assert_close(margins, mixture(faces), atol=1e-4, rtol=1e-4)
    margins.sum().backward()
    assert head_network.classifier.weight.grad.any(1).nonzero().flatten().tolist() == [0, 1]


def get_classifier_indices(**groups_by_generator):
    names = np.array(["real", *groups_by_generator])
    domains = np.repeat(np.arange(len(names)), [1, *groups_by_generator.values()])
    samples = SimpleNamespace(
        get_domains=lambda: (names, domains),
        get_column=lambda _: domains.clip(max=1),
        get_group_ids=lambda: np.arange(len(domains)),
    )
    return assign_classifiers(samples)[np.unique(domains, return_index=True)[1]].tolist()


@pytest.mark.parametrize(
    ("generators", "expected_indices"),
    [
        ({"a": 5, "b": 9}, [-1, 0, 1]),
        ({"Swap": 3, "other": 5, "swap": 3}, [-1, 1, 0, 1]),
        ({"a": 4, "b": 9, "c": 1}, [-1, 0, 1, 0]),
    ],
)
def test_generators_are_grouped_by_name_and_rare_ones_share_a_classifier(generators, expected_indices):
    assert get_classifier_indices(**generators) == expected_indices


def test_a_hundred_generators_fit_in_the_head():
    assert max(get_classifier_indices(**{f"g{index}": 5 + index for index in range(100)})) == MAX_GENERATORS - 1
