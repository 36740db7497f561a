"""The part of each profile that is ambient RNA, estimated from the cells alone."""

from __future__ import annotations

import numpy as np

from resvae._data.factors import combine_codes, encode_one_hot

from .fit import Fit

_MAX_AMBIENT_FRACTION = 0.1  # droplet data typically have 1 to 10%
_MIN_EXCLUSIVE_FEATURES = 20  # tissues have hundreds; fewer cannot distinguish contamination from low expression


def estimate_ambient_profiles(fit: Fit, within: str) -> np.ndarray | None:
    r"""Return label combinations by features: the proportions that ambient RNA contributes, or `None` if none does.

    As in SoupX (Young and Behjati 2020), the cells of level :math:`l` of `within` under condition :math:`c` contain the
    fraction :math:`\rho_l` of a profile that all levels share:

    .. math:: a_{lc} = \rho_l \sum_t \pi_t y_{tc}.

    The levels' fractions :math:`\pi_t` of all counts are the same under each condition, so :math:`a` differs between
    conditions only by the levels' responses, and never by a change in their proportions.
    """
    combinations, count = fit.combinations, fit.combinations.n_exclusive
    if fit.decoders.baseline is None or not count:
        return None
    profiles = fit.subtract_pseudocount(np.exp(fit.decoders.baseline[:count]))
    level = combine_codes([combinations.get_codes(within)[:count]])
    other_codes = [combinations.get_codes(name)[:count] + 1 for name in combinations.labels if name != within]
    condition = combine_codes(other_codes)
    detections = fit.groups.memberships[:, :count].T @ fit.sums.n_detected.sum(axis=1, dtype=float)
    level_counts = np.bincount(level, detections)
    level_profiles = encode_one_hot(level, len(level_counts)).T.multiply(detections / level_counts[level]) @ profiles
    level_fractions = level_counts / level_counts.sum()
    fractions = estimate_ambient_fractions(level_profiles, level_fractions @ level_profiles, level_counts)
    if not fractions.any():
        return None
    # A level that lacks a condition contributes its mean profile, which cancels in every contrast.
    mixing = encode_one_hot(condition, condition.max() + 1).T.multiply(level_fractions[level])
    shared = mixing @ (profiles - level_profiles[level]) + level_fractions @ level_profiles
    ambient = np.zeros_like(fit.decoders.baseline)
    ambient[:count] = fractions[level, None] * shared[condition]
    return ambient


def estimate_ambient_fractions(profiles: np.ndarray, shared_profile: np.ndarray, counts: np.ndarray) -> np.ndarray:
    r"""Return the ambient fraction :math:`\rho_l` of each row of `profiles`, which is based on `counts[l]` counts.

    Every feature has :math:`y_{lg} \ge \rho_l s_g`, where :math:`s` is `shared_profile`, with equality if the level
    does not express it. So :math:`\rho_l` is the minimum over features of the upper Poisson confidence limit of
    :math:`y_{lg} / s_g`, and at most the median ratio of the features whose limit is under 0.1. A level without such
    features gets the others' median. If no level has 20 of them, the data carry no evidence and all fractions are 0.
    """
    expected = np.maximum(shared_profile * counts[:, None], 1e-30)
    observed = profiles * counts[:, None]
    limits = np.square(np.sqrt(observed + 1) + 1) / expected
    is_exclusive = limits < _MAX_AMBIENT_FRACTION
    if is_exclusive.sum(axis=1).max() < _MIN_EXCLUSIVE_FEATURES:
        return np.zeros(len(profiles))
    ratios = np.ma.median(np.ma.masked_array(observed / expected, ~is_exclusive), axis=1)
    fractions = np.ma.minimum(limits.min(axis=1), ratios)
    return fractions.filled(np.ma.median(fractions))
