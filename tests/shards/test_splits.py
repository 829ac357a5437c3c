import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from faceshards.grouping.duplicates import find_near_duplicates
from faceshards.grouping.groups import GROUP_KEY_DTYPE, find_pairs_by_key, label_components
from faceshards.grouping.splits import DROPPED, SPLIT_FRACTIONS, TEST, assign_splits

ANY, TRAIN_OR_VAL, ONLY_TRAIN, ONLY_VAL, ONLY_TEST = 7, 3, 1, 2, 4
hypothesis_settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)
input_strategy = st.tuples(
    st.lists(st.integers(0, 30), max_size=2),
    st.sampled_from([ANY, ANY, TRAIN_OR_VAL, ONLY_TRAIN, ONLY_VAL, ONLY_TEST]),
    st.integers(0, 3),
)


def compute_splits(group, domain, split_masks=ANY, anchors=None, seed=0):
    anchors = np.arange(group.max() + 1) if anchors is None else anchors
    return assign_splits(group, np.broadcast_to(split_masks, group.shape), np.sign(domain), domain, anchors, seed)


@hypothesis_settings
@given(st.lists(input_strategy, min_size=1, max_size=40), st.integers(0, 99))
def test_no_group_crosses_splits_and_test_lists_remain_complete(inputs, seed):
    keys, split_masks, domain = zip(*inputs, strict=True)
    split_masks = np.array(split_masks)
    group_keys = np.array(
        [(key, owner) for owner, owner_keys in enumerate(keys) for key in owner_keys], GROUP_KEY_DTYPE
    )
    group = label_components(len(inputs), find_pairs_by_key(group_keys))
    split = compute_splits(group, np.array(domain), split_masks, seed=seed)
    is_retained = split != DROPPED
    for key in set(group_keys["key"]):
        assert len(set(split[group_keys["owner"][group_keys["key"] == key]]) - {DROPPED}) <= 1
    assert (split_masks[is_retained] >> split[is_retained] & 1).all()
    assert (split[split_masks == ONLY_TEST] == TEST).all()
    for index in np.flatnonzero(~is_retained):  # dropped only for a real conflict
        assert (split_masks[group == group[index]] & split_masks[index] == 0).any()


@hypothesis_settings
@given(st.integers(3, 30), st.integers(3, 30), st.booleans(), st.integers(1, 5), st.integers(0, 99))
def test_each_split_gets_both_classes_from_three_groups_of_each(real_count, fake_count, paired, domain_count, seed):
    group = np.r_[np.arange(real_count), np.arange(fake_count) + (0 if paired else real_count)]
    domain = np.r_[np.zeros(real_count, int), 1 + np.arange(fake_count) % domain_count]
    split = compute_splits(group, domain, seed=seed)
    assert len(set(zip(split, domain > 0, strict=True))) == 6


def test_group_has_the_same_split_in_another_set():
    anchors = np.arange(3000)
    full_split = compute_splits(anchors, anchors % 2, anchors=anchors)
    subset_split = compute_splits(np.arange(300), anchors[:300] % 2, anchors=anchors[::10])
    assert (subset_split == full_split[::10]).all()
    assert np.abs(np.bincount(full_split) / 3000 - SPLIT_FRACTIONS).max() < 0.03


def test_near_duplicate_search_returns_exactly_the_true_matches():
    rng = np.random.default_rng(0)
    bits = rng.random((20_000, 2, 256)) < 0.5
    bits[100:200, 0] = bits[:100, 0] ^ (rng.random((100, 256)) < 0.05)  # the same crop
    bits[300:400] = bits[200:300] ^ (rng.random((100, 2, 256)) < [[0.2], [0.01]])  # the same frame
    bits[500:600, 1] = bits[400:500, 1]  # another face on the same background
    actual = find_near_duplicates(np.packbits(bits, axis=2).view("<u8"), np.arange(len(bits)))
    assert actual.tolist() == [[first, first + 100] for first in [*range(100), *range(200, 300)]]
