"""Fold change against significance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data, as_list
from resvae._docs import document_parameters
from resvae._genomics.modalities import get_peak_genes
from resvae._inference.selection import is_count
from resvae._messages import format_names

from ._common import CHARACTER_WIDTH, append_gene_names, create_axes, format_display_names
from ._top_features import GroupSelection

_UP_COLOR, _DOWN_COLOR, _REJECTED_COLOR = "#b2182b", "#2166ac", "0.72"
_PLOT_WIDTH, _HEIGHT, _LINE_HEIGHT = 4.2, 4.4, 0.17  # inches
_NAME_OFFSET = 0.02  # between the points' range and the names, as a fraction of the axes


@document_parameters
def volcano(
    data: Data,
    group: Any = None,
    *,
    n_features: int = 10,
    features: Sequence[str] | None = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each feature's `log2fc` against its adjusted p-value, with the selected features in colour.

    A grey point above the dashed line is significant but fails another criterion, which the column `rejection_reason`
    of :func:`resvae.get.features` names.

    Parameters
    ----------
    {data}
    group
        The label to draw, such as `"stim"`. `None` takes the only one.
    n_features
        How many of the best ranked selected features to name in each direction. It may be 0.
    features
        Name these instead, whether they are selected or not.
    {factor, within, modality, key, ax, show}
    """
    if n_features != 0 and not is_count(n_features):
        raise ValueError(f"n_features must be a whole number of at least 0, not {n_features!r}.")
    groups = GroupSelection.from_result(data, group, factor, modality, key, within)
    if len(groups.rows) != 1:
        raise ValueError(f"volcano draws one label. Pass one of {format_names(groups.names)} as group.")
    result, row = groups.result, groups.rows[0]
    x, y = result.evidence.log2fc[row], 0 - result.evidence.log10_pval_adj[row]
    is_drawn = result.detected & np.isfinite(x) & np.isfinite(y)
    if not is_drawn.any():
        raise ValueError(f"The result under key={key!r} has no fold changes and p-values to draw.")
    if features is None:
        named = np.concatenate([result.get_ranking(row, end, selected=True)[:n_features] for end in ("up", "down")])
    else:
        identifiers = dict(zip(result.display_names, result.features, strict=True))
        named = np.unique(groups.get_feature_indices([identifiers.get(name, name) for name in as_list(features)]))
    peak_genes = get_peak_genes(data, key, groups.modality, result)
    names = np.array(append_gene_names(result.display_names[named], peak_genes), dtype=object)

    margin = CHARACTER_WIDTH * max(map(len, names), default=0) + 0.15
    ax = create_axes(ax, _PLOT_WIDTH + 2 * margin, _HEIGHT)
    is_up, is_down = result.selection.selected[:, row]
    for mask, color, label in [
        (is_drawn & ~is_up & ~is_down, _REJECTED_COLOR, "not selected"),
        (is_down, _DOWN_COLOR, f"{is_down.sum():,} down"),
        (is_up, _UP_COLOR, f"{is_up.sum():,} up"),
    ]:
        ax.scatter(x[mask], y[mask], s=9, color=color, linewidths=0, label=label, rasterized=True)
    ax.plot(x[named], y[named], "o", markersize=4, markerfacecolor="none", markeredgecolor="k", markeredgewidth=0.6)
    threshold, margin_fraction = -np.log10(result.rule.fdr or 1), min(margin / (ax.bbox.width / ax.figure.dpi), 0.3)
    if threshold:
        ax.axhline(threshold, margin_fraction, 1 - margin_fraction, color="0.4", linestyle="--", linewidth=0.7)

    limit = max(float(np.abs(x[is_drawn]).max()), 1) * 1.03 / (1 - 2 * margin_fraction)
    top = 1.05 * max(float(y[is_drawn].max()), 2 * threshold, 1)
    reference = result.settings.reference.get(result.groups["factor"][row], "the other labels")
    ax.set(xlim=(-limit, limit), ylim=(-0.02 * top, top), ylabel="-log10 adjusted p-value")
    ax.set_xlabel("log2 fold change, {} against {}".format(*format_display_names([groups.names[0], reference])))
    if result.settings.trend_key == result.groups["factor"][row]:
        ax.set_xlabel(f"log2 fold change per unit of {format_display_names(groups.names)[0]}")
    for is_right in (False, True):
        side = (x[named] >= 0) == is_right
        column = 1 - margin_fraction + _NAME_OFFSET if is_right else margin_fraction - _NAME_OFFSET
        _annotate_in_column(ax, names[side], x[named][side], y[named][side], column)
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "handletextpad": 0, "columnspacing": 0.8}
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4, ncols=3, markerscale=2, **style)
    return groups.finish_plot(ax, show)


def _annotate_in_column(ax: Axes, names: np.ndarray, x: np.ndarray, y: np.ndarray, column: float) -> None:
    """Write `names` at the axes fraction `column`, each near the height of its point and without overlap."""
    order = np.argsort(y)
    spacing = min(_LINE_HEIGHT / (ax.bbox.height / ax.figure.dpi), 0.94 / max(len(names), 1))
    offsets = spacing * np.arange(len(names))
    lowest = np.maximum.accumulate(np.maximum(y[order] / ax.get_ylim()[1], 0.03) - offsets)
    heights = np.minimum(lowest, 0.97 - spacing * (len(names) - 1)) + offsets
    line = {"arrowstyle": "-", "color": "0.55", "linewidth": 0.4, "relpos": (float(column < 0.5), 0.5)}
    line |= {"shrinkA": 0, "shrinkB": 0, "patchA": None}  # clipping the lines would be most of the time to draw
    for index, height in zip(order, heights, strict=True):
        ax.annotate(
            names[index],
            (x[index], y[index]),
            (column, height),
            textcoords="axes fraction",
            ha="right" if column < 0.5 else "left",
            va="center",
            fontsize="small",
            arrowprops=line,
        )
