"""The members' weights as lines."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.result import Direction

from ._common import (
    add_side_legend,
    create_axes,
    get_legend_width,
)
from ._top_features import Features, GroupSelection

_HEIGHT = 3  # inches
_OPAQUE_LINE_COUNT = 4  # this many members, one on the other, make a solid line
_OVERHANG = 0.35  # columns that a line runs on at each end of its block, so that one feature makes a line too


@document_parameters
def parallel_coords(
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
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw a line for each member and label across the labels' best features. Members that agree make one thin line.

    A label's lines are strong in its block. In the other blocks it has one faint line, the members' median,
    which rises where it shares a feature.

    Parameters
    ----------
    {data, groups, n_features, features, selected, direction, factor, within, modality, key, ax, show}
    """
    drawn = GroupSelection.from_result(data, groups, factor, modality, key, within)
    if not (blocks := drawn.blocks(n_features, features, direction, selected=selected)):
        return drawn.draw_empty_plot(ax, show)
    weights, spans = drawn.get_member_weights(blocks.positions), blocks.spans
    by_label = bool(spans) and set(spans) <= set(drawn.names)
    side_width = 1 if by_label else 1 + get_legend_width(drawn.names)
    ax = create_axes(ax, *blocks.figure_size(side_width, _HEIGHT))
    ax.axhline(0, color="0.6", linewidth=0.6)
    if by_label:
        medians = np.median(weights, axis=0)
        for index, (name, color) in enumerate(zip(drawn.names, drawn.colors, strict=True)):
            other_segments = [_build_segment(span, medians[index]) for block, span in spans.items() if block != name]
            ax.add_collection(LineCollection(other_segments, colors=[color], alpha=0.45, linewidths=0.7, zorder=1.5))
            if name in spans:
                _add_lines(ax, [_build_segment(spans[name], member) for member in weights[:, index]], name, color, 1.4)
        ax.autoscale_view()
    else:
        draw_member_lines(ax, drawn, np.arange(len(blocks)), weights)
    blocks.label(ax)
    ax.set_ylabel("weight")
    return drawn.finish_plot(ax, show)


def _build_segment(span: range, values: np.ndarray) -> np.ndarray:
    x = np.r_[span[0] - _OVERHANG, span, span[-1] + _OVERHANG]
    return np.column_stack([x, values[np.r_[span[0], span, span[-1]]]])


def _add_lines(ax: Axes, lines: list[np.ndarray], name: str, color: Any, width: float) -> None:
    alpha = np.clip(_OPAQUE_LINE_COUNT / len(lines), 0.1, 0.9)
    ax.add_collection(LineCollection(lines, colors=[color], alpha=alpha, linewidths=width, label=name))


def draw_member_lines(ax: Axes, drawn: GroupSelection, x: np.ndarray, values: np.ndarray) -> None:
    """Draw values of shape members by groups by points, as one collection of lines for each group."""
    for by_group, name, color in zip(values.swapaxes(0, 1), drawn.names, drawn.colors, strict=True):
        _add_lines(ax, list(np.stack(np.broadcast_arrays(x, by_group), axis=-1)), name, color, 0.9)
    ax.autoscale_view()
    add_side_legend(ax, drawn.names, drawn.colors)
