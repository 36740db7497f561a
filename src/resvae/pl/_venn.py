"""The Venn diagram."""

from __future__ import annotations

from typing import Any

from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import format_names, import_extra
from resvae._storage.result import Direction

from ._common import add_side_legend, create_axes
from ._sets import read_named_sets


@document_parameters
def venn(
    data: Data,
    groups: Any = None,
    *,
    overlap: str | None = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    direction: Direction = "up",
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw two or three sets as a Venn diagram. It needs the `plot` extra.

    Parameters
    ----------
    {data}
    groups
        Two or three labels; with `overlap`, usually one.
    {overlap, factor, within, modality, direction, key, ax, show}
    """
    library = import_extra("matplotlib_venn", "plot")
    drawn, sets, colors = read_named_sets(data, groups, overlap, factor, within, modality, direction, key)
    if len(sets) not in (2, 3):
        raise ValueError(
            f"A Venn diagram shows 2 or 3 sets, not {format_names(sets)}. Choose groups=, or use rv.pl.upset."
        )
    layout = import_extra(f"matplotlib_venn.layout.venn{len(sets)}", "plot").DefaultLayoutAlgorithm
    # Three circles cannot have every area right, and a circle without an area cannot be drawn.
    to_scale = len(sets) == 2 and all(sets.values())
    algorithm = layout() if to_scale else layout(fixed_subset_sizes=(1,) * (2 ** len(sets) - 1))
    ax = create_axes(ax, 5.5, 3)
    draw = getattr(library, f"venn{len(sets)}")
    draw(list(sets.values()), set_labels=None, set_colors=colors, alpha=0.6, ax=ax, layout_algorithm=algorithm)
    add_side_legend(ax, sets, colors)
    return drawn.finish_plot(ax, show)
