"""The order of samples: a function of the seed and the step alone, so there is no loader state to save.

Each epoch is a new shuffle of all samples, split into global batches. Every rank computes the same batches and
takes its slice of them, so the global batch does not depend on the world size.
"""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np


def iter_shuffled_batches(
    sample_count: int, batch_size: int, seed: Sequence[int], start_step: int
) -> Iterator[np.ndarray]:
    """Yield batches of `batch_size` indices below `sample_count` indefinitely, from `start_step` on.

    Each epoch drops its incomplete last batch. A set smaller than the batch is repeated.
    """
    copy_count = -(-batch_size // sample_count)
    steps_per_epoch = sample_count * copy_count // batch_size
    first_epoch, first_step = divmod(start_step, steps_per_epoch)
    for epoch in count(first_epoch):
        rng = np.random.default_rng([*seed, epoch])
        order = np.tile(np.arange(sample_count, dtype=np.uint32), (copy_count, 1))
        rng.permuted(order, axis=1, out=order)
        yield from order.ravel()[: steps_per_epoch * batch_size].reshape(steps_per_epoch, batch_size)[first_step:]
        first_step = 0
