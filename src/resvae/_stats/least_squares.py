"""Least squares and orthonormal bases for design matrices that may be rank-deficient."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from scipy import linalg, sparse, stats

_RANK_TOLERANCE = 1e-9  # of the largest eigenvalue of a Gram matrix


class Regression:
    """Least squares on a sparse design matrix, by the pseudoinverse of its Gram matrix."""

    def __init__(self, design_matrix: sparse.csr_array) -> None:
        self.design_matrix = design_matrix
        self._gram = (design_matrix.T @ design_matrix).toarray()
        self._inverse_gram, self.rank = linalg.pinvh(self._gram, rtol=_RANK_TOLERANCE, return_rank=True)

    def fit_coefficients(self, values: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Return the coefficients of each column of `values`."""
        return self._inverse_gram @ (self.design_matrix.T @ values)

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return `values` minus their fit."""
        return values - self.design_matrix @ self.fit_coefficients(values)

    def can_estimate(self, contrasts: np.ndarray) -> bool:
        """Return whether the contrasts, which are rows over the leading columns, are in the design's row space."""
        projection = (self._inverse_gram @ self._gram)[: contrasts.shape[1]]
        return np.allclose(contrasts @ projection, contrasts @ np.eye(*projection.shape), atol=1e-4)

    def test_contrasts(self, values: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
        """Return contrasts by columns of `values`: the p-value of the t-test that the contrast is positive."""
        columns, degrees_of_freedom = slice(contrasts.shape[1]), max(len(values) - self.rank, 1)
        variances = np.outer(
            ((contrasts @ self._inverse_gram[columns, columns]) * contrasts).sum(axis=1),
            (self.compute_residuals(values) ** 2).sum(axis=0) / degrees_of_freedom,
        )
        estimates = contrasts @ self.fit_coefficients(values)[columns]
        return stats.t.sf(estimates * invert_sqrt(variances), degrees_of_freedom)


def stack_columns(blocks: Iterable[np.ndarray | sparse.sparray]) -> sparse.csr_array:
    """Concatenate dense and sparse blocks of columns into one design matrix."""
    return sparse.hstack([sparse.csr_array(block, dtype=float) for block in blocks], format="csr")


def invert_sqrt(values: np.ndarray, minimum: float | np.ndarray = 0) -> np.ndarray:
    """Return the inverse square root of the values above `minimum`, and 0 for the others."""
    return 1 / np.sqrt(np.where(values > minimum, values, np.inf))


def orthonormalize(columns: np.ndarray, max_rank: int | None = None) -> np.ndarray:
    """Return the leading left singular vectors of columns that had norms of at least 1 before any projection."""
    eigenvalues, eigenvectors = np.linalg.eigh(columns.T @ columns)
    kept = np.flatnonzero(eigenvalues > _RANK_TOLERANCE * eigenvalues.max(initial=1))[::-1][:max_rank]
    return columns @ (eigenvectors[:, kept] / np.sqrt(eigenvalues[kept]))
