"""Empirical Bayes moderation of variances across features."""

from __future__ import annotations

import numpy as np
from scipy import special

_FEATURES_PER_BIN, _MAX_BINS = 200, 20  # of the trend of the variance with the mean
_MAX_PRIOR_DF = 20  # so that a feature's own variance always contributes
_MIN_FEATURES = 30  # fewer do not determine the distribution of their variances


def moderate_variances(
    variance: np.ndarray, residual_df: float, covariate: np.ndarray, is_usable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    r"""Return the posterior variances and the prior degrees of freedom (Smyth 2004, sections 3 and 6.2).

    .. math:: \tilde s^2 = (d_0 s_0^2 + d s^2) / (d_0 + d)

    The prior variance :math:`s_0^2` and its degrees of freedom :math:`d_0` are estimated from the mean and the variance
    of :math:`\log s^2`. Both are interpolated between bins of `covariate`, since the true variances differ more between
    abundant features than between rare ones.
    """
    is_usable = is_usable & (variance > 0)
    if (usable_count := np.count_nonzero(is_usable)) < _MIN_FEATURES:
        return variance, np.zeros(len(variance))
    half_df = residual_df / 2
    order = np.flatnonzero(is_usable)[np.argsort(covariate[is_usable], kind="stable")]
    bins = np.array_split(order, int(np.clip(usable_count // _FEATURES_PER_BIN, 1, _MAX_BINS)))
    logs = [np.log(variance[indices]) - special.digamma(half_df) + np.log(half_df) for indices in bins]
    centers = [covariate[indices].mean() for indices in bins]
    trend = np.interp(covariate, centers, [values.mean() for values in logs])
    excess = np.array([values.var(ddof=1) for values in logs]) - special.polygamma(1, half_df)
    grid = np.geomspace(_MAX_PRIOR_DF / 2, 0.01, 200)
    half_prior_df = np.interp(np.interp(covariate, centers, excess), special.polygamma(1, grid), grid)
    prior = np.exp(trend + special.digamma(half_prior_df) - np.log(half_prior_df))
    return (half_prior_df * prior + half_df * variance) / (half_prior_df + half_df), 2 * half_prior_df
