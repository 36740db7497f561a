"""The UpSet plot."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._inference.selection import is_count
from resvae._storage.result import Direction

from ._common import create_axes, format_display_names
from ._grid import get_text_width
from ._sets import read_named_sets

_BAR_ROWS = 7  # the bars are as tall as this many rows of dots


@document_parameters
def upset(
    data: Data,
    groups: Any = None,
    *,
    overlap: str | None = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    direction: Direction = "up",
    key: str = "resvae",
    min_sets: int = 1,
    n_intersections: int = 30,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Count the features that are in exactly each combination of sets.

    Parameters
    ----------
    {data, groups, overlap, factor, within, modality, direction, key}
    min_sets
        Show only combinations of at least this many sets. 2 leaves out the exclusive features.
    n_intersections
        Show the largest this many.
    {ax, show}
    """
    if not (is_count(min_sets) and is_count(n_intersections)):
        raise ValueError(
            f"min_sets={min_sets!r} and n_intersections={n_intersections!r} must be whole numbers of at least 1."
        )
    drawn, sets, colors = read_named_sets(data, groups, overlap, factor, within, modality, direction, key)
    if not any(sets.values()):
        return drawn.draw_empty_plot(ax, show)
    sets_of_feature = defaultdict(list)
    for row, features in enumerate(sets.values()):
        for feature in features:
            sets_of_feature[feature].append(row)
    counts = Counter(tuple(rows) for rows in sets_of_feature.values() if len(rows) >= min_sets)
    largest = sorted(counts, key=lambda rows: (-counts[rows], rows))[:n_intersections]
    if not largest:
        raise ValueError(f"No feature is in {min_sets} or more of these sets, so there is nothing to draw.")

    ax = create_axes(ax, 0.22 * len(largest) + get_text_width(sets) + 1.5, 0.2 * (len(sets) + _BAR_ROWS) + 0.8)
    step = counts[largest[0]] / _BAR_ROWS
    heights = -step * (np.arange(len(sets)) + 0.8)
    bars = ax.bar(range(len(largest)), [counts[rows] for rows in largest], width=0.7, color="0.25")
    ax.bar_label(bars, fontsize="x-small", rotation=90, padding=2)
    ax.scatter(*np.meshgrid(range(len(largest)), heights), s=40, color="0.9", linewidths=0)
    first, last = (heights[[rows[end] for rows in largest]] for end in (0, -1))
    ax.vlines(range(len(largest)), first, last, color="0.25")
    columns, rows = np.transpose([(column, row) for column, combination in enumerate(largest) for row in combination])
    ax.scatter(columns, heights[rows], s=50, color=[colors[row] for row in rows], linewidths=0, zorder=3)
    names = [
        f"{name} ({len(features)})" for name, features in zip(format_display_names(sets), sets.values(), strict=True)
    ]
    ax.set_yticks(heights, names, fontsize="small")
    ax.set(xticks=[], xlim=(-0.6, len(largest) - 0.4), ylim=(heights[-1] - step, (_BAR_ROWS + 1.8) * step))
    ax.tick_params(length=0)
    ax.set_frame_on(False)
    return drawn.finish_plot(ax, show)
