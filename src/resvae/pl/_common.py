"""What the plots share: axes, colours, text and showing."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from resvae._data.modalities import Data, get_modalities
from resvae._genomics.modalities import get_level_name
from resvae._storage.result import Result

_MAX_NAME_LENGTH = 28  # characters: a peak's coordinates just fit
_SHADES_PER_HUE = {"tab20": 2, "tab20b": 4, "tab20c": 4}
_MAX_LEGEND_ROWS = 16  # of a legend: they fit a figure of 4 inches
CHARACTER_WIDTH = 0.078  # inches, on average, in matplotlib's small font


def create_axes(ax: Axes | None, width: float, height: float) -> Axes:
    """Return `ax`, or the axes of a new figure of this size in inches."""
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.grid(False)
    return ax


def finish_plot[Drawn](drawn: Drawn, show: bool | None) -> Drawn:
    """Show the figure if asked to, or if scanpy would."""
    if show is None:
        # scanpy is slow to import, and until someone does, its setting is the default.
        show = "scanpy" not in sys.modules or sys.modules["scanpy"].settings.autoshow
    if show:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*non-interactive")
            plt.show()
    return drawn


def format_display_names(names: Iterable[Any], max_length: int = _MAX_NAME_LENGTH) -> list[str]:
    """Shorten names in the middle, and keep matplotlib from reading dollar signs as formulas."""
    half = (max_length - 1) // 2
    cut = (name if len(name) <= max_length else f"{name[:half]}…{name[-half:]}" for name in map(str, names))
    return [name.replace("$", r"\$") for name in cut]


def append_gene_names(features: pd.Index, genes: pd.DataFrame | None) -> list[str]:
    """Name features, and follow a peak with its nearest gene. `genes` has that by feature."""
    nearest = (
        [""] * len(features) if genes is None else format_display_names(genes["gene"].reindex(features, fill_value=""))
    )
    return [
        f"{name} ({gene})" if gene else name for name, gene in zip(format_display_names(features), nearest, strict=True)
    ]


def get_palette(n_colors: int) -> list[Any]:
    """Return matplotlib's colour cycle, as scanpy does, or its qualitative maps where that is too short."""
    colors = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if len(colors) < n_colors:
        # These maps list the shades of a hue together. Taking them in strides keeps neighbours apart.
        maps = [(mpl.colormaps[name](range(20)), n_shades) for name, n_shades in _SHADES_PER_HUE.items()]
        colors = [mpl.colors.to_hex(color) for rgba, n in maps for shade in range(n) for color in rgba[shade::n]]
    return [colors[number % len(colors)] for number in range(n_colors)]


def get_label_colors(data: Data, modality: str | None, column: str, labels: Iterable[str], fallback: Any) -> np.ndarray:
    """Return an RGBA row for each label: from `uns[f"{column}_colors"]` where scanpy has set that, or the fallback."""
    by_label: dict[str, Any] = {}
    for holder in (data, *get_modalities(data, modality).values()):
        stored_colors, dtype = holder.uns.get(f"{column}_colors"), getattr(holder.obs.get(column), "dtype", None)
        if stored_colors is not None and isinstance(dtype, pd.CategoricalDtype):
            by_label |= dict(zip(dtype.categories.astype(str), stored_colors, strict=False))
    return np.array([mpl.colors.to_rgba(by_label.get(*pair)) for pair in zip(labels, fallback, strict=False)])


def get_contrast_group_colors(
    data: Data, modality: str | None, result: Result, contrast_groups: pd.DataFrame
) -> np.ndarray:
    """Return an RGBA row for each `factor` and `group`. A label keeps its colour in every result of one fit."""
    requested = list(zip(contrast_groups["factor"], contrast_groups["group"], strict=True))
    compared = [(factor, label) for factor in result.settings.columns for label in result.labels[factor].names]
    indices = {group: index for index, group in enumerate(dict.fromkeys([*compared, *requested]))}
    colors = mpl.colors.to_rgba_array(get_palette(len(indices)))[[indices[group] for group in requested]]
    for factor, column in result.settings.columns.items():
        if (inside := (contrast_groups["factor"] == factor).to_numpy()).any():
            colors[inside] = get_label_colors(data, modality, column, contrast_groups["group"][inside], colors[inside])
    return colors


def get_group_colors(data: Data, modality: str | None, result: Result) -> np.ndarray:
    """Return an RGBA row for each group of a result."""
    return get_contrast_group_colors(data, modality, result, result.groups)


def set_level_title(ax: Axes, result: Result) -> None:
    """Say in the title which level of `within` is drawn, if the run had any."""
    if result.levels:
        level, column = get_level_name(result), result.settings.within
        title = f"shared by the levels of {column}" if level is None else f"within {level}"
        ax.set_title(format_display_names([title], 2 * _MAX_NAME_LENGTH)[0], loc="left", fontsize="medium")


def get_legend_width(names: list[str]) -> float:
    """Return the inches that :func:`add_side_legend` needs."""
    return -(-len(names) // _MAX_LEGEND_ROWS) * (
        0.5 + CHARACTER_WIDTH * max(map(len, format_display_names(names)), default=0)
    )


def add_side_legend(
    ax: Axes,
    names: Iterable[str],
    colors: Iterable[Any],
    title: str | None = None,
    *,
    markers: Iterable[str] | None = None,
) -> None:
    """Put a legend to the right, as scanpy does."""
    pairs = zip(colors, markers or repeat("o"), strict=False)
    handles = [Line2D([], [], color=color, marker=marker, linestyle="") for color, marker in pairs]
    ax.legend(
        handles,
        format_display_names(names),
        title=title,
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        ncols=1 + (len(handles) - 1) // _MAX_LEGEND_ROWS,
        fontsize="small",
        handletextpad=0.2,
        columnspacing=0.6,
    )
