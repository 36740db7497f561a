"""The chord diagram."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import import_extra
from resvae._stats.overlap import count_shared_items
from resvae._storage.result import Direction

from ._common import CHARACTER_WIDTH, create_axes, finish_plot, format_display_names, set_level_title
from ._sets import read_named_sets

_DIAMETER = 3.5  # inches
_MAX_RIBBONS = 150  # more would cover each other
_MIN_ARC = 0.008  # of the circle, so that names do not collide


@document_parameters
def chord(
    data: Data,
    groups: Any = None,
    *,
    overlap: str | None = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    direction: Direction = "up",
    key: str = "resvae",
    min_shared: int = 1,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Join sets with ribbons as wide as the number of features that they share. It needs the `plot` extra.

    The part of an arc without ribbons stands for the set's exclusive features. The widest 150 ribbons are drawn.

    Parameters
    ----------
    {data, groups, overlap, factor, within, modality, direction, key}
    min_shared
        Leave out thinner ribbons.
    ax
        Draw here and not in a new figure. Axes that are not polar get polar ones inside them, which are returned.
    {show}
    """
    # Importing pycirclize changes how every later figure is saved.
    with mpl.rc_context():
        library = import_extra("pycirclize", "plot")
    drawn, sets, colors = read_named_sets(data, groups, overlap, factor, within, modality, direction, key)
    features, n_sets = list(sets.values()), len(sets)
    if not any(features):
        return drawn.draw_empty_plot(ax, show)
    shared = count_shared_items(features, features)
    pairs = [pair for pair in combinations(range(n_sets), 2) if shared[pair] >= max(min_shared, 1)]
    pairs = sorted(pairs, key=lambda pair: -shared[pair])[:_MAX_RIBBONS]
    # Ribbons leave an arc in the order of their other ends, so that they do not cross there.
    spans, filled = {}, np.zeros(n_sets)
    for row, other in sorted([*pairs, *(pair[::-1] for pair in pairs)], key=lambda pair: (pair[0] - pair[1]) % n_sets):
        spans[row, other] = filled[row], filled[row] + shared[row, other]
        filled[row] += shared[row, other]
    sizes = filled + [len(features[row].difference(*features[:row], *features[row + 1 :])) for row in range(n_sets)]
    sizes = np.maximum(sizes, _MIN_ARC * sizes.sum())

    circos = library.Circos({str(row): size for row, size in enumerate(sizes.tolist())}, space=min(3, 90 / n_sets))
    names = [
        name + " (none)" * (not members) for name, members in zip(format_display_names(sets), features, strict=True)
    ]
    for sector, name, color in zip(circos.sectors, names, colors, strict=True):
        sector.add_track((94, 100)).axis(fc=color, ec="none")
        sector.text(name, r=103, orientation="vertical", size="small")
    for a, b in pairs:
        circos.link((str(a), *spans[a, b]), (str(b), *spans[b, a][::-1]), color=colors[a], alpha=0.5, r1=93, r2=93)
    if ax is None or ax.name != "polar":
        margin = CHARACTER_WIDTH * max(map(len, names)) + 0.2
        frame = create_axes(ax, _DIAMETER + 2 * margin, _DIAMETER + 2 * margin)
        frame.set_axis_off()
        set_level_title(frame, drawn.result)
        edge = margin / (_DIAMETER + 2 * margin)
        ax = frame.inset_axes((edge, edge, 1 - 2 * edge, 1 - 2 * edge), projection="polar")
    circos.plotfig(ax=ax)
    return finish_plot(ax, show)
