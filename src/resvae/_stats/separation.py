"""Statistics that compare two groups of cells when a clustering may have chosen the groups.

A clustering chooses its groups for their differences, so an ordinary test finds markers between any two clusters.
:func:`compute_separation` bounds that selection effect. A separation below the bound does not show that the groups
are the same, so :func:`estimate_heterogeneity` and :func:`count_markers` measure the evidence for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

_SET_SIZE_COUNT = 24  # values of k, evenly spaced on a log scale; the separation is smooth in k
_MARKER_FDR, _MIN_MARKER_FOLD = 0.05, 2
_EXCLUSIVE_MARKER_PVALUE, _MIN_EXCLUSIVE_FOLD = 1e-4, 8
_MEDIAN_CHI_SQUARED = 0.455  # with one degree of freedom
_WEIGHT_VARIANCE = 0.5  # features whose log fold change has a smaller sampling variance count about equally


@dataclass(frozen=True)
class Moments:
    """The mean and the variance of each feature's proportion in some cells. Adding two pools their cells."""

    n_cells: float
    mean: np.ndarray
    variance: np.ndarray
    """The sum of squares around `mean`, divided by `n_cells`."""

    def __add__(self, other: Moments) -> Moments:
        fraction = float(other.n_cells / (self.n_cells + other.n_cells))
        shift = other.mean - self.mean
        variance = (1 - fraction) * self.variance + fraction * other.variance + fraction * (1 - fraction) * shift**2
        return Moments(self.n_cells + other.n_cells, self.mean + fraction * shift, variance)


def compute_compared_cells(a: Moments, b: Moments) -> float:
    """Return the number of cells whose mean is as precise as the difference between the means of `a` and `b`."""
    return a.n_cells * b.n_cells / (a.n_cells + b.n_cells)


def standardize_strata(pairs: Sequence[tuple[Moments, Moments]]) -> tuple[Moments, Moments]:
    """Return both groups as if they had the same composition of strata, given their moments in each stratum.

    A stratum has the weight `n_a n_b / (n_a + n_b)` in both means (Cochran 1954). The variance is the one within
    strata, and `n_cells` is the effective number. Each group needs more than one cell in each stratum.
    """
    weights = np.array([compute_compared_cells(*pair) for pair in pairs])
    weights = (weights / weights.sum()).tolist()

    def standardize(strata: Sequence[Moments]) -> Moments:
        weighted = list(zip(weights, strata, strict=True))
        n_cells = 1 / sum(weight**2 / stratum.n_cells for weight, stratum in weighted)
        mean = sum(weight * stratum.mean for weight, stratum in weighted)
        squared_error = sum(weight**2 / (stratum.n_cells - 1) * stratum.variance for weight, stratum in weighted)
        return Moments(n_cells, np.asarray(mean), np.asarray(squared_error) * (n_cells - 1))

    a, b = zip(*pairs, strict=True)
    return standardize(a), standardize(b)


@dataclass(frozen=True)
class GroupDifference:
    """Two groups' moments over the features that vary in their cells, with each feature's squared z-score."""

    a: Moments
    b: Moments
    pooled: Moments
    squared_z: np.ndarray

    @classmethod
    def from_moments(cls, a: Moments, b: Moments) -> GroupDifference:
        """Take the smaller of the score statistic and the quasi-Poisson deviance for each feature.

        The score statistic has a mean of 1 however rare a feature is, but one outlying cell in a small group inflates
        it. The deviance is robust to that, and keeps the strong markers of a small group.
        """
        pooled = a + b
        varying = np.flatnonzero((pooled.mean > 0) & (pooled.variance > 0))
        a, b, pooled = (
            Moments(group.n_cells, group.mean.take(varying).astype(float), group.variance.take(varying).astype(float))
            for group in (a, b, pooled)
        )
        if not len(varying):
            return cls(a, b, pooled, np.zeros(0))
        fraction = a.n_cells / pooled.n_cells
        score = (pooled.n_cells - 1) * fraction * (1 - fraction) * (a.mean - b.mean) ** 2 / pooled.variance
        mean = fraction * a.mean + (1 - fraction) * b.mean  # in double precision, since the two terms nearly cancel
        deviance = sum(2 * group.n_cells * group.mean * np.log(group.mean / mean + 1e-300) for group in (a, b))
        dispersion = (fraction * a.variance + (1 - fraction) * b.variance) / mean
        # The median feature is rare, so it has the Poisson dispersion, which is a lower bound for all features.
        dispersion = np.maximum(dispersion, _get_median(dispersion) + 1e-30)
        return cls(a, b, pooled, np.minimum(score, np.maximum(deviance, 0) / dispersion))


def compute_separation(difference: GroupDifference) -> float:
    """Return the groups' difference divided by the largest that a split of their cells can make of independent noise.

    For any split of n cells and any k of p independent features, the expected norm of the z-scores is at most
    `c_k + phi(Phi^-1(f)) sqrt(n / (f (1 - f)))` by Chevet's inequality. `c_k` is the norm of the k largest of p normal
    deviates. The second term is the z-score of a threshold on one feature that puts the fraction f in the first group.
    The result is the maximum over k. Only features that vary together can raise it above 1.
    """
    squares = np.sort(difference.squared_z)[::-1]
    if not len(squares):
        return 0.0
    sizes = np.round(len(squares) ** np.linspace(0, 1, _SET_SIZE_COUNT)).astype(int)
    tail = sizes / len(squares)
    quantile = special.ndtri(1 - tail / 2)
    chance_norm = np.sqrt(len(squares) * (tail + 2 * quantile * _compute_normal_density(quantile)))
    fraction = difference.a.n_cells / difference.pooled.n_cells
    threshold_z = _compute_normal_density(special.ndtri(fraction)) * np.sqrt(
        difference.pooled.n_cells / (fraction * (1 - fraction))
    )
    return float(np.max(np.sqrt(squares.cumsum()[sizes - 1]) / (chance_norm + threshold_z)))


def count_markers(difference: GroupDifference, *, empirical_null: bool = False) -> int:
    """Count the features that differ twofold and are significant by Benjamini and Hochberg's procedure.

    With `empirical_null`, the statistics are first divided by their median inflation (genomic control, Devlin and
    Roeder 1999). That removes a selection effect that is spread over most features.
    """
    squares = difference.squared_z
    if empirical_null and len(squares):
        squares = squares / max(_get_median(squares) / _MEDIAN_CHI_SQUARED, 1)
    candidates = np.flatnonzero(squares > special.ndtri(_MARKER_FDR / 2) ** 2)
    candidates = candidates[np.argsort(-squares[candidates])]
    ranks = np.arange(1, len(candidates) + 1)
    is_below_line = special.erfc(np.sqrt(squares[candidates] / 2)) * len(squares) <= _MARKER_FDR * ranks
    significant = candidates[: ranks[is_below_line].max(initial=0)]
    a, b = difference.a.mean[significant], difference.b.mean[significant]
    return int(np.count_nonzero(np.maximum(a, b) >= _MIN_MARKER_FOLD * np.minimum(a, b)))


def has_exclusive_marker(difference: GroupDifference) -> bool:
    """Return whether a feature differs eightfold, with a Bonferroni-adjusted p-value below 0.0001."""
    threshold = special.ndtri(_EXCLUSIVE_MARKER_PVALUE / 2 / max(len(difference.squared_z), 1)) ** 2
    a, b = (group.mean[difference.squared_z > threshold] for group in (difference.a, difference.b))
    return bool(np.any(np.maximum(a, b) >= _MIN_EXCLUSIVE_FOLD * np.minimum(a, b)))


def estimate_heterogeneity(difference: GroupDifference) -> tuple[float, float, float]:
    """Return the mean squared true log fold change, its standard error, and the mean sampling variance.

    This is the moment estimator of the variance between studies in a meta-analysis (DerSimonian and Kacker 2007), with
    features as studies: `sum_g w_g (d_g^2 - s_g^2)`. `d_g` is the difference of the means divided by the pooled mean,
    and `s_g^2` is an unbiased estimate of its sampling variance. The standard error assumes independent features.
    """
    a, b, pooled = difference.a, difference.b, difference.pooled
    scale = 1 / pooled.mean**2
    null_variance = pooled.variance * scale / compute_compared_cells(a, b)
    weights = 1 / (null_variance + _WEIGHT_VARIANCE) ** 2
    weights /= weights.sum() or 1
    excess = (a.mean - b.mean) ** 2 - sum(group.variance / max(group.n_cells - 1, 0.5) for group in (a, b))
    noise = weights * null_variance
    return float(weights @ (excess * scale)), float(np.sqrt(2 * noise @ noise)), float(noise.sum())


def _get_median(values: np.ndarray) -> float:
    """Return the upper median, which takes a fifth of the time of `np.median`."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def _compute_normal_density(x: np.ndarray) -> np.ndarray:
    return np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
