"""Release 0.2.0's tests of cells and of samples."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse, special

from .contrasts import TINY, StoredFit, compute_shrinkage


def compute_log_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the logarithmic mean."""
    return second * special.exprel(np.log(first / second))


def _compute_residual_squares(sums: dict[str, np.ndarray], fitted: np.ndarray) -> np.ndarray:
    squares = sums["squared_sum"] - 2 * fitted * sums["cross_sum"]
    return np.maximum(squares + fitted**2 * sums["squared_weight"][:, None], 0)


class CellTest:
    """The larger of the sandwich variance and the negative binomial variance under the null."""

    def __init__(self, fit: StoredFit) -> None:
        self.fit, sums = fit, fit.sums
        leverage = fit.averaging.sum(axis=0) + np.einsum("gc,cg->g", fit.centered, fit.slopes)
        self.unexplained = 1 - np.minimum(leverage * sums["squared_weight"] / sums["weight"] ** 2, 0.9)
        means = sums["weighted_sum"] / sums["weight"][:, None]
        fitted = (fit.averaging @ means)[fit.owner] + fit.centered @ (fit.slopes @ means)
        self.squares = _compute_residual_squares(sums, fitted) / self.unexplained[:, None]
        fitted = np.maximum(fitted, 0)
        observed, poisson = self.squares.sum(axis=0), fit.pattern_sizes @ fitted + 1e-300
        self.count_size = np.minimum(observed / poisson, 1)
        self.dispersion = np.maximum(observed - poisson, 0) / (sums["squared_weight"] @ fitted**2 + 1e-300)

    def test_group(self, weights: np.ndarray, mean_in: np.ndarray, mean_out: np.ndarray) -> dict[str, Any]:
        """Test a group. `weights` has a row for it and one for its reference, over the label combinations."""
        sums, sizes = self.fit.sums, self.fit.pattern_sizes
        own, reference = weights @ self.fit.influence
        influence = ((own - reference) / sums["weight"]) ** 2
        noise, used = influence @ sizes, np.flatnonzero(influence)
        fraction = -(reference * (own - reference)) @ (sizes / sums["weight"] ** 2) / noise
        sandwich = influence[used] @ self.squares[used]
        ratio = np.maximum(np.minimum(mean_in, mean_out), 0) / np.maximum(np.maximum(mean_in, mean_out), TINY)
        outlier_ratio = np.minimum(5 * sandwich / (np.square(mean_in - mean_out) + TINY), 1)
        sandwich *= np.maximum(((1 + np.sqrt(ratio)) / 2) ** 2, outlier_ratio)
        null_mean = np.maximum(mean_out + (mean_in - mean_out) * fraction, 0)
        overdispersion = (influence @ sums["squared_weight"] * self.dispersion + 1e-8) * null_mean
        return {
            "estimate": mean_in - mean_out,
            "error": np.sqrt(np.maximum(sandwich, (noise * self.count_size + overdispersion) * null_mean) + TINY),
            "degrees": np.full(len(mean_in), noise**2 / (influence**2 @ (sizes / self.unexplained)) + 20),
            "tested": np.ones(len(mean_in), bool),
        }


class SampleTest:
    """Weighted regression on the samples' log proportions, with moderated variances."""

    def __init__(self, fit: StoredFit) -> None:
        sums, count = fit.sums, len(fit.codes)
        parts = fit.memberships[:, :count].tocoo()
        pattern, combination = (np.asarray(indices, np.int64) for indices in parts.coords)
        pairs, pseudobulk = np.unique(fit.samples[pattern] * count + combination, return_inverse=True)
        self.sample, self.combination = np.divmod(pairs, count)
        weights = parts.data * sums["weight"][pattern]
        pooling = sparse.csr_array((weights / np.bincount(pseudobulk, weights)[pseudobulk], (pseudobulk, pattern)))
        self.shrinkage = compute_shrinkage(np.bincount(pseudobulk, parts.data * fit.pattern_sizes[pattern]))
        self.covariates = pooling @ fit.memberships[:, count:].toarray()
        pattern_means = sums["weighted_sum"] / sums["weight"][:, None]
        means, self.one_hot = pooling @ pattern_means, sparse.eye_array(count, format="csr")[self.combination]
        averaging = self.one_hot.T.multiply(self.shrinkage)
        self.means = averaging @ means / averaging.sum(axis=1)[:, None]
        self.residuals = means - self.means[self.combination]
        squares, ratio = _compute_residual_squares(sums, pattern_means), sums["squared_weight"] / sums["weight"] ** 2
        degrees = np.maximum(parts.T @ (sums["squared_weight"] * (1 - ratio)), TINY)
        self.cell_variance, self.noise_factor = parts.T @ squares / degrees[:, None], pooling**2 @ ratio
        self.count_factor = pooling**2 @ (fit.pattern_sizes / sums["weight"] ** 2)
        poisson = np.maximum((fit.pattern_sizes * (1 - ratio)) @ pattern_means, 1e-300)
        self.count_size = np.minimum(squares.sum(axis=0) / poisson, 1)

    def _mix_samples(self, weights: np.ndarray) -> tuple[Any, ...]:
        """Return the samples, and for each its means, their noise, the proportion of one count, and its covariates."""
        used = np.flatnonzero(weights[self.combination] > 1e-12)
        samples, row = np.unique(self.sample[used], return_inverse=True)
        parts, shape = (weights[self.combination] * self.shrinkage)[used], (len(samples), len(self.sample))
        mix: Any = sparse.csr_array((parts / np.bincount(row, parts)[row], (row, used)), shape)
        noise = (mix**2).multiply(self.noise_factor) @ self.one_hot @ self.cell_variance
        one_count = np.outer(mix**2 @ self.count_factor, self.count_size)
        return samples, weights @ self.means + mix @ self.residuals, noise, one_count, mix @ self.covariates

    def test_group(self, weights: np.ndarray, *_estimates: np.ndarray) -> dict[str, Any]:
        """Test a group. `weights` has a row for it and one for its reference, over the label combinations."""
        samples, means, noises, one_counts, covariates = zip(*map(self._mix_samples, weights), strict=True)
        _, first, second = np.intersect1d(*samples, return_indices=True)
        mean_in, mean_out = averages = [np.maximum(values, 0).mean(axis=0) for values in means]
        level, pseudocount = (mean_in + mean_out) / 2, np.maximum(*(np.median(c, axis=0) for c in one_counts)) + 1e-12
        relative = [noise / (average + pseudocount) ** 2 for noise, average in zip(noises, averages, strict=True)]
        logs = [np.log(np.maximum(means[i], 0) + pseudocount) + np.log1p(relative[i]) / 2 for i in (0, 1)]
        relative = [np.maximum(relative[i], one_counts[i] * level / (level + pseudocount) ** 2) for i in (0, 1)]
        tested = sum(np.sum(means[i] / np.maximum(one_counts[i], TINY), axis=0) for i in (0, 1)) >= 10
        if len(first) >= max(2, min(map(len, samples)) / 2):
            values, noise = logs[0][first] - logs[1][second], relative[0][first] + relative[1][second]
            effect, nuisance = np.ones(len(values)), covariates[0][first] - covariates[1][second]
            differences = means[0][first] - means[1][second]
        else:
            values, noise, differences = np.vstack(logs), np.vstack(relative), means[0] - mean_out
            effect = (np.arange(len(values)) < len(samples[0])).astype(float)
            nuisance = np.column_stack([np.ones(len(values)), np.vstack(covariates)])
        design = np.column_stack([effect, _compute_basis(nuisance)])
        size, degrees = design.shape[1], len(values) - design.shape[1]
        if degrees < 1 or _compute_basis(design).shape[1] < size:
            zeros = np.zeros(len(level))
            return {
                "estimate": zeros,
                "error": zeros + 1,
                "degrees": zeros,
                "tested": tested,
                "agreement": zeros * np.nan,
            }

        precision = 1 / (noise + 0.1)
        scaled = np.maximum(precision / precision.max(axis=0), 1e-9)
        gram = (scaled.T @ (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)).reshape(-1, size, size)
        targets = np.stack(np.broadcast_arrays((scaled * values).T @ design, np.eye(size)[0]), axis=-1)
        coefficients, inverse_row = np.linalg.solve(gram, targets).T
        variance = np.sum(precision * (values - design @ coefficients) ** 2, axis=0) / degrees
        variance, prior_degrees = _moderate(variance, degrees / 2, np.log(level + pseudocount), level > 0)
        influence = (scaled * (design @ inverse_row)) ** 2
        variance = np.maximum(variance * np.sum(influence / precision, axis=0), np.sum(influence * noise, axis=0))
        slope = compute_log_mean(mean_in + pseudocount, mean_out + pseudocount)
        return {
            "estimate": slope * coefficients[0],
            "error": slope * np.sqrt(variance + 1e-12),
            "degrees": degrees + prior_degrees,
            "tested": tested,
            "agreement": np.mean(differences * (mean_in - mean_out) > TINY, axis=0),
        }


def _compute_basis(columns: np.ndarray) -> np.ndarray:
    vectors, singular, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular > 1e-4 * max(singular.max(initial=0), 1)]


def _moderate(
    variance: np.ndarray, half: float, covariate: np.ndarray, usable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    indices = np.flatnonzero(usable & (variance > 0))
    if len(indices) < 30:
        return variance, np.zeros(len(variance))
    bins = np.array_split(indices[np.argsort(covariate[indices], kind="stable")], np.clip(len(indices) // 200, 1, 20))
    logs = [np.log(variance[part]) - special.digamma(half) + np.log(half) for part in bins]
    centers, grid = [covariate[part].mean() for part in bins], np.geomspace(10, 0.01, 200)
    excess = np.interp(covariate, centers, np.array([part.var(ddof=1) for part in logs]) - special.polygamma(1, half))
    prior_half = np.interp(excess, special.polygamma(1, grid), grid)
    trend = np.interp(covariate, centers, [part.mean() for part in logs])
    prior = np.exp(trend + special.digamma(prior_half) - np.log(prior_half))
    return (prior_half * prior + half * variance) / (prior_half + half), 2 * prior_half
