"""One ranking for each label, from several methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import pandas as pd

from resvae._data.modalities import Data, as_list, get_modalities, get_single_modality
from resvae._docs import document_parameters
from resvae._messages import check_choice, format_names, warn
from resvae._storage.result import Direction
from resvae._storage.tables import check_table_name, write_table

from ._aggregate_ranks import aggregate_ranks
from ._rankings import check_n_features, insert_symbols, list_ranking_keys, read_rankings


@document_parameters
def consensus(
    data: Data,
    keys: Sequence[str],
    *,
    weights: Sequence[float] | Mapping[str, float] | None = None,
    method: Literal["rra", "maic"] = "rra",
    n_features: int | None = 500,
    factor: str | None = None,
    modality: str | None = None,
    direction: Direction = "up",
    key_added: str = "consensus",
) -> None:
    """Merge several results into one ranking for each label that they all have.

    Parameters
    ----------
    data
        An AnnData or a MuData that holds the results.
    keys
        Their `uns` keys: ensembles, scanpy's `rank_genes_groups`, COSG, or anything else in scanpy's layout.
    weights
        How much each result counts in RRA, as a list or a dict by key. MAIC learns its own.
    method
        See :func:`aggregate_ranks`.
    n_features
        How many features of each label to store. MAIC reads as many from each result. `None` means all.
    {factor, modality, direction}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table for :func:`resvae.get.table`: `group`, `feature`, `rank`, `score`, `rra_score` (for RRA), and a
    column `f"rank_{key}"` for each result, which is missing where that does not rank the feature.
    `symbol` follows `feature` if the features are identifiers.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type", config=rv.Config.linear())
    >>> sc.tl.rank_genes_groups(adata, "cell_type", key_added="t-test")
    >>> rv.tl.consensus(adata, ["resvae", "t-test"], weights=[2, 1])
    >>> rv.get.table(adata, "consensus").query("group == 'Mk'").feature.iloc[0]
    'Fli1'
    """
    check_table_name(key_added)
    check_n_features(n_features)
    check_choice("method", method, ("rra", "maic"))
    keys = as_list(keys)
    if len(keys) < 2 or len(set(keys)) < len(keys):
        raise ValueError(f"keys must name two or more different results, not {format_names(keys)}.")
    candidates = [
        name for name, adata in get_modalities(data, modality).items() if set(keys) <= set(list_ranking_keys(adata))
    ]
    modality = get_single_modality(data, candidates[0] if len(candidates) == 1 else modality)[0]
    rankings = {key: read_rankings(data, key, factor, direction, modality=modality) for key in keys}
    ranked = {key: each.ranked for key, each in rankings.items()}
    labels = [label for label in ranked[keys[0]] if all(len(lists.get(label, ())) for lists in ranked.values())]
    if not labels:
        listed = "; ".join(f"{key!r} has {format_names(lists, 4)}" for key, lists in ranked.items())
        raise ValueError(f"The results share no label: {listed}. Run them on the same labels, or choose a factor=.")
    if omitted := sorted(set().union(*ranked.values()) - set(labels)):
        warn(f"These labels are not in every result and are left out: {format_names(omitted)}.")

    tables = []
    for label in labels:
        lists = {key: by_label[label] for key, by_label in ranked.items()}
        top = None
        if method == "maic":
            # MAIC cannot tell complete lists apart.
            half = max(max(map(len, lists.values())) // 2, 1)
            top = min(n_features or half, half)
        table = aggregate_ranks(lists, method=method, weights=weights, top=top)[:n_features]
        table = table.drop(columns="n_lists").rename(columns={"item": "feature"})
        table.insert(0, "group", label)
        for key, features in lists.items():
            ranks = pd.Series(range(1, len(features) + 1), features, dtype=float)
            table[f"rank_{key}".replace("/", "_")] = table["feature"].map(ranks[~ranks.index.duplicated()])
        tables.append(table)
    settings = {"keys": keys, "method": method, "direction": direction, "factor": factor}
    table = pd.concat(tables, ignore_index=True)
    insert_symbols(table, rankings.values())
    write_table(data, None, key_added, table, modality=modality, settings=settings, source_keys=keys, uses_sets=False)
