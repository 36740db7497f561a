"""Selected peaks in the domains of selected genes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from mudata import MuData
from scipy import sparse

from resvae._docs import document_parameters
from resvae._genomics.annotation import build_layout
from resvae._genomics.domains import DomainSpec, find_gene_peak_pairs
from resvae._genomics.enrichment import get_selected_sets
from resvae._genomics.gene_sets import build_pair_mask
from resvae._genomics.intervals import Intervals
from resvae._genomics.modalities import get_level_name, insert_symbols, read_gene_and_peak_results
from resvae._messages import format_names
from resvae._stats.multiple_testing import adjust_log10_pvalues
from resvae._stats.overrepresentation import compute_fold_enrichment, run_hypergeometric_test
from resvae._storage.result import Direction, Result, get_direction_index
from resvae._storage.tables import check_table_name, write_table


@document_parameters
def link_modalities(
    data: MuData,
    annotation: Intervals,
    *,
    rna: str | None = None,
    atac: str | None = None,
    upstream: int = 5_000,
    downstream: int = 1_000,
    max_extension: int = 1_000_000,
    ignore_case: bool = False,
    direction: Direction = "up",
    within: Any = None,
    key: str = "resvae",
    key_added: str = "link_modalities",
) -> None:
    """Find each label's selected peaks in the domains of its selected genes, and test whether they exceed chance.

    This compares sets, so the modalities need not share cells. For paired cells, :func:`link_peaks` tests each pair.

    Parameters
    ----------
    data
        A MuData on whose genes and peaks :func:`ensemble` has run with the same labels.
    annotation
        The genes, as a file or table for :func:`annotate_peaks`. Give all genes, since neighbours bound the domains.
    rna, atac
        The modalities. `None` tells them apart by their features' names.
    upstream, downstream, max_extension
        The domains, as in :func:`enrich_regions`.
    ignore_case
        As in :func:`enrich`.
    {direction, within, key}
    key_added
        The name of the first table.

    Returns
    -------
    Stores two tables with both modalities, for :func:`resvae.get.table` and :func:`resvae.pl.links`.

    `key_added`
        A row for each label: `factor`, `group`, `n_genes` (selected and is_annotated), `n_peaks` (selected), `overlap`
        (those in the genes' domains), `expected` (from all modelled peaks), `fold`, `pval` (hypergeometric),
        `pval_adj`, and `mismatched_fold`: the fold of the other labels' peaks in the same domains.
    `f"{key_added}_pairs"`
        A row for each link, best first: `factor`, `group`, `gene`, `peak`, `distance`, `gene_rank` and `peak_rank`.
        If the genes are identifiers, `symbol` follows `gene`.

    Examples
    --------
    >>> import resvae as rv
    >>> mdata = rv.datasets.multiome((80, 60, 60), n_genes=100)
    >>> rv.tl.ensemble(mdata, "cell_type", n_members=3)
    >>> rv.tl.link_modalities(mdata, mdata["rna"].var)
    >>> bool(rv.get.table(mdata, "link_modalities", modality="atac").eval("fold > 2 * mismatched_fold").all())
    True
    """
    check_table_name(key_added)
    spec = DomainSpec(upstream, downstream, max_extension)
    (rna, gene_result), (atac, peak_result) = read_gene_and_peak_results(data, key, rna, atac, within)
    groups = _find_common_groups(gene_result, peak_result)
    genes, peaks = gene_result.features[gene_result.detected], peak_result.features[peak_result.detected]
    layout = build_layout(peaks, annotation)
    symbols = gene_result.display_names[gene_result.detected]
    candidates, is_annotated = find_gene_peak_pairs(layout, spec, genes, symbols, ignore_case=ignore_case)

    gene_sets = get_selected_sets(gene_result, direction)[0][groups["gene_row"]]
    peak_sets = get_selected_sets(peak_result, direction)[0][groups["peak_row"]]
    in_domains = sparse.csr_array(gene_sets) @ build_pair_mask(
        candidates["gene"], candidates["peak"], (len(genes), len(peaks))
    )
    table = groups[["factor", "group"]].assign(n_genes=gene_sets[:, is_annotated].sum(axis=1))
    table = table.assign(**_test_overlap(peak_sets, in_domains, pd.factorize(groups["factor"])[0]))

    row, link = (gene_sets[:, candidates["gene"]] & peak_sets[:, candidates["peak"]]).nonzero()
    pairs = groups.iloc[row].reset_index().join(candidates.iloc[link].reset_index(drop=True))
    for kind, result, names in (("gene", gene_result, genes), ("peak", peak_result, peaks)):
        ranks = result.consensus.rank[get_direction_index(direction)][:, result.detected]
        pairs[f"{kind}_rank"] = ranks[pairs[f"{kind}_row"], pairs[kind]].astype(int)
        pairs[kind] = names[pairs[kind]]
    pairs = pairs.iloc[np.lexsort((pairs["gene_rank"] * pairs["peak_rank"], row))]
    pairs = pairs[["factor", "group", "gene", "peak", "distance", "gene_rank", "peak_rank"]]
    pairs = insert_symbols(pairs, gene_result)

    settings = {"rna": rna, "atac": atac, "direction": direction, "within": get_level_name(gene_result), **vars(spec)}
    for modality, other in [(rna, atac), (atac, rna)]:
        write_table(data, key, key_added, table, modality=modality, settings=settings, linked_modality=other)
        write_table(data, key, f"{key_added}_pairs", pairs, modality=modality, settings=settings, linked_modality=other)


def _find_common_groups(gene_result: Result, peak_result: Result) -> pd.DataFrame:
    first, second = (
        result.groups[["factor", "group"]].reset_index(names=column)
        for result, column in ((gene_result, "gene_row"), (peak_result, "peak_row"))
    )
    groups = first.merge(second)
    if groups.empty:
        raise ValueError(
            f"The genes were ranked by {format_names(first['factor'].unique())} and the peaks by "
            f"{format_names(second['factor'].unique())}, with no label in common. Run rv.tl.ensemble with one groupby."
        )
    return groups


def _test_overlap(peak_sets: np.ndarray, in_domains: sparse.csr_array, factors: np.ndarray) -> dict[str, np.ndarray]:
    """Test every label's peaks against every label's domains: the diagonal is matched, and the rest the control."""
    test = run_hypergeometric_test(peak_sets, in_domains)
    overlap, expected, log10_pval = (test[name].diagonal() for name in ("overlap", "expected", "log10_pval"))
    others = (factors == factors[:, None]) & ~np.eye(len(factors), dtype=bool)
    return {
        "n_peaks": test["n_selected"].ravel(),
        "overlap": overlap,
        "expected": expected,
        "fold": compute_fold_enrichment(overlap, expected),
        "pval": 10**log10_pval,
        "pval_adj": 10 ** adjust_log10_pvalues(log10_pval),
        "mismatched_fold": compute_fold_enrichment(
            test["overlap"].sum(axis=0, where=others), test["expected"].sum(axis=0, where=others)
        ),
    }
