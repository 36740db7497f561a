"""The linear estimator: weighted least squares on log pseudobulks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from resvae._data.covariate_patterns import assign_pseudobulks, factorize_rows
from resvae._data.factors import encode_one_hot, find_first_indices
from resvae._data.matrix import CellCounts
from resvae._data.members import Member
from resvae._data.preparation import PreparedData
from resvae._data.subsampling import compute_pattern_weights, define_subsampling_units
from resvae._stats.linear_model import LinearModel

_HELD_OUT_WEIGHT = 1e-3  # of a design row without samples in a member; it keeps the regression identified
_MAX_SQRT_MOMENT_RATIO = 0.99  # no real cells vary less; a higher ratio is an artefact of the batch adjustment


@dataclass(frozen=True)
class Exclusion:
    """Cells that count only in part, because their latent values say that they lack their labels' features."""

    fractions: sparse.csr_array
    """Design rows by those cells: the fraction of the row's weight that is removed."""
    values: sparse.csr_array
    """Those cells by features: their proportions."""


class LinearEstimator:
    r"""Regress log mean proportions on the design matrix.

    The pseudobulks of each distinct design row :math:`x_r` are averaged to :math:`\bar y_r`, with total weight
    :math:`w_r`. With the pseudocount :math:`F`, each feature's coefficients minimise

    .. math:: \sum_r w_r \big(\log(\bar y_r + F) - x_r^T \beta\big)^2.

    A label combination's profile is the fitted value at the mean batch and covariates.
    """

    def __init__(self, data: PreparedData) -> None:
        self.data, counts, patterns = data, data.counts, data.patterns
        self.pattern_weights = compute_pattern_weights(patterns, counts.sums.weight)
        self.relative_weights = self.pattern_weights / counts.sums.weight
        self.row_of_pattern = factorize_rows(patterns.memberships)
        self.design_rows = patterns.memberships[find_first_indices(self.row_of_pattern)]
        self.row_of_pseudobulk = self.row_of_pattern[counts.pattern_of_pseudobulk]
        self.pseudobulk_weights = counts.pseudobulk_weights * self.relative_weights[counts.pattern_of_pseudobulk]
        self.units = define_subsampling_units(data)

    def find_training_cells(self, member: Member, cells: np.ndarray) -> np.ndarray:
        """Mask the member's subsample among the usable cells with these indices."""
        return ~self.units.get_held_out(member)[self._unit_of_cell[cells]]

    def fit_member(self, member: Member, pseudocount: float, exclusion: Exclusion | None = None) -> np.ndarray:
        """Return label combinations by features: the log profiles in the member's subsample."""
        is_used = ~self.units.get_held_out(member)[self.units.unit_of_pseudobulk]
        # A member without samples of a design row uses the all-sample mean.
        is_absent = np.bincount(self.row_of_pseudobulk, is_used) == 0
        weights = self.pseudobulk_weights * np.where(is_absent[self.row_of_pseudobulk], _HELD_OUT_WEIGHT, is_used)
        return self._regress(self.data.counts.pseudobulks, self.row_of_pseudobulk, weights, pseudocount, exclusion)

    def fit_all_cells(self, pseudocount: float, exclusion: Exclusion | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the log profiles of all cells, and their ratio `mean(sqrt(y)) ** 2 / mean(y)`."""
        counts = self.data.counts
        profiles = self._regress(
            counts.pseudobulks, self.row_of_pseudobulk, self.pseudobulk_weights, pseudocount, exclusion
        )
        # A root proportion is about this many times the proportion, so its pseudocount is scaled alike.
        root_pseudocount = pseudocount * counts.median_detected_count**0.5
        exclusion = exclusion and replace(exclusion, values=exclusion.values.sqrt())
        roots = self._regress(counts.root_means, self.row_of_pattern, self.pattern_weights, root_pseudocount, exclusion)
        return profiles, compute_sqrt_moment_ratio(np.exp(profiles) - pseudocount, np.exp(roots) - root_pseudocount)

    def build_exclusion(
        self, cells: np.ndarray, values: CellCounts, is_sampled: np.ndarray, kept_fractions: np.ndarray
    ) -> Exclusion:
        """Estimate from the sampled cells what part of each design row's mean to remove.

        `values` and the masks are for the usable cells with the indices in `cells`.
        """
        patterns = self.data.pattern_of_cell[cells]
        rows, weights = self.row_of_pattern[patterns], values.weights * self.relative_weights[patterns] * is_sampled
        totals = np.bincount(rows, weights, self.design_rows.shape[0])
        lowered = np.flatnonzero(is_sampled & (kept_fractions < 1))
        removed = (weights * (1 - kept_fractions))[lowered] / totals[rows[lowered]]
        proportions = values.counts[lowered]
        factors = self.data.counts.library_scales[patterns[lowered]] / np.maximum(values.library_sizes[lowered], 1e-30)
        cell_of_entry = np.repeat(np.arange(len(lowered)), np.diff(proportions.indptr))
        proportions.data *= factors.astype(np.float32)[cell_of_entry, values.library_of_feature[proportions.indices]]
        return Exclusion(
            encode_one_hot(rows[lowered], len(totals)).T.multiply(removed.astype(np.float32)).tocsr(), proportions
        )

    @cached_property
    def _unit_of_cell(self) -> np.ndarray:
        per_pattern = np.bincount(self.data.counts.pattern_of_pseudobulk)
        return self.units.unit_of_pseudobulk[assign_pseudobulks(self.data.pattern_of_cell, per_pattern)]

    @cached_property
    def _cell_counts(self) -> np.ndarray:
        return np.bincount(self.row_of_pattern, self.data.patterns.n_cells)

    def _regress(
        self, values: np.ndarray, rows: np.ndarray, weights: np.ndarray, pseudocount: float, exclusion: Exclusion | None
    ) -> np.ndarray:
        combinations, row_weights = self.data.combinations, np.bincount(rows, weights)
        pooling = encode_one_hot(rows, len(row_weights)).T.multiply(weights / row_weights[rows]).tocsr()
        pooling.eliminate_zeros()
        means = pooling.astype(np.float32) @ values
        if exclusion is not None:
            kept = 1 - exclusion.fractions.sum(axis=1)
            changed = np.flatnonzero(kept < 1)
            removed = (exclusion.fractions[changed] @ exclusion.values).toarray()
            means[changed] = np.maximum(means[changed] - removed, 0) / kept[changed, None]
            row_weights = row_weights * kept
        means += np.float32(max(pseudocount, 1e-15))
        logs = np.log(means, out=means)
        if self.design_rows.shape[1] == combinations.n_exclusive:  # each row is a combination, and fits itself
            return logs[np.argsort(self.design_rows.indices)]
        model = LinearModel.from_design(
            self.design_rows, self._cell_counts, row_weights, combinations.codes, combinations.n_exclusive
        )
        return model.compute_influence(sparse.eye_array(len(combinations), format="csr")).astype(np.float32) @ logs


def compute_sqrt_moment_ratio(means: np.ndarray, root_means: np.ndarray) -> np.ndarray:
    """Return `root_means ** 2 / means` in half precision. It is near 1 if all cells have the same proportion."""
    ratio = np.square(np.maximum(root_means, 0)) / np.where(means > 1e-10, means, np.inf)
    return np.minimum(ratio, _MAX_SQRT_MOMENT_RATIO).astype(np.float16)
