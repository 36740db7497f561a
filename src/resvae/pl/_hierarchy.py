"""The tree of labels beside each node's markers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._genomics.modalities import get_peak_genes
from resvae._inference.label_moments import summarize_labels
from resvae._inference.label_tree import get_verdicts
from resvae._inference.selection import is_count
from resvae._stats.tree import Verdict
from resvae._storage.result import Result
from resvae._storage.results import read_results
from resvae._storage.tables import read_table

from ._common import (
    CHARACTER_WIDTH,
    append_gene_names,
    create_axes,
    finish_plot,
    format_display_names,
    get_contrast_group_colors,
)

_TARGET_COLUMN_COUNT, _MAX_MARKERS_PER_NODE = 50, 5  # about 50 markers fit across a page
_COLUMN_INCHES, _ROW_INCHES = 0.155, 0.2
_BRANCH_INCHES, _MAX_TREE_INCHES = 0.22, 2.2
_MAX_DOT_AREA = 90  # square points; such a dot just fits a column
_EXTRA_CANDIDATE_COUNT = 15  # further down a ranking, the difference from the siblings is too small to see
_INCONCLUSIVE_STYLE = {"color": "#c2700a", "linewidth": 1.2, "linestyle": (0, (2.5, 1.2))}
_BRANCH_STYLES: dict[str, dict[str, Any]] = {
    Verdict.SUPPORTED: {"color": "0.15", "linewidth": 1.1, "solid_capstyle": "projecting", "zorder": 3},
    Verdict.MERGED: {"color": "0.5", "linewidth": 1, "linestyle": (0, (1, 1.2))},
    Verdict.TOO_FEW_CELLS: _INCONCLUSIVE_STYLE,
    Verdict.TOO_FEW_SAMPLES: _INCONCLUSIVE_STYLE | {"color": "#7b4fb0"},
}


@dataclass(frozen=True)
class _Marker:
    """One column of the dot plot. Arrays have a value for each leaf."""

    node: str
    name: str
    means: np.ndarray
    detection: np.ndarray


@document_parameters
def hierarchy(
    data: Data,
    *,
    n_features: int | None = None,
    cmap: str = "Reds",
    modality: str | None = None,
    key: str = "resvae_hierarchy",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw the tree of labels beside a dot plot of each node's markers.

    A box frames a node's labels and the markers that tell them from the node's siblings. Only supported splits get
    markers. Merged labels are joined by dotted lines, and those with too few cells or samples to tell by dashed ones.
    A dot's size is the fraction of cells with the feature, and its colour is the label's mean relative to the highest.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.hierarchy` has run.
    n_features
        Markers per node and modality. `None` shows about 50 in all, and at least one per node. No feature is shown
        twice. Among a node's best markers, those that are highest in one of its own labels come first.
    {cmap}
    modality
        For a MuData: the modality whose markers to show. `None` shows those of all modalities of a joint tree.
    key
        The `key_added` of :func:`resvae.tl.hierarchy`.
    {ax, show}
    """
    if n_features is not None and not is_count(n_features):
        raise ValueError(f"n_features must be a whole number of at least 1, not {n_features!r}.")
    results, table = read_results(data, key, modality), read_table(data, key, "hierarchy", modality)
    nodes, factor = _lay_out_nodes(table), table.attrs["factor"]
    leaves = nodes.index[nodes["leaf"]]
    block_count = max(int(table["supported"].sum()), 1) * len(results)
    n_features = n_features or int(np.clip(_TARGET_COLUMN_COUNT // block_count, 1, _MAX_MARKERS_PER_NODE))
    markers = [
        marker
        for name, result in results.items()
        for marker in _choose_markers(result, get_peak_genes(data, key, name, result), factor, nodes, n_features)
    ]
    markers.sort(key=lambda marker: nodes.index.get_loc(marker.node))

    label_names, right = format_display_names(leaves), max(len(markers), 8) - 0.3
    width = _COLUMN_INCHES * right - nodes["x"].min() + CHARACTER_WIDTH * max(map(len, label_names)) + 0.7
    name_length = max((len(marker.name) for marker in markers), default=0)
    ax = create_axes(ax, max(width, 6), max(_ROW_INCHES * len(leaves), 0.7) + CHARACTER_WIDTH * name_length + 0.8)
    ax.set(xlim=(-0.6, right), ylim=(len(leaves) - 0.4, -0.7))
    ax.set_xticks(range(len(markers)), [marker.name for marker in markers], rotation=90, fontsize="small")
    ax.set_yticks(range(len(leaves)), label_names, fontsize="small", ha="left")
    label_inches = max(label.get_window_extent().width for label in ax.get_yticklabels()) / ax.figure.dpi + 0.08
    ax.tick_params(length=0)
    ax.tick_params("y", pad=72 * label_inches)
    ax.spines[:].set_visible(False)

    name, result = next(iter(results.items()))
    colors = get_contrast_group_colors(data, name, result, pd.DataFrame({"factor": factor, "group": leaves}))
    _draw_tree(ax, nodes.assign(x=nodes["x"] - label_inches - 0.1), colors, is_named=not table.attrs["learnt"])
    _draw_legend(ax, *_draw_dots(ax, markers, nodes, cmap), set(nodes["verdict"]))
    return finish_plot(ax, show)


def _lay_out_nodes(table: pd.DataFrame) -> pd.DataFrame:
    """Add each node's `first_row`, its `y` in rows and its `x` in inches from the leaves. The root is the last row."""
    first_rows = table["leaf"].cumsum() - table["leaf"]
    nodes = table.assign(verdict=get_verdicts(table), first_row=first_rows).set_index("node")
    y, heights = nodes["first_row"].astype(float).to_dict(), dict.fromkeys(nodes.index, 0)
    for parent, children in reversed(list(table.groupby("parent", sort=False)["node"])):
        y[parent] = (y[children.iloc[0]] + y[children.iloc[-1]]) / 2
        heights[parent] = 1 + max(heights[child] for child in children)
    step = min(_BRANCH_INCHES, _MAX_TREE_INCHES / max(heights.values()))
    if not table.attrs["learnt"]:
        step = _BRANCH_INCHES + CHARACTER_WIDTH * max(
            map(len, format_display_names(nodes.index[~nodes["leaf"]])), default=0
        )
    x = {node: -step * max(height - 1, 0) - _BRANCH_INCHES * (height > 0) for node, height in heights.items()}
    root = {"leaf": False, "supported": False, "verdict": Verdict.SUPPORTED.value, "first_row": 0, "n_labels": 0}
    return pd.concat([nodes, pd.DataFrame(root, [table["parent"][0]])]).assign(x=pd.Series(x), y=pd.Series(y))


def _choose_markers(
    result: Result, peak_genes: pd.DataFrame | None, factor: str, nodes: pd.DataFrame, n_features: int
) -> list[_Marker]:
    """Return each supported node's best features, preferring those that are highest in one of its own labels."""
    means, detection = summarize_labels(result.fit, factor, nodes.index[nodes["leaf"]].tolist())
    columns = np.cumsum(result.detected) - 1
    highest_row = means.argmax(axis=0)[columns]
    rows = {group: row for row, group in enumerate(result.groups["group"])}
    markers, is_unused = [], np.ones(len(result.features), bool)
    for node in nodes[nodes["supported"] & nodes.index.isin(list(rows))].itertuples():
        ranking = result.get_ranking(rows[node.Index], selected=True)
        candidates = ranking[is_unused[ranking]][: n_features + _EXTRA_CANDIDATE_COUNT]
        offsets = highest_row[candidates] - node.first_row
        features = candidates[np.argsort((offsets < 0) | (offsets >= node.n_labels), kind="stable")][:n_features]
        is_unused[features] = False
        names = append_gene_names(result.display_names[features], peak_genes)
        markers += [
            _Marker(str(node.Index), name, means[:, column], detection[:, column])
            for name, column in zip(names, columns[features], strict=True)
        ]
    return markers


def _draw_tree(ax: Axes, nodes: pd.DataFrame, leaf_colors: np.ndarray, *, is_named: bool) -> None:
    """Draw the tree to the left of the axes, where `x` is in inches from their edge."""
    inches = ax.figure.dpi_scale_trans + ScaledTranslation(0, 0, ax.transAxes)  # type: ignore[arg-type]
    outside: dict[str, Any] = {"transform": blended_transform_factory(inches, ax.transData), "clip_on": False}
    for node in nodes.iloc[:-1].itertuples():
        x, y = nodes.loc[node.parent, ["x", "y"]]
        ax.add_line(Line2D([x, x, node.x], [y, node.y, node.y], **outside, **_BRANCH_STYLES[str(node.verdict)]))
        if is_named and not node.leaf:
            ax.text(
                x + 0.06, node.y - 0.08, format_display_names([node.Index])[0], fontsize="small", va="bottom", **outside
            )
    leaves = nodes[nodes["leaf"]]
    ax.scatter(leaves["x"], leaves["y"], s=30, c=leaf_colors, marker="s", linewidths=0, zorder=4, **outside)


def _draw_dots(ax: Axes, markers: list[_Marker], nodes: pd.DataFrame, cmap: str) -> tuple[PathCollection, float]:
    """Draw a box for each node and a dot for each leaf and marker. Also return the largest dot's fraction of cells."""
    leaf_count, (left, right) = int(nodes["leaf"].sum()), ax.get_xlim()
    ax.hlines(range(leaf_count), left, right, color="0.93", linewidth=0.6, zorder=0)
    start = -0.5
    for node, size in pd.Series([marker.node for marker in markers]).value_counts(sort=False).items():
        corner, height = (start, nodes["first_row"][node] - 0.5), nodes["n_labels"][node]
        ax.add_patch(Rectangle(corner, size, height, facecolor="0.96", edgecolor="0.35", linewidth=0.6, zorder=1))
        start += size
    if not markers:
        ax.text(right / 2, (leaf_count - 1) / 2, "No supported split\nhas markers", ha="center", va="center")
    means = np.reshape([marker.means for marker in markers], (-1, leaf_count)).T
    detection = np.reshape([marker.detection for marker in markers], (-1, leaf_count)).T
    y, x = np.indices(means.shape).reshape(2, -1)
    relative = (means / np.maximum(means.max(axis=0), 1e-30)).ravel()
    max_fraction = np.ceil(detection.max(initial=0.01) * 10 - 1e-6) / 10
    areas = _MAX_DOT_AREA * detection.ravel() / max_fraction
    dots = ax.scatter(x, y, areas, relative, cmap=cmap, vmin=0, vmax=1, edgecolors="0.5", linewidths=0.25, zorder=2)
    return dots, max_fraction


def _draw_legend(ax: Axes, dots: PathCollection, max_fraction: float, verdicts: set[str]) -> None:
    """Explain the dots' sizes and colours, and the verdicts that occur, in two rows above the plot."""

    def create_dot(size: float, color: Any) -> Line2D:
        return Line2D(
            [], [], marker="o", linestyle="", ms=(_MAX_DOT_AREA * size) ** 0.5, mfc=color, mec="0.5", mew=0.25
        )

    blank = Line2D([], [], linestyle="")
    entries = [(blank, "cells with the feature"), (blank, "relative mean")] * bool(len(dots.get_sizes()))
    for fraction in (0.2, 0.6, 1.0) if entries else ():
        entries.append((create_dot(fraction, "0.6"), f"{fraction * max_fraction:.0%}"))
        entries.append((create_dot(1, dots.cmap(fraction)), f"{fraction:.0%}"))
    lines = [
        (Line2D([], [], **style), str(verdict))
        for verdict, style in _BRANCH_STYLES.items()
        if verdict in verdicts - {Verdict.SUPPORTED}
    ]
    entries = lines + [(blank, "")] * (len(lines) % 2) + entries
    if not entries:
        return
    # The legend starts at the root of the tree, which leaves it the whole width of the figure.
    root_inches = min(float(np.asarray(line.get_xdata()).min()) for line in ax.lines)
    ax.legend(
        *zip(*entries, strict=True),
        ncols=len(entries) // 2,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        bbox_transform=ax.transAxes + ScaledTranslation(root_inches, 0, ax.figure.dpi_scale_trans),
        borderaxespad=0,
        columnspacing=0.7,
        frameon=False,
        fontsize="small",
        handlelength=1.4,
        handletextpad=0.3,
    )
