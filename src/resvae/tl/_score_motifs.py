"""Motif activity of cells and labels, and each label's transcription factors."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique
from scipy import special, stats

from resvae._data.design import Design
from resvae._data.matrix import choose_matrix
from resvae._data.modalities import Data, get_modalities
from resvae._docs import document_parameters
from resvae._genomics.cells import CountReader, find_paired_cells, read_result_design
from resvae._genomics.modalities import find_result, get_level_name, get_peak_modality, insert_symbols
from resvae._genomics.motif_activity import PermutationNull, compare_cell_scores
from resvae._genomics.motif_matches import MotifMatches, find_motif_matches
from resvae._genomics.motifs import Motifs, find_motif_genes
from resvae._messages import format_names
from resvae._storage.result import Result, get_direction_index
from resvae._storage.store import check_writable
from resvae._storage.tables import check_table_name, drop_table, write_table

logger = logging.getLogger("resvae")


@document_parameters
def score_motifs(
    data: Data,
    motifs: Motifs | pd.DataFrame,
    *,
    genome: str | Path | None = None,
    gc: str | None = None,
    threshold: float = 1e-4,
    fdr: float = 0.05,
    min_pct: float = 0.05,
    within: Any = None,
    modality: str | None = None,
    rna: str | None = None,
    key: str = "resvae",
    key_added: str = "motif_scores",
) -> None:
    """Score each motif's activity in each cell and label, and rank each label's transcription factors.

    A motif is active where its peaks are more open than peaks of the same GC content, accessibility and width, as in
    chromVAR.

    Parameters
    ----------
    data
        An AnnData or a MuData with features named like `chr1:100-200`. Scoring labels needs a run of :func:`ensemble`
        on the peaks, and ranking transcription factors needs one on the genes too. The cells need not be paired.
    motifs, genome, gc, threshold
        As in :func:`enrich_motifs`.
    fdr
        A transcription factor is ranked if its motif's `pval_adj` is at most this.
    min_pct
        Its gene must be detected in this fraction of the label's cells, or be selected for the label.
    {within}
    modality, rna
        For a MuData: the peaks and the genes. `None` distinguishes them by their features' names.
    {key}
    key_added
        The name of the `obsm` entry and of the first table.

    Returns
    -------
    `obsm[key_added]`
        A DataFrame of cells by motifs, with z-scores. In a MuData it is in the MuData's own `obsm`, with NaN for
        cells that lack peaks. A `/` in a motif's name becomes `_` there, since HDF5 cannot store it.
    the table `key_added`
        For :func:`resvae.get.table`, best first within each label: `factor`, `group`, `motif`, `n_peaks`, `activity`
        (the mean z-score of the label's cells), `stat` (the z-score of the peaks' fold changes), `pval` and `pval_adj`.
        The p-value is the larger of two one-sided ones: against matched peaks, and against other cells or samples.
    the table `f"{key_added}_tfs"`
        `factor`, `group`, `rank`, `gene`, `motif` (the gene's best), `score`, the motif's `activity` and `pval_adj`,
        and the gene's `log2fc` and `pct_in`. `score` is `stat` times fold / (1 + fold), with the gene's fold change.
        Genes are found by the motifs' names, in any case. If they are identifiers, `symbol` follows `gene`.

    Examples
    --------
    >>> import resvae as rv, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as name:
    ...     directory = pathlib.Path(name)
    ...     mdata = rv.datasets.multiome((80, 60, 60), n_genes=200, folder=directory)
    ...     rv.tl.ensemble(mdata, "cell_type", n_members=3, config=rv.Config.linear())
    ...     rv.tl.score_motifs(mdata, directory / "transcription_factors.jaspar", genome=directory / "genome.fa")
    >>> best = rv.get.table(mdata, "motif_scores_tfs").query("rank == 1")
    >>> mdata["rna"].var["regulator_of"][best["gene"]].tolist()
    ['type0', 'type1', 'type2']
    """
    check_table_name(key_added)
    for name, value in (("fdr", fdr), ("min_pct", min_pct)):
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {value!r}.")
    modality = get_peak_modality(data, modality)
    adata = get_modalities(data, modality)[modality]
    check_writable(adata)
    result = find_result(data, key, modality, peaks=True, within=within)[1]
    rna, gene_result = find_result(data, key, rna, peaks=False, within=within, option="rna")
    if result is None:
        logger.warning(
            "The peaks have no result under key=%r, so only cells are scored. Run rv.tl.ensemble first.", key
        )
        matrix = choose_matrix(adata)
        reader, design = CountReader(matrix, np.arange(len(matrix.features))), None
    else:
        reader, design = CountReader.from_result(adata, result), read_result_design(data, modality, result)
    rows = find_paired_cells(adata.obs_names, data.obs_names)

    matches = find_motif_matches(adata, reader.features, motifs, genome=genome, gc=gc, threshold=threshold)
    library_sizes, totals = reader.compute_margins()
    null = PermutationNull(matches.mask, matches.assign_background_bins(totals))
    scores = np.empty((adata.n_obs, len(matches.names)), np.float32)
    for cells, counts, _ in reader.iterate_blocks():
        scores[cells] = null.score_cells(counts, totals / totals.sum())

    if result is not None and design is not None:
        effects = result.evidence.log2fc[:, result.features.get_indexer(reader.features)]
        table = _score_labels(
            result, design.drop_cells(library_sizes == 0), matches, scores, null.test_effects(effects)
        )
        settings = {"within": get_level_name(result), "fdr": float(fdr), "min_pct": float(min_pct)}
        write_table(data, key, key_added, table, modality=modality, settings=settings, uses_sets=False)
        drop_table(data, key, f"{key_added}_tfs", modality)
        if gene_result is not None:
            ranking = _rank_transcription_factors(table, gene_result, fdr, min_pct)
            write_table(
                data, key, f"{key_added}_tfs", ranking, modality=modality, settings=settings, linked_modality=rna
            )
    columns = make_index_unique(matches.names.str.replace("/", "_"))
    data.obsm[key_added] = pd.DataFrame(scores, columns=columns).reindex(rows).set_axis(data.obs_names)


def _score_labels(
    result: Result, design: Design, matches: MotifMatches, scores: np.ndarray, peak_test: tuple[np.ndarray, np.ndarray]
) -> pd.DataFrame:
    """Return the table of labels and motifs, from the cells' `scores` and the test against matched peaks."""
    cells, level = design.cells, get_level_name(result)
    for factor in design.get_factors("within") if level is not None else []:
        cells = cells & np.asarray(factor.get_strongest_labels() == level)
    tables = []
    for factor in design.factors:
        groups = result.groups[(result.groups["factor"] == factor.name) & result.groups["group"].isin(factor.labels)]
        if groups.empty:
            continue
        memberships = factor.memberships[cells]
        activities = memberships.T @ scores[cells] / np.maximum(abs(memberships).sum(axis=0), 1)[:, None]
        cell_pvalues = compare_cell_scores(scores, design, factor, result.settings.reference.get(factor.name), cells)
        for row, label in zip(groups.index, factor.labels.get_indexer(groups["group"]), strict=True):
            pvalues = np.maximum(peak_test[1][row], cell_pvalues[label])
            columns = {"factor": factor.name, "group": factor.labels[label], "motif": matches.names}
            columns |= {"n_peaks": matches.mask.sum(axis=1), "activity": activities[label], "stat": peak_test[0][row]}
            table = pd.DataFrame(columns | {"pval": pvalues, "pval_adj": stats.false_discovery_control(pvalues)})
            tables.append(table.sort_values("stat", ascending=False, kind="stable"))
    if not tables:
        groups = format_names(result.groups["group"])
        raise ValueError(f"The result's groups {groups} are no labels of cells. Pass the key of an rv.tl.ensemble run.")
    return pd.concat(tables, ignore_index=True)


def _rank_transcription_factors(table: pd.DataFrame, result: Result, fdr: float, min_pct: float) -> pd.DataFrame:
    """Join the active motifs with their expressed genes, and rank the genes of each label."""
    names = pd.Index(table["motif"].unique())
    genes = find_motif_genes(names, result.display_names)
    if genes.empty:
        logger.warning(
            "No motif is named after a gene, so no transcription factor is ranked. Motifs: %s. Genes: %s.",
            *(format_names(examples, 3) for examples in (names, result.display_names)),
        )
    rows = result.groups[["factor", "group"]].reset_index(names="row")
    table = table[table["pval_adj"] <= fdr].merge(rows).merge(genes.assign(motif=names[genes["motif"]]))
    index = table["row"].to_numpy(int), table["gene"].to_numpy(int)
    table = table.assign(log2fc=result.evidence.log2fc[index], pct_in=result.evidence.pct_in[index])
    table = table.assign(
        gene=result.features[index[1]], score=table["stat"] * special.expit(np.log(2) * table["log2fc"])
    )
    is_selected = result.selection.selected[get_direction_index("up")][index]
    table = table[is_selected | (table["pct_in"] >= min_pct)].sort_values(["row", "score"], ascending=[True, False])
    table = table.drop_duplicates(["row", "gene"], ignore_index=True)
    table["rank"] = table.groupby("row").cumcount() + 1
    columns = ["factor", "group", "rank", "gene", "motif", "score", "activity", "pval_adj", "log2fc", "pct_in"]
    return insert_symbols(table[columns].copy(), result)
