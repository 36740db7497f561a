"""Labels by features."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import check_choice
from resvae._storage.result import Direction

from ._common import (
    create_axes,
    format_display_names,
)
from ._grid import get_text_width
from ._keys import KEYS_WIDTH, add_color_key
from ._top_features import Features, GroupSelection

_ROW_HEIGHT = 0.2  # inches
_MAX_COLOR_RANGE = 30  # times: below that, colours would show noise


@document_parameters
def heatmap(
    data: Data,
    groups: Any = None,
    *,
    member: int | None = None,
    n_features: int | None = None,
    features: Features = None,
    selected: bool = True,
    direction: Direction = "up",
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "RdBu_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw the consensus weights of the labels' best features.

    Parameters
    ----------
    {data, groups}
    member
        Draw the weights of the member with this index instead.
    {n_features, features, selected, direction, factor, within, modality, key, cmap, ax, show}
    """
    drawn = GroupSelection.from_result(data, groups, factor, modality, key, within)
    if not (blocks := drawn.blocks(n_features, features, direction, selected=selected)):
        return drawn.draw_empty_plot(ax, show)
    if member is None:
        weights = drawn.result.consensus.weight[np.ix_(drawn.rows, blocks.positions)]
    else:
        members = drawn.result.members["member"].tolist()
        check_choice("member", member, members)
        weights = drawn.get_member_weights(blocks.positions)[members.index(member)]
    height = max(_ROW_HEIGHT * len(weights), 1)
    ax = create_axes(ax, *blocks.figure_size(get_text_width(drawn.names) + KEYS_WIDTH, height))
    draw_weights(ax, weights, "median weight" if member is None else f"member {member}", cmap)
    blocks.label(ax)
    ax.set_yticks(range(len(weights)), format_display_names(drawn.names), fontsize="small")
    return drawn.finish_plot(ax, show)


def draw_weights(ax: Axes, weights: np.ndarray, label: str, cmap: str) -> None:
    """Draw rows by features in colours that diverge from zero.

    Weights span orders of magnitude. The scale is linear up to the weakest feature's, and logarithmic beyond,
    so that a strong label does not leave the others pale.
    """
    max_weights = np.abs(weights).max(axis=0)
    color_limit = float(max_weights.max()) or 1
    norm = AsinhNorm(max(max_weights.min(), color_limit / _MAX_COLOR_RANGE), vmin=-color_limit, vmax=color_limit)
    image = ax.imshow(weights, cmap=cmap, norm=norm, aspect="auto", interpolation="nearest", zorder=0)
    add_color_key(ax, image, label, ticks=[-color_limit, 0, color_limit], format="{x:.3g}").minorticks_off()
