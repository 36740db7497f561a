"""The test between cells: a weighted linear model of each feature's proportion of a cell's counts."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from resvae._data.sufficient_statistics import SufficientStatistics
from resvae._stats.linear_model import LinearModel, choose_storage

PSEUDO_PROPORTION = 1e-6  # a hundredth of a count in 10,000: it only keeps log2fc finite
_POOLED_DEGREES = 20  # added to the degrees of freedom, since the variance is never below the one pooled over all cells
_MAX_LEVERAGE = 0.9  # a covariate pattern of one cell has a leverage of 1
_MAX_OUTLIER_COUNT = 5  # doublets and debris raise a feature in up to about this many cells of a label
_ROUNDING = 1e-4  # the relative error of sums in single precision, which must not become significant


def compute_log2fc(mean: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return log2 fold changes of mean proportions."""
    return np.log2((mean + PSEUDO_PROPORTION) / (np.maximum(reference, 0) + PSEUDO_PROPORTION))


class CellVariances:
    r"""The residual variance of each feature, which all contrasts share.

    With weights :math:`w`, residuals :math:`e` and leverages :math:`h`, `squares` holds each covariate pattern's
    :math:`\sum w^2 e^2 / (1 - h)`. Their total is matched by a negative binomial variance
    :math:`\sum \kappa \hat y + \phi w^2 \hat y^2`, with `count_scale` :math:`\kappa \le 1` and
    `dispersion` :math:`\phi`.
    """

    def __init__(self, sums: SufficientStatistics, cell_counts: np.ndarray, model: LinearModel) -> None:
        self.sums, self.cell_counts, self.model = sums, cell_counts, model
        leverage = model.compute_leverage() * sums.squared_weight / sums.weight**2
        self.residual_fraction = 1 - np.minimum(leverage, _MAX_LEVERAGE)
        self.squares = np.empty(sums.weighted_sum.shape, np.float32)
        self.count_scale, self.dispersion = np.empty((2, sums.weighted_sum.shape[-1]), np.float32)

    def estimate_block(self, features: slice) -> None:
        """Fill in the estimates of a block of features."""
        fitted = self.model.predict_means(self.sums.compute_means(features))
        squares = self.sums.compute_residual_squares(fitted, features) / self.residual_fraction[:, None]
        self.squares[:, features] = squares
        np.maximum(fitted, 0, out=fitted)
        observed, poisson = squares.sum(axis=0), self.cell_counts @ fitted + 1e-300
        self.count_scale[features] = np.minimum(observed / poisson, 1)
        self.dispersion[features] = np.maximum(observed - poisson, 0) / (self.sums.squared_weight @ fitted**2 + 1e-300)


class CellTest:
    """Standard errors that take the cells as independent.

    `group` and `reference` are contrasts by covariate patterns: the weights of the patterns' means. The variance of
    their difference is the larger of two estimates. The HC2 sandwich (MacKinnon and White 1985) is right when labels
    differ in variance, and keeps a few outlying cells from being significant. It is zero for a small label that lacks a
    rare feature by chance, which the negative binomial variance under the null covers.
    """

    def __init__(self, variances: CellVariances, group: Any, reference: Any) -> None:
        self.variances, sums, cell_counts = variances, variances.sums, variances.cell_counts
        group, reference, difference = map(choose_storage, (group, reference, group - reference))
        scale = sums.weight**-2
        # The sandwich variances of the two means and their covariance are these matrices times `squares`.
        products = [
            choose_storage(a * b * scale) for a, b in [(group, group), (reference, reference), (group, reference)]
        ]
        self.products = [matrix.astype(np.float32) for matrix in products]
        noise_in, noise_out, covariance = (matrix @ cell_counts for matrix in products)
        influence = choose_storage(difference**2 * scale)
        noise = influence @ cell_counts
        satterthwaite = noise**2 / (influence**2 @ (cell_counts / variances.residual_fraction))
        self.degrees_of_freedom = satterthwaite + _POOLED_DEGREES
        # Under the null, the best estimate of the common mean is this far from the reference toward the group.
        null_weight = (noise_out - covariance) / noise
        coefficients = [null_weight, noise_in, noise_out, noise, influence @ sums.squared_weight]
        self.coefficients = np.column_stack(coefficients).astype(np.float32)

    def compute_errors(
        self, features: slice, mean_in: np.ndarray, mean_out: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors of `mean_in - mean_out` and, by the delta method, of their `log2fc`."""
        squares = np.ascontiguousarray(self.variances.squares[:, features])
        sandwich = (np.ascontiguousarray(matrix @ squares) for matrix in self.products)
        means = map(np.ascontiguousarray, (mean_in, mean_out))
        count_scale, dispersion = self.variances.count_scale[features], self.variances.dispersion[features]
        return _compute_errors(*means, *sandwich, count_scale, dispersion, self.coefficients)  # type: ignore[call-arg]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _compute_errors(
    mean_in: np.ndarray,
    mean_out: np.ndarray,
    variance_in: np.ndarray,
    variance_out: np.ndarray,
    covariance: np.ndarray,
    count_scale: np.ndarray,
    dispersion: np.ndarray,
    coefficients: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    error, log2fc_se = np.empty_like(mean_in), np.empty_like(mean_in)
    for row in range(len(mean_in)):
        null_weight, noise_in, noise_out, noise, dispersion_noise = coefficients[row]
        for column in range(len(count_scale)):
            first, second, scale = mean_in[row, column], mean_out[row, column], count_scale[column]
            sandwich = variance_in[row, column] + variance_out[row, column] - 2.0 * covariance[row, column]
            # The square-root scale removes the variance that a small label's strong marker has from its high mean.
            # A difference that is due to k outlying cells has a squared t of about k, and keeps its variance.
            root_factor = (0.5 + 0.5 * np.sqrt(max(min(first, second), 0.0) / max(first, second, 1e-30))) ** 2
            outlier_factor = _MAX_OUTLIER_COUNT * sandwich / ((first - second) ** 2 + 1e-30)
            sandwich *= max(root_factor, min(outlier_factor, 1.0))
            null_mean = max(second + (first - second) * null_weight, 0.0)
            under_null = (
                noise * scale + (dispersion_noise * dispersion[column] + _ROUNDING**2) * null_mean
            ) * null_mean
            error[row, column] = np.sqrt(max(sandwich, under_null) + 1e-30)

            inverse_in, inverse_out = (
                1 / (max(first, 0.0) + PSEUDO_PROPORTION),
                1 / (max(second, 0.0) + PSEUDO_PROPORTION),
            )
            # The pseudocount's Poisson variance keeps the error of a mean of zero from being zero.
            log_variance = (variance_in[row, column] + noise_in * scale * PSEUDO_PROPORTION) * inverse_in**2
            log_variance += (variance_out[row, column] + noise_out * scale * PSEUDO_PROPORTION) * inverse_out**2
            log_variance -= 2 * covariance[row, column] * inverse_in * inverse_out
            log2fc_se[row, column] = np.sqrt(max(log_variance, 0.0)) / np.log(2)
    return error, log2fc_se
