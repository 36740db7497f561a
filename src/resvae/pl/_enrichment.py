"""Enriched terms as a dot plot."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.label_tables import filter_by_groups, get_row_count_per_group

from ._common import CHARACTER_WIDTH, create_axes, finish_plot, format_display_names
from ._grid import get_text_width
from ._keys import KEYS_HEIGHT, KEYS_WIDTH, add_color_key, add_size_key
from ._notes import annotate_missing_groups, draw_empty_axes
from ._top_features import GroupSelection

_CELL_SIZE = 0.24  # inches
_MAX_DOT_AREA, _MIN_DOT_FRACTION = 150, 0.05  # in square points, and as a proportion of that
_MAX_TERMS = 10  # for each label
_MAX_TERM_LENGTH = 56  # characters
_MIN_PVALUE = 1e-300  # has a logarithm
_COLOR_LIMIT_QUANTILE = 0.9  # one overwhelming term would otherwise leave all the others in one colour


@document_parameters
def enrichment(
    data: Data,
    name: str = "enrich",
    *,
    group: Any = None,
    n_terms: int | None = None,
    fdr: float = 0.05,
    max_overlap: float = 0.5,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "viridis_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each label's best terms, with a dot for every label in which a term is significant.

    A table with several levels or directions has a column for each. A dot's colour is its adjusted p-value, and its
    area the log of the fold enrichment. Of several terms that share the same genes, only the best is drawn.

    Parameters
    ----------
    data
        An object on which the tool has run.
    name
        The table of :func:`resvae.tl.enrich`, :func:`resvae.tl.enrich_regions` or :func:`resvae.tl.enrich_motifs`.
    {group}
    n_terms
        Terms for each label. `None` takes up to 10, and fewer where there are many labels.
    fdr
        The largest `pval_adj` that is drawn.
    max_overlap
        Skip a term if more than this proportion of the label's genes in it are in better terms that are drawn.
        1 draws the terms as the table lists them. Motifs have no genes, so none is skipped.
    {factor}
    within
        For a table from `by_level=True`: draw only this level.
    {modality, key, cmap, ax, show}
    """
    if not 0 <= max_overlap <= 1:
        raise ValueError(f"max_overlap must be a proportion from 0 to 1, not {max_overlap!r}.")
    columns, empty_note = ["term", "overlap", "fold", "pval_adj"], f"No term has pval_adj ≤ {fdr:g}"
    drawn, table = GroupSelection.from_table(data, name, columns, group, factor, modality, key, within)
    if within is not None and "level" in table:
        table = table[table["level"] == str(within)]
    table, column_names = _assign_columns(filter_by_groups(table, drawn.result, drawn.rows), drawn.names)
    table, n_groups = table[(table["pval_adj"] <= fdr) & (table["overlap"] > 0)], len(column_names)
    terms = _choose_terms(table, get_row_count_per_group(n_terms, "n_terms", n_groups, _MAX_TERMS), max_overlap)
    if table.empty:
        return drawn.finish_plot(draw_empty_axes(ax, column_names, empty_note), show)
    table, names = table[table["term"].isin(terms)], format_display_names(terms, _MAX_TERM_LENGTH)
    width = max(_CELL_SIZE * n_groups, 1) + CHARACTER_WIDTH * max(map(len, names)) + KEYS_WIDTH
    ax = create_axes(ax, width, max(_CELL_SIZE * len(terms), KEYS_HEIGHT) + get_text_width(column_names) + 0.7)
    ax.set_xticks(range(n_groups), format_display_names(column_names), rotation=90, fontsize="small")
    ax.set_yticks(range(len(terms)), names, fontsize="small")
    ax.set(xlim=(-0.6, n_groups - 0.4), ylim=(len(terms) - 0.4, -0.6), axisbelow=True)
    ax.grid(True, color="0.93")

    max_fold = max(table["fold"].max(), 2)
    significance = -np.log10(table["pval_adj"].clip(lower=_MIN_PVALUE))
    dots = ax.scatter(
        table["column"], terms.get_indexer(table["term"]), _compute_dot_area(table["fold"], max_fold), significance
    )
    color_limit = max(float(np.quantile(significance, _COLOR_LIMIT_QUANTILE)), 2)
    dots.set(cmap=cmap, clim=(0, color_limit), edgecolor="0.3", linewidth=0.4)
    add_color_key(ax, dots, "-log10 pval_adj", extend="max" if significance.max() > color_limit else "neither")
    folds = [float(f"{max_fold**power:.2g}") for power in (1 / 3, 2 / 3, 1)]
    add_size_key(ax, "fold", {f"{fold:g}": _compute_dot_area(fold, max_fold) for fold in folds})
    annotate_missing_groups(ax, np.delete(column_names, table["column"]).tolist(), n_groups, empty_note)
    return finish_plot(ax, show) if "level" in table and within is None else drawn.finish_plot(ax, show)


def _assign_columns(table: pd.DataFrame, group_names: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Add the plot's `column` for each combination of direction, label and level, and return the columns' names."""
    keys = (
        table.filter(["level"])
        .assign(group=np.array(group_names)[table["group_index"]])
        .join(table.filter(["direction"]))
    )
    distinct = keys.drop_duplicates()
    distinct = distinct.sort_values("direction", ascending=False, kind="stable") if "direction" in keys else distinct
    columns = pd.MultiIndex.from_frame(distinct).get_indexer(pd.MultiIndex.from_frame(keys))
    # A single label is omitted from the names if levels distinguish the columns.
    named = distinct.drop(columns="group") if "level" in keys and len(group_names) == 1 else distinct
    return table.assign(column=columns), [", ".join(parts) for parts in named.to_numpy()]


def _choose_terms(table: pd.DataFrame, term_count: int, max_overlap: float) -> pd.Index:
    """Return each column's best terms, except those whose genes mostly belong to better terms of any column."""
    rows = table.assign(genes=table.get("genes", ""))[["column", "term", "genes"]]
    rows_of_term = rows.groupby("term").indices
    columns, terms, genes = (rows[name].to_numpy() for name in rows)
    covered_genes: dict[int, set[str]] = defaultdict(set)
    chosen_counts: Counter[int] = Counter()
    chosen: dict[str, int] = {}
    for row in np.argsort(table["pval_adj"].to_numpy(), kind="stable"):
        column, term = columns[row], terms[row]
        if chosen_counts[column] == term_count:
            continue
        if term not in chosen:
            term_genes = _split_genes(genes[row])
            if len(term_genes & covered_genes[column]) > max_overlap * len(term_genes):
                continue
            chosen[term] = row
            for other in rows_of_term[term]:
                covered_genes[columns[other]] |= _split_genes(genes[other])
        chosen_counts[column] += 1
    return pd.Index(terms[sorted(chosen.values())])


def _split_genes(genes: str) -> set[str]:
    return set(genes.split(";")) - {""}


def _compute_dot_area(fold: Any, max_fold: float) -> Any:
    return _MAX_DOT_AREA * np.maximum(np.log(fold) / np.log(max_fold), _MIN_DOT_FRACTION)
