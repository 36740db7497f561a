"""The moderated t-test with samples as replicates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from resvae._stats.moderation import moderate_variances

from .sample_profiles import PRIOR_SQUARED_CV, SampleProfiles, form_replicates, transform_to_logs

_MIN_COUNTS = 10  # over all samples, as in the filter of DESeq2's vignette
_MIN_COVARIATE_SD = 0.05  # a standardized covariate that varies less between the rows reflects only stray cells
_MAX_BORROWED_DF = 10  # from other labels, so that a gene that is high in one donor only stays insignificant
_VALUES_PER_CHUNK = 4_000_000  # bounds the memory of the features' Gram matrices

PooledVariance = Callable[[bool], tuple[np.ndarray, float]]
"""Maps `paired` to the residual variance over all labels, by feature, and its degrees of freedom."""


@dataclass(frozen=True)
class SampleTest:
    """The result of one contrast, by feature."""

    estimate: np.ndarray
    """A difference of proportions, like `error`."""
    error: np.ndarray
    degrees_of_freedom: np.ndarray
    """Zero if there are no replicates."""
    agreement: np.ndarray
    """The proportion of replicates whose difference has the sign of the overall one."""
    tested: np.ndarray
    """A mask of the features with enough counts to be significant. Only they count as tests."""
    paired: bool
    n_samples: int
    n_group_samples: int
    n_reference_samples: int
    log2fc: np.ndarray
    """The regression coefficient of the score. Its means include a pseudocount of one count."""
    log2fc_se: np.ndarray


def compare_samples(
    group: SampleProfiles, reference: SampleProfiles, get_pooled_variance: PooledVariance
) -> SampleTest:
    r"""Test the log mean proportions of the replicates by weighted least squares, as limma does (Smyth 2004).

    .. math:: y_i = \beta x_i + \gamma^T z_i + e_i, \quad \mathrm{Var}(e_i) = \sigma^2 v_i

    Here :math:`x` is the score, :math:`z` the intercept and covariates, and :math:`v` the prior variance, whose inverse
    is a precision weight as in voom (Law et al. 2014). In a paired design, the rows are differences within samples.
    :math:`\sigma^2` is pooled with that of the other labels, and then moderated across features.
    """
    *sides, paired = form_replicates(group, reference, lambda: get_pooled_variance(True)[1])
    group, reference = sides
    counts = len(group.samples), len(reference.samples)
    sample_counts = counts[0] if paired else len(np.union1d(group.samples, reference.samples)), *counts
    zeros = np.zeros(group.means.shape[1])
    untestable = SampleTest(
        zeros, zeros + 1, zeros, zeros + np.nan, zeros > 0, paired, *sample_counts, zeros, zeros + np.nan
    )
    if not all(counts):
        return untestable
    design = _build_design(group, reference, paired=paired)
    residual_df = max(len(design) - design.shape[1] - group.fitted_df - reference.fitted_df, 0)
    residual_df *= residual_df >= 0.5
    pooled_variance, pooled_df = get_pooled_variance(paired)
    if np.linalg.matrix_rank(design, rtol=1e-4) < design.shape[1]:
        return untestable

    group_mean, reference_mean = (np.maximum(side.means, 0).mean(axis=0) for side in sides)
    null_mean = np.maximum(group_mean, reference_mean)
    means = group_mean, reference_mean
    # Counts come in bursts: the variance of a mean is that mean times the size of a burst, as in a quasi-Poisson model.
    # A side without counts does not show that size, so it is pooled over both.
    burst_size = sum(side.sampling_variance.sum(axis=0) / side.count_factor.sum() for side in sides)
    burst_size /= group_mean + reference_mean + 1e-10
    count_sizes = [np.outer(side.count_factor, burst_size) for side in sides]
    pseudocount = max(np.median(side.count_factor) for side in sides) * burst_size + 1e-12
    pseudocount += (group.common_variance + reference.common_variance) / (null_mean + 1e-10)
    by_side = [
        transform_to_logs(
            side.means,
            mean,
            null_mean,
            side.sampling_variance,
            count_size,
            pseudocount,
            PRIOR_SQUARED_CV / (side.label_count if paired else 1),
        )
        for side, mean, count_size in zip(sides, means, count_sizes, strict=True)
    ]
    if paired:
        values, sampling, prior = (a + sign * b for a, b, sign in zip(*by_side, (-1, 1, 1), strict=True))
    else:
        values, sampling, prior = map(np.vstack, zip(*by_side, strict=True))
    estimate, influence, residual_squares = fit_weighted_regression(design, values, 1 / prior)

    if not max(residual_df, pooled_df):
        return replace(untestable, log2fc=estimate / np.log(2))

    variance, df = _borrow_variance(residual_squares, residual_df, pooled_variance, pooled_df)
    variance, prior_df = moderate_variances(variance, df, np.log(null_mean + pseudocount), null_mean > 0)
    influence **= 2
    # A few samples may by chance agree more closely than the sampling of their cells allows.
    squared_error = np.maximum(variance * np.sum(influence * prior, axis=0), np.sum(influence * sampling, axis=0))
    for side, mean in ((group, group_mean), (reference, reference_mean)):
        squared_error += np.maximum(variance, 1) * side.common_variance / (mean + pseudocount) ** 2
    error = np.sqrt(squared_error + 1e-12)

    differences = group.means - (reference.means if paired else reference_mean)
    agreement = np.mean(differences * (group_mean - reference_mean) > 1e-30, axis=0)
    tested = sum((1 / side.count_factor) @ side.means for side in sides) > _MIN_COUNTS * burst_size
    scale = compute_logarithmic_mean(group_mean + pseudocount, reference_mean + pseudocount)
    log2_scale = estimate / np.log(2), error / np.log(2)
    return SampleTest(
        scale * estimate,
        scale * error,
        df + prior_df,
        agreement,
        np.asarray(tested),
        paired,
        *sample_counts,
        *log2_scale,
    )


def compute_logarithmic_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `(first - second) / (log(first) - log(second))`."""
    return second * special.exprel(np.log(first / second))


def fit_weighted_regression(
    design: np.ndarray, values: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's first coefficient, each row's weight in it, and the weighted residual sum of squares."""
    row_count, column_count = design.shape
    products = (design[:, :, None] * design[:, None, :]).reshape(row_count, -1)
    coefficients, first_row = np.empty((2, column_count, values.shape[1]))
    step = max(_VALUES_PER_CHUNK // column_count**2, 1)
    for start in range(0, values.shape[1], step):
        chunk = np.s_[:, start : start + step]
        gram = (precision[chunk].T @ products).reshape(-1, column_count, column_count)
        targets = np.broadcast_arrays((precision[chunk] * values[chunk]).T @ design, np.eye(column_count)[0])
        coefficients[chunk], first_row[chunk] = np.linalg.solve(gram, np.stack(targets, axis=-1)).T
    residuals = values - design @ coefficients
    return coefficients[0], precision * (design @ first_row), np.sum(precision * residuals**2, axis=0)


def _build_design(group: SampleProfiles, reference: SampleProfiles, *, paired: bool) -> np.ndarray:
    """Return the columns: the score, an intercept unless `paired`, and a basis of the covariates that vary."""
    if paired:
        columns, covariates = [group.scores - reference.scores], group.covariates - reference.covariates
    else:
        scores, covariates = np.r_[group.scores, reference.scores], np.vstack([group.covariates, reference.covariates])
        columns, covariates = [scores, np.ones(len(scores))], covariates - covariates.mean(axis=0)
    basis, singular_values, _ = np.linalg.svd(covariates, full_matrices=False)
    return np.column_stack([*columns, basis[:, singular_values > _MIN_COVARIATE_SD * len(basis) ** 0.5]]).astype(float)


def _borrow_variance(
    residual_squares: np.ndarray, residual_df: float, pooled_variance: np.ndarray, pooled_df: float
) -> tuple[np.ndarray, float]:
    """Average the contrast's variance with the pooled one. Return it with Satterthwaite's degrees of freedom."""
    other_df = pooled_df - residual_df
    if other_df < 1:
        return residual_squares / residual_df, residual_df
    borrowed_df = min(other_df, _MAX_BORROWED_DF)
    total_df = residual_df + borrowed_df
    # The pooled variance includes the contrast's own residuals.
    other_weight = borrowed_df / pooled_df
    effective_df = total_df**2 / (residual_df * (1 + other_weight) ** 2 + other_df * other_weight**2)
    return (residual_squares + borrowed_df * pooled_variance) / total_df, effective_df
