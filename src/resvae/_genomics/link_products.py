"""Sums over cells from which all statistics of gene-peak pairs follow, in one pass over the peak matrix."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
from scipy import sparse

from resvae._stats.least_squares import Regression
from resvae._threads import map_in_threads

_MIN_BLOCK_SIZE = 1000  # cells; each block rewrites all the sums


@dataclass(frozen=True)
class Projections:
    """The inner products of each feature with the columns of a basis."""

    coordinates: np.ndarray
    """Features by basis columns."""
    squared_norms: np.ndarray

    @classmethod
    def allocate(cls, feature_count: int, column_count: int) -> Projections:
        """Return zeros to accumulate into."""
        return cls(np.zeros((feature_count, column_count), np.float32), np.zeros(feature_count))

    def add_block(self, block: sparse.csc_array, basis_rows: np.ndarray) -> None:
        """Add the contribution of a block of cells."""
        _add_projections(block.indptr, block.indices, block.data, basis_rows, self.coordinates, self.squared_norms)


@dataclass(frozen=True)
class PairProducts:
    """The sums for a list of pairs. Below, x is a peak's value and r the residual of a gene within its stratum."""

    genes: Projections
    peaks: Projections
    residual_squared_norms: np.ndarray
    """For each gene: the sum of r squared."""
    sums: np.ndarray
    """Pairs by 2: the sums of x r and of its square."""
    subsample_sums: np.ndarray
    """The leading pairs by members: the sum of x r over the member's cells."""


def accumulate_products(
    expression: sparse.csr_array,
    peak_blocks: Iterable[sparse.csr_array],
    *,
    peak_count: int,
    basis: np.ndarray,
    within_regression: Regression,
    pair_genes: np.ndarray,
    pair_peaks: np.ndarray,
    subsamples: np.ndarray,
    subsampled_pair_count: int,
    thread_count: int,
) -> PairProducts:
    """Compute the sums. `peak_blocks` yields the rows of `expression` in order; `subsamples` is cells by members."""
    products = PairProducts(
        genes=Projections.allocate(expression.shape[1], basis.shape[1]),
        peaks=Projections.allocate(peak_count, basis.shape[1]),
        residual_squared_norms=np.zeros(expression.shape[1]),
        sums=np.zeros((len(pair_genes), 2), np.float32),
        subsample_sums=np.zeros((subsampled_pair_count, subsamples.shape[1]), np.float32),
    )
    coefficients = np.ascontiguousarray(within_regression.fit_coefficients(expression), np.float32)
    design_matrix, start = within_regression.design_matrix.astype(np.float32), 0

    def add_projections(cells: slice, genes: sparse.csc_array, peaks: sparse.csc_array) -> None:
        products.genes.add_block(genes, basis[cells])
        products.peaks.add_block(peaks, basis[cells])

    def add_pair_products(cells: slice, genes: sparse.csc_array, peaks: sparse.csc_array) -> None:
        residuals = genes.T.toarray()
        residuals -= (design_matrix[cells] @ coefficients).T
        products.residual_squared_norms[:] += np.einsum("ij,ij->i", residuals, residuals)
        _add_pair_products(
            *(peaks.indptr, peaks.indices, peaks.data, residuals, pair_genes, pair_peaks),
            *(subsamples[cells].astype(np.float32, order="C"), products.sums, products.subsample_sums),
        )

    for block in _merge_blocks(peak_blocks):
        cells, start = slice(start, start + block.shape[0]), start + block.shape[0]
        arguments = cells, expression[cells].tocsc(), block.tocsc()
        tasks = [partial(add, *arguments) for add in (add_projections, add_pair_products)]
        list(map_in_threads(operator.call, tasks, thread_count))
    return products


def _merge_blocks(blocks: Iterable[sparse.csr_array]) -> Iterator[sparse.csr_array]:
    """Concatenate consecutive blocks up to `_MIN_BLOCK_SIZE` cells."""
    pending = []
    for block in blocks:
        pending.append(block)
        if sum(part.shape[0] for part in pending) >= _MIN_BLOCK_SIZE:
            yield sparse.vstack(pending, format="csr")
            pending = []
    if pending:
        yield sparse.vstack(pending, format="csr")


@numba.njit(cache=True, nogil=True, fastmath=True)
def _add_projections(
    indptr: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    basis_rows: np.ndarray,
    coordinates: np.ndarray,
    squared_norms: np.ndarray,
) -> None:
    for feature in range(len(indptr) - 1):
        output = coordinates[feature]
        for entry in range(indptr[feature], indptr[feature + 1]):
            value, row = values[entry], basis_rows[cells[entry]]
            squared_norms[feature] += value * value
            for column in range(len(row)):
                output[column] += value * row[column]


@numba.njit(cache=True, nogil=True, fastmath=True)
def _add_pair_products(
    indptr: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    residuals: np.ndarray,
    pair_genes: np.ndarray,
    pair_peaks: np.ndarray,
    subsamples: np.ndarray,
    sums: np.ndarray,
    subsample_sums: np.ndarray,
) -> None:
    for pair in range(len(pair_genes)):
        row, peak = residuals[pair_genes[pair]], pair_peaks[pair]
        total = squared_total = np.float32(0)
        for entry in range(indptr[peak], indptr[peak + 1]):
            product = values[entry] * row[cells[entry]]
            total += product
            squared_total += product * product
            if pair < len(subsample_sums):
                for member in range(subsamples.shape[1]):
                    subsample_sums[pair, member] += product * subsamples[cells[entry], member]
        sums[pair, 0] += total
        sums[pair, 1] += squared_total
