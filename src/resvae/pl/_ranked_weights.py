"""Sorted weights, and how many the members keep."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.result import Direction, get_direction_index
from resvae._threads import map_in_threads

from ._common import (
    create_axes,
    get_legend_width,
)
from ._parallel_coords import draw_member_lines
from ._top_features import GroupSelection

_POINT_COUNT = 300  # enough for a smooth curve
_DECADES = 2  # of weights on a log scale, below which the axis is linear


@document_parameters
def ranked_weights(
    data: Data,
    groups: Any = None,
    *,
    selected: bool = True,
    direction: Direction = "up",
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each member's weights against their rank.

    A dot is at the number of features that a member keeps, and a dashed line at the size of the label's set.
    The default rule keeps features by fold change and evidence, so they need not be those with the largest weights.

    Parameters
    ----------
    {data, groups}
    selected
        `False` also draws the labels for which nothing is selected.
    {direction, factor, within, modality, key, ax, show}
    """
    requested_groups, direction_index = (
        GroupSelection.from_result(data, groups, factor, modality, key, within),
        get_direction_index(direction),
    )
    drawn, result = (
        replace(requested_groups, rows=requested_groups.rows[requested_groups.has_set(direction) | (not selected)]),
        requested_groups.result,
    )
    if not len(drawn.rows):
        return requested_groups.draw_empty_plot(ax, show)
    ranks = np.unique(np.geomspace(1, result.detected.sum(), _POINT_COUNT).round().astype(int))
    ax = create_axes(ax, 5.5 + get_legend_width(drawn.names), 4)
    ax.set(xscale="log", xlabel="rank", ylabel="weight")

    def sort(row: int) -> np.ndarray:
        return np.sort(result.get_member_weights([row], result.detected)[:, 0])[:, :: 1 if direction_index else -1]

    curves = []
    sorted_by_group = map_in_threads(sort, drawn.rows, result.n_threads)
    for row, color, sorted_weights in zip(drawn.rows, drawn.colors, sorted_by_group, strict=True):
        curves.append(sorted_weights[:, ranks - 1])
        counts = result.selection.member_cutoffs[direction_index, :, row]
        selecting_members = np.flatnonzero(counts)
        last_kept = sorted_weights[selecting_members, counts[selecting_members] - 1]
        ax.scatter(
            counts[selecting_members], last_kept, s=14, color=color, edgecolors="white", linewidths=0.4, zorder=3
        )
        if n_selected := result.selection.selected[direction_index, row].sum():
            ax.axvline(n_selected, color=color, linestyle="--", linewidth=0.8)
    draw_member_lines(ax, drawn, ranks, np.stack(curves, axis=1))
    # The sets end among weights that are a hundredth of the best, which a linear axis would flatten to zero.
    largest = max(float(np.abs(curves)[..., 0].max()), 1e-6)
    linear_below = 10 ** np.floor(np.log10(largest) - _DECADES)
    ax.set_yscale("symlog", linthresh=linear_below)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylim(np.sort(np.array([-linear_below, 1.5 * largest]) * (-1 if direction_index else 1)).tolist())
    requested_groups.note_empty_sets(ax, direction)
    return drawn.finish_plot(ax, show)
