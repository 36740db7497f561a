"""Robust rank aggregation (Kolde et al. 2012), in log space."""

from __future__ import annotations

import numpy as np
from scipy import special, stats

_NEAR_UNDERFLOW = 1e-290  # floats lose digits below 2e-308
_QUANTILE_LIMIT = 1e-100  # SciPy's beta quantile fails beyond this, where the union bound is tight


def build_log_beta_table(normalised_ranks: np.ndarray, n_lists: int) -> np.ndarray:
    """Return, at `[k - 1, i]`, the log probability that the k-th of `n_lists` uniform values is at most rank `i`."""
    log_mass = stats.binom.logpmf(np.arange(n_lists, 0, -1)[:, None], n_lists, normalised_ranks)
    return np.minimum(np.logaddexp.accumulate(log_mass, axis=0)[::-1], 0)


def log_rho(sorted_columns: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return each item's log rho, not capped at 0.

    `sorted_columns` is lists by items. It holds each item's ranks, best first, as columns of `table`.
    """
    minimum = np.take(table[0], sorted_columns[0])
    for log_probabilities, columns in zip(table[1:], sorted_columns[1:], strict=True):
        np.minimum(minimum, np.take(log_probabilities, columns), out=minimum)
    return minimum + np.log(len(table))


def compute_log_beta_scores(ranks: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the log beta scores of items by lists of normalised ranks. NaN marks a rank that was never measured.

    A list counts as often as its weight says, which the beta distribution allows for fractions too.
    """
    order = np.argsort(ranks, axis=1)
    ascending = np.take_along_axis(ranks, order, axis=1)
    is_measured = ~np.isnan(ascending)
    cumulative_weight = np.cumsum(is_measured if weights is None else weights[order] * is_measured, axis=1, dtype=float)
    scores = np.full(ranks.shape, np.nan)
    scores[is_measured] = _compute_log_beta_cdf(
        ascending[is_measured],
        cumulative_weight[is_measured],
        (cumulative_weight[:, -1:] - cumulative_weight + 1)[is_measured],
    )
    return scores


def _compute_log_beta_cdf(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    probability = special.betainc(a, b, x)
    is_tiny = probability < _NEAR_UNDERFLOW
    logs = np.log(np.where(is_tiny, 1, probability))
    x, a, b = x[is_tiny], a[is_tiny], b[is_tiny]
    series = special.hyp2f1(a + b, 1, a + 1, x)
    logs[is_tiny] = a * np.log(x) + b * np.log1p(-x) + np.log(series / a) - special.betaln(a, b)
    return logs


def compute_log_truncated_scores(ranks: np.ndarray, top_cutoff: np.ndarray) -> np.ndarray:
    """Return the log beta scores for lists that are known to stop at these fractions. A rank of 1 is unobserved."""
    n_lists = ranks.shape[1]
    values, inverse = np.unique(np.sort(ranks, axis=1), return_inverse=True)
    log_mass = np.full((len(values), n_lists + 1), -np.inf)
    log_mass[:, 0] = 0
    for probability in np.minimum(values, top_cutoff[:, None])[..., None]:
        incremented = log_mass[:, :-1] + np.log(probability)
        log_mass += special.xlog1py(1, -probability)
        log_mass[:, 1:] = np.logaddexp(log_mass[:, 1:], incremented)
    at_least = np.minimum(np.logaddexp.accumulate(log_mass[:, :0:-1], axis=1)[:, ::-1], 0)
    at_least[values == 1] = 0
    return at_least[inverse.reshape(ranks.shape), np.arange(n_lists)]


def compute_exact_pvalues(log_minimum: np.ndarray, n_lists: int) -> np.ndarray:
    """Return the probability that `n_lists` uniform values have a minimum beta score as small as each of these."""
    minimum, inverse = np.unique(np.exp(log_minimum), return_inverse=True)
    k = np.arange(1, n_lists + 1)
    bounds = special.betaincinv(k, n_lists - k + 1, minimum[:, None])
    mass, total = _initialize_distribution(*bounds.shape), np.zeros(len(minimum))
    for step in range(n_lists):
        mass = _advance_bound(mass, bounds, step)
        total += mass[:, step + 1 :].sum(axis=1)
        mass[:, step + 1 :] = 0
    bound = np.minimum(n_lists * minimum, 1)
    return np.where((minimum > _QUANTILE_LIMIT) & np.isfinite(total), np.clip(total, minimum, bound), bound)[inverse]


def compute_stuart_scores(ascending: np.ndarray) -> np.ndarray:
    """Return the probability that, for every k, the k-th smallest of as many uniform values is at most a row's k-th."""
    mass = _initialize_distribution(*ascending.shape)
    for step in range(ascending.shape[1]):
        mass = _advance_bound(mass, ascending, step)
        mass[:, : step + 1] = 0
    return mass.sum(axis=1)


def _initialize_distribution(n_items: int, n_lists: int) -> np.ndarray:
    return np.tile(np.eye(1, n_lists + 1), (n_items, 1))


def _advance_bound(mass: np.ndarray, bounds: np.ndarray, step: int) -> np.ndarray:
    """Update the distribution of how many uniform values lie below a bound. Only positive terms are added."""
    start = bounds[:, step - 1] if step else 0
    probability = np.clip((bounds[:, step] - start) / np.maximum(1 - start, _NEAR_UNDERFLOW), 0, 1)[:, None]
    remaining = np.arange(mass.shape[1])[::-1]
    updated = np.zeros_like(mass)
    for increment in range(len(remaining)):
        kept = len(remaining) - increment
        updated[:, increment:] += mass[:, :kept] * special.comb(remaining[:kept], increment) * probability**increment
    return updated * (1 - probability) ** remaining
