"""Over-representation of gene sets in the regulatory domains of the selected peaks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._genomics.annotation import build_layout
from resvae._genomics.domains import DomainSpec, build_domain_mask
from resvae._genomics.enrichment import (
    build_enrichment_table,
    get_selected_sets,
    join_overlapping_names,
    log_empty_sets,
)
from resvae._genomics.gene_names import get_name_variants
from resvae._genomics.gene_sets import GeneSets, build_membership_mask, match_gene_sets, read_gene_sets
from resvae._genomics.intervals import Intervals
from resvae._genomics.modalities import get_level_name, read_result_of_kind, replace_identifiers
from resvae._stats.overrepresentation import run_hypergeometric_test
from resvae._storage.result import Direction
from resvae._storage.tables import check_table_name, write_table


@document_parameters
def enrich_regions(
    data: Data,
    gene_sets: GeneSets,
    annotation: Intervals,
    *,
    upstream: int = 5_000,
    downstream: int = 1_000,
    max_extension: int = 1_000_000,
    min_size: int = 3,
    max_size: int | None = 500,
    ignore_case: bool = False,
    direction: Direction = "up",
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    key_added: str = "enrich_regions",
) -> None:
    """Test whether each label's peaks are enriched in the regulatory domains of a gene set.

    Domains follow GREAT's rule, and contain a peak if they contain its midpoint. The p-value is the larger of two
    hypergeometric tests: the selected peaks against all modelled peaks, and the genes with a selected peak against
    those with a modelled peak. So one gene with many peaks cannot make a set significant.

    Parameters
    ----------
    data
        An object on which :func:`ensemble` has run, with features named like `chr1:100-200`.
    gene_sets
        As in :func:`enrich`.
    annotation
        The genes, as a file or table for :func:`annotate_peaks`.
    upstream, downstream
        A gene's basal domain around its start site, in bases.
    max_extension
        A domain extends each way to the neighbours' basal domains, but no farther than this from its start site.
    min_size, max_size
        Only sets with this many annotated genes are tested.
    ignore_case, key_added
        As in :func:`enrich`.
    {direction, within, key}
    modality
        For a MuData. `None` takes the one whose features are peaks.

    Returns
    -------
    Stores a table with the columns of :func:`enrich`. Its counts are of peaks.
    `genes` lists the set's genes that have a selected peak in their domain.

    Examples
    --------
    >>> import resvae as rv
    >>> mdata = rv.datasets.multiome((80, 60, 60), n_genes=100)
    >>> rv.tl.ensemble(mdata, "cell_type", modality="atac", n_members=3)
    >>> genes = mdata["rna"].var
    >>> rv.tl.enrich_regions(mdata, genes.groupby("marker_of", observed=True).groups, genes)
    >>> rv.get.table(mdata, "enrich_regions").query("pval_adj < 0.001").term.tolist()
    ['type0', 'type1', 'type2']
    """
    check_table_name(key_added)
    spec, sets, source = DomainSpec(upstream, downstream, max_extension), read_gene_sets(gene_sets), "the annotation"
    modality, result = read_result_of_kind(data, key, modality, peaks=True, within=within)
    selected, rankings = get_selected_sets(result, direction)
    layout = build_layout(result.features[result.detected], annotation)
    layout = replace(layout, names=replace_identifiers(data, key, layout.names))
    variants = get_name_variants(layout.ids, layout.names)
    entries, keys = match_gene_sets(sets, variants, ignore_case=ignore_case, source=source)
    layout = layout.merge_genes(keys)
    terms, members = build_membership_mask(
        list(sets), entries, keys.unique(), source=source, min_size=min_size, max_size=max_size
    )
    domain_mask = build_domain_mask(layout, spec)
    test = run_hypergeometric_test(selected, members @ domain_mask)
    # The peaks of one gene are correlated, so they are not independent evidence for its sets.
    if len(genes := np.flatnonzero(domain_mask.sum(axis=1))):
        gene_test = run_hypergeometric_test(sparse.csr_array(selected) @ domain_mask[genes].T, members[:, genes])
        test["log10_pval"] = np.maximum(test["log10_pval"], gene_test["log10_pval"])
    by_peak = domain_mask.tocsc()
    gene_rankings = (pd.unique(by_peak[:, peaks].indices) for peaks in rankings)
    overlap_names = join_overlapping_names(members, gene_rankings, layout.names)
    table = build_enrichment_table(result, terms, test, genes=overlap_names)
    log_empty_sets(table)
    settings = {"direction": direction, "within": get_level_name(result), **vars(spec)}
    write_table(data, key, key_added, table, modality=modality, settings=settings)
