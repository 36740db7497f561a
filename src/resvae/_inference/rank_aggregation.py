"""One ranking for each direction, from the members' weights for one group."""

from __future__ import annotations

from dataclasses import dataclass

import numba
import numpy as np

from resvae._stats.maic import compute_maic_scores
from resvae._stats.order_statistics import compute_median, compute_order_statistics
from resvae._stats.rra import build_log_beta_table

AGGREGATIONS = ("auto", "median", "rra", "maic")
_MAIC_TOP, _MAIC_PROPORTION = 600, 0.02  # of each member's list: about twice a large set


@dataclass(frozen=True)
class Consensus:
    """The median weight, and ranks and scores with a leading axis for up and down."""

    weight: np.ndarray
    rank: np.ndarray
    rra_score: np.ndarray


class Aggregator:
    r"""Aggregate arrays of members by features.

    With a feature's normalised ranks :math:`r_1 \le \dots \le r_M` in the :math:`M` members, the score of robust rank
    aggregation is :math:`\rho = M \min_k P(\mathrm{Beta}(k, M - k + 1) \le r_k)` (Kolde et al. 2012).
    """

    def __init__(self, member_count: int, feature_count: int, aggregation: str) -> None:
        self.aggregation = aggregation
        table = build_log_beta_table(np.arange(1, feature_count + 1) / feature_count, member_count) + np.log(
            member_count
        )
        self.scores = np.ascontiguousarray(table / -np.log(10), np.float32)

    def aggregate_weights(self, weights: np.ndarray) -> Consensus:
        """Rank the features. The median weight breaks ties, and RRA orders those that MAIC does not score."""
        member_count, feature_count = weights.shape
        weight, ranks = compute_median(weights), _rank_ascending(weights)
        scores = _compute_rra_scores(compute_order_statistics(ranks, range(member_count)), self.scores)
        by_weight = _rank_ascending(weight[None])[0]
        by_weight = np.stack([feature_count - 1 - by_weight, by_weight])
        if self.aggregation == "median":
            return Consensus(weight, by_weight + 1, scores)
        consensus_ranks = _rank_ascending(-scores, by_weight)
        if self.aggregation == "maic":
            maic_scores = np.stack([_compute_maic_scores(feature_count - 1 - ranks), _compute_maic_scores(ranks)])
            consensus_ranks = _rank_ascending(-maic_scores, consensus_ranks)
        return Consensus(weight, consensus_ranks + 1, scores)


@numba.njit(cache=True, nogil=True)
def _compute_rra_scores(ascending_ranks: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `-log10(rho)` from the top and from the bottom, in one pass over the members' sorted ranks."""
    member_count, feature_count = ascending_ranks.shape
    scores, last = np.full((2, feature_count), -np.inf, np.float32), np.uint32(feature_count - 1)
    for member in range(member_count):
        ranks, from_top, from_bottom = ascending_ranks[member], table[member_count - 1 - member], table[member]
        for feature in range(feature_count):
            rank = np.uint32(ranks[feature])
            scores[0, feature] = max(scores[0, feature], from_top[np.uint32(last - rank)])
            scores[1, feature] = max(scores[1, feature], from_bottom[rank])
    return scores


def _compute_maic_scores(ranks: np.ndarray) -> np.ndarray:
    """Score the top of each member's list, as a category of its own. Complete lists would all score alike."""
    member_count, feature_count = ranks.shape
    top_count = min(feature_count // 2, max(_MAIC_TOP, int(_MAIC_PROPORTION * feature_count)))
    listed, lists = np.unique(np.argsort(ranks, axis=1)[:, :top_count], return_inverse=True)
    scores = np.zeros(feature_count)
    by_member = list(lists.reshape(member_count, top_count))
    scores[listed] = compute_maic_scores(by_member, len(listed), [True] * member_count, np.arange(member_count))[0]
    return scores


def _rank_ascending(values: np.ndarray, tie_ranks: np.ndarray | None = None) -> np.ndarray:
    """Return each row's ranks from 0. Ties follow `tie_ranks`, or else the index.

    A single-precision value and its index share one integer key, whose plain sort takes a third of `argsort`'s time.
    """
    indices = (
        np.broadcast_to(np.arange(values.shape[1], dtype=np.int32), values.shape) if tie_ranks is None else tie_ranks
    )
    keys = _pack_keys(np.ascontiguousarray(values, np.float32).view(np.int32), np.ascontiguousarray(indices))
    keys.sort(axis=1)
    ranks = _invert_keys(keys)
    return ranks if tie_ranks is None else np.take_along_axis(ranks, tie_ranks, axis=1)


@numba.njit(cache=True, nogil=True)
def _pack_keys(bits: np.ndarray, indices: np.ndarray) -> np.ndarray:
    keys = np.empty(bits.shape, np.int64)
    for row in range(len(bits)):
        for column in range(bits.shape[1]):
            value = np.int64(bits[row, column])
            # The bits of a float are a sign and a magnitude.
            keys[row, column] = ((-(value & 0x7FFFFFFF) if value < 0 else value) << 32) + indices[row, column]
    return keys


@numba.njit(cache=True, nogil=True)
def _invert_keys(keys: np.ndarray) -> np.ndarray:
    ranks = np.empty(keys.shape, np.int32)
    for row in range(len(keys)):
        for rank in range(keys.shape[1]):
            ranks[row, np.uint32(keys[row, rank])] = rank
    return ranks
