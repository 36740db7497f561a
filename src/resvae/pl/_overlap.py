"""The overlap heatmap."""

from __future__ import annotations

from typing import Any, Literal

from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import check_choice

from ._grid import draw_grid, pivot_table
from ._notes import annotate_missing_groups
from ._sets import filter_by_labels
from ._top_features import GroupSelection

_LABELS = {"jaccard": "Jaccard index", "dice": "Dice", "n_shared": "shared features", "score": "-log10 adjusted p"}
# A trivial overlap stays pale even where it is the largest.
_MIN_COLOR_LIMITS = {"jaccard": 0.2, "dice": 0.2, "n_shared": 5, "score": 5}


@document_parameters
def overlap(
    data: Data,
    groups: Any = None,
    *,
    value: Literal["jaccard", "dice", "n_shared", "score"] = "jaccard",
    name: str = "overlap",
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "Reds",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw the table of :func:`resvae.tl.overlap` as a heatmap. A set is not compared with itself.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.overlap` has run.
    {groups}
    value
        The column that sets the colour. Where there is room, cells show the number of shared features.
    {name, factor}
    within
        The level that the table was made for. It need not be given, since the table remembers it.
    {modality, key, cmap, ax, show}
    """
    check_choice("value", value, _LABELS)
    requested_groups, pairs = GroupSelection.from_table(
        data, name, ["group_a", value], groups, factor, modality, key, within
    )
    between, sources = pairs.attrs["between"], pairs["source_b"].unique()
    pairs = filter_by_labels(pairs, "group_a", requested_groups)
    if not between:
        pairs = filter_by_labels(pairs, "group_b", requested_groups)
    pairs = pairs.assign(
        column=pairs["source_b"] + ": " + pairs["group_b"] if len(sources) > 1 else pairs["group_b"],
        color=pairs[value].where((pairs["group_a"] != pairs["group_b"]) | between),
        text=pairs["n_shared"].astype(str),
    )
    colors, text = (pivot_table(pairs, "group_a", "column", column) for column in ("color", "text"))
    color_limit = max(pairs["color"].fillna(0).max(), _MIN_COLOR_LIMITS[value])
    ax = draw_grid(colors, ax, _LABELS[value], text, cmap=cmap, vmin=0, vmax=color_limit)
    ax.set_facecolor("0.85")
    if between:
        ax.set(ylabel=key, xlabel=sources[0] if len(sources) == 1 else "")
    sizes = pairs.groupby("group_a", sort=False)["n_a"].first()
    annotate_missing_groups(ax, sizes.index[sizes == 0].tolist(), len(sizes))
    return requested_groups.finish_plot(ax, show)
