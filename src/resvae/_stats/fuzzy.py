"""Soft memberships: fuzzy c-means (Bezdek 1981), and overlapping stages."""

from __future__ import annotations

import numpy as np
from scipy import optimize, special
from scipy.spatial.distance import cdist

_TOLERANCE, _MAX_ITERATIONS = 1e-5, 300  # the limit on iterations is that of scikit-learn's k-means
_MEDIAN_MEMBERSHIP = 0.9  # most cells then belong to one cluster, and only those in between are divided
_MIN_FUZZINESS = 1.01  # in effect k-means
_MIN_CLUSTER_DISTANCE = 0.05  # Bray-Curtis; two clusters with closer memberships coincide
_FUZZINESS_DECAY = 0.7  # the remaining fraction of the exponent's excess over 1 after each attempt


def compute_memberships(points: np.ndarray, centres: np.ndarray, fuzziness: float) -> np.ndarray:
    """Return points by centres: `u ~ distance ** (-2 / (fuzziness - 1))`, with rows that sum to 1."""
    return special.softmax(-np.log(cdist(points, centres, "sqeuclidean") + 1e-300) / (fuzziness - 1), axis=1)


def fit_c_means(points: np.ndarray, centres: np.ndarray, fuzziness: float) -> np.ndarray:
    """Move the centres until the memberships converge, and return the memberships."""
    memberships = compute_memberships(points, centres, fuzziness)
    for _ in range(_MAX_ITERATIONS):
        weights = memberships**fuzziness
        centres, previous = weights.T @ points / weights.sum(axis=0)[:, None], memberships
        memberships = compute_memberships(points, centres, fuzziness)
        if np.abs(memberships - previous).max() < _TOLERANCE:
            break
    return memberships


def choose_fuzziness(points: np.ndarray, centres: np.ndarray) -> float:
    """Return the exponent, at most 2, at which the median point has a membership of 0.9 in its nearest centre.

    The textbook value of 2 draws all centres into one in the tens of dimensions that a PCA has.
    """

    def compute_excess(fuzziness: float) -> float:
        return np.median(compute_memberships(points, centres, fuzziness).max(axis=1)) - _MEDIAN_MEMBERSHIP

    if compute_excess(2) >= 0:
        return 2.0
    return (
        _MIN_FUZZINESS
        if compute_excess(_MIN_FUZZINESS) <= 0
        else optimize.brentq(compute_excess, _MIN_FUZZINESS, 2, xtol=1e-3)
    )


def find_coinciding_clusters(memberships: np.ndarray) -> np.ndarray:
    """Mask the clusters whose memberships nearly equal those of an earlier one."""
    return np.tril(cdist(memberships.T, memberships.T, "braycurtis") < _MIN_CLUSTER_DISTANCE, -1).any(axis=1)


def fit_distinct_c_means(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Run c-means at a suitable fuzziness, and again at a lower one for as long as clusters merge."""
    fuzziness = choose_fuzziness(points, centres)
    while (
        find_coinciding_clusters(memberships := fit_c_means(points, centres, fuzziness)).any()
        and fuzziness > _MIN_FUZZINESS
    ):
        fuzziness = 1 + _FUZZINESS_DECAY * (fuzziness - 1)
    return memberships


def compute_stage_memberships(times: np.ndarray, stage_count: int) -> np.ndarray:
    """Return points by stages of about equal size. A point is divided between the two whose centres it lies between.

    Only the order of the times counts, since a pseudotime's scale is arbitrary. Ties can leave fewer stages.
    """
    ranks = np.searchsorted(np.sort(times), times)
    centres = np.unique(np.quantile(ranks, (np.arange(stage_count) + 0.5) / stage_count, method="inverted_cdf"))
    return np.column_stack([np.interp(ranks, centres, stage) for stage in np.eye(len(centres))])
