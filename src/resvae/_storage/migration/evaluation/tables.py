"""Assembling release 0.2.0's tables from a stored fit."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import special

from resvae._stats.multiple_testing import adjust_log10_pvalues
from resvae._stats.rra import build_log_beta_table
from resvae._threads import get_thread_count, map_in_threads

from .contrasts import SHARED, TINY, Contrast, StoredFit, compute_shrinkage
from .differential_tests import CellTest, SampleTest, compute_log_mean
from .effects import EffectEstimator
from .selection import aggregate_weights, select_features

NO_REPLICATES = "none: cells were tested"
_PARTS = {
    "consensus": "weight rank rra_score",
    "evidence": "log2fc pct_in pct_out log10_pval log10_pval_adj rival log2fc_rival "
    "sample_agreement log10_pval_specific",
    "selection": "selected votes member_cutoffs cutoffs",
}


def evaluate_format_2(entry: Mapping[str, Any], owner: Mapping[str, Any]) -> dict[str, dict[str, np.ndarray]]:
    """Return the `consensus`, `evidence` and `selection` of an entry. `owner` is the entry that holds its fit."""
    fit, settings, detected = StoredFit(owner), json.loads(str(entry["settings"])), np.asarray(entry["detected"])
    contrasts = _build_contrasts(fit, entry, owner)
    rows = list(_test_contrasts(fit, contrasts, list(np.asarray(entry["rivals"]))))
    if settings["within"] is not None:
        _add_specificity(rows, fit.pseudocount)
    count = int(detected.sum())
    log_beta = build_log_beta_table(np.arange(1, count + 1) / count, len(fit.configs)).astype(np.float32, order="C")
    estimators = {contrast: EffectEstimator(fit, contrast) for contrast in contrasts}

    def rank_and_select(row: dict[str, Any]) -> None:
        folds, weights = estimators[row["contrast"]].estimate_effects(row["group"])
        row |= aggregate_weights(weights, log_beta, settings["aggregation"])
        row |= select_features(fit, settings, row, folds, weights)

    def stack_rows(name: str) -> np.ndarray:
        if name.endswith("cutoffs"):
            return np.stack([row[name] for row in rows], axis=-1)
        values = np.stack([row.pop(name) for row in rows], axis=-2)
        fill = {"rank": np.cumsum(~detected) + count, "rival": -1}.get(name, 0)
        padded = np.full((*values.shape[:-1], len(detected)), fill, values.dtype)
        padded[..., detected] = values
        return padded

    list(map_in_threads(rank_and_select, rows, get_thread_count(settings["n_jobs"])))
    return {part: {name: stack_rows(name) for name in text.split() if name in rows[0]} for part, text in _PARTS.items()}


def compute_member_weights(entry: Mapping[str, Any], owner: Mapping[str, Any]) -> np.ndarray:
    """Return an entry's weights, as members by rows by features."""
    fit, detected = StoredFit(owner), np.asarray(entry["detected"])
    estimators = [EffectEstimator(fit, contrast) for contrast in _build_contrasts(fit, entry, owner)]
    rows = [(estimator, group) for estimator in estimators for group in estimator.contrast.reported.tolist()]
    weights = np.zeros((len(fit.configs), len(rows), len(detected)), np.float32)
    for row, (estimator, group) in enumerate(rows):
        weights[:, row, detected] = estimator.estimate_effects(group)[1]
    return weights


def _build_contrasts(fit: StoredFit, entry: Mapping[str, Any], owner: Mapping[str, Any]) -> list[Contrast]:
    names, owner_names = (json.loads(str(each["written_with"])) for each in (entry, owner))
    renames = {factor: dict(zip(names[factor], owner_names[factor], strict=True)) for factor in names}
    within, specs = json.loads(str(entry["settings"]))["within"], json.loads(str(entry["questions"]))
    contrasts = [Contrast(fit, spec, renames[spec["factor"]], within) for spec in specs]
    return [contrast for contrast in contrasts if len(contrast.reported)]


def _test_contrasts(fit: StoredFit, contrasts: list[Contrast], rivals: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the statistics of each reported group."""
    pattern_means = fit.sums["weighted_sum"] / fit.sums["weight"].astype(np.float32)[:, None]
    counting = (fit.memberships[:, : len(fit.codes)].T.toarray() / fit.cell_counts[:, None]).astype(np.float32)
    estimates, detection = (
        fit.influence.astype(np.float32) @ pattern_means,
        counting @ fit.sums["n_detected"].astype(np.float32),
    )
    means = np.maximum(estimates, 0.1 * (counting @ pattern_means)) if fit.slopes.any() else estimates
    test = CellTest(fit) if fit.samples is None else SampleTest(fit)
    for contrast in contrasts:
        weights = np.stack(contrast.compute_weights())
        mixed_means, mixed_estimates = (weights.astype(np.float32) @ values for values in (means, estimates))
        pooled, features = contrast.pool_strata(compute_shrinkage).astype(np.float32), np.arange(means.shape[1])
        pct = np.stack([contrast.pool_strata(np.asarray)[contrast.reported], weights[1]]).astype(np.float32) @ detection
        group_means = pooled @ means
        ranked = np.where(pooled.any(axis=1)[:, None], group_means, -np.inf)
        highest = ranked.argmax(axis=0)
        ranked[highest, features] = -np.inf
        second, rival_codes = ranked.argmax(axis=0), np.array([rivals.index(name) for name in contrast.names], np.int16)
        for index, group in enumerate(contrast.reported):
            row = test.test_group(weights[:, index], *mixed_estimates[:, index])
            (mean_in, mean_out), rival = mixed_means[:, index], np.where(highest == group, second, highest)
            row["error"], estimate = row["error"].astype(np.float32), row.pop("estimate").astype(np.float32)
            z = _convert_t_to_z(estimate * (estimate * np.sign(mean_in - mean_out) > 0) / row["error"], row["degrees"])
            row["log10_pval"], row["log10_pval_adj"] = _compute_log10_pvalues(z, row["tested"])
            if "agreement" in row:
                row["sample_agreement"] = row.pop("agreement").astype(np.float32)
            yield row | {
                "contrast": contrast,
                "factor": contrast.factor,
                "group": group,
                "z": z,
                "means": mixed_means[:, index],
                "log2fc": _compute_log2fc(mean_in, mean_out),
                "pct_in": pct[0, index],
                "pct_out": pct[1, index],
                "rival": rival_codes[rival],
                "log2fc_rival": _compute_log2fc(group_means[group], group_means[rival, features]),
            }


def _add_specificity(rows: list[dict[str, Any]], pseudocount: float) -> None:
    """Test whether a group's response in each level of `within` is more than twice that in the other levels."""
    by_group: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        row["log10_pval_specific"] = np.zeros_like(row["log10_pval"])
        if row["contrast"].level != SHARED:
            by_group.setdefault((row["factor"], row["contrast"].names[row["group"]]), []).append(row)
    for levels in by_group.values():
        means, errors, degrees = (
            np.array([row[name] for row in levels], float) for name in ("means", "error", "degrees")
        )
        mean_in, mean_out = np.maximum(means, 0).swapaxes(0, 1) + pseudocount
        folds, variance = (
            np.log(mean_in / mean_out),
            np.square(errors / compute_log_mean(mean_in, mean_out)) * (degrees > 0),
        )
        sizes = np.array([row["contrast"].sizes[:, row["group"]].sum() for row in levels])
        others = (1 - np.eye(len(levels))) * compute_shrinkage(sizes) * degrees.any(axis=1)
        totals = others.sum(axis=1, keepdims=True)
        others /= np.maximum(totals, TINY)
        elsewhere = others @ folds
        z = _convert_t_to_z((folds - elsewhere) / np.sqrt(variance + others**2 @ variance + TINY), degrees)
        z *= (np.abs(folds) >= 2 * elsewhere * np.sign(folds)) * (degrees > 0) * (totals > 0)
        for row, level_z in zip(levels, z.astype(np.float32), strict=True):
            row["log10_pval_specific"] = _compute_log10_pvalues(level_z * (level_z * row["z"] > 0), row["tested"])[1]


def _compute_log2fc(mean: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return np.log2((mean + 1e-6) / (np.maximum(reference, 0) + 1e-6))


def _convert_t_to_z(t: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    degrees = np.maximum(degrees, 1).astype(t.dtype)
    return np.sign(t) * np.sqrt((degrees - 0.5) * np.log1p(t**2 / degrees))


def _compute_log10_pvalues(z: np.ndarray, tested: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = np.abs(z).astype(float) / np.sqrt(2)
    raw = np.minimum((np.log(special.erfcx(size)) - size**2) / np.log(10), 0).astype(np.float32)
    adjusted = np.zeros_like(raw)
    for side in (tested & (z > 0), tested & (z < 0)):
        if side.any():
            adjusted[side] = np.minimum(
                adjust_log10_pvalues(raw[side]) + np.log10(tested.sum() / np.count_nonzero(side)), 0
            )
    return raw, adjusted
