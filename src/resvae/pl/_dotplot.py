"""The sets, with the evidence in the cells."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.result import Direction, get_direction_index

from ._dots import draw_dots
from ._expression import Expression, format_group_names, has_saturated_detection
from ._keys import add_color_key
from ._top_features import Features, GroupSelection

_MIN_DETECTED_CELLS = 5  # the relative standard error of a mean of fewer counts is 50% or more
_MAX_ROWS = 60


@document_parameters
def dotplot(
    data: Data,
    groups: Any = None,
    *,
    n_features: int | None = None,
    features: Features = None,
    selected: bool = True,
    direction: Direction = "up",
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "Reds",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw a named block of each label's best features, with a row for every label that it was compared with.

    A dot's size is the proportion of cells in which the feature is detected. Its colour is the mean expression,
    relative to the row in which that is highest. A black ring marks a feature that is in the row's set. A dot that
    rests on fewer than five cells is pale grey, unless it is selected. If most features are detected in most cells,
    as proteins are, the size also shows the mean. Each feature is drawn once, in the block where it ranks best.
    Of more than 60 labels, only `groups` and their control get a row.
    It reads only the stored result, so it also serves soft labels and data on disk.

    Parameters
    ----------
    {data, groups, n_features, features, selected, direction, factor, within, modality, key, cmap, ax, show}
    """
    drawn = GroupSelection.from_result(data, groups, factor, modality, key, within)
    if not (blocks := drawn.blocks(n_features, features, direction, selected=selected, distinct=True)):
        return drawn.draw_empty_plot(ax, show)
    result = drawn.result
    expression = Expression.from_result(result, drawn.rows, blocks.positions)
    rows, means, detection = expression.contrast_groups["row"].to_numpy(), expression.mean, expression.detection
    is_selected = result.selection.selected[get_direction_index(direction)][np.ix_(rows, blocks.positions)]
    is_selected[rows < 0] = False
    detected_counts = np.round(detection * expression.contrast_groups[["n_cells"]].to_numpy())
    is_uncertain = (detected_counts > 0) & (detected_counts < _MIN_DETECTED_CELLS) & ~is_selected
    relative = means / means.max(axis=0, where=~is_uncertain, initial=np.finfo(np.float32).tiny)
    shows_levels = has_saturated_detection(result)
    is_drawn = (len(rows) <= _MAX_ROWS) | (rows < 0) | np.isin(rows, drawn.rows)
    contrast_groups = expression.contrast_groups[is_drawn]
    ax, dots = draw_dots(
        ax,
        blocks,
        format_group_names(contrast_groups),
        np.where(is_uncertain, np.nan, relative)[is_drawn],
        (np.minimum(relative, 1) if shows_levels else detection)[is_drawn],
        is_selected[is_drawn],
        size_title="relative mean" if shows_levels else "cells with the feature",
        missing_title=f"under {_MIN_DETECTED_CELLS} cells",
        cmap=cmap,
        vmin=0,
        vmax=1,
    )
    for border in np.flatnonzero(np.diff(contrast_groups["factor"].factorize()[0])):
        ax.axhline(border + 0.5, color="0.5", linewidth=0.6)
    blocks.label(ax)
    add_color_key(ax, dots, "relative mean").set_ticks([0, 0.5, 1], labels=["0", "50%", "100%"])
    return drawn.finish_plot(ax, show)
