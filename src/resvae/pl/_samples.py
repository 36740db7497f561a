"""A feature's value in each sample."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import LogLocator, NullFormatter

from resvae._data.modalities import Data, as_list
from resvae._docs import document_parameters
from resvae._messages import format_names

from ._common import (
    add_side_legend,
    create_axes,
    finish_plot,
    format_display_names,
    get_contrast_group_colors,
    get_legend_width,
)
from ._expression import compute_sample_means, format_group_names, get_compared_levels
from ._grid import get_text_width
from ._notes import annotate_below_axes
from ._top_features import GroupSelection

_TARGET_SUM = 10_000  # counts, as in scanpy's tutorials
_MIN_CELLS = 10  # a mean over fewer is mostly noise
_JITTER = 0.4  # the fraction of a column over which its samples are spread
_COLUMN_WIDTH, _MIN_WIDTH = 0.34, 2  # inches
_MARKERS = "os^vDP<>X*ph"  # more samples than these are drawn as numbers
_MAX_DECADES = 4


@document_parameters
def samples(
    data: Data,
    feature: str,
    groups: Any = None,
    *,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw a feature's mean in each sample and label, after a run with `sample_key`.

    The values are those that were tested: proportions of a cell's counts, corrected for the part that a strong response
    takes of them. Each sample has its own marker, lines join its labels, and a bar is the mean of the samples.
    The axis is logarithmic, except near zero. A hollow dot has fewer
    than ten cells. An arrow marks a label for which the feature is selected, as enriched or as depleted.

    Parameters
    ----------
    {data}
    feature
        Its name or gene symbol.
    groups
        A label or several, which are drawn with their control. `None` takes all.
    {factor}
    within
        After a run with `within`: a level or several. `None` draws all side by side.
    {modality, key, ax, show}
    """
    drawn = GroupSelection.from_result(data, groups, factor, modality, key)
    result, position = drawn.result, drawn.get_feature_indices(feature)
    if len(position) != 1:
        raise ValueError(f"samples draws one feature, not feature={feature!r}. Pass ax= to draw several in one figure.")
    if result.fit.groups.sample is None:
        raise ValueError("This run has no samples. Pass sample_key= to rv.tl.ensemble.")
    panels = (
        {str(level): result.select_level(level) for level in as_list(within)}
        or get_compared_levels(result)
        or {"": result}
    )
    requested_groups = result.groups.iloc[drawn.rows]
    tables = (
        compute_sample_means(level, requested_groups, position[0]).assign(panel=name) for name, level in panels.items()
    )
    if not (filled := [table for table in tables if len(table)]):
        raise ValueError(
            f"{format_names(drawn.names)} was not compared within {format_names(panels)}. Choose another level."
        )
    table = pd.concat(filled)
    contrast_groups = table[["factor", "group"]].drop_duplicates(ignore_index=True)
    colors, names = (
        get_contrast_group_colors(data, drawn.modality, result, contrast_groups),
        format_group_names(contrast_groups),
    )
    table = table.merge(contrast_groups.reset_index(names="group_index"))
    panel, panel_names = pd.factorize(table["panel"])
    stride, sample = len(contrast_groups) + 0.6, table["sample"].to_numpy()
    table["column"] = panel * stride + table["group_index"]
    table["x"] = table["column"] + _JITTER * ((sample + 0.5) / (sample.max() + 1) - 0.5)
    table["y"] = _TARGET_SUM * table["mean"]

    has_panels, width = len(panel_names) > 1, _COLUMN_WIDTH * stride * len(panel_names)
    below = get_text_width(panel_names if has_panels else names)
    codes, sample_names = np.unique(sample), result.fit.groups.sample_names
    sample_labels = [f"sample {code + 1}" for code in codes] if sample_names is None else list(sample_names[codes])
    markers = list(_MARKERS[: len(codes)]) if len(codes) <= len(_MARKERS) else [f"${n + 1}$" for n in range(len(codes))]
    legend = [(name, color, "s") for name, color in zip(names, colors, strict=True)] if has_panels else []
    legend += [(donor, "0.3", marker) for donor, marker in zip(sample_labels, markers, strict=True)]
    legend_names, legend_colors, legend_markers = map(list, zip(*legend, strict=True))
    ax = create_axes(ax, max(width, _MIN_WIDTH) + 1 + get_legend_width(legend_names), 3.6 + below)
    by_sample = table.sort_values("x").groupby(["panel", "factor", "sample"])
    pairs = [joined[["x", "y"]].to_numpy() for _, joined in by_sample if len(joined) > 1]
    ax.add_collection(LineCollection(pairs, colors="0.75", linewidths=0.7, zorder=1, label="pairs"))
    edges = colors[table["group_index"]]
    is_small = table["n_cells"].to_numpy() < _MIN_CELLS
    faces = np.where(is_small[:, None], 1.0, edges)
    points = ax.scatter(
        table["x"],
        table["y"],
        s=20 if len(codes) <= len(_MARKERS) else 50,
        facecolors=faces,
        edgecolors=edges,
        linewidths=0.6,
        clip_on=False,
        zorder=3,
        label="samples",
    )
    paths = [style.get_path().transformed(style.get_transform()) for style in map(MarkerStyle, markers)]
    points.set_paths([paths[index] for index in np.searchsorted(codes, sample)])  # type: ignore[attr-defined]
    columns = table.groupby("column").agg(mean=("y", "mean"), change=("change", "first"))
    ax.hlines(columns["mean"], columns.index - _JITTER, columns.index + _JITTER, color="black", linewidth=1.2, zorder=4)
    for column, change in columns["change"][columns["change"] != 0].items():
        ax.text(column, 0.98, "↑" if change > 0 else "↓", ha="center", va="top", transform=ax.get_xaxis_transform())

    if has_panels:
        ax.set_xticks(
            stride * np.arange(len(panel_names)) + (len(contrast_groups) - 1) / 2,
            format_display_names(panel_names),
            rotation=90,
            fontsize="small",
        )
    else:
        ax.set_xticks(range(len(contrast_groups)), format_display_names(names), rotation=90, fontsize="small")
    add_side_legend(ax, legend_names, legend_colors, markers=legend_markers)
    _set_log_scale(ax, table["y"].to_numpy())
    ax.set(
        xlim=(-0.7, stride * len(panel_names) - 0.9),
        ylabel=f"normalised counts per {_TARGET_SUM:,}",
    )
    where = "" if has_panels or not result.levels else f" within {format_display_names(panel_names)[0]}"
    ax.set_title(drawn.feature_names(position)[0] + where, fontsize="medium")
    note = f"A dot is one level of {format_display_names([result.settings.sample_key])[0]}."
    note += f" Hollow: under {_MIN_CELLS} cells." * bool(is_small.any()) + " Arrow: selected." * bool(
        columns["change"].any()
    )
    annotate_below_axes(ax, note)
    return finish_plot(ax, show)


def _set_log_scale(ax: Axes, values: np.ndarray) -> None:
    """Give the y axis a log scale. If some `values` are zero or nearly so, it is linear below the others."""
    maximum = values.max() or 1
    minimum = max(values.min(where=values > 0, initial=maximum), maximum / 10**_MAX_DECADES)
    decades = max(np.log10(maximum / minimum), 0.5)
    padding = 10 ** (0.12 * decades)
    if values.min() < minimum:
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(minimum)), linscale=0.4)
        ax.set_ylim(0, maximum * padding * 1.5)
    else:
        ax.set(yscale="log", ylim=(minimum / padding, maximum * padding))
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2 else (1,)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter(NullFormatter())
