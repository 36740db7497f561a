"""Over-representation of gene sets."""

from __future__ import annotations

from itertools import product
from typing import Any, Literal

import pandas as pd

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._genomics.enrichment import (
    build_enrichment_table,
    get_selected_sets,
    join_overlapping_names,
    log_empty_sets,
)
from resvae._genomics.gene_names import get_name_variants
from resvae._genomics.gene_sets import GeneSets, build_membership_mask, match_gene_sets, read_gene_sets
from resvae._genomics.modalities import get_level_name, read_result_of_kind
from resvae._messages import check_choice
from resvae._stats.overrepresentation import run_hypergeometric_test
from resvae._storage.result import Direction, Result
from resvae._storage.tables import check_table_name, write_table


@document_parameters
def enrich(
    data: Data,
    gene_sets: GeneSets,
    *,
    min_size: int = 3,
    max_size: int | None = 500,
    ignore_case: bool = False,
    direction: Direction | Literal["both"] = "up",
    within: Any = None,
    by_level: bool = False,
    modality: str | None = None,
    key: str = "resvae",
    key_added: str = "enrich",
) -> None:
    """Test each label's set for over-representation of gene sets, against the features that were modelled.

    Parameters
    ----------
    {data}
    gene_sets
        A GMT file, a dict of lists, or a decoupler network with `source` and `target`, whose weights are not used.
        Its genes may be symbols or identifiers.
    min_size, max_size
        Only sets with this many modelled genes are tested.
    ignore_case
        Match `ISG15` with `Isg15`: a rough way to use human sets on mouse data.
    direction
        `"up"` tests the enriched features, `"down"` the depleted ones, and `"both"` each in turn.
    {within}
    by_level
        After a run with `within`: test the response of every level.
    modality
        For a MuData. `None` takes the one whose features are not peaks.
    {key}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table for :func:`resvae.get.table` and :func:`resvae.pl.enrichment`, best first within each label:
    `factor`, `group`, `term`, `n_selected`, `term_size`, `overlap`, `expected`, `fold`, `pval` (hypergeometric),
    `pval_adj` (Benjamini-Hochberg within the label) and `genes` (the overlap, best first, joined by `;`,
    with quotes around a name that holds one). `by_level` adds the column `level`, and `direction="both"` adds
    `direction`.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((80, 60, 60), n_genes=200)
    >>> rv.tl.ensemble(adata, "cell_type", n_members=3)
    >>> rv.tl.enrich(adata, adata.var.groupby("marker_of", observed=True).groups)
    >>> rv.get.table(adata, "enrich").query("pval_adj < 0.05").term.tolist()
    ['type0', 'type1', 'type2']
    """
    check_table_name(key_added)
    check_choice("direction", direction, ("up", "down", "both"))
    if by_level and within is not None:
        raise ValueError(f"by_level=True covers every level, so within={within!r} must be omitted.")
    modality, result = read_result_of_kind(data, key, modality, peaks=False, within=within)
    level_results = _split_levels(result) if by_level else [result]
    symbols, sets, source = result.display_names[result.detected], read_gene_sets(gene_sets), "the modelled features"
    variants = get_name_variants(result.features[result.detected], symbols)
    entries, keys = match_gene_sets(sets, variants, ignore_case=ignore_case, source=source)
    terms, members = build_membership_mask(
        list(sets), entries, keys, source=source, min_size=min_size, max_size=max_size
    )
    directions: list[Direction] = ["up", "down"] if direction == "both" else [direction]
    tables = []
    for level_result, tested_direction in product(level_results, directions):
        selected, rankings = get_selected_sets(level_result, tested_direction)
        overlap_names = join_overlapping_names(members, rankings, symbols)
        test = run_hypergeometric_test(selected, members)
        table = build_enrichment_table(level_result, terms, test, genes=overlap_names)
        if direction == "both":
            table.insert(2, "direction", tested_direction)
        if by_level:
            table.insert(0, "level", get_level_name(level_result))
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    log_empty_sets(table)
    settings: dict[str, Any] = {"direction": direction, "n_background": len(symbols)}
    settings |= {} if by_level else {"within": get_level_name(result)}
    write_table(data, key, key_added, table, modality=modality, settings=settings)


def _split_levels(result: Result) -> list[Result]:
    """Return the result of each level of `within` that has a response."""
    if not result.levels:
        raise ValueError("by_level=True needs a result with levels. Pass within= to rv.tl.ensemble.")
    indices = result.tables.rows["level"].unique()
    return [result.select_level(name) for index, name in enumerate(result.levels) if index in indices]
