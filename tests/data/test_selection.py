import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.subsets import apply_fold, is_in_split, sample_groups
from supcon_mpl.data.selection.training_data import select_data


def get_domain_names(samples):
    return {samples.sets[0].manifest.domains[index] for index in samples.get_column("domain")}


def test_an_excluded_generator_is_in_no_part_of_training(toy_config):
    data = select_data(toy_config("data.labeled_domains=[swap,grid]").data, needs_unlabeled=True)
    assert (
        get_domain_names(data.labeled)
        == get_domain_names(data.unlabeled)
        == get_domain_names(data.validation)
        == {"real", "swap", "grid"}
    )
    data = select_data(
        toy_config("data.labeled_domains=swap", "data.unlabeled_domains=blur").data, needs_unlabeled=True
    )
    assert (get_domain_names(data.validation), get_domain_names(data.unlabeled)) == ({"real", "swap"}, {"real", "blur"})
    with pytest.raises(UserError, match="no domain 'DF', only blur, grid, lipsync, swap"):
        select_data(toy_config("data.labeled_domains=DF").data, needs_unlabeled=True)


def test_budgets_and_fractions(toy_config):
    full_data = select_data(toy_config().data, needs_unlabeled=True)
    group_count = len(set(full_data.labeled.get_column("group")))
    data = select_data(toy_config("data.labeled_fraction=0.5", "data.unlabeled_samples=30").data, needs_unlabeled=True)
    assert (len(set(data.labeled.get_column("group"))), len(data.unlabeled)) == (-(-group_count // 2), 30)
    data = select_data(toy_config("data.labeled_groups=2", "data.labeled_samples=25").data, needs_unlabeled=True)
    assert (len(set(data.labeled.get_column("group"))), len(data.labeled)) == (2, 25)
    assert len(data.unlabeled) == len(full_data.unlabeled)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 1)), min_size=1), st.integers(2, 15), st.integers(0, 99))
def test_sampled_groups_are_complete_and_cover_every_class(samples, count, seed):
    groups, labels = np.array(samples).T
    is_selected = sample_groups(groups, labels, count, [seed])
    assert len(set(groups[is_selected])) == min(count, len(set(groups)))
    assert not set(groups[is_selected]) & set(groups[~is_selected])
    assert set(labels[is_selected]) == set(labels)


@pytest.mark.parametrize("folds", [2, 3, 5])
def test_folds_test_each_group_once_and_never_a_validation_group(toy_shards, folds):
    folded_sets = [apply_fold(toy_shards, fold, folds) for fold in range(folds)]
    assert (sum(is_in_split(shards, "test") for shards in folded_sets) == ~is_in_split(toy_shards, "val")).all()
    for shards in folded_sets:
        assert len(set(shards.samples[["group", "split"]].tolist())) == len(set(shards.samples["group"]))
