"""Tests of whether a selection contains more members of a set than expected by chance."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse, special, stats


def count_overlaps(selected: Any, members: Any) -> np.ndarray:
    """Count the items that each row of one mask shares with each row of another."""
    return (sparse.csr_array(selected, dtype=np.int32) @ sparse.csr_array(members, dtype=np.int32).T).toarray()


def run_hypergeometric_test(selected: Any, members: sparse.csr_array) -> dict[str, np.ndarray]:
    """Test masks of groups by items against masks of terms by items. Results broadcast to groups by terms."""
    n_items, size = members.shape[1], members.sum(axis=1)
    observed, n_selected = count_overlaps(selected, members), selected.sum(axis=1)[:, None]
    return {
        "n_selected": n_selected,
        "term_size": size,
        "overlap": observed,
        "expected": n_selected * size / n_items,
        "log10_pval": compute_log10_hypergeometric_tail(observed, n_items, size, n_selected),
    }


def compute_log10_hypergeometric_tail(observed: Any, n_items: int, n_members: Any, n_drawn: Any) -> np.ndarray:
    """Return the log probability of drawing at least `observed` members. It is finite for any count that can be drawn.

    scipy's takes up to a millisecond for each value at the size of a peak set; this sums all tails together.
    """
    arrays = np.broadcast_arrays(observed, n_members, n_drawn)
    k, members, drawn = (np.array(array, float).ravel() for array in arrays)
    # Sum away from the mean, where the terms shrink. The lower tail is the complement's upper tail.
    is_lower_tail = k * n_items <= members * drawn
    k, members = np.where(is_lower_tail, drawn - k + 1, k), np.where(is_lower_tail, n_items - members, members)
    others, log_tail = n_items - members, np.full(len(k), -np.inf)
    active = np.flatnonzero(k <= np.minimum(members, drawn))
    k, members, others, drawn = k[active], members[active], others[active], drawn[active]
    log_tail[active] = (
        _compute_log_binomial(members, k)
        + _compute_log_binomial(others, drawn - k)
        - _compute_log_binomial(n_items, drawn)
    )
    # The terms are summed as multiples of the first, which may be too small for a float.
    term, total = np.ones(len(active)), np.ones(len(log_tail))
    while len(active):
        term = term * (members - k) * (drawn - k) / ((k + 1) * (others - drawn + k + 1))
        total[active] += term
        has_not_converged = term > np.finfo(float).eps * total[active]
        active, term, k, members, others, drawn = (
            array[has_not_converged] for array in (active, term, k + 1, members, others, drawn)
        )
    log_tail = np.minimum(log_tail + np.log(total), 0)
    log_tail[is_lower_tail] = np.log1p(-np.exp(log_tail[is_lower_tail]))
    return (log_tail / np.log(10)).reshape(arrays[0].shape)


def _compute_log_binomial(n: Any, k: Any) -> np.ndarray:
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)


def run_stratified_test(selected: np.ndarray, members: sparse.csr_array, bins: np.ndarray) -> dict[str, np.ndarray]:
    """Like :func:`run_hypergeometric_test`, but compare items only with those in the same bin.

    The count is a sum of hypergeometric draws, and so of Bernoulli trials with unequal probabilities. The binomial
    tail with the same range and mean bounds its tail from above (Hoeffding 1956), and is close where a selection is a
    small part of a bin.
    """
    in_bin = sparse.csr_array((np.ones(len(bins), bool), (bins, np.arange(len(bins)))))
    sizes, members_by_bin = in_bin.sum(axis=1)[:, None], count_overlaps(in_bin, members)
    observed = count_overlaps(selected, members)
    expected, log10_pval = np.zeros(observed.shape), np.zeros(observed.shape)
    for row, selected_by_bin in enumerate(count_overlaps(selected, in_bin)):
        used = selected_by_bin > 0
        drawn, size, n_members = selected_by_bin[used, None], sizes[used], members_by_bin[used]
        minimum, maximum = np.maximum(drawn + n_members - size, 0).sum(axis=0), np.minimum(drawn, n_members).sum(axis=0)
        expected[row] = (drawn * n_members / size).sum(axis=0)
        probability = ((expected[row] - minimum) / np.maximum(maximum - minimum, 1)).clip(0, 1)
        with np.errstate(divide="ignore"):
            log10_pval[row] = np.log10(stats.binom.sf(observed[row] - minimum - 1, maximum - minimum, probability))
    return {
        "n_selected": selected.sum(axis=1)[:, None],
        "term_size": members_by_bin.sum(axis=0),
        "overlap": observed,
        "expected": expected,
        "log10_pval": log10_pval,
    }


def compute_fold_enrichment(observed: Any, expected: Any) -> np.ndarray:
    """Return observed over expected, which is NaN where `expected` is 0."""
    return np.divide(observed, expected, out=np.full(np.shape(observed), np.nan), where=np.asarray(expected) > 0)
