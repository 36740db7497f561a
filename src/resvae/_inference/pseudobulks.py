"""The batch-adjusted mean of each label combination in each sample."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from resvae._data.factors import encode_one_hot, normalize_rows
from resvae._data.library_sizes import compute_median_ratio_factors
from resvae._data.replicates import MIN_REPLICATE_CELLS, is_aggregated
from resvae._stats.linear_model import compute_shrinkage_weight

from .batch_adjustment import estimate_batch_adjustment
from .fit import Fit
from .sample_profiles import PRIOR_SQUARED_CV, SampleProfiles, transform_to_logs

_BACKFITTING_ITERATIONS = 3


class Pseudobulks:
    """One pseudobulk for each column of `memberships` in each sample.

    `memberships` is covariate patterns by columns, with at most one entry in each row. The means are adjusted for the
    columns of the design matrix outside `block`. `scores` is each pattern's value of the tested regressor.
    """

    def __init__(self, fit: Fit, memberships: sparse.csr_array, block: np.ndarray, scores: np.ndarray) -> None:
        patterns, sums, column_count = fit.groups, fit.sums, memberships.shape[1]
        samples = np.zeros(len(patterns), int) if patterns.sample is None else patterns.sample
        entries = memberships.tocoo()
        pattern, column = (np.asarray(indices, np.int64) for indices in entries.coords)
        pairs, pseudobulk = np.unique(samples[pattern] * column_count + column, return_inverse=True)
        self.sample, self.column = np.divmod(pairs, column_count)
        self.n_cells = np.bincount(pseudobulk, entries.data * patterns.n_cells[pattern])
        self.n_detections = np.bincount(pseudobulk, entries.data * sums.squared_weight[pattern])
        self.shrinkage_weight = compute_shrinkage_weight(self.n_cells)
        weights = sparse.csr_array(
            (entries.data * sums.weight[pattern], (pseudobulk, pattern)), (len(pairs), len(patterns))
        )
        pooling, pattern_means = normalize_rows(weights), sums.weighted_sum / sums.weight.astype(np.float32)[:, None]
        nuisance = patterns.memberships[:, np.setdiff1d(np.arange(patterns.memberships.shape[1]), block)].toarray()
        adjustment = estimate_batch_adjustment(pooling.multiply(self.n_cells[:, None]).tocsr(), nuisance, pattern_means)
        self.cell_level_covariates = adjustment.cell_level
        self.means = pooling.astype(np.float32) @ pattern_means / adjustment.factors
        self.regressors = np.column_stack([pooling @ scores, adjustment.sample_level])
        self.averaging = normalize_rows(encode_one_hot(self.column, column_count).T.multiply(self.shrinkage_weight))
        self.column_means = self.averaging.astype(np.float32) @ self.means

        # The sampling variance of a pseudobulk is `variance_factor * cell_variance[column]`, and its Poisson variance
        # is at most `count_factor * mean`.
        squared_pooling, inverse_sizes = pooling.power(2), sums.squared_weight / sums.weight**2
        self.variance_factor = squared_pooling @ inverse_sizes
        count_factors = patterns.n_cells / sums.weight**2
        if is_aggregated(np.bincount(pseudobulk, patterns.n_cells[pattern])):
            # Rows of summed counts have no cell-level variance. Their smallest positive value is one count.
            count_factors = np.minimum(pattern_means.min(axis=1, where=pattern_means > 0, initial=1), count_factors)
            self.cell_variance, self.count_size = self.column_means, np.ones(self.means.shape[1], np.float32)
            self.variance_factor = squared_pooling @ count_factors
            self.n_cells = np.maximum(self.n_cells, MIN_REPLICATE_CELLS)
        else:
            # The cells' variance is pooled over the samples. In a small sample it is taken around the column's mean,
            # since a label may have one cell in each.
            is_small = self.n_cells[pseudobulk] < MIN_REPLICATE_CELLS
            pattern_means[pattern[is_small]] = self.column_means[column[is_small]]
            residual_fraction = 1 - inverse_sizes
            residual_fraction[pattern[is_small]] = 1 - 1 / np.maximum(entries.T @ patterns.n_cells, 1)[column[is_small]]
            squares = sums.compute_residual_squares(pattern_means) * (residual_fraction > 1e-6)[:, None]
            column_df = np.maximum(entries.T @ (sums.squared_weight * residual_fraction), 1)
            self.cell_variance = (entries.T @ squares / column_df[:, None]).astype(np.float32)
            poisson_squares = np.maximum((patterns.n_cells * residual_fraction) @ pattern_means, 1e-30)
            self.count_size = np.minimum(squares.sum(axis=0) / poisson_squares, 1).astype(np.float32)
        self.count_factor = squared_pooling @ count_factors

    def normalize_columns(self, stratum_of_column: np.ndarray) -> None:
        """Scale the pseudobulks so that the median feature is constant within each stratum."""
        for stratum in np.unique(stratum_of_column[self.column]):
            rows = stratum_of_column[self.column] == stratum
            factors = compute_median_ratio_factors(self.means[rows], self.n_cells[rows], self.n_detections[rows])
            self.means[rows] *= factors[:, None]
        self.column_means = self.averaging.astype(np.float32) @ self.means

    def compute_profiles(self, weights: np.ndarray) -> SampleProfiles:
        """Return the profile of a weighted mean of columns in each sample.

        A profile is the weighted mean of the columns' means, plus the sample's mean deviation from the columns that it
        has. A sample's composition therefore does not shift it.
        """
        used = np.flatnonzero(weights[self.column] > 1e-12)
        samples, row = np.unique(self.sample[used], return_inverse=True)
        entries = (weights[self.column] * self.shrinkage_weight)[used]
        mixing = normalize_rows(sparse.csr_array((entries, (row, used)), (len(samples), len(self.sample))))
        to_columns, squared_mixing = encode_one_hot(self.column, len(weights)), mixing.power(2)
        imputed = weights - (mixing @ to_columns).toarray()
        regressors = mixing @ self.regressors + imputed @ (self.averaging @ self.regressors)
        # Where the samples underrepresent a column, the error of its mean enters all their profiles alike.
        sample_weights = compute_shrinkage_weight(mixing.sign() @ self.n_cells)
        squared_offsets = np.square(sample_weights @ imputed / max(sample_weights.sum(), 1e-30))
        squared_averaging = self.averaging.power(2)
        common_variance = (squared_offsets * (squared_averaging @ self.variance_factor)) @ self.cell_variance
        common_variance += (squared_offsets * squared_averaging.sum(axis=1) * PRIOR_SQUARED_CV) @ self.column_means**2
        return SampleProfiles(
            samples,
            mixing.sign() @ self.n_cells,
            mixing.astype(np.float32) @ self.means + imputed.astype(np.float32) @ self.column_means,
            (squared_mixing.multiply(self.variance_factor) @ to_columns).toarray().astype(np.float32)
            @ self.cell_variance,
            (squared_mixing @ self.count_factor).astype(np.float32),
            regressors[:, 0],
            regressors[:, 1:],
            common_variance,
            max(mixing.sum(axis=0) @ self.averaging.sum(axis=0) - 1, 0),
        )

    def compute_residual_variance(self, columns: np.ndarray, *, paired: bool) -> tuple[np.ndarray, float]:
        """Return the residual variance of the log means in the masked `columns`, and its degrees of freedom.

        The model has an effect for each column, and if `paired` for each sample. The variance is relative to the prior
        variance of `transform_to_logs`.
        """
        rows = columns[self.column] & (self.n_cells >= MIN_REPLICATE_CELLS)
        codes = [np.unique(values[rows], return_inverse=True)[1] for values in (self.column, self.sample)[: 1 + paired]]
        if not rows.any() or (df := rows.sum() - sum(values.max() + 1 for values in codes) + paired) < 1:
            return np.zeros(self.means.shape[1]), 0.0
        column, count_size = self.column[rows], np.outer(self.count_factor[rows].astype(np.float32), self.count_size)
        expected = self.column_means[column]
        sampling_variance = self.variance_factor[rows, None].astype(np.float32) * self.cell_variance[column]
        pseudocount = np.median(self.count_factor[rows]).astype(np.float32) * self.count_size + 1e-12
        residuals, _, prior = transform_to_logs(
            self.means[rows], expected, expected, sampling_variance, count_size, pseudocount
        )
        precision, effects = 1 / prior, [encode_one_hot(values, int(values.max()) + 1) for values in codes]
        for effect in effects * (_BACKFITTING_ITERATIONS if paired else 1):
            residuals -= effect @ (effect.T @ (precision * residuals) / (effect.T @ precision))
        return np.sum(precision * residuals**2, axis=0) / df, float(df)
