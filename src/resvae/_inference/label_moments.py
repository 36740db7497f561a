"""Summaries of a factor's labels in a fit, adjusted for the rest of the design."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.factors import combine_codes, encode_one_hot
from resvae._stats.linear_model import LinearModel, compute_shrinkage_weight
from resvae._stats.separation import Moments

from .fit import Fit

_VALUES_PER_CHUNK = 500_000  # bounds the temporary arrays
# Tuned on the known lineages in eight RNA and ATAC matrices, which come out alike from 2e-5 to 1e-4 and 300 to 1,000.
_PROFILE_PSEUDOCOUNT, _VARIABLE_FEATURE_COUNT = 5e-5, 1000


def get_strata(fit: Fit, factor: str) -> np.ndarray:
    """Return, for each label combination, the index of its labels in all other factors."""
    others = [fit.combinations.get_codes(name) + 1 for name in fit.combinations.labels if name != factor]
    return combine_codes([np.zeros(len(fit.combinations), int), *others])


def count_label_cells(fit: Fit, factor: str) -> np.ndarray:
    """Return the number of cells of each label."""
    return fit.n_cells @ encode_one_hot(fit.combinations.get_codes(factor), len(fit.combinations.labels[factor]))


def summarize_labels(fit: Fit, factor: str, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return `labels` by features: the mean proportion, and the fraction of cells in which it is detected."""
    rows = np.append(pd.Index(labels).get_indexer(fit.combinations.labels[factor]), -1)
    is_member = encode_one_hot(rows[fit.combinations.get_codes(factor)], len(labels)).T
    per_cell = sparse.diags_array(1 / np.maximum(is_member @ fit.n_cells, 1e-30)) @ is_member
    means = fit.model.compute_influence(per_cell @ sparse.diags_array(fit.n_cells)) @ fit.sums.compute_means()
    return np.maximum(means, 0), per_cell @ fit.groups.memberships[:, : len(fit.combinations)].T @ fit.sums.n_detected


def compute_label_profiles(fit: Fit, factor: str) -> np.ndarray:
    """Return the labels' centred log profiles over the features that vary most, less the other factors' effects."""
    codes, label_count = fit.combinations.get_codes(factor), len(fit.combinations.labels[factor])
    combinations = np.flatnonzero(codes >= 0)
    if fit.decoders.baseline is None:  # the published model decodes no profiles
        influence = fit.model.compute_influence(encode_one_hot(combinations, len(codes)))
        proportions = np.maximum(influence @ fit.sums.compute_means(), 0)
    else:
        proportions = fit.subtract_pseudocount(np.exp(fit.decoders.baseline[combinations]))
    strata, n_cells = get_strata(fit, factor)[combinations], fit.n_cells[combinations]
    design = sparse.hstack(
        [encode_one_hot(codes[combinations], label_count), encode_one_hot(strata, strata.max() + 1)], format="csr"
    )
    model = LinearModel.from_design(design, n_cells, n_cells, np.arange(label_count)[:, None], label_count)
    influence = model.compute_influence(sparse.eye_array(label_count, format="csr")).astype(np.float32)
    profiles = influence @ np.log(proportions + np.float32(_PROFILE_PSEUDOCOUNT))
    # Small labels are noisy, so they get little weight in the choice of features.
    weights = compute_shrinkage_weight(count_label_cells(fit, factor))
    weights = (weights / weights.sum()).astype(np.float32)
    profiles -= weights @ profiles
    return profiles[:, np.argsort(-(weights @ profiles**2), kind="stable")[:_VARIABLE_FEATURE_COUNT]].astype(float)


def iterate_block_moments(fit: Fit, factor: str) -> Iterator[tuple[int, int, Moments]]:
    """Yield the label combination, the sample and the moments of each block of cells that has a label of `factor`.

    The moments are adjusted for batches and covariates. Without samples, each combination is one block of sample 0.
    """
    sums, patterns, codes = fit.sums, fit.groups, fit.combinations.get_codes(factor)
    memberships = patterns.memberships[:, : len(codes)].tocoo()
    pattern, combination, fraction = (
        values[codes[memberships.coords[1]] >= 0] for values in (*memberships.coords, memberships.data)
    )
    sample = np.zeros(len(pattern), np.int64) if patterns.sample is None else patterns.sample[pattern].astype(np.int64)
    keys, block = np.unique(sample * len(codes) + combination, return_inverse=True)
    samples, combinations = np.divmod(keys, len(codes))
    parts = sparse.csr_array((fraction.astype(float), (block, pattern)), (len(keys), len(patterns)))
    n_cells, weight = parts @ patterns.n_cells, parts @ sums.weight
    averaging = sparse.diags_array(1 / weight) @ parts @ sparse.diags_array(sums.weight)
    per_cell = sparse.diags_array(n_cells / weight**2) @ parts
    influence = fit.model.compute_influence(sparse.eye_array(len(codes), format="csr"))
    # With hard labels each pattern is in one block. With soft labels it takes a mix of its blocks' deviations.
    mixing = sparse.csr_array(parts.T.multiply(1 / np.maximum(parts.sum(axis=0), 1)[:, None]))

    means, variances = np.empty((2, len(keys), sums.weighted_sum.shape[1]), np.float32)
    chunk_size = max(_VALUES_PER_CHUNK // len(patterns), 1)
    for start in range(0, means.shape[1], chunk_size):
        features = slice(start, start + chunk_size)
        observed = sums.compute_means(features)
        fitted, block_means = fit.model.predict_means(observed), (influence @ observed)[combinations]
        if patterns.sample is not None:
            deviations = averaging @ (observed - fitted)
            fitted, block_means = fitted + mixing @ deviations, block_means + deviations
        means[:, features] = np.maximum(block_means, 0)
        variances[:, features] = per_cell @ sums.compute_residual_squares(fitted, features)
    # Adjusting for batches costs precision, which counts as a loss of cells.
    n_cells *= (fit.model.effective_cells / fit.n_cells)[combinations] if fit.model.slopes.any() else 1
    for index, (count, mean, variance) in enumerate(zip(n_cells.tolist(), means, variances, strict=True)):
        yield int(combinations[index]), int(samples[index]), Moments(count, mean, variance)
