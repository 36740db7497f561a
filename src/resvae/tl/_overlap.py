"""What the sets have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from resvae._data.modalities import Data, as_list
from resvae._docs import document_parameters
from resvae._genomics.modalities import get_level_name
from resvae._inference.selection import SelectionCriteria
from resvae._messages import format_names
from resvae._stats import overlap as stats
from resvae._stats.multiple_testing import adjust_log10_pvalues
from resvae._stats.overrepresentation import compute_log10_hypergeometric_tail
from resvae._storage.result import Direction, Result
from resvae._storage.results import get_result_modality, read_result
from resvae._storage.tables import check_table_name, write_table

from ._rankings import check_n_features, insert_symbols, read_rankings

Sets = dict[str, np.ndarray]


@document_parameters
def overlap(
    data: Data,
    other: str | Sequence[str] | Mapping[str, Iterable[str]] | None = None,
    *,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    direction: Direction = "up",
    n_features: int | None = None,
    fdr: float = 0.05,
    key: str = "resvae",
    key_added: str = "overlap",
) -> None:
    """Compare each label's set with those of the other labels, or with those of other results.

    Parameters
    ----------
    {data}
    other
        The `uns` key of another ensemble, of scanpy's `rank_genes_groups` or of COSG; several keys; or a dict of sets,
        which may list gene symbols. `None` compares the labels with each other.
    {factor}
    within
        After a run with `within`: compare the sets of this level, here and in each of `other` that has levels.
    {modality, direction, key}
    n_features
        Compare the top of each ranking, and not the sets.
    fdr
        A set of scanpy's holds the features up to this adjusted p-value. COSG's holds all that it lists.
    key_added
        The name of the tables.

    Returns
    -------
    Stores two tables for :func:`resvae.get.table`:

    `key_added`
        A row for each pair: `group_a`, `source_b`, `group_b`, `n_a`, `n_b`, `n_shared`, `jaccard`, `dice`, and the
        hypergeometric test as `pval`, `pval_adj` and `score` (-log10 of `pval_adj`, which stays finite).
    `f"{key_added}_features"`
        A row for each feature of each set: `source`, `group`, `partner`, `feature` and `exclusive`,
        and `symbol` if the features are identifiers.
        Within one result a feature is exclusive if no other label has it. Between results, if no other source has it
        for the same `partner`: the label of `key` that has the same name, or else the most similar set.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((60, 60), n_genes=200)
    >>> rv.tl.ensemble(adata, "cell_type", config=rv.Config.linear())
    >>> rv.tl.overlap(adata, {"type0": ["gene000"]})
    >>> rv.get.table(adata, "overlap")["n_b"].tolist()
    [1, 1]
    """
    check_table_name(key_added)
    check_n_features(n_features)
    SelectionCriteria(fdr=fdr)
    modality = get_result_modality(data, key, modality)
    result = read_result(data, key, modality, within)
    result.get_rows(factor=factor)

    rankings = {
        name: read_rankings(data, name, factor, direction, fdr, modality=modality, within=within)
        for name in [key, *([] if isinstance(other, Mapping) else as_list(other))]
    }
    others = {name: each.get_sets(n_features) for name, each in rankings.items()}
    label_sets = others.pop(key)
    if isinstance(other, Mapping):
        others["other"] = {str(name): _resolve_names(given, result, n_features) for name, given in other.items()}
    universe = set(result.features[result.detected])
    for source, sets in others.items():
        features = set(chain.from_iterable(sets.values()))
        if not sets or (features and features.isdisjoint(result.features)):
            raise ValueError(
                f"{source!r} has none of the result's features. Name them like {format_names(result.features[:2])}."
            )
        # A user's set may hold features that were never measured, unlike a tool's ranking of these cells.
        if isinstance(other, Mapping):
            others[source] = {name: given[pd.Index(given).isin(result.features)] for name, given in sets.items()}
        universe.update(*others[source].values())

    pairs = pd.concat(
        [_compare_sets(label_sets, *item, len(universe)) for item in (others or {key: label_sets}).items()],
        ignore_index=True,
    )
    log10_pval = pairs.pop("log10_pval").to_numpy()
    # Within one result each pair is there twice, which leaves the adjustment as it is.
    tested = (pairs["group_a"] != pairs["group_b"]).to_numpy() | bool(others)
    adjusted = log10_pval.copy()
    adjusted[tested] = adjust_log10_pvalues(log10_pval[tested])
    pairs = pairs.assign(pval=10**log10_pval, pval_adj=10**adjusted, score=np.abs(adjusted))
    settings = {"key": key, "between": bool(others), "direction": direction, "n_universe": len(universe)}
    settings |= {"within": get_level_name(result), "factor": factor}
    set_features = _list_set_features(key, label_sets, others, pairs)
    insert_symbols(set_features, rankings.values())
    for name, table in [(key_added, pairs), (f"{key_added}_features", set_features)]:
        write_table(data, key, name, table, modality=modality, settings=settings, uses_sets=n_features is None)


def _resolve_names(given: Iterable[str], result: Result, count: int | None) -> np.ndarray:
    """Return the first `count` distinct names, with each gene symbol replaced by the features that have it."""
    names = list(dict.fromkeys(map(str, sorted(given) if isinstance(given, Set) else as_list(given))))[:count]
    is_matched = result.display_names.isin(names)
    by_symbol = result.features[is_matched].groupby(result.display_names[is_matched])
    features = chain.from_iterable([name] if name in result.features else by_symbol.get(name, [name]) for name in names)
    return np.array(list(dict.fromkeys(features)), dtype=object)


def _compare_sets(label_sets: Sets, source: str, sets: Sets, n_universe: int) -> pd.DataFrame:
    n_shared = stats.count_shared_items(list(label_sets.values()), list(sets.values())).ravel()
    rows = [(a, source, b, len(label_sets[a]), len(sets[b])) for a in label_sets for b in sets]
    table = pd.DataFrame(rows, columns=["group_a", "source_b", "group_b", "n_a", "n_b"])
    counts = n_shared, table["n_a"].to_numpy(), table["n_b"].to_numpy()
    log10_pval = compute_log10_hypergeometric_tail(n_shared, n_universe, *counts[1:])
    return table.assign(
        n_shared=n_shared,
        jaccard=stats.compute_jaccard(*counts),
        dice=stats.compute_dice(*counts),
        log10_pval=log10_pval,
    )


def _list_set_features(key: str, label_sets: Sets, others: dict[str, Sets], pairs: pd.DataFrame) -> pd.DataFrame:
    nearest = pairs[pairs["n_shared"] > 0].sort_values("jaccard", kind="stable")
    partners = {(row.source_b, row.group_b): row.group_a for row in nearest.itertuples()}
    rows = [
        (source, name, name if name in label_sets else partners.get((source, name), ""), feature)
        for source, sets in ({key: label_sets} | others).items()
        for name, features in sets.items()
        for feature in features
    ]
    table = pd.DataFrame(rows, columns=["source", "group", "partner", "feature"])
    if not others:
        return table.assign(exclusive=~table["feature"].duplicated(keep=False))
    source_counts = Counter((partner, feature) for _, partner, feature in {(row[0], *row[2:]) for row in rows})
    return table.assign(exclusive=np.array([not row[2] or source_counts[row[2:]] == 1 for row in rows], bool))
