"""The selected sets that the enrichment tools test, and the table that they store."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._messages import format_names
from resvae._stats.multiple_testing import adjust_log10_pvalues
from resvae._stats.overrepresentation import compute_fold_enrichment
from resvae._storage.result import Direction, Result, get_direction_index

logger = logging.getLogger("resvae")


def get_selected_sets(result: Result, direction: Direction) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the sets as a mask of groups by modelled features, and as indices into those, best first."""
    if result.groups.empty:
        raise ValueError("The result under key has no groups, so there are no sets to test.")
    selected = result.selection.selected[get_direction_index(direction)][:, result.detected]
    ranks = result.consensus.rank[get_direction_index(direction)][:, result.detected]
    return selected, [np.flatnonzero(mask)[np.argsort(rank[mask])] for mask, rank in zip(selected, ranks, strict=True)]


def log_empty_sets(table: pd.DataFrame) -> None:
    """Log the sets of an enrichment table that have no selected feature."""
    keys = [column for column in ("level", "group", "direction") if column in table]
    empty = table.loc[table["n_selected"] == 0, keys].drop_duplicates()
    if len(empty):
        names = format_names(map(", ".join, empty.to_numpy()))
        logger.warning("These labels have empty sets, so nothing can be enriched: %s.", names)


def join_overlapping_names(members: sparse.csr_array, rankings: Iterable[np.ndarray], names: pd.Index) -> np.ndarray:
    """Return groups by terms: the names of the group's items that are in the term, best first and joined by `;`."""
    by_item, joined = members.tocsc(), []
    # As in CSV, quotes distinguish a name with a semicolon from two names.
    quoted = np.array([f'"{name}"' if ";" in name else name for name in names], dtype=object)
    for ranking in rankings:
        overlap = by_item[:, ranking].tocsr()
        overlap.sort_indices()
        items, bounds = quoted[ranking[overlap.indices]].tolist(), overlap.indptr.tolist()
        joined.append([";".join(items[start:end]) for start, end in pairwise(bounds)])
    return np.array(joined, dtype=object)


def build_enrichment_table(
    result: Result, terms: pd.Index, test: Mapping[str, Any], **extra_columns: Any
) -> pd.DataFrame:
    """Reshape arrays of groups by terms into one long table, best first within each group."""
    log10_pval, fold = test["log10_pval"], compute_fold_enrichment(test["overlap"], test["expected"])
    columns = {name: values for name, values in test.items() if name != "log10_pval"}
    columns |= {
        "fold": fold,
        "pval": 10**log10_pval,
        "pval_adj": 10 ** adjust_log10_pvalues(log10_pval),
        **extra_columns,
    }
    row, term = np.repeat(np.arange(len(fold)), len(terms)), np.lexsort((-fold, log10_pval)).ravel()
    table = result.groups[["factor", "group"]].iloc[row].reset_index(drop=True).assign(term=terms.array.take(term))
    return table.assign(**{name: np.broadcast_to(values, fold.shape)[row, term] for name, values in columns.items()})
