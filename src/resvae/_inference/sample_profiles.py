"""The mean profiles of one contrast group in each sample, and which of them count as replicates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from resvae._data.design import MIN_CELLS
from resvae._data.factors import encode_one_hot, normalize_rows
from resvae._data.replicates import MIN_REPLICATE_CELLS, find_stray_entries

# The prior squared coefficient of variation between samples. It sets the relative weights of large and small samples;
# the scale of the variance is estimated. Human donors are near 0.3 squared.
PRIOR_SQUARED_CV = 0.1
_MIN_PAIRS = 3  # unless all samples are paired or other labels supply the variance
_MAX_SAMPLE_FRACTION = 0.6  # of the cells of a group without a replicate, so that no small sample decides its result


@dataclass(frozen=True)
class SampleProfiles:
    """The group or the reference of a contrast, with a row for each sample that has it."""

    samples: np.ndarray
    n_cells: np.ndarray
    means: np.ndarray
    """Samples by features: mean proportions."""
    sampling_variance: np.ndarray
    """The variance of each mean that is due to sampling its cells."""
    count_factor: np.ndarray
    """For each sample: the proportion that one count contributes to its mean, up to a factor by feature."""
    scores: np.ndarray
    """The tested regressor: 1 in the group and 0 in the reference, or the mean soft membership."""
    covariates: np.ndarray
    """Samples by standardized sample-level batches and covariates."""
    common_variance: np.ndarray | float = 0.0
    """The variance of an error that is common to all rows, and therefore absent from the residuals."""
    fitted_df: float = 0.0
    """The degrees of freedom that centering the rows on the means of their labels has used."""
    label_count: float = 1.0
    """The effective number of labels that a row averages. Their interactions with the sample are independent."""

    def pool_rows(self, pooling: sparse.csr_array, rows: np.ndarray) -> SampleProfiles:
        """Return the weighted means of `rows`. `pooling` is pools by those rows."""
        pooling = sparse.csr_array(pooling @ encode_one_hot(rows, len(self.samples)), dtype=self.means.dtype)
        squared = pooling.power(2)
        return replace(
            self,
            samples=self.samples[pooling.indices[pooling.indptr[:-1]]],
            n_cells=pooling.sign() @ self.n_cells,
            means=pooling @ self.means,
            sampling_variance=squared @ self.sampling_variance,
            count_factor=squared @ self.count_factor,
            scores=pooling @ self.scores,
            covariates=pooling @ self.covariates,
        )


def transform_to_logs(
    means: np.ndarray,
    expected: np.ndarray,
    null_mean: np.ndarray,
    sampling_variance: np.ndarray,
    count_size: np.ndarray,
    pseudocount: np.ndarray,
    squared_cv: float = PRIOR_SQUARED_CV,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `log(means + pseudocount)`, its sampling variance, and its prior total variance.

    The variances follow by the delta method, at the `expected` value of the means.
    """
    # Under the null hypothesis, both sides vary as the higher one does, even if the lower one has no counts.
    null_variance = count_size * (null_mean / (null_mean + pseudocount) ** 2)
    # The log of a noisy mean is biased downward, which would separate small samples from large ones.
    logs = np.log(np.maximum(means, 0) + pseudocount) + np.log1p(null_variance) / 2
    sampling = np.maximum(sampling_variance / (expected + pseudocount) ** 2, null_variance)
    return logs, sampling, sampling + (squared_cv * (expected / (expected + pseudocount)) ** 2 + 1e-6)


def form_replicates(
    group: SampleProfiles, reference: SampleProfiles, get_pooled_df: Callable[[], float]
) -> tuple[SampleProfiles, SampleProfiles, bool]:
    """Return the replicates of `group` and `reference`, and whether their rows are paired.

    Stray cells are dropped, and samples below `MIN_REPLICATE_CELLS` are pooled. The design is paired if at least half
    of the smaller side's samples have both sides. `get_pooled_df` returns the paired residual degrees of freedom of
    all labels.
    """
    sides = group, reference
    cell_counts = np.zeros((max(side.samples.max(initial=0) for side in sides) + 1, 2))
    for column, side in enumerate(sides):
        cell_counts[side.samples, column] = side.n_cells
    cell_counts[find_stray_entries(cell_counts)] = 0

    def pool_side(side: SampleProfiles, sizes: np.ndarray, order: np.ndarray) -> SampleProfiles:
        return side.pool_rows(build_pooling(sizes[order]), np.searchsorted(side.samples, order))

    def sort_by_score(side: SampleProfiles, sizes: np.ndarray) -> np.ndarray:
        order = side.samples[np.argsort(side.scores.round(4), kind="stable")]
        return order[sizes[order] > 0]

    pair_sizes, sample_counts = cell_counts.min(axis=1), np.count_nonzero(cell_counts, axis=0)
    pairs = np.flatnonzero(pair_sizes)
    pair_count = build_pooling(pair_sizes[pairs]).shape[0] * (len(pairs) >= sample_counts.min() / 2)
    is_paired = pair_count >= np.clip(sample_counts.max(), 2, _MIN_PAIRS) or (
        pair_count and get_pooled_df() >= _MIN_PAIRS
    )
    group, reference = (
        pool_side(side, pair_sizes, pairs) if is_paired else pool_side(side, sizes, sort_by_score(side, sizes))
        for side, sizes in zip(sides, cell_counts.T, strict=True)
    )
    return group, reference, bool(is_paired)


def build_pooling(cell_counts: np.ndarray) -> sparse.csr_array:
    """Return replicates by samples: weights that pool consecutive small samples up to `MIN_REPLICATE_CELLS` cells.

    A remainder joins the last pool, or else is dropped. Only if there is no replicate at all does it stand alone,
    provided that it does not consist of essentially one sample.
    """
    is_large = cell_counts >= MIN_REPLICATE_CELLS
    large_count = np.count_nonzero(is_large)
    pool_of_sample = np.where(is_large, np.cumsum(is_large) - 1, -1)
    pool_count, pool_size = large_count, 0.0
    for sample in np.flatnonzero(~is_large):
        pool_of_sample[sample], pool_size = pool_count, pool_size + cell_counts[sample]
        if pool_size >= MIN_REPLICATE_CELLS:
            pool_count, pool_size = pool_count + 1, 0.0
    if not pool_count and pool_size >= max(MIN_CELLS, cell_counts.max(initial=0) / _MAX_SAMPLE_FRACTION):
        pool_count += 1
    pool_of_sample[pool_of_sample == pool_count] = pool_count - 1 if pool_count > large_count else -1
    return normalize_rows(encode_one_hot(pool_of_sample, int(pool_count)).T.multiply(cell_counts))
