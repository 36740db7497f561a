"""One label across members."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from resvae._data.modalities import Data, Names, as_list
from resvae._docs import document_parameters
from resvae._messages import check_choice
from resvae._storage.result import Direction, Result

from ._common import (
    CHARACTER_WIDTH,
    create_axes,
    format_display_names,
)
from ._heatmap import draw_weights
from ._keys import KEYS_WIDTH
from ._top_features import Features, GroupSelection

_SPREAD_SETTINGS = ["floor", "alpha", "beta"]  # those that Config.spread varies
_MAX_SETTINGS, _MAX_NAMES = 3, 50  # that fit beside the axes
_ROW_HEIGHT, _MAX_HEIGHT = 0.16, 9  # inches


@document_parameters
def member_heatmap(
    data: Data,
    group: Any,
    *,
    by: Names = None,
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
    """Draw every member's weights for one label. Members that differ in their settings are grouped by those.

    Parameters
    ----------
    {data}
    group
        The label.
    by
        Fields of :class:`resvae.Config`. `None` takes up to three in which the members differ, if there are any.
    {n_features, features, selected, direction, factor, within, modality, key, cmap, ax, show}
    """
    drawn = GroupSelection.from_result(data, group, factor, modality, key, within)
    if len(drawn.rows) != 1:
        raise ValueError(f"member_heatmap draws one group, not group={group!r}.")
    names = _format_member_names(drawn.result, as_list(by))
    if not (blocks := drawn.blocks(n_features, features, direction, selected=selected)):
        return drawn.draw_empty_plot(ax, show)
    starts = np.flatnonzero(names != names.shift())
    stops = np.r_[starts[1:], len(names)]

    height = np.clip(_ROW_HEIGHT * len(names), 1, _MAX_HEIGHT)
    ax = create_axes(ax, *blocks.figure_size(CHARACTER_WIDTH * max(map(len, names)) + KEYS_WIDTH + 0.3, height))
    draw_weights(ax, drawn.get_member_weights(blocks.positions)[names.index, 0], "weight", cmap)
    blocks.label(ax)
    every = -(-len(starts) // _MAX_NAMES)
    ax.set_yticks(((starts + stops - 1) / 2)[::every], names.iloc[starts[::every]].tolist(), fontsize="small")
    if len(starts) < len(names):
        ax.hlines(starts[1:] - 0.5, -0.5, len(blocks) - 0.5, color="black", linewidth=0.8)
    ax.set_ylabel("member")
    if features is not None:
        ax.set_xlabel(format_display_names(drawn.names)[0])
    return drawn.finish_plot(ax, show)


def _format_member_names(result: Result, by: list[str]) -> pd.Series:
    """Name the members by their settings, in the order of those, or else by their index."""
    settings = pd.DataFrame([asdict(config) for config in result.configs])
    for name in by:
        check_choice("setting", name, settings.columns)
    n_values = settings.astype(str).nunique()
    grouping_fields = settings.columns[(n_values > 1) & (n_values < len(settings))].tolist()
    by = by or grouping_fields[:_MAX_SETTINGS] or [name for name in _SPREAD_SETTINGS if n_values[name] > 1]
    if not by:
        return result.members["member"].astype(str)
    settings = settings[by].astype(object).sort_values(by, kind="stable")
    return settings.apply(lambda member: ", ".join(f"{name}={_format_setting(member[name])}" for name in by), axis=1)


def _format_setting(value: Any) -> str:
    return f"{value:.2g}" if isinstance(value, float) else str(value)
