"""The adjustment of pseudobulks for batches and covariates that vary between their cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

_MIN_WITHIN_FRACTION = 0.05  # of a direction's variance; with less, its effect is estimated between samples
_MIN_FACTOR = 0.1  # a linear fit may extrapolate to a mean of zero


@dataclass(frozen=True)
class BatchAdjustment:
    """The nuisance columns, split into uncorrelated directions that vary within pseudobulks or only between them."""

    factors: np.ndarray
    """Pseudobulks by features: the effect of the cell-level directions, by which a mean is to be divided."""
    cell_level: np.ndarray
    """Pseudobulks by cell-level directions. A difference of 1 adds the variance of one cell to a contrast."""
    sample_level: np.ndarray
    """Pseudobulks by standardized sample-level directions, which the sample test takes as regressors."""


def estimate_batch_adjustment(cell_counts: sparse.csr_array, columns: np.ndarray, means: np.ndarray) -> BatchAdjustment:
    r"""Regress the patterns' `means` on the nuisance `columns`, within pseudobulks.

    `cell_counts` is pseudobulks by covariate patterns. This is the within estimator of a fixed-effects model (Frisch
    and Waugh 1933). For a direction :math:`z` and patterns :math:`p` of pseudobulks :math:`b`, the slope is

    .. math:: \sum_p n_p (z_p - \bar z_b) y_p \Big/ \sum_p n_p (z_p - \bar z_b)^2,

    so it uses no degree of freedom between samples, and its cost is linear in the number of columns.
    """
    pattern_sizes, pseudobulk_sizes = cell_counts.sum(axis=0), cell_counts.sum(axis=1)
    averaging, total = sparse.diags_array(1 / pseudobulk_sizes) @ cell_counts, pattern_sizes.sum()

    def compute_covariance(values: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh((values.T * sizes) @ values / total)

    columns = columns - pattern_sizes @ columns / total
    variances, axes = compute_covariance(columns, pattern_sizes)
    directions = columns @ (axes[:, variances > 1e-6] / np.sqrt(variances[variances > 1e-6]))
    between_fractions, axes = compute_covariance(averaging @ directions, pseudobulk_sizes)
    directions, is_within = directions @ axes, 1 - between_fractions >= _MIN_WITHIN_FRACTION
    sample_level, directions = averaging @ directions[:, ~is_within], directions[:, is_within]
    if not is_within.any():
        return BatchAdjustment(np.ones((len(sample_level), 1), means.dtype), sample_level[:, :0], sample_level)

    centers = averaging @ directions
    scatter = cell_counts @ directions**2 - pseudobulk_sizes[:, None] * centers**2
    information = scatter.sum(axis=0)
    deviations = pattern_sizes[:, None] * directions - cell_counts.T @ centers
    slopes = (deviations / information).T.astype(means.dtype) @ means
    # The slope is made relative to the mean of the pseudobulks that determine it, taken at the average batch.
    weights = (scatter / information).T
    level = (weights @ averaging).astype(means.dtype) @ means
    baseline = np.maximum(level - (weights @ centers).astype(means.dtype) @ slopes, _MIN_FACTOR * level + 1e-20)
    factors = np.maximum(1 + centers.astype(means.dtype) @ (slopes / baseline), _MIN_FACTOR)
    return BatchAdjustment(factors, centers / np.sqrt(information), sample_level)
