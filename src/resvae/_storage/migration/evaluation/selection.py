"""Release 0.2.0's rank aggregation and selection. The functions from `_stats` are published methods."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from resvae._stats import cutoffs
from resvae._stats.maic import compute_maic_scores
from resvae._stats.rra import log_rho

from .contrasts import StoredFit
from .effects import compute_median

_SIGNS = np.array([[1], [-1]], np.float32)
_TINY = np.finfo(np.float32).tiny


def aggregate_weights(weights: np.ndarray, log_beta: np.ndarray, aggregation: str) -> dict[str, np.ndarray]:
    """Return the median weight, and the ranks and RRA scores in both directions."""
    feature_count, median, order = weights.shape[1], compute_median(weights), _argsort(weights)
    ascending = np.sort(_invert(order).T, axis=1).T
    scores = np.stack([log_rho(ascending[::-1], log_beta[:, ::-1]), log_rho(ascending, log_beta)])
    scores /= -np.log(10)
    if aggregation == "median":
        positions = _invert(_argsort(median))
        return {"weight": median, "rank": np.stack([feature_count - positions, positions + 1]), "rra_score": scores}
    ranks = []
    for sign, score in zip((1, -1), scores, strict=True):
        maic_scores = np.zeros(feature_count)
        if aggregation == "maic":
            top = order[:, ::-sign][:, : min(feature_count // 2, max(600, int(0.02 * feature_count)))]
            listed, lists = np.unique(top, return_inverse=True)
            maic_scores[listed] = compute_maic_scores(
                list(lists.reshape(top.shape)), len(listed), [True] * len(top), np.arange(len(top))
            )[0]
        ranks.append(_invert(np.lexsort([-sign * median, -score, -maic_scores])) + 1)
    return {"weight": median, "rank": np.stack(ranks), "rra_score": scores}


def _argsort(values: np.ndarray) -> np.ndarray:
    """Sort with the indices in the spare bits of float64, which also decides the order of ties."""
    keys = values.astype(np.float64).view(np.int64) | np.arange(values.shape[-1])
    return np.sort(keys.view(np.float64), axis=-1).view(np.int64) & (2**29 - 1)


def _invert(order: np.ndarray) -> np.ndarray:
    positions = np.empty(order.shape, np.int32)
    np.put_along_axis(positions, order, np.arange(order.shape[-1]), axis=-1)
    return positions


def select_features(
    fit: StoredFit, settings: Mapping[str, Any], row: Mapping[str, Any], folds: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return one group's sets, votes and cutoffs. `row` holds its consensus and its test."""
    cutoff, fdr, z, feature_count = settings["cutoff"], settings["fdr"], row["z"], weights.shape[1]
    is_uncut = cutoff is None or (isinstance(cutoff, str) and feature_count < 50)
    by_fold = fit.is_log_fold & (cutoff in ("auto", None) or is_uncut)
    is_significant = True if fdr is None else (row["log10_pval_adj"] <= np.log10(fdr)) & (_SIGNS * z > 0)
    kept, counts = np.empty((2, *weights.shape), bool), np.empty((2, len(weights)), np.int32)
    if by_fold.any():
        median = compute_median(folds[by_fold])
        min_fold = _TINY if is_uncut else 0.25 if row["factor"] in settings["controlled"] else 0.4
        threshold = np.full((2, feature_count), min_fold, np.float32)
        is_large = _SIGNS * median >= threshold
        if fdr is not None:
            found_counts = np.maximum(np.sum(is_significant, axis=1, keepdims=True), 1)
            critical = -special.ndtri(fdr / max(row["tested"].sum(), 1) * found_counts / 2).astype(np.float32)
            member_z = z * (1 - float(np.mean([config["holdout"] for config in fit.configs]))) ** 0.5
            needed = np.abs(median) * critical / np.maximum(np.abs(member_z), 1e-6)
            threshold = np.maximum(threshold, np.where((_SIGNS * z > 0) & (_SIGNS * median > 0), needed, np.inf))
        kept[:, by_fold] = _SIGNS[..., None] * folds[by_fold] >= threshold[:, None]
        counts[:, by_fold] = kept[:, by_fold].sum(axis=-1)
    if not by_fold.all():
        counts[:, ~by_fold], kept[:, ~by_fold] = _cut_rankings(
            weights[~by_fold], None if is_uncut else cutoff, settings["bins"]
        )
    median_counts = np.floor(np.median(counts, axis=1)).astype(int)
    if not by_fold.all():
        is_large = row["rank"] <= (feature_count if is_uncut else median_counts[:, None])
    return {
        "selected": is_large & is_significant & (_SIGNS * row["weight"] > 0),
        "votes": kept.sum(axis=1, dtype=np.min_scalar_type(len(weights))),
        "member_cutoffs": counts,
        "cutoffs": median_counts,
    }


def _cut_rankings(weights: np.ndarray, cutoff: Any, bins: int) -> tuple[np.ndarray, np.ndarray]:
    ascending = np.sort(weights, axis=1)
    if cutoff is None:
        counts = np.stack([(ascending > 0).sum(axis=1), (ascending < 0).sum(axis=1)])
    elif isinstance(cutoff, str):
        counts = (
            cutoffs.compute_elbow_cutoffs(ascending)
            if cutoff == "elbow"
            else cutoffs.compute_binned_cutoffs(ascending, bins)
        )
    else:
        counts = np.full((2, len(weights)), min(cutoff, weights.shape[1]))
    last = np.take_along_axis(np.stack([ascending[:, ::-1], -ascending]), counts[..., None] - 1, -1)
    return counts, _SIGNS[..., None] * weights >= np.maximum(np.where(counts[..., None] > 0, last, np.inf), _TINY)
