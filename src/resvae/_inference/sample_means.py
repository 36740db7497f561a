"""From the weights of a contrast to the per-sample means that the sample test compares."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import sparse

from resvae._data.factors import combine_codes, encode_one_hot

from .fit import Fit
from .pseudobulks import Pseudobulks
from .sample_profiles import SampleProfiles
from .sample_test import SampleTest, compare_samples


class SampleTester:
    """The sample test of any contrast of one fit.

    A block is the set of label combinations that specify the same factors: all of them if the factors are crossed, and
    otherwise the labels of one factor. A contrast lies within one block, and is adjusted for the others.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._pseudobulks: dict[int, Pseudobulks] = {}
        self._residual_variances: dict[tuple[bytes, bool], tuple[np.ndarray, float]] = {}

    def test(self, weights: tuple[np.ndarray, ...]) -> SampleTest:
        """Compare the group with the reference, each given as weights over the label combinations."""
        codes = self.fit.combinations.codes
        group_codes, reference_codes = (codes[row > 1e-12] for row in weights)
        block = np.flatnonzero(((codes < 0) == (group_codes[0] < 0)).all(axis=1))
        is_stratifying = [np.isin(*pair).any() for pair in zip(group_codes.T, reference_codes.T, strict=True)]
        stratum = combine_codes([np.zeros(len(block), int), *(codes[block] + 1).T[is_stratifying]])
        side_weights = [row[block] for row in weights]
        stratum_weights, memberships = np.bincount(stratum, side_weights[0]), self.fit.groups.memberships[:, block]

        if (memberships.data == 1).all() and np.diff(memberships.indptr).max() == 1:
            pseudobulks, sides = self._get_pseudobulks(block), []
            for score, row in zip((1.0, 0.0), side_weights, strict=True):
                side, label_count = pseudobulks.compute_profiles(row), np.sum(stratum_weights**2) / np.sum(row**2)
                sides.append(replace(side, scores=np.full(len(side.samples), score), label_count=label_count))
        else:
            pseudobulks = self._split_by_score(block, stratum, side_weights)
            side_weights = [np.kron(stratum_weights, half) for half in ([0, 1], [1, 0])]
            sides = [pseudobulks.compute_profiles(row) for row in side_weights]

        def get_pooled_variance(paired: bool) -> tuple[np.ndarray, float]:
            used = np.flatnonzero(stratum_weights)
            variances, dfs = zip(*(self._get_residual_variance(block, stratum == i, paired) for i in used), strict=True)
            # The strata share their samples, so their degrees of freedom are averaged and not summed.
            shares = stratum_weights[used] * dfs
            return shares @ np.array(variances) / max(shares.sum(), 1e-30), float(shares.sum())

        group = _add_adjustment_error(sides[0], pseudobulks, *side_weights)
        return compare_samples(group, sides[1], get_pooled_variance)

    def _get_pseudobulks(self, block: np.ndarray) -> Pseudobulks:
        """Return the pseudobulks of the block's combinations. A soft pattern counts for its strongest label."""
        if block[0] not in self._pseudobulks:
            strongest = np.ravel(self.fit.groups.memberships[:, block].argmax(axis=1))
            self._pseudobulks[block[0]] = Pseudobulks(
                self.fit, encode_one_hot(strongest, len(block)), block, np.zeros(len(strongest))
            )
        return self._pseudobulks[block[0]]

    def _get_residual_variance(self, block: np.ndarray, columns: np.ndarray, paired: bool) -> tuple[np.ndarray, float]:
        if (key := (block[columns].tobytes(), paired)) not in self._residual_variances:
            pseudobulks = self._get_pseudobulks(block)
            self._residual_variances[key] = pseudobulks.compute_residual_variance(columns, paired=paired)
        return self._residual_variances[key]

    def _split_by_score(self, block: np.ndarray, stratum: np.ndarray, side_weights: list[np.ndarray]) -> Pseudobulks:
        """Split each stratum's patterns into those with a low and those with a high soft membership of the group.

        The two halves share no cell, and the test regresses on their mean memberships. Columns alternate low and high.
        """
        memberships, stratum_count = self.fit.groups.memberships[:, block], stratum.max() + 1
        in_group, in_reference = (
            memberships.multiply(row > 1e-12) @ encode_one_hot(stratum, stratum_count) for row in side_weights
        )
        in_contrast = sparse.csr_array(in_group + in_reference)
        totals = in_contrast.sum(axis=1)
        scores, sizes = in_group.sum(axis=1) / np.maximum(totals, 1e-30), self.fit.groups.n_cells * totals
        # Midway between the mean scores of the group and of the reference, which is 0.5 for hard labels.
        threshold = np.mean([np.average(scores, weights=sizes * share + 1e-30) for share in (scores, 1 - scores)])
        column = np.where(totals > 0, 2 * np.ravel(in_contrast.argmax(axis=1)) + (scores > threshold), -1)
        halves = encode_one_hot(column, 2 * stratum_count).multiply(np.minimum(totals, 1)[:, None])
        pseudobulks = Pseudobulks(self.fit, sparse.csr_array(halves), block, scores)
        pseudobulks.normalize_columns(np.arange(2 * stratum_count) // 2)
        return pseudobulks


def _add_adjustment_error(
    group: SampleProfiles, pseudobulks: Pseudobulks, group_weights: np.ndarray, reference_weights: np.ndarray
) -> SampleProfiles:
    """Add the variance of the estimated cell-level batch effects, which grows with the imbalance of the batches."""
    imbalance = (group_weights - reference_weights) @ (pseudobulks.averaging @ pseudobulks.cell_level_covariates)
    variance = np.sum(imbalance**2) * (group_weights @ pseudobulks.cell_variance)
    return replace(group, common_variance=group.common_variance + variance)
