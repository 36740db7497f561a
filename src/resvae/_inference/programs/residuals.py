"""Pearson residuals of counts from the design, as a sparse matrix less a projection, so that they are never dense."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from resvae._data.blocks import replace_values
from resvae._data.factors import encode_one_hot

_MIN_VARIANCE = 0.03  # in squared counts; it keeps one count of a rare feature from being an outlier
_MAX_RESIDUAL = 6  # standard deviations; it bounds the influence of one cell
_DISPERSION_RANGE = (0.01, 100)
_RIDGE = 1e-6  # of the diagonal, for design columns that others span


class DesignProjection:
    """Removes by least squares what the columns of a design matrix, with scaled rows, explain."""

    def __init__(self, design: sparse.csr_array, row_scales: np.ndarray) -> None:
        self.design = sparse.csr_array(sparse.diags_array(row_scales) @ design, dtype=np.float32)
        gram = (self.design.T @ self.design).astype(float)
        self._factors = splu(sparse.csc_array(gram + sparse.diags_array(_RIDGE * gram.diagonal() + 1e-12)))

    def solve(self, products: np.ndarray) -> np.ndarray:
        """Return the coefficients of targets whose products with the design's columns are `products`."""
        return self._factors.solve(products.astype(float)).astype(np.float32)

    def remove(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of cells by columns."""
        return values - self.design @ self.solve(self.design.T @ values)


@dataclass(frozen=True)
class CountModel:
    r"""Negative binomial counts of one library around the means of the design rows.

    A cell of row :math:`r` has the mean :math:`d m_r`, where its depth :math:`d` is its size over the row's mean size.
    The size sums its counts, each divided by the feature's Fano factor, so that one dominant and variable feature does
    not make all others covary. A count is standardised to :math:`x / \sqrt{d (m_r + m_r^2 / \theta + \epsilon)}`,
    which after centring is a Pearson residual (Lause et al. 2021).
    """

    columns: np.ndarray
    """The modelled features, as column indices of the user's matrix."""
    size_weights: np.ndarray
    """For every column of the user's matrix. It is 0 outside the library."""
    row_sizes: np.ndarray
    means: np.ndarray
    """Design rows by features."""
    inverse_dispersion: np.ndarray

    @classmethod
    def fit(cls, all_counts: sparse.csr_array, library: np.ndarray, rows: np.ndarray, row_count: int) -> CountModel:
        """Estimate the columns with the indices in `library` by the method of moments, in the cells with counts."""
        counts, by_row = all_counts[:, library], encode_one_hot(rows, row_count).T.tocsr()
        cell_counts = np.maximum(by_row @ (np.diff(counts.indptr) > 0), 1).astype(np.float32)
        means = (by_row @ counts).toarray() / cell_counts[:, None]
        totals, squares = cell_counts @ means, counts.power(2).sum(axis=0, dtype=float)

        def measure_excess_variance(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            sizes = counts @ weights
            row_sizes = np.maximum(by_row @ sizes / cell_counts, 1e-30)
            depths = by_row.multiply(sizes / row_sizes[rows]).tocsr()
            squared_means = depths.power(2).sum(axis=1) @ np.square(means)
            residual_squares = squares - 2 * (depths @ counts).multiply(means).sum(axis=0) + squared_means
            return np.maximum(residual_squares - totals, 0), squared_means, row_sizes

        size_weights = np.zeros(all_counts.shape[1], np.float32)
        excess = measure_excess_variance(np.ones(len(library), np.float32))[0]
        size_weights[library] = (totals + 1) / (totals + 1 + excess)
        excess, squared_means, row_sizes = measure_excess_variance(size_weights[library])
        dispersion = (excess / np.maximum(squared_means, 1e-30)).clip(*_DISPERSION_RANGE)
        return cls(library, size_weights, row_sizes, means, 1 / dispersion.astype(np.float32))

    def subset_features(self, features: np.ndarray) -> CountModel:
        """Model only the features with these indices. Depths still count all."""
        columns, means = self.columns[features], self.means.take(features, axis=1)
        return CountModel(columns, self.size_weights, self.row_sizes, means, self.inverse_dispersion[features])

    @cached_property
    def deviations(self) -> np.ndarray:
        """Design rows by features: the standard deviation at depth 1."""
        return np.sqrt(self.means * (1 + self.means / self.inverse_dispersion) + _MIN_VARIANCE)

    def standardize_counts(
        self, all_counts: sparse.csr_array, rows: np.ndarray
    ) -> tuple[np.ndarray, sparse.csr_array, sparse.csr_array]:
        """Return the depths, the counts with outliers clipped, and those counts standardised but not centred."""
        counts = all_counts[:, self.columns]
        depths, lengths = (all_counts @ self.size_weights / self.row_sizes[rows]).astype("f4"), np.diff(counts.indptr)
        entries = np.repeat(rows.astype(np.intp) * counts.shape[1], lengths) + counts.indices
        scales = self.deviations.take(entries) * np.repeat(np.sqrt(depths), lengths) + 1e-30
        clipped = np.minimum(
            counts.data, self.means.take(entries) * np.repeat(depths, lengths) + _MAX_RESIDUAL * scales
        )
        return depths, replace_values(counts, clipped), replace_values(counts, clipped / scales)


class LibraryResiduals:
    """The residuals of one library in some cells. They are zero in a cell that lacks the library."""

    def __init__(
        self, model: CountModel, all_counts: sparse.csr_array, rows: np.ndarray, design: sparse.csr_array
    ) -> None:
        self.model, self.rows = model, rows
        self.depths, self.counts, self.standardized = model.standardize_counts(all_counts, rows)
        self.totals = all_counts @ (model.size_weights > 0).astype(np.float32)
        self.projection = DesignProjection(design, np.sqrt(self.depths))

    def to_dense(self, features: np.ndarray) -> np.ndarray:
        """Return the residuals of the features with these indices."""
        return self.projection.remove(self.standardized[:, features].toarray())

    def compute_sums_of_squares(self) -> np.ndarray:
        """Return each feature's sum of squared residuals."""
        products = (self.projection.design.T @ self.standardized).toarray()
        explained = np.einsum("df,df->f", products, self.projection.solve(products))
        return np.maximum(self.standardized.power(2).sum(axis=0) - explained, 0)
