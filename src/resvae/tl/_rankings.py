"""Reading rankings and sets from an ensemble, or from any tool that writes scanpy's layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from resvae._data.modalities import Data, get_modalities
from resvae._inference.selection import is_count
from resvae._messages import check_choice
from resvae._storage.layout import get_result_key
from resvae._storage.result import Direction, get_direction_index
from resvae._storage.results import read_result
from resvae._storage.schema import is_result


@dataclass(frozen=True)
class Rankings:
    """Each label's features, best first."""

    ranked: dict[str, np.ndarray]
    sets: dict[str, np.ndarray]
    """Those that the method itself reports."""
    symbols: pd.Series | None = None
    """By feature, if the features are identifiers."""

    def get_sets(self, n_features: int | None) -> dict[str, np.ndarray]:
        """Return the sets, or the top of each ranking."""
        return self.sets if n_features is None else {name: ranked[:n_features] for name, ranked in self.ranked.items()}


def check_n_features(n_features: int | None) -> None:
    """Raise unless this is a count or `None`."""
    if n_features is not None and not is_count(n_features):
        raise ValueError(f"n_features must be a whole number of at least 1, or None, not {n_features!r}.")


def list_ranking_keys(adata: AnnData) -> list[str]:
    """List the `uns` entries that hold rankings."""
    return [
        key for key, entry in adata.uns.items() if is_result(entry) or (isinstance(entry, Mapping) and "names" in entry)
    ]


def read_rankings(
    data: Data,
    key: str,
    factor: str | None,
    direction: Direction,
    fdr: float = 0.05,
    *,
    modality: str | None = None,
    within: Any = None,
) -> Rankings:
    """Read `uns[key]`. `factor` and `within` apply to ensembles that have such, and `fdr` to other tools."""
    adata = get_modalities(data, modality)[modality]
    check_choice("ranking under the key", key, list_ranking_keys(adata))
    if not get_result_key(adata.uns, key):
        return _read_scanpy_rankings(adata.uns[key], direction, fdr)
    result = read_result(data, key, modality)
    result = result.select_level(within) if result.levels else result
    rows = result.get_rows(factor=factor if result.groups["factor"].nunique() > 1 else None)
    features = result.features.to_numpy(dtype=object)
    named = dict(zip(result.get_group_names(rows), rows, strict=True))
    orders = {name: result.get_ranking(row, direction) for name, row in named.items()}
    return Rankings(
        {name: features[order[result.detected[order]]] for name, order in orders.items()},
        {name: features[result.get_ranking(row, direction, selected=True)] for name, row in named.items()},
        None if result.symbols is None else pd.Series(result.symbols, features),
    )


def insert_symbols(table: pd.DataFrame, rankings: Iterable[Rankings]) -> None:
    """Insert the column `symbol` after `feature`, if any of the rankings has symbols."""
    if known := [each.symbols for each in rankings if each.symbols is not None]:
        symbols = table["feature"].map(pd.concat(known).to_dict()).fillna(table["feature"])
        table.insert(table.columns.get_loc("feature") + 1, "symbol", symbols)


def _read_scanpy_rankings(stored: Mapping, direction: Direction, fdr: float) -> Rankings:
    sign = 1 - 2 * get_direction_index(direction)
    columns = {name: pd.DataFrame(stored[name]) for name in ("names", "scores", "pvals_adj") if name in stored}
    ranked, sets = {}, {}
    for label, names in columns["names"].items():
        # scanpy's filter leaves gaps, and its rankby_abs mixes the two directions.
        scores = sign * columns["scores"][label] if "scores" in columns else pd.Series(sign, names.index)
        scores = scores[names.notna()][::sign].sort_values(ascending=False, kind="stable")
        reported = scores > 0
        if "pvals_adj" in columns:
            reported &= columns["pvals_adj"][label][scores.index] <= fdr
        ranked[str(label)] = names[scores.index].to_numpy(dtype=object)
        sets[str(label)] = ranked[str(label)][reported.to_numpy()]
    return Rankings(ranked, sets)
