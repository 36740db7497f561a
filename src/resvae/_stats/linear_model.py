"""Weighted least squares on covariate patterns, as matrices that map the patterns' means to estimates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

# A label of this many cells has half the weight of a large one. The rankings are the same from 10 to 30, and at 30
# three stray cells do not change the other labels' sets.
HALF_RELIABLE_CELLS = 30
_MIN_SINGULAR_VALUE = 1e-3  # memberships that were rounded before they were saved sum to 1 only approximately
_MAX_INESTIMABLE_WEIGHT = 0.05  # of a contrast's weights; rounding leaves far less, and confounding far more
_MAX_SPARSE_DENSITY = 0.05  # below it, SciPy's sparse products are faster than dense ones


def compute_shrinkage_weight(n_cells: np.ndarray, half_reliable: float = HALF_RELIABLE_CELLS) -> np.ndarray:
    """Return the weight, from 0 to 1, of a label or sample with `n_cells` cells."""
    return n_cells / (n_cells + half_reliable)


def choose_storage(matrix: Any) -> Any:
    """Return the matrix in the form that multiplies faster."""
    n_values = matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix)
    if n_values < _MAX_SPARSE_DENSITY * matrix.shape[0] * matrix.shape[1]:
        return sparse.csr_array(matrix)
    return to_dense(matrix)


def to_dense(matrix: Any) -> np.ndarray:
    """Return an array, whether or not the matrix is sparse."""
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@dataclass(frozen=True)
class LinearModel:
    """A regression on combinations, batches and covariates.

    The exclusive combinations are absorbed by subtracting their means (Frisch and Waugh 1933), so that only the few
    other columns need an inverse.
    """

    averaging: sparse.csr_array
    """Exclusive combinations by patterns: their unadjusted means. Without any, one row for all cells."""
    combination: np.ndarray
    """Each pattern's row in `averaging`."""
    centered: np.ndarray
    """Patterns by other columns, minus their combination's mean."""
    slopes: np.ndarray
    """Other columns by patterns."""
    base: sparse.csr_array
    """Combinations by rows of `averaging`: the mixture at which each is evaluated."""
    others: np.ndarray
    """Combinations by other columns: their values there."""
    offsets: np.ndarray
    """`others` minus the columns' mean in the mixture `base`."""
    effective_cells: np.ndarray
    """For each combination: the number of cells whose unadjusted mean has the variance of its estimate."""

    @classmethod
    def from_design(
        cls,
        memberships: sparse.csr_array,
        n_cells: np.ndarray,
        weights: np.ndarray,
        codes: np.ndarray,
        n_exclusive: int,
    ) -> LinearModel:
        """Solve the normal equations. `codes` is combinations by factors, with -1 where a factor is unspecified."""
        pattern_count, combination_count = len(weights), len(codes)
        combination = memberships[:, :n_exclusive].indices if n_exclusive else np.zeros(pattern_count, int)
        totals = np.bincount(combination, weights)
        means = sparse.csr_array((weights / totals[combination], (combination, np.arange(pattern_count))))
        columns = memberships[:, n_exclusive:].toarray()
        column_means = means @ columns
        centered = columns - column_means[combination]
        root = np.sqrt(weights)[:, None]
        norms = np.maximum(np.linalg.norm(columns * root, axis=0), 1e-30)
        left, singular, right = np.linalg.svd(centered * root / norms, full_matrices=False)
        is_kept = singular > _MIN_SINGULAR_VALUE
        slopes = (right[is_kept].T / singular[is_kept] / norms[:, None]) @ (left[:, is_kept] * root).T

        # A soft column that is crossed with a hard factor is evaluated only in the matching exclusive combinations.
        soft_codes, hard_codes = codes[n_exclusive:, None], codes[:n_exclusive]
        matches = np.ones((len(soft_codes), len(totals)), bool)
        if n_exclusive:
            matches = ((soft_codes == hard_codes) | (soft_codes < 0) | (hard_codes < 0)).all(axis=-1)
        soft_count, mixes = len(matches), matches * totals / (matches @ totals)[:, None]
        base = sparse.vstack([sparse.eye_array(n_exclusive, len(totals)), mixes], format="csr")
        same_factor = (codes[n_exclusive:] >= 0) @ (codes[n_exclusive:] >= 0).T
        shrinkage = compute_shrinkage_weight(np.bincount(combination, n_cells))
        # A label that is nearly confounded with a batch gets little weight in the average batch.
        for _ in range(3):
            others = np.tile(np.average(column_means, axis=0, weights=shrinkage), (combination_count, 1))
            others[:n_exclusive, :soft_count] *= (matches.T * shrinkage.sum() / (matches @ shrinkage))[:n_exclusive]
            others[n_exclusive:, :soft_count][same_factor] = np.eye(soft_count)[same_factor]
            offsets = others - base @ column_means
            variance = _compute_variances(base @ means, offsets, slopes, 1 / n_cells)
            shrinkage = compute_shrinkage_weight(1 / variance[:n_exclusive]) if n_exclusive else shrinkage
        return cls(means, combination, centered, slopes, base, others, offsets, 1 / variance)

    def compute_influence(self, weights: Any) -> Any:
        """Map rows of weights over the combinations to weights over the patterns' means."""
        unadjusted = sparse.csr_array(weights) @ self.base @ self.averaging
        return choose_storage(unadjusted + (weights @ self.offsets) @ self.slopes if self.slopes.any() else unadjusted)

    def predict_means(self, means: np.ndarray) -> np.ndarray:
        """Return the model's value for each pattern, from the patterns' means."""
        unadjusted = (self.averaging @ means)[self.combination]
        return unadjusted + self.centered @ (self.slopes @ means) if self.slopes.any() else unadjusted

    def compute_leverage(self) -> np.ndarray:
        """Return the weight of each pattern's mean in its own fitted value."""
        return self.averaging.sum(axis=0) + np.einsum("gc,cg->g", self.centered, self.slopes)

    def find_inestimable(self, contrasts: Any) -> np.ndarray:
        """Mask the contrasts of combinations that the design cannot separate from other effects."""
        needed = contrasts @ self.offsets
        return np.abs(needed - needed @ (self.slopes @ self.centered)).max(axis=1, initial=0) > _MAX_INESTIMABLE_WEIGHT

    def build_prediction_design(self, n_exclusive: int) -> sparse.csr_array:
        """Return, for each combination, the memberships at which it is estimated and decoded."""
        return sparse.hstack([self.base[:, :n_exclusive], self.others], format="csr", dtype=np.float32)


def _compute_variances(unadjusted: Any, offsets: np.ndarray, slopes: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the variance of each row of `unadjusted + offsets @ slopes`, without forming that dense matrix."""
    cross = np.sum(offsets * (unadjusted @ (slopes * variances).T), axis=1)
    return (
        unadjusted.power(2) @ variances
        + 2 * cross
        + np.sum((offsets @ ((slopes * variances) @ slopes.T)) * offsets, axis=1)
    )
