"""Which cells have a program, given its usage."""

from __future__ import annotations

import numpy as np

from resvae._data.factors import encode_one_hot


def compute_activity(usage: np.ndarray) -> np.ndarray:
    r"""Return cells by programs: 0 for an inactive cell and 1 for an active one, with a linear ramp between.

    The ramp is centred on half of the typical active level :math:`\sum u_+^3 / \sum u_+^2`, which holds however few
    cells are active.
    """
    positive = np.maximum(usage, 0)
    level = np.einsum("cp,cp,cp->p", positive, positive, positive) / (np.einsum("cp,cp->p", positive, positive) + 1e-30)
    return (2 * positive / (level + 1e-30) - 0.5).clip(0, 1)


def center_on_inactive_cells(usage: np.ndarray, rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Move the zero of cells by programs from the mean of each design row to the mean of its inactive cells.

    Otherwise the more cells of a label are active, the lower their usage. A cell's offset is a multiple of `scales`.
    """
    design, weights = (
        encode_one_hot(rows, rows.max() + 1).multiply(scales[:, None]).tocsr(),
        1 - compute_activity(usage),
    )
    return usage - design @ (design.T @ (weights * usage) / (design.power(2).T @ weights + 1e-30))
