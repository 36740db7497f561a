"""The members' weights as Fourier series."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.result import Direction

from ._common import (
    create_axes,
    get_legend_width,
)
from ._parallel_coords import draw_member_lines
from ._top_features import Features, GroupSelection

_POINT_COUNT = 301  # enough for a smooth curve


@document_parameters
def andrews_curves(
    data: Data,
    groups: Any = None,
    *,
    n_features: int | None = 2,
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
    """Draw an Andrews curve for each member and label. Labels with like weights have curves that coincide.

    The weights of the labels' best features are the coefficients of a Fourier series. Those that differ most between
    labels take the lowest frequencies.

    Parameters
    ----------
    {data, groups, n_features, features, selected, direction, factor, within, modality, key, ax, show}
    """
    drawn = GroupSelection.from_result(data, groups, factor, modality, key, within)
    if not (blocks := drawn.blocks(n_features, features, direction, selected=selected)):
        return drawn.draw_empty_plot(ax, show)
    weights = drawn.get_member_weights(pd.unique(blocks.positions))
    if features is None:
        weights = weights[..., np.argsort(-np.median(weights, axis=0).var(axis=0), kind="stable")]
    term, t = np.arange(weights.shape[-1])[:, None], np.linspace(-np.pi, np.pi, _POINT_COUNT)
    waves = np.where(term % 2, np.sin((term + 1) // 2 * t), np.cos(term // 2 * t))
    waves[0] = 2**-0.5
    ax = create_axes(ax, 7 + get_legend_width(drawn.names), 4)
    draw_member_lines(ax, drawn, t, weights @ waves)
    ax.set_xticks([-np.pi, 0, np.pi], [r"$-\pi$", "0", r"$\pi$"])
    ax.set(xlim=(-np.pi, np.pi), xlabel="t", ylabel="f(t)")
    drawn.note_empty_sets(ax, direction)
    return drawn.finish_plot(ax, show)
