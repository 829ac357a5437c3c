from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from supcon_mpl.data.loading.order import iter_shuffled_batches
from support.streams import create_batch_iterator, get_all_samples

sample_counts = st.integers(1, 300)


def take_batches(sample_count, batch_size, step_count, start_step=0):
    return np.array(list(islice(iter_shuffled_batches(sample_count, batch_size, [0], start_step), step_count)))


@given(sample_counts, st.integers(1, 16))
def test_an_epoch_repeats_no_sample_and_every_sample_is_eventually_used(sample_count, batch_size):
    step_count = max(1, sample_count // batch_size)
    batches = take_batches(sample_count, batch_size, 30 * step_count)
    assert len(np.unique(batches[:step_count])) == min(sample_count, step_count * batch_size)
    assert len(np.unique(batches)) == sample_count


@given(sample_counts, st.integers(1, 16), st.integers(0, 60))
def test_starting_at_a_step_continues_the_same_order(sample_count, batch_size, start_step):
    assert np.array_equal(
        take_batches(sample_count, batch_size, 20, start_step),
        take_batches(sample_count, batch_size, start_step + 20)[start_step:],
    )


def compute_repeated_pair_fraction(first, second):
    """Return the fraction of the same-batch pairs of `first` that are also in the same batch of `second`."""
    batch_indices = np.empty(second.size, int)
    batch_indices[second] = np.arange(len(second))[:, None]
    overlap_counts = np.concatenate([np.bincount(batch_indices[batch]) for batch in first])
    return (overlap_counts * (overlap_counts - 1)).sum() / (first.size * (first.shape[1] - 1))


@pytest.mark.parametrize(("labeled", "local_batch_size"), [(False, 7), (False, 448), (True, 8)])
def test_batches_are_reshuffled_on_64_ranks_at_224_px(toy_shards, labeled, local_batch_size):
    world_size, step_count, batch_size = 64, 100, 64 * local_batch_size
    real_and_fake = [np.argmax(toy_shards.samples["label"] == label) for label in (0, 1)]
    samples = get_all_samples(toy_shards)[np.resize(real_and_fake, step_count * batch_size)]

    def collect_epochs(seed, epoch_count):
        rank_slices = (
            slice(rank * local_batch_size, (rank + 1) * local_batch_size)
            for rank in range(world_size if local_batch_size < 448 else 0)
        )
        iterators = [
            create_batch_iterator(samples, batch_size, rank_slice, labeled, image_size=224, seed=seed)
            for rank_slice in rank_slices
        ]
        iterators = iterators or [create_batch_iterator(samples, batch_size, None, labeled, image_size=224, seed=seed)]
        return np.split(
            np.hstack([list(islice(iterator.iter_indices(0), epoch_count * step_count)) for iterator in iterators]),
            epoch_count,
        )

    (first, second), (other_seed,) = collect_epochs(0, 2), collect_epochs(1, 1)
    assert len(np.unique(first)) == len(samples)
    assert compute_repeated_pair_fraction(first, first) == 1
    assert compute_repeated_pair_fraction(first, second) < 0.012  # a uniform shuffle gives 0.01
    assert compute_repeated_pair_fraction(first, other_seed) < 0.012
