"""Tn5 insertions around a motif, by label."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.label_tables import filter_by_groups

from ._common import add_side_legend, create_axes, finish_plot, format_display_names, get_legend_width
from ._top_features import GroupSelection

_MAX_COLORED_LINES = 10  # more colours are not distinguishable
_HIGHLIGHTED_LINE_COUNT = 6
_GREY = "0.8"


@document_parameters
def footprint(
    data: Data,
    name: str = "footprint",
    *,
    group: Any = None,
    smooth: int = 5,
    correct: bool = True,
    factor: str | None = None,
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each label's insertions around the motif, which is shaded, relative to its flanks.

    Of more than ten labels, the six with the most insertions are in colour, unless `group` names them.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.footprint` has run.
    {name, group}
    smooth
        The width of a moving average, in bases. 1 draws every base.
    correct
        Divide by what Tn5's preference for sequences gives, if the tool had a genome.
    {factor, modality, key, ax, show}
    """
    if smooth < 1:
        raise ValueError(f"smooth must be at least 1 base, not {smooth!r}.")
    drawn, table = GroupSelection.from_table(data, name, ["position", "enrichment"], group, factor, modality, key)
    rows, settings, corrected = drawn.rows, table.attrs, correct and "expected" in table
    table, colors = filter_by_groups(table, drawn.result, rows), drawn.colors
    counts = table.groupby("group_index")["insertions"].sum()
    has_many_labels = group is None and len(rows) > _MAX_COLORED_LINES
    highlighted = np.sort(counts.nlargest(_HIGHLIGHTED_LINE_COUNT if has_many_labels else len(rows)).index)
    names = np.array(drawn.names)[highlighted].tolist()
    ax = create_axes(ax, 5.5 + get_legend_width(names), 3.8)
    for index, profile in table.groupby("group_index"):
        values = profile["enrichment"] / profile["expected"] if corrected else profile["enrichment"]
        style: dict[str, Any] = (
            {"color": colors[index]} if index in highlighted else {"color": _GREY, "lw": 0.6, "zorder": 1}
        )
        ax.plot(profile["position"], values.rolling(smooth, center=True, min_periods=1).mean(), **style)
    first = -(settings["width"] // 2) - 0.5
    ax.axvspan(first, first + settings["width"], color="0.92", zorder=0)
    ax.set(
        xlim=(table["position"].min(), table["position"].max()),
        xlabel="bases from the motif's centre",
        ylabel="insertions over expected" if corrected else "insertions over flanks",
        title=", ".join([*format_display_names(filter(None, [settings["motif"]])), f"{settings['n_sites']:,} sites"]),
    )
    add_side_legend(
        ax, [*names, *["other labels"] * has_many_labels], [*colors[highlighted], *[_GREY] * has_many_labels]
    )
    return finish_plot(ax, show)
