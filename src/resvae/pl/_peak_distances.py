"""How far the selected peaks are from genes."""

from __future__ import annotations

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.result import Direction, get_direction_index

from ._common import add_side_legend, create_axes, format_display_names
from ._top_features import GroupSelection

_BIN_EDGES = [1_000, 5_000, 50_000, 500_000]  # bases: the bins of GREAT, with one more for promoters
_BIN_NAMES = ["< 1 kb", "1-5 kb", "5-50 kb", "50-500 kb", "≥ 500 kb", "no gene"]


@document_parameters
def peak_distances(
    data: Data,
    name: str = "annotate_peaks",
    *,
    group: Any = None,
    direction: Direction = "up",
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Divide each label's peaks by their distance to the nearest start site, below all modelled peaks.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.annotate_peaks` has run.
    {name, group, direction, factor, within, modality, key, ax, show}
    """
    drawn, table = GroupSelection.from_table(data, name, ["feature", "distance"], group, factor, modality, key, within)
    result, rows, distance = drawn.result, drawn.rows, np.abs(table["distance"].to_numpy())
    bins = np.where(np.isnan(distance), len(_BIN_NAMES) - 1, np.digitize(distance, _BIN_EDGES))
    sets = [result.detected, *result.selection.selected[get_direction_index(direction), rows]]
    counts = np.array([np.bincount(bins[peaks], minlength=len(_BIN_NAMES)) for peaks in sets])
    totals = counts.sum(axis=1)
    proportions = counts / np.maximum(totals, 1)[:, None]

    ax = create_axes(ax, 7.5, 1.4 + 0.24 * max(len(sets), 4))
    y_positions, used = np.r_[-0.5, 1 : len(sets)], np.flatnonzero(counts.any(axis=0))
    colors = np.array([*mpl.colormaps["viridis"](np.linspace(0, 0.95, len(_BIN_NAMES) - 1)), (0.8, 0.8, 0.8, 1)])
    for bin_index in used:
        ax.barh(
            y_positions,
            proportions[:, bin_index],
            left=proportions[:, :bin_index].sum(axis=1),
            color=colors[bin_index],
            label=_BIN_NAMES[bin_index],
        )
    names = ["all peaks", *format_display_names(result.get_group_names(rows))]
    ax.set_yticks(
        y_positions, [f"{label} ({total:,})" for label, total in zip(names, totals, strict=True)], fontsize="small"
    )
    ax.set(xlim=(0, 1), ylim=(len(sets) - 0.4, -1.1), xlabel="proportion of peaks")
    add_side_legend(ax, [_BIN_NAMES[bin_index] for bin_index in used], colors[used], "to start site")
    return drawn.finish_plot(ax, show)
