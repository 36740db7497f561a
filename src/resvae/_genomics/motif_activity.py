"""Motif activity in cells and labels, against peaks of the same background bin."""

from __future__ import annotations

import numpy as np
from scipy import sparse, stats

from resvae._data.design import Design
from resvae._data.factors import Factor, combine_codes, encode_one_hot
from resvae._stats.least_squares import Regression, invert_sqrt, stack_columns
from resvae._stats.linear_model import compute_shrinkage_weight

_MIN_VARIANCE = 1e-12  # less is rounding error


class PermutationNull:
    r"""The exact moments of a sum over a motif's peaks, if the matches are permuted within each background bin.

    A bin with :math:`N` peaks, of which :math:`n` match, contributes :math:`n/N \sum v` to the mean of the sum, and
    :math:`n(N-n)/(N(N-1)) \sum (v - \bar v)^2` to its variance.
    """

    def __init__(self, matches: sparse.csr_array, bins: np.ndarray) -> None:
        self._matches = sparse.csr_array(matches.T, dtype=np.float32)
        self._bins, self._in_bin = bins, encode_one_hot(bins, bins.max() + 1).astype(float)
        self._sizes = np.bincount(bins)
        sizes, counts = self._sizes[:, None], (self._in_bin.T @ self._matches).toarray()
        self._mean_weights = counts / sizes
        self._variance_weights = self._mean_weights * (sizes - counts) / np.maximum(sizes - 1, 1)
        self._skew_weights = self._variance_weights * (sizes - 2 * counts) / np.maximum(sizes - 2, 1)

    def score_cells(self, counts: sparse.csr_array, proportions: np.ndarray) -> np.ndarray:
        """Return cells by motifs: the z-score of observed minus expected counts, as in chromVAR (Schep et al. 2017).

        A cell's expected counts are its total times the peaks' `proportions`. A cell without counts scores 0.
        """
        totals, precise = counts.sum(axis=1, dtype=float)[:, None], counts.astype(float)
        observed = (counts @ self._matches).toarray() - totals * (proportions @ self._matches)
        sums = (precise @ self._in_bin).toarray() - totals * (proportions @ self._in_bin)
        squares = (
            (precise.power(2) @ self._in_bin).toarray()
            - 2 * totals * (precise @ self._in_bin.multiply(proportions[:, None]).tocsr()).toarray()
            + totals**2 * (proportions**2 @ self._in_bin)
        )
        variances = (squares - sums**2 / self._sizes) @ self._variance_weights
        return (observed - sums @ self._mean_weights) * invert_sqrt(variances, _MIN_VARIANCE)

    def test_effects(self, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the z-score and upper-tail p-value of each motif, for labels by peaks of `effects`.

        The tail is that of a gamma distribution with the same three moments, since few peaks have large effects.
        """
        centred = effects - (effects @ self._in_bin / self._sizes)[:, self._bins]
        scales = invert_sqrt(centred**2 @ self._in_bin @ self._variance_weights, _MIN_VARIANCE)
        z_scores = centred @ self._matches * scales
        skewness = centred**3 @ self._in_bin @ self._skew_weights * scales**3
        return z_scores, np.where(scales == 0, 1, stats.pearson3.sf(z_scores, skewness.clip(0)))


def compare_cell_scores(
    scores: np.ndarray, design: Design, factor: Factor, reference: str | None, cells: np.ndarray
) -> np.ndarray:
    """Return labels by motifs: the p-value of a higher score than in `reference`, or in the mean of the other labels.

    This is a t-test on the mask `cells`, adjusted for the other factors. If the design has samples, the replicates
    are the means of each sample and label, paired by sample where samples have several labels.
    """
    scores, memberships = scores[cells].astype(float), factor.memberships[cells]
    labels = stack_columns([memberships, np.ones((len(scores), 1))])
    covariates = [other.memberships[cells] for other in design.factors if other is not factor]
    contrasts = _build_contrasts(factor, reference, abs(memberships).sum(axis=0) > 0)
    if design.samples is not None:
        samples = design.samples.memberships[cells]
        regression = Regression(stack_columns([labels, samples, *covariates]))
        columns = np.s_[labels.shape[1] + samples.shape[1] :]
        adjusted = scores - regression.design_matrix[:, columns] @ regression.fit_coefficients(scores)[columns]
        averaging = _build_weighted_means(combine_codes([design.samples.codes[cells], factor.codes[cells]]))
        for blocks in ([labels, samples], [labels]):
            regression = Regression(averaging @ stack_columns(blocks))
            if regression.rank < averaging.shape[0] and regression.can_estimate(contrasts):
                return regression.test_contrasts(averaging @ adjusted, contrasts)
    return Regression(stack_columns([labels, *covariates])).test_contrasts(scores, contrasts)


def _build_weighted_means(codes: np.ndarray) -> sparse.csr_array:
    """Return codes by cells: each code's mean, scaled so that a code with few cells counts less in least squares."""
    sizes = np.bincount(codes)
    return sparse.diags_array(np.sqrt(compute_shrinkage_weight(sizes)) / sizes) @ encode_one_hot(codes, len(sizes)).T


def _build_contrasts(factor: Factor, reference: str | None, is_present: np.ndarray) -> np.ndarray:
    """Return labels by labels, with zeros for those that are not tested. A trend's single column tests its slope."""
    identity, is_reference = np.eye(len(factor.labels)), factor.labels == reference
    baseline = (1 - identity) * (is_present if reference is None else is_reference)
    baseline /= np.maximum(baseline.sum(axis=1, keepdims=True), 1)
    return (identity - baseline) * (is_present & ~is_reference)[:, None]
