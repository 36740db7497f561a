"""A response, level by level."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import format_names
from resvae._storage.result import Direction, Result, get_direction_index

from ._common import (
    finish_plot,
    format_display_names,
    get_label_colors,
    get_palette,
)
from ._dots import draw_dots
from ._expression import get_compared_levels
from ._keys import add_color_key
from ._notes import annotate_below_axes, draw_empty_axes, format_missing_note
from ._top_features import NEUTRAL_COLOR, Features, GroupSelection, get_block_size

_SHARED_FEATURE_COUNT = 12  # leaves room on a page for the levels' own
_SPECIFIC_FEATURE_COUNT = 4  # for each level: ten levels then fit a page
_COLOR_LIMIT_BOUNDS = (1, 6)  # log2: beyond 64-fold, a fold change mostly measures how near zero the reference is


@document_parameters
def response(
    data: Data,
    group: Any = None,
    *,
    n_features: int | None = None,
    features: Features = None,
    direction: Direction = "up",
    factor: str | None = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "RdBu_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw the response of a run with `within`: a row for each level, such as a cell type, and one for all together.

    The first block has the features that the levels share, and each other block those that are `specific` to a level.
    A dot's colour is the log2 fold change. Its size is the proportion of cells with the feature, in the group
    that has more, so that a rise to a mere trace stays small. A black ring marks a feature that is in the row's set.

    Parameters
    ----------
    {data}
    group
        The label whose response to draw, such as `"stim"`. `None` takes the only one, or the second of two.
    n_features
        For each block. `None` takes 12 shared features, and 4 for each level.
    {features, direction, factor, modality, key, cmap, ax, show}
    """
    drawn = GroupSelection.from_result(data, group, factor, modality, key)
    result, direction_index = drawn.result, get_direction_index(direction)
    if not result.levels:
        raise ValueError("This run has no levels to draw. Pass within= to rv.tl.ensemble, or use rv.pl.dotplot.")
    if group is None and len(drawn.rows) == 2 and not result.settings.reference:
        drawn = replace(drawn, rows=drawn.rows[1:])
    if len(drawn.rows) != 1:
        raise ValueError(f"response draws one label. Name one of {format_names(drawn.names)}.")
    factor, label = result.groups.loc[drawn.rows[0], ["factor", "group"]]
    shared = "shared" if "shared" not in result.levels else f"shared by {result.settings.within}"
    rows = {shared: (result, drawn.rows[0])}
    for name, level in get_compared_levels(result).items():
        for row in np.flatnonzero((level.groups["factor"] == factor) & (level.groups["group"] == label)):
            rows[name] = level, row

    if features is None:
        n_shared, n_specific = (
            get_block_size(n if n_features is None else n_features, 1)
            for n in (_SHARED_FEATURE_COUNT, _SPECIFIC_FEATURE_COUNT)
        )
        by_block: dict[str, np.ndarray] = {}
        for name, (level, row) in rows.items():
            best = level.get_ranking(row, direction, selected=True)
            by_block[name] = best if level.specific is None else best[level.specific[row, best]][:n_specific]
        # A shared feature that is strongest in one level is drawn only in the block of that level.
        specific = np.concatenate([np.empty(0, int), *list(by_block.values())[1:]])
        by_block[shared] = by_block[shared][~np.isin(by_block[shared], specific)][:n_shared]
        colors = get_label_colors(
            data, drawn.modality, str(result.settings.within), result.levels, get_palette(len(result.levels))
        )
        level_colors = dict(zip(result.levels, colors, strict=True))
        blocks = drawn.build_blocks(by_block, np.array([level_colors.get(name, NEUTRAL_COLOR) for name in rows]))
    else:
        blocks = drawn.blocks(None, features, direction, selected=True)
    if not blocks:
        return finish_plot(draw_empty_axes(ax, drawn.names, "No shared or specific feature is selected"), show)

    def gather_rows(get_values: Callable[[Result], np.ndarray]) -> np.ndarray:
        return np.array([get_values(level)[row, blocks.positions] for level, row in rows.values()])

    folds = gather_rows(lambda level: level.evidence.log2fc)
    detection = np.maximum(
        gather_rows(lambda level: level.evidence.pct_in), gather_rows(lambda level: level.evidence.pct_out)
    )
    is_selected = gather_rows(lambda level: level.selection.selected[direction_index])
    norm = CenteredNorm(halfrange=np.clip(np.abs(folds).max(), *_COLOR_LIMIT_BOUNDS))
    ax, dots = draw_dots(ax, blocks, list(rows), folds, detection, is_selected, cmap=cmap, norm=norm)
    ax.axhline(0.5, color="0.5", linewidth=0.6)
    blocks.label(ax, note=False)
    empty_blocks = [name for name, size in blocks.sizes.items() if not size]
    none_shared = "No feature is shared. " * (shared in empty_blocks and not drawn.has_set(direction).any())
    empty_blocks = [name for name in empty_blocks if name != shared]
    annotate_below_axes(
        ax,
        none_shared + (format_missing_note(empty_blocks, len(rows), "No feature is specific") if empty_blocks else ""),
    )
    add_color_key(ax, dots, "log2 fold change", extend="both")
    others = [name for name in result.groups["group"][result.get_rows(factor=factor)] if name != label]
    reference = result.settings.reference.get(factor, others[0] if len(others) == 1 else "the other labels")
    ax.set_title(" against ".join(format_display_names([label, reference])), loc="left", fontsize="medium")
    return finish_plot(ax, show)
