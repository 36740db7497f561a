"""A table drawn as a heatmap."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ._common import CHARACTER_WIDTH, create_axes, format_display_names

_MAX_NUMBERS = 300  # in a grid that still fits a page
_LUMA = [0.3, 0.59, 0.11]  # the brightness of red, green and blue in ITU-R BT.601


def get_text_width(names: Any) -> float:
    """Return the inches that the longest of these tick labels needs."""
    return CHARACTER_WIDTH * max(map(len, format_display_names(names)), default=0)


def draw_grid(
    values: pd.DataFrame,
    ax: Axes | None,
    label: str | None,
    text: pd.DataFrame | None = None,
    *,
    row_names: list[str] | None = None,
    **style: Any,
) -> Axes:
    """Draw the values, with `text` in the cells where there is room, and a colour bar if it has a `label`.

    `row_names` are drawn as they are, in place of the index.
    """
    row_names = format_display_names(values.index) if row_names is None else row_names
    if values.size > _MAX_NUMBERS:
        text = None
    cell = 0.22 if text is None else max(0.36, 0.1 + get_text_width(text.to_numpy().ravel()))
    width, height = max(cell * values.shape[1], 1.2), max(min(cell, 0.3) * len(values), 1.2)
    ax = create_axes(
        ax,
        width + CHARACTER_WIDTH * max(map(len, row_names), default=0) + 1.5,
        height + get_text_width(values.columns) + 0.8,
    )
    image = ax.imshow(values.to_numpy(dtype=float), aspect="auto", interpolation="none", **style)
    ax.set_xticks(range(values.shape[1]), format_display_names(values.columns), rotation=90, fontsize="small")
    ax.set_yticks(range(len(values)), row_names, fontsize="small")
    if text is not None:
        colors = image.to_rgba(np.ma.asarray(image.get_array()))
        dark = (colors[..., :3] @ _LUMA < 0.5) & (colors[..., 3] > 0)
        for (row, column), number in np.ndenumerate(text.to_numpy()):
            color = "white" if dark[row, column] else "black"
            ax.text(column, row, number, ha="center", va="center", fontsize="x-small", color=color, in_layout=False)
    if label is not None:
        length = min(1, 1.8 / height)
        ax.figure.colorbar(image, cax=ax.inset_axes((1 + 0.1 / width, 0, 0.12 / width, length)), label=label)
    return ax


def pivot_table(table: pd.DataFrame, rows: str, columns: str, values: str) -> pd.DataFrame:
    """Pivot a tidy table, and keep its order."""
    return table.pivot(index=rows, columns=columns, values=values).loc[table[rows].unique(), table[columns].unique()]
