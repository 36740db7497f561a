"""Expected counts for a binary matrix.

Detection saturates, so in a deep cell the rare features make up more of the ones than in a shallow cell. The expected
count given detection is linear in library size again. A feature is taken to be active in a proportion of the cells,
and there to have a Poisson count with mean `size factor * rate`. Without that proportion, a feature that is high in a
few cells would pass for a rare one, and seem enriched in shallow cells.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

_ITERATION_COUNT = 4  # of fitting rates and size factors in turn; more do not change the depth null's result
_BIN_COUNT = 16  # of cells, by their number of detected features
_ACTIVE_PROPORTIONS = 0.7 ** np.arange(12)  # from all cells to 2%
_MAX_DETECTED = 0.99  # of active cells, unless all are active: the rate of a feature that is never missed has no bound
_GRID = np.geomspace(1e-7, 1e3, 200)  # Poisson means from "never detected" to "always", in steps of 12%


@dataclass(frozen=True, eq=False)
class DetectionModel:
    """Each feature's rate where it is active, and how many features a cell detects at each size factor of the grid."""

    rates: np.ndarray
    n_detected: np.ndarray

    @classmethod
    def fit(cls, sample: csr_array) -> DetectionModel:
        """Fit the rates to how detection rises with library size, in cells that each have a value."""
        per_cell = np.diff(sample.indptr)
        # Features that the sample lacks share a last row, since a tile matrix has millions of them.
        row_of_feature = np.cumsum(is_seen := np.bincount(sample.indices, minlength=sample.shape[1]) > 0) - 1
        row_count = np.count_nonzero(is_seen) + 1
        row_of_feature[~is_seen] = row_count - 1
        multiplicity = np.bincount(row_of_feature, minlength=row_count)
        bins = np.array_split(np.argsort(per_cell, kind="stable"), min(_BIN_COUNT, len(per_cell)))
        bin_sizes, bin_means = np.array([(len(cells), per_cell[cells].mean()) for cells in bins]).T
        detections = np.array(
            [np.bincount(row_of_feature[sample[cells].indices], minlength=row_count) for cells in bins]
        ).T
        # Features in equally many cells have the same candidate rates, so the curves are computed once for them all.
        n_cells, feature_class = np.unique(detections.sum(axis=1), return_inverse=True)
        # Half a cell keeps the rates of features in no cell or in every cell finite.
        among_active = (np.clip(n_cells, 0.5, len(per_cell) - 0.5) / len(per_cell))[:, None] / _ACTIVE_PROPORTIONS
        possible = (among_active < _MAX_DETECTED) | (_ACTIVE_PROPORTIONS == 1)
        size_factors, prior = bin_means / bin_means.mean(), _ACTIVE_PROPORTIONS
        for _ in range(_ITERATION_COUNT):
            rates = _invert_on_grid(
                _compute_detection_probability(_GRID, size_factors) @ bin_sizes / len(per_cell), among_active
            )
            probabilities = _ACTIVE_PROPORTIONS[:, None] * _compute_detection_probability(rates, size_factors).clip(
                max=1 - 1e-9
            )
            log_missed = np.log1p(-probabilities)
            log_odds = np.log(probabilities) - log_missed
            constant = np.where(possible, log_missed @ bin_sizes + np.log(prior), -np.inf)
            scores = [np.einsum("fb,fb->f", detections, odds[feature_class]) for odds in log_odds.swapaxes(0, 1)]
            posterior = softmax(np.transpose(scores) + constant[feature_class], axis=1)
            prior = multiplicity @ posterior / sample.shape[1] + 1e-9
            weights = (
                np.array([np.bincount(feature_class, column) for column in posterior.T]).T * (n_cells > 0)[:, None]
            )
            n_detected = _compute_detection_probability(_GRID, rates.ravel()) @ (weights * _ACTIVE_PROPORTIONS).ravel()
            size_factors = _estimate_size_factors(n_detected, bin_means)
        mean_rates = np.exp((posterior * np.log(rates)[feature_class]).sum(axis=1)).astype(np.float32)
        return cls(mean_rates[row_of_feature], n_detected)

    def compute_expected_counts(self, block: csr_array) -> np.ndarray:
        """Return a count for each stored value."""
        per_cell = np.diff(block.indptr)
        size_factors = _estimate_size_factors(self.n_detected, per_cell).astype(np.float32)
        means = np.repeat(size_factors, per_cell) * self.rates[block.indices]
        return means / -np.expm1(-means)


def _compute_detection_probability(rates: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
    return -np.expm1(-np.multiply.outer(rates, size_factors))


def _estimate_size_factors(n_detected_on_grid: np.ndarray, n_detected: np.ndarray) -> np.ndarray:
    return _invert_on_grid(n_detected_on_grid, np.maximum(np.minimum(n_detected, n_detected_on_grid[-1] - 0.5), 0.5))


def _invert_on_grid(on_grid: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.exp(np.interp(np.log(targets), np.log(on_grid), np.log(_GRID)))
