"""Links between peaks and the genes that they may regulate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from mudata import MuData
from scipy import sparse

from resvae._data.covariate_patterns import enumerate_within_groups
from resvae._data.matrix import Matrix
from resvae._data.modalities import get_modalities
from resvae._docs import document_parameters
from resvae._genomics.annotation import CHROMOSOME_SPAN, build_layout
from resvae._genomics.cells import CountReader, find_paired_cells, read_result_design
from resvae._genomics.domains import DomainSpec, check_distance, find_gene_peak_pairs
from resvae._genomics.intervals import Intervals
from resvae._genomics.link_design import LinkDesign
from resvae._genomics.link_null import adjust_weighted, assign_distance_bins, assign_peak_bins, draw_matched_peaks
from resvae._genomics.links import MemberLatents, score_pairs
from resvae._genomics.modalities import insert_symbols, read_gene_and_peak_results
from resvae._storage.result import Result
from resvae._storage.tables import check_table_name, write_table

_MIN_PAIRED_CELLS = 20  # each member regresses on its half of them
_NULL_PAIR_COUNT = 4_000_000  # sets the smallest p-value
_MIN_NULL_DRAWS, _MAX_NULL_DRAWS = 4, 100  # for each pair
_WITHIN_PVALUE = 0.05


@document_parameters
def link_peaks(
    mdata: MuData,
    annotation: Intervals,
    *,
    max_distance: int = 500_000,
    rna: str | None = None,
    atac: str | None = None,
    ignore_case: bool = False,
    rng: int | np.random.Generator | None = 0,
    key: str = "resvae",
    key_added: str = "peak_links",
) -> None:
    """Test each peak near a gene for being open in the cells that express the gene.

    The peak is compared with the gene's decoded expression, which is its fit on the cells' labels and latent values,
    and with the gene's counts within labels. Library sizes, and the samples and batches of the run, are removed first.

    Parameters
    ----------
    mdata
        A MuData with genes and peaks of the same cells, on both of which :func:`ensemble` has run.
    annotation
        The genes, as a file or table for :func:`annotate_peaks`.
    max_distance
        Between a gene's start site and a peak's midpoint, in bases.
    rna, atac
        The modalities. `None` distinguishes them by their features' names.
    ignore_case
        As in :func:`enrich`.
    {rng, key}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table for :func:`resvae.get.table`, :func:`resvae.pl.peak_links` and :func:`resvae.io.write_bedpe`, with
    a row for every pair in range, by descending `score`. The links are the rows with a small `pval_adj`.

    `gene`, `peak`, `distance`
        As in :func:`annotate_peaks`. If the genes are identifiers, `symbol` follows `gene`.
    `score`
        The part of the correlation between the gene and the peak that the decoded expression explains.
    `pval`, `pval_adj`
        One-sided, against matched peaks on other chromosomes. The adjustment is weighted by distance.
    `confidence`
        The fraction of members that reach p < 0.01 in their half of the cells.
    `factor`, `group`
        The label in which both the gene and the peak are high, or empty text if there is none.
    `score_within`, `pval_within`, `holds_within`
        The correlation among cells of one label, sample and batch; its p-value; and whether that is at most 0.05.
    `tss`, `strand`
        The gene's start site that is nearest to the peak, counted from 0.

    Examples
    --------
    >>> import resvae as rv
    >>> mdata = rv.datasets.multiome(n_genes=300, coupling=0.8)
    >>> rv.tl.ensemble(mdata, "cell_type", n_members=4, config=rv.Config.linear())
    >>> rv.tl.link_peaks(mdata, mdata["rna"].var, max_distance=20_000)
    >>> best = rv.get.table(mdata, "peak_links").query("pval_adj <= 0.05").iloc[0]
    >>> best["gene"] == mdata["atac"].var["gene"][best["peak"]]
    True
    """
    check_table_name(key_added)
    max_distance, generator = check_distance("max_distance", max_distance), np.random.default_rng(rng)
    (rna, gene_result), (atac, peak_result) = read_gene_and_peak_results(mdata, key, rna, atac)
    rna_rows = find_paired_cells(get_modalities(mdata)[rna].obs_names, get_modalities(mdata)[atac].obs_names)
    _check_cell_count(int(np.count_nonzero(rna_rows >= 0)), rna, atac)
    design = read_result_design(mdata, atac, peak_result)
    gene_reader = CountReader.from_result(get_modalities(mdata)[rna], gene_result)
    peak_reader = CountReader.from_result(get_modalities(mdata)[atac], peak_result)

    layout = build_layout(peak_reader.features, annotation)
    symbols = gene_result.display_names[gene_result.features.get_indexer(gene_reader.features)]
    window = DomainSpec(upstream=max_distance, downstream=max_distance + 1, max_extension=0)
    pairs = find_gene_peak_pairs(layout, window, gene_reader.features, symbols, ignore_case=ignore_case)[0]
    if pairs.empty:
        raise ValueError(f"No modelled peak is within max_distance={max_distance} of a modelled gene's start site.")
    # In genome order, consecutive pairs read the same rows of the arrays.
    pairs = pairs.iloc[np.lexsort((pairs["tss"], layout.midpoints[pairs["peak"]]))].reset_index(drop=True)
    genes, paired_genes = pairs["gene"].factorize()
    peaks = pairs["peak"].to_numpy()

    expression, rna_sizes = _read_normalized(CountReader(gene_reader.matrix, gene_reader.columns[paired_genes]))
    atac_sizes, accessibility = peak_reader.compute_margins()
    is_used = (rna_rows >= 0) & (rna_sizes[rna_rows] > 0) & (atac_sizes > 0) & design.drop_unusable().cells
    cells = np.flatnonzero(is_used)
    _check_cell_count(len(cells), rna, atac)
    link_design = LinkDesign.from_design(design, cells, np.c_[rna_sizes[rna_rows[cells]], atac_sizes[cells]])

    peak_bins = assign_peak_bins(layout, accessibility)
    draw_count = int(np.clip(_NULL_PAIR_COUNT // len(pairs), _MIN_NULL_DRAWS, _MAX_NULL_DRAWS))
    matched_peaks = draw_matched_peaks(layout.midpoints, peak_bins, draw_count, 2 * max_distance, generator)
    if (matched_peaks[0, peaks] < 0).all():
        raise ValueError(
            f"The null distribution needs peaks on other chromosomes, or beyond twice max_distance={max_distance}, "
            f"and modality {atac!r} has none. Use all peaks, or lower max_distance."
        )
    expression, target_size = expression[rna_rows[cells]], np.median(atac_sizes[cells])
    peak_blocks = (
        _normalize(counts, sizes, target_size)[is_used[rows]] for rows, counts, sizes in peak_reader.iterate_blocks()
    )
    # Only the genes are encoded, so that a peak's own counts cannot enter the expression that it is compared with.
    latents = _encode_cells(gene_reader.matrix, gene_result)[:, rna_rows[cells]]
    members = MemberLatents(latents, _draw_subsamples(len(latents), link_design.strata, generator))
    scores = score_pairs(
        expression,
        peak_blocks,
        link_design,
        members,
        genes=genes,
        peaks=peaks,
        matched_peaks=matched_peaks,
        peak_bins=peak_bins,
        thread_count=gene_result.n_threads,
    )

    table = pairs.assign(gene=gene_reader.features[pairs["gene"]], peak=peak_reader.features[peaks], **scores)
    distance_bins = assign_distance_bins(layout, peaks, pairs["distance"].to_numpy())
    chromosomes = layout.midpoints[peaks] // CHROMOSOME_SPAN
    table = table.assign(
        pval_adj=adjust_weighted(table["pval"].to_numpy(), distance_bins, chromosomes),
        holds_within=table["pval_within"] <= _WITHIN_PVALUE,
        **{name: np.append(column.to_numpy(object), "")[table["label"]] for name, column in link_design.groups.items()},
    )
    columns = ["gene", "peak", "distance", "score", "pval", "pval_adj", "confidence", "factor", "group"]
    table = table[[*columns, "score_within", "pval_within", "holds_within", "tss", "strand"]]
    table = insert_symbols(table.sort_values("score", ascending=False, kind="stable", ignore_index=True), gene_result)
    settings = {"rna": rna, "atac": atac, "max_distance": max_distance, "n_cells": len(cells)}
    write_table(mdata, key, key_added, table, settings=settings, uses_sets=False, shared_by=[str(atac), str(rna)])


def _check_cell_count(cell_count: int, rna: str | None, atac: str | None) -> None:
    if cell_count < _MIN_PAIRED_CELLS:
        raise ValueError(
            f"link_peaks needs at least {_MIN_PAIRED_CELLS} labelled cells with counts in both modalities, but {rna!r} "
            f"and {atac!r} share {cell_count}. Use the same obs_names in both, or rv.tl.link_modalities if unpaired."
        )


def _normalize(counts: sparse.csr_array, library_sizes: np.ndarray, target_size: float) -> sparse.csr_array:
    """Return log1p of the counts, scaled to `target_size`."""
    factors = (target_size / np.where(library_sizes > 0, library_sizes, np.inf)).astype(np.float32)
    values = np.log1p(counts.data * np.repeat(factors, np.diff(counts.indptr)), dtype=np.float32)
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)


def _read_normalized(reader: CountReader) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the normalised matrix and the library sizes."""
    _, blocks, block_sizes = zip(*reader.iterate_blocks(), strict=True)
    sizes = np.concatenate(block_sizes)
    return _normalize(sparse.vstack(blocks, format="csr"), sizes, np.median(sizes[sizes > 0])), sizes


def _encode_cells(matrix: Matrix, result: Result) -> np.ndarray:
    """Return members by cells by free latent dimensions, of which only a joint VAE has any."""
    encoder = result.fit.free_encoder if result.has_fit else None
    columns = matrix.features.get_indexer(result.features[result.detected][encoder.features if encoder else []])
    if encoder is None or not (is_present := columns >= 0).any():
        return np.zeros((len(result.members), matrix.n_cells, 0))
    encoder = replace(
        encoder, library_of_feature=encoder.library_of_feature[is_present], weights=encoder.weights[:, is_present]
    )
    blocks = CountReader(matrix, columns[is_present]).iterate_blocks()
    return np.concatenate([encoder.encode(counts) for _, counts, _ in blocks], axis=1)


def _draw_subsamples(member_count: int, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of members by cells. Successive members have complementary halves of each stratum."""
    halves = [(enumerate_within_groups(strata, rng) + strata) % 2 == 0 for _ in range(0, member_count, 2)]
    return np.array([mask for half in halves for mask in (half, ~half)])[:member_count]
