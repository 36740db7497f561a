"""Features by rows of dots, whose size is the proportion of cells that have the feature."""

from __future__ import annotations

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.ticker import MaxNLocator

from ._blocks import COLUMN_WIDTH, Blocks
from ._common import create_axes, format_display_names
from ._grid import get_text_width
from ._keys import KEYS_HEIGHT, KEYS_WIDTH, MISSING_COLOR, add_size_key

_RING_DIAMETER, _RING_GAP = 0.95, 0.23  # of a column; the gap to the dot keeps a ring visible around a dark dot
_ROW_HEIGHT, _MAX_ROW_HEIGHT = 0.21, 0.32  # inches
_MIN_AXES_TO_TEXT = 1.5  # the ratio of heights up to which the rows are stretched
_MIN_FULL_SIZE = 0.01  # the largest dot stands for at least this fraction


def draw_dots(
    ax: Axes | None,
    blocks: Blocks,
    names: Any,
    values: np.ndarray,
    sizes: np.ndarray,
    is_selected: np.ndarray,
    *,
    size_title: str = "cells with the feature",
    missing_title: str | None = None,
    cmap: str,
    **style: Any,
) -> tuple[Axes, PathCollection]:
    """Draw arrays of rows by features, and the key to the sizes. `cmap` and `style` map `values` to colours.

    `sizes` are fractions. A dot whose value is NaN is pale grey, is called `missing_title`, and sets no scale.
    """
    row_count, is_missing = len(names) + 0.4, np.isnan(values)
    height = np.clip(_MIN_AXES_TO_TEXT * blocks.text_height, _ROW_HEIGHT * row_count, _MAX_ROW_HEIGHT * row_count)
    spacing = COLUMN_WIDTH
    if ax is not None:
        spacing = min(spacing, *np.divide(ax.bbox.size, values.shape[::-1]) / ax.figure.dpi)
    gap, max_area = 72 * spacing * _RING_GAP, (72 * spacing * (_RING_DIAMETER - _RING_GAP)) ** 2
    ax = create_axes(ax, *blocks.figure_size(get_text_width(names) + KEYS_WIDTH + 0.3, max(height, KEYS_HEIGHT)))
    max_size = round(float(sizes.max(where=~is_missing, initial=_MIN_FULL_SIZE)), 4)
    steps = np.asarray(MaxNLocator(4, steps=[1, 2, 2.5, 5]).tick_values(0, max_size))[1:]
    areas = max_area * np.minimum(sizes / steps[-1], 1)
    y, x = map(np.asarray, np.indices(values.shape))
    colormap = mpl.colormaps.get_cmap(cmap).with_extremes(bad=MISSING_COLOR)
    edge_widths = np.where(is_missing, 0, 0.25).ravel().tolist()
    dots = ax.scatter(
        x, y, areas, values, cmap=colormap, plotnonfinite=True, edgecolors="0.75", linewidths=edge_widths, **style
    )
    ring_areas = (np.sqrt(areas[is_selected]) + gap) ** 2
    ring_style: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.7, "label": "selected"}
    ax.scatter(x[is_selected], y[is_selected], ring_areas, **ring_style)
    ax.set_yticks(range(len(names)), format_display_names(names), fontsize="small")
    ax.set_ylim(len(names) - 0.3, -0.7)
    key_areas = {f"{100 * step:.3g}%": max_area * step / steps[-1] for step in steps}
    add_size_key(ax, size_title, key_areas, ring="selected", missing=missing_title if is_missing.any() else None)
    return ax, dots
