"""Scores, p-values and confidence of gene-peak pairs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.factors import encode_one_hot
from resvae._stats.least_squares import invert_sqrt, orthonormalize

from .link_design import LinkDesign
from .link_null import compute_empirical_pvalues
from .link_products import PairProducts, Projections, accumulate_products

_PAIRS_PER_CHUNK = 8192  # the gathered rows stay in the cache
_MEMBER_PVALUE = 0.01  # at which one member supports a pair
_MIN_LABEL_Z = 2.0  # of both the gene and the peak, for a pair to belong to a label
_MIN_RESIDUAL_FRACTION = 1e-5  # of a feature's squared norm; less is float32 rounding error


@dataclass(frozen=True)
class MemberLatents:
    """What each member contributes."""

    values: np.ndarray
    """Members by cells by free latent dimensions, of which a linear member has none."""
    subsamples: np.ndarray
    """A mask of members by cells."""


def score_pairs(
    expression: sparse.csr_array,
    peak_blocks: Iterable[sparse.csr_array],
    design: LinkDesign,
    members: MemberLatents,
    *,
    genes: np.ndarray,
    peaks: np.ndarray,
    matched_peaks: np.ndarray,
    peak_bins: np.ndarray,
    thread_count: int = 1,
) -> pd.DataFrame:
    r"""Score the pairs `genes[i]`, `peaks[i]`, and calibrate them against the same genes with `matched_peaks`.

    Let :math:`y` be a gene and :math:`x` a peak, both without nuisance effects, and :math:`Q` an orthonormal basis of
    the label memberships and latent values. The decoded expression is :math:`QQ^T y`, and

    .. math:: \text{score} = \frac{(Q^T x) \cdot (Q^T y)}{\|x\| \|y\|}

    is the part of Pearson's correlation that the model explains. Within labels, with the gene's residual :math:`r`,

    .. math:: z_\text{within} = \sum_i x_i r_i \Big/ \sqrt{\textstyle\sum_i x_i^2 r_i^2},

    which is robust to variances that differ between labels (Shah and Peters 2020). The test statistic is the sum of
    the positive parts of the standardised score and of :math:`z_\text{within}`.

    Returns `score`, `pval`, `confidence`, `label` (a row of `design.groups`, or -1), `score_within` and `pval_within`.
    """
    pair_count, null_peaks = len(genes), matched_peaks[:, peaks].ravel()
    all_genes = np.r_[genes, np.tile(genes, len(matched_peaks))[null_peaks >= 0]].astype(np.int32)
    all_peaks = np.r_[peaks, null_peaks[null_peaks >= 0]].astype(np.int32)
    basis, (nuisance, labels, consensus_labels, consensus_latent, *member_columns) = _stack_bases(design, members)
    consensus = slice(consensus_labels.start, consensus_latent.stop)
    products = accumulate_products(
        expression,
        peak_blocks,
        peak_count=len(peak_bins),
        basis=basis,
        within_regression=design.within_regression,
        pair_genes=all_genes,
        pair_peaks=all_peaks,
        subsamples=members.subsamples.T,
        subsampled_pair_count=pair_count,
        thread_count=thread_count,
    )
    gene_scales, peak_scales = (_compute_scales(side, nuisance) for side in (products.genes, products.peaks))

    def get_loadings(columns: slice) -> tuple[np.ndarray, np.ndarray]:
        return (
            products.genes.coordinates[:, columns] * gene_scales[:, None],
            products.peaks.coordinates[:, columns] * peak_scales[:, None],
        )

    scores, decoded_z = _score_decoded(*get_loadings(consensus), all_genes, all_peaks, peak_bins)
    within_scores, inverse_errors = _score_within(products, [nuisance, consensus_labels], all_genes, all_peaks)
    within_z = products.sums[:, 0] * inverse_errors
    statistics = _combine_z_scores(decoded_z, within_z)

    threshold, votes = np.quantile(statistics[pair_count:], 1 - _MEMBER_PVALUE), np.zeros(pair_count)
    for columns, subsample, sums in zip(member_columns, members.subsamples, products.subsample_sums.T, strict=True):
        member_z = _score_decoded(*get_loadings(columns), genes, peaks, peak_bins)[1]
        member_within_z = sums * inverse_errors[:pair_count] / np.sqrt(subsample.mean())
        votes += _combine_z_scores(member_z, member_within_z) > threshold
    return pd.DataFrame(
        {
            "score": scores[:pair_count],
            "pval": compute_empirical_pvalues(*np.split(statistics, [pair_count])),
            "confidence": votes / len(member_columns),
            "label": _assign_labels(*get_loadings(labels), genes, peaks, _MIN_LABEL_Z / np.sqrt(len(basis))),
            "score_within": within_scores[:pair_count],
            "pval_within": compute_empirical_pvalues(*np.split(within_z, [pair_count])),
        }
    )


def _stack_bases(design: LinkDesign, members: MemberLatents) -> tuple[np.ndarray, list[slice]]:
    """Concatenate the nuisance basis, the unit label vectors, the label basis, the latent basis and each member's."""
    latents = [design.within_regression.compute_residuals(values) for values in members.values]
    # The members' dimensions agree only up to rotation, so the consensus is their leading common subspace.
    consensus_latent = orthonormalize(np.hstack(latents), max_rank=members.values.shape[2])
    labels = design.compute_label_residuals()
    blocks = [
        orthonormalize(design.nuisance.toarray()),
        labels / np.maximum(np.linalg.norm(labels, axis=0), 1),
        design.build_basis(consensus_latent[:, :0]),
        consensus_latent,
    ]
    for latent, subsample in zip(latents, members.subsamples, strict=True):
        member_basis = design.build_basis(latent, subsample)
        blocks.append(np.zeros((len(subsample), member_basis.shape[1]), np.float32))
        blocks[-1][subsample] = member_basis
    bounds = np.cumsum([0, *(block.shape[1] for block in blocks)])
    return np.ascontiguousarray(np.hstack(blocks, dtype=np.float32)), list(map(slice, bounds[:-1], bounds[1:]))


def _compute_scales(projections: Projections, *removed: slice) -> np.ndarray:
    """Return the inverse norm of each feature without its components in the `removed` columns, or 0 if none is left."""
    explained = sum((projections.coordinates[:, columns].astype(float) ** 2).sum(axis=1) for columns in removed)
    remaining = projections.squared_norms - explained
    return invert_sqrt(remaining, _MIN_RESIDUAL_FRACTION * projections.squared_norms).astype(np.float32)


def _split_pairs(pair_count: int) -> list[slice]:
    return [slice(start, start + _PAIRS_PER_CHUNK) for start in range(0, pair_count, _PAIRS_PER_CHUNK)]


def _score_decoded(
    gene_loadings: np.ndarray, peak_loadings: np.ndarray, genes: np.ndarray, peaks: np.ndarray, peak_bins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's score, and its z-score among the gene's scores with other peaks."""
    chunks = ((gene_loadings[genes[rows]], peak_loadings[peaks[rows]]) for rows in _split_pairs(len(genes)))
    scores = np.concatenate([np.einsum("ij,ij->i", *chunk) for chunk in chunks])
    bin_means = encode_one_hot(peak_bins, peak_bins.max() + 1).T @ peak_loadings / np.bincount(peak_bins)[:, None]
    centred = peak_loadings - bin_means.astype(np.float32)[peak_bins]
    variances = ((gene_loadings @ (centred.T @ centred / len(centred))) * gene_loadings).sum(axis=1)
    # Shrinking each variance to the mean keeps a gene whose decoded expression is noise from scoring like a marker.
    scales = invert_sqrt(variances + variances.mean())
    scales *= invert_sqrt(np.mean(variances * scales**2))
    return scores, (scores - (bin_means @ gene_loadings.T)[peak_bins[peaks], genes]) * scales[genes]


def _score_within(
    products: PairProducts, removed: list[slice], genes: np.ndarray, peaks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's partial correlation, and the inverse standard error of its sum of products."""
    peak_scales = _compute_scales(products.peaks, *removed)
    gene_scales = invert_sqrt(products.residual_squared_norms, _MIN_RESIDUAL_FRACTION * products.genes.squared_norms)
    # The squared products hold the uncentred peak, which overstates the variance for a frequent peak.
    centring = (peak_scales * np.sqrt(products.peaks.squared_norms)).astype(np.float32)
    inverse_errors = invert_sqrt(products.sums[:, 1]) * centring[peaks] * (gene_scales > 0)[genes]
    return products.sums[:, 0] * gene_scales[genes] * peak_scales[peaks], inverse_errors


def _combine_z_scores(decoded_z: np.ndarray, within_z: np.ndarray) -> np.ndarray:
    """Return the sum of the positive parts, or the larger z-score if both are negative."""
    return np.maximum(decoded_z + within_z, np.maximum(decoded_z, within_z))


def _assign_labels(
    gene_loadings: np.ndarray, peak_loadings: np.ndarray, genes: np.ndarray, peaks: np.ndarray, min_correlation: float
) -> np.ndarray:
    """Return the label with the largest product of its correlations with the gene and the peak, or -1."""
    by_gene, by_peak = (loadings * (loadings > min_correlation) for loadings in (gene_loadings, peak_loadings))
    chunks = (by_gene[genes[rows]] * by_peak[peaks[rows]] for rows in _split_pairs(len(genes)))
    return np.concatenate([np.where(chunk.any(axis=1), chunk.argmax(axis=1), -1) for chunk in chunks])
