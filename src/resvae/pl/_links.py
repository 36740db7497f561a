"""Linked genes and peaks, side by side."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from mudata import MuData

from resvae._docs import document_parameters
from resvae._genomics.modalities import get_level_name
from resvae._storage.label_tables import filter_by_groups, get_row_count_per_group
from resvae._storage.result import Result
from resvae._storage.results import read_result
from resvae._storage.tables import list_table_modalities, read_table

from ._common import create_axes, format_display_names
from ._notes import annotate_missing_groups, draw_empty_axes
from ._top_features import GroupSelection

_MAX_LINKS = 8  # for each label
_MAX_ANNOTATED_COLUMNS = 6  # for each modality; narrower cells have no room for numbers
_NO_LINK = "No selected peak is near a selected gene"


@document_parameters
def links(
    data: MuData,
    name: str = "link_modalities",
    *,
    group: Any = None,
    n_links: int | None = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "RdBu_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each label's best links as rows: the gene's log2 fold change in each label, and beside it the peak's.

    A frame marks the label for which both are selected. A gene is drawn once for a label, with its best peak.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.link_modalities` has run.
    {name, group}
    n_links
        Links for each label. `None` takes up to 8, and fewer where there are many labels.
    {factor}
    within
        The level that the table was made for. The table records it, so it can be omitted.
    modality
        Either of the linked modalities. It is needed only if several pairs were linked under one name.
    {key, cmap, ax, show}
    """
    table_modality = list_table_modalities(data, key, name, modality)[0]
    drawn, table = GroupSelection.from_table(
        data, name, ["mismatched_fold"], group, factor, table_modality, key, within
    )
    result, rows = drawn.result, drawn.rows
    pairs = filter_by_groups(read_table(data, key, f"{name}_pairs", table_modality), result, rows)
    pairs = pairs.drop_duplicates(["group_index", "gene"]).groupby("group_index")
    pairs = pairs.head(get_row_count_per_group(n_links, "n_links", len(rows), _MAX_LINKS))
    if pairs.empty:
        return drawn.finish_plot(draw_empty_axes(ax, drawn.names, _NO_LINK), show)
    groups = filter_by_groups(table, result, result.get_rows(factor=factor))[["factor", "group"]]
    references = [str(label) for name, label in result.settings.reference.items() if name in set(groups["factor"])]
    labels = format_display_names(
        [*(f"{label} (reference)" for label in references), *result.get_group_names(_get_rows(result, groups))]
    )
    modalities = {"gene": table.attrs["rna"], "peak": table.attrs["atac"]}
    gene_values, peak_values = (
        np.pad(
            _get_fold_changes(read_result(data, key, modalities[kind], get_level_name(result)), groups, pairs[kind]),
            [(0, 0), (len(references), 0)],
        )
        for kind in modalities
    )
    values = np.hstack([gene_values, np.full((len(pairs), 1), np.nan), peak_values])

    column_count, is_annotated = len(labels), len(labels) <= _MAX_ANNOTATED_COLUMNS
    height = 1.0 + 0.2 * max(len(pairs), 5) + 0.07 * max(map(len, labels))
    ax = create_axes(ax, 4.2 + 2 * max((0.4 if is_annotated else 0.17) * column_count, 1.1), height)
    limit = max(np.nanmax(np.abs(values)), 1)
    image = ax.imshow(values, cmap, vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    ax.set_xticks(np.delete(range(values.shape[1]), column_count), labels * 2, rotation=90, fontsize="small")
    ax.set_yticks(range(len(pairs)), format_display_names(pairs.get("symbol", pairs["gene"])), fontsize="small")
    peak_axis = ax.secondary_yaxis("right")
    peak_axis.set_yticks(range(len(pairs)), format_display_names(pairs["peak"]), fontsize="small")
    for axes in (ax, peak_axis):
        axes.spines[:].set_visible(False)
    linked_columns = pd.MultiIndex.from_frame(groups).get_indexer(pd.MultiIndex.from_frame(pairs[["factor", "group"]]))
    for row, column in enumerate(linked_columns + len(references)):
        for left in (column - 0.5, column + column_count + 0.5):
            ax.add_patch(Rectangle((left, row - 0.5), 1, 1, fill=False, linewidth=0.7, clip_on=False))
    for row, column in np.argwhere(np.isfinite(values) & is_annotated):
        color = "white" if abs(values[row, column]) > 0.6 * limit else "black"
        ax.text(column, row, f"{values[row, column]:.1f}", color=color, ha="center", va="center", fontsize="x-small")
    for x, (kind, side) in zip((0.25, 0.75), modalities.items(), strict=True):
        title = format_display_names([f"{kind} ({side})"])[0]
        ax.annotate(title, (x, 1), (0, 4), xycoords="axes fraction", textcoords="offset points", ha="center")
    ax.figure.colorbar(image, ax=ax, label="log2 fold change", shrink=min(2 / height, 1), aspect=12)
    annotate_missing_groups(ax, drawn.list_missing_groups(pairs), len(rows), _NO_LINK)
    return drawn.finish_plot(ax, show)


def _get_rows(result: Result, groups: pd.DataFrame) -> np.ndarray:
    return groups.merge(result.groups.reset_index(names="row"))["row"].to_numpy()


def _get_fold_changes(result: Result, groups: pd.DataFrame, features: pd.Series) -> np.ndarray:
    """Return features by groups."""
    return result.evidence.log2fc[np.ix_(_get_rows(result, groups), result.features.get_indexer(features))].T
