"""Ranked features as a table or as sets."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pandas as pd

from resvae._data.modalities import Data, Names
from resvae._docs import document_parameters
from resvae._genomics.modalities import get_peak_genes
from resvae._inference.contrasts import SHARED
from resvae._messages import check_choice
from resvae._storage.result import Direction, Result
from resvae._storage.results import read_result, read_results

from ._columns import COLUMN_DESCRIPTIONS, define_columns

_DIRECTIONS: tuple[Direction, Direction] = ("up", "down")


@document_parameters
def features(
    data: Data,
    group: Any = None,
    *,
    factor: str | None = None,
    within: Any = None,
    by_level: bool = False,
    modality: Names = None,
    selected: bool = True,
    direction: Literal["up", "down", "both"] = "up",
    key: str = "resvae",
) -> pd.DataFrame:
    """Return the ranked features as one long table, best first within each group.

    Parameters
    ----------
    {data, group, factor, within}
    by_level
        After a run with `within`: return the response of every level, which a column `level` names.
    modality
        For a MuData: a name or several. `None` gives all that ran.
    selected
        `False` gives every feature, and not only each group's set.
    direction
        `"up"` takes the enriched features, and `"down"` the depleted ones. `"both"` lists each feature once, under the
        direction of its `weight`, which a column `direction` names.
    {key}

    Returns
    -------
    A row for each group and feature, with its rank, fold change and test, and the reason if it is not selected.
    :doc:`/results` explains the columns.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type", n_members=5)
    >>> rv.get.features(adata, "Mk").feature[0]
    'Fli1'
    """
    check_choice("direction", direction, (*_DIRECTIONS, "both"))
    tables = []
    for name, result in read_results(data, key, modality, within).items():
        genes = get_peak_genes(data, key, name, result)
        for level, level_result, rows in list_rows(result, group, factor, by_level=by_level):
            table = _build_table(level_result, rows, direction, selected, genes)
            for column, value in [("level", level), ("modality", name)]:
                if value is not None:
                    table.insert(0, column, pd.Series([value]).array.repeat(len(table)))
            tables.append(table)
    if len(tables) == 1:
        return tables[0]
    table = pd.concat(tables, ignore_index=True)
    # Modalities may differ in their columns.
    return table[
        [*(name for name in COLUMN_DESCRIPTIONS if name in table), *table.columns.difference(COLUMN_DESCRIPTIONS)]
    ]


def list_rows(
    result: Result, group: Any, factor: str | None, *, by_level: bool
) -> list[tuple[str | None, Result, np.ndarray]]:
    """Return the name, the result and the rows of `group` for each level that has any, or for `result` alone."""
    rows = result.get_rows(group, factor)
    if not by_level:
        return [(None, result, rows)]
    if not result.levels:
        raise ValueError("by_level=True needs a run with within=. Pass within= to rv.tl.ensemble.")
    if result.level != SHARED:
        raise ValueError(
            f"by_level=True reads all levels, so within must be None, not {result.levels[result.level]!r}."
        )
    requested, levels = pd.MultiIndex.from_frame(result.groups[["factor", "group"]].iloc[rows]), []
    for index in result.tables.rows["level"].unique():
        if index != SHARED:
            level = result.select_level(result.levels[index])
            level_rows = pd.MultiIndex.from_frame(level.groups[["factor", "group"]]).get_indexer(requested)
            levels.append((result.levels[index], level, level_rows[level_rows >= 0]))
    return levels


def _build_table(
    result: Result, rows: np.ndarray, direction: Any, selected: bool, genes: pd.DataFrame | None
) -> pd.DataFrame:
    keys = [(row, index) for row in rows for index, name in enumerate(_DIRECTIONS) if direction in (name, "both")]
    rankings = [result.get_ranking(row, _DIRECTIONS[index], selected=selected) for row, index in keys]
    if direction == "both":
        is_down = result.consensus.weight < 0
        rankings = [order[is_down[row, order] == index] for (row, index), order in zip(keys, rankings, strict=True)]
    row, direction_index = np.repeat(np.array(keys, int).reshape(-1, 2), [len(order) for order in rankings], axis=0).T
    feature = np.concatenate([*rankings, np.empty(0, int)])
    columns = {name: result.groups[name].array.take(row) for name in ("factor", "group")}
    if direction == "both":
        columns["direction"] = pd.Index(_DIRECTIONS).array.take(direction_index)
    columns["feature"] = result.features.array.take(feature)
    if result.symbols is not None:
        columns["symbol"] = result.symbols.array.take(feature)
    if genes is not None:
        columns |= {name: genes[name].array.take(feature) for name in genes}
    # Results of formats 1 and 2 keep the columns of their release.
    omitted = ("stat", "n_levels_selected") if result.selection.rejection is None else ()
    definitions = define_columns(result, row, feature, direction_index)
    columns |= {name: compute() for name, compute in definitions.items() if name not in omitted}
    return pd.DataFrame(columns, copy=False)


@document_parameters
def feature_sets(
    data: Data,
    group: Any = None,
    *,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    selected: bool = True,
    direction: Direction = "up",
    key: str = "resvae",
) -> dict[str, list[str]]:
    """Return each group's set, best first. A set may be empty.

    Labels that two factors share are named `factor:label`.

    Parameters
    ----------
    {data, group, factor, within, modality}
    selected
        `False` gives each group's whole ranking.
    {direction, key}

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type", n_members=5)
    >>> rv.get.feature_sets(adata)["Ery"][0]
    'EKLF'
    """
    result = read_result(data, key, modality, within)
    rows = result.get_rows(group, factor)
    return {
        name: result.features[result.get_ranking(row, direction, selected=selected)].tolist()
        for name, row in zip(result.get_group_names(rows), rows, strict=True)
    }
