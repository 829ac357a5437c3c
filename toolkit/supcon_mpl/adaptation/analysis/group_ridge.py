"""Ridge regression whose predictions for each group, when that group is left out, come in closed form."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from supcon_mpl.engine.kernels.linear import linear

INTERCEPT_FEATURE = 3.0
"""The value of a constant feature. Beside rows of unit norm, it leaves the intercept almost unpenalized."""


class RidgeFit(NamedTuple):
    weights: Tensor
    held_out: np.ndarray
    """Each row's score under the weights that were fitted without its group.

    It excludes the intercept, which moves against the left-out label and would bias a ranking of these scores.
    """
    squared_error: float
    """The mean leave-one-group-out error, with the intercept."""


class GroupRidge:
    def __init__(self, features: Tensor, groups: np.ndarray, penalty: float) -> None:
        """Factorize `features`, which is [rows, width]. The cost is cubic in the smaller of the two."""
        self._row_basis = None
        if len(features) < features.shape[1]:
            self._row_basis, coordinates = torch.linalg.qr(features.T)
            features = coordinates.T
        columns = F.pad(features, (0, 1), value=INTERCEPT_FEATURE).T.contiguous()
        gram = linear(columns, columns)
        gram.diagonal().add_(penalty)
        self._factor = torch.linalg.cholesky(gram)
        self._basis = torch.linalg.solve_triangular(self._factor, columns, upper=False).T.contiguous()
        self._inverse_blocks = []
        for members in _list_members_by_group_size(groups):
            block = self._basis[members]
            self._inverse_blocks.append((members, (torch.eye(members.shape[1]) - block @ block.mT).inverse()))

    def fit_targets(self, targets: np.ndarray) -> RidgeFit:
        values = torch.from_numpy(targets).float()
        projection = values @ self._basis
        coefficients = torch.linalg.solve_triangular(self._factor.T, projection[:, None], upper=True)[:, 0]
        errors, intercepts = values - self._basis @ projection, coefficients[-1].repeat(len(values))
        for members, inverse in self._inverse_blocks:
            errors[members] = (inverse @ errors[members][..., None])[..., 0]
            intercepts[members] -= (self._basis[members, -1] * errors[members]).sum(1, keepdim=True) / self._factor[
                -1, -1
            ]
        return RidgeFit(
            coefficients[:-1] if self._row_basis is None else self._row_basis @ coefficients[:-1],
            (values - errors - INTERCEPT_FEATURE * intercepts).double().numpy(),
            errors.square().mean().item(),
        )


def compute_rms_norm(rows: Tensor) -> Tensor:
    return rows.square().sum(1).mean().sqrt().clamp(min=1e-6)


def _list_members_by_group_size(groups: np.ndarray) -> list[Tensor]:
    """Return row indices as one [groups, size] tensor for each group size."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [torch.from_numpy(order[starts[sizes == size, None] + np.arange(size)]) for size in np.unique(sizes)]
