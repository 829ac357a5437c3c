"""Class-balanced sampling of global batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.data.loading.order import iter_shuffled_batches
from supcon_mpl.data.selection.originals import OriginalMatcher
from supcon_mpl.data.selection.samples import Samples

FORGED = 2


class BalancedBatchSampler:
    """Global batches of `batch_size` indices into `samples`.

    With `labeled`, even positions hold real faces and odd positions fakes, so that every rank and every micro-batch
    is balanced, however rare a class is. `forgery_fraction` of the fakes are synthesized later, each from the
    preceding real face. With `paired`, the face that precedes a stored fake is its original.
    """

    def __init__(
        self,
        samples: Samples,
        labeled: bool,
        batch_size: int,
        seed: Sequence[int],
        forgery_fraction: float,
        paired: bool,
    ) -> None:
        self._sample_count, self._seed, self.labeled = len(samples), seed, labeled
        self.kinds = np.zeros(batch_size, int)
        """REAL, FAKE or FORGED for each batch position. Unlabeled faces count as REAL."""
        self.indices_by_kind: list[np.ndarray | None] = [None]
        """For each kind of stored face, its indices into `samples`; None for all of them."""
        if labeled:
            labels = samples.get_column("label")
            self.indices_by_kind = [np.flatnonzero(labels == REAL), np.flatnonzero(labels == FAKE)]
            forgery_fraction = forgery_fraction if (labels == FAKE).any() else 1
            self.kinds[1::2] = FAKE + np.diff(np.floor(np.arange(batch_size // 2 + 1) * forgery_fraction))
        self._original_matcher = OriginalMatcher(samples) if paired and FAKE in self.kinds else None
        uses_previous_views = self.kinds != REAL if self._original_matcher else self.kinds == FORGED
        self.view_source_indices = np.arange(batch_size) - uses_previous_views
        """The position whose random values each image uses. A fake uses its original's, so only the forgery differs."""

    def iter_batches(self, start_step: int) -> Iterator[np.ndarray]:
        """Yield the batches from `start_step` on. The index at a FORGED position is a placeholder."""
        stored_kinds = [kind for kind in range(len(self.indices_by_kind)) if kind in self.kinds]
        fake_indices = np.flatnonzero(self.kinds == FAKE)
        for kind_batches in zip(*(self._iter_kind_batches(kind, start_step) for kind in stored_kinds), strict=True):
            batch = np.zeros(len(self.kinds), np.int64)
            for kind, kind_batch in zip(stored_kinds, kind_batches, strict=True):
                batch[self.kinds == kind] = kind_batch
            if self._original_matcher:
                batch[fake_indices - 1] = self._original_matcher.find_originals(
                    batch[fake_indices], batch[fake_indices - 1]
                )
            yield batch

    def _iter_kind_batches(self, kind: int, start_step: int) -> Iterator[np.ndarray]:
        kind_indices = self.indices_by_kind[kind]
        sample_count = self._sample_count if kind_indices is None else len(kind_indices)
        for batch in iter_shuffled_batches(
            sample_count, int((self.kinds == kind).sum()), (*self._seed, kind), start_step
        ):
            yield batch if kind_indices is None else kind_indices[batch]
