"""The keys to the colours and sizes of dots, beside the top right corner whatever the size of the axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation, Transform

KEYS_WIDTH, KEYS_HEIGHT = 1.6, 1.5  # inches
MISSING_COLOR = "0.88"
_MARGIN = 0.2


def _build_corner_transform(ax: Axes) -> Transform:
    """Return the transform of inches from the top right corner of `ax`."""
    return ax.figure.dpi_scale_trans + ScaledTranslation(1, 1, ax.transAxes)  # type: ignore[arg-type]


def add_color_key(ax: Axes, colored: ScalarMappable, title: str, **style: Any) -> Colorbar:
    """Add a small colour bar."""
    cax = ax.inset_axes((_MARGIN, -0.22, 1.1, 0.1), transform=_build_corner_transform(ax))
    bar = ax.figure.colorbar(colored, cax=cax, orientation="horizontal", **style)
    cax.set_title(title, fontsize="small", loc="left", pad=4)
    cax.tick_params(labelsize="small", length=2)
    return bar


def add_size_key(
    ax: Axes, title: str, areas: Mapping[str, float], ring: str | None = None, missing: str | None = None
) -> None:
    """Add, under the colour bar, dots of these areas in square points, and the meanings of a ring and of a pale dot."""
    handles = [Line2D([], [], marker="o", linestyle="", color="0.6", ms=area**0.5, mew=0) for area in areas.values()]
    if ring is not None:
        handles.append(Line2D([], [], marker="o", linestyle="", color="black", fillstyle="none", ms=9, mew=0.8))
    if missing is not None:
        handles.append(Line2D([], [], marker="o", linestyle="", color=MISSING_COLOR, ms=6, mew=0))
    ax.legend(
        handles,
        [*areas, *filter(None, [ring, missing])],
        title=title,
        loc="upper left",
        bbox_to_anchor=(_MARGIN, -0.52),
        bbox_transform=_build_corner_transform(ax),
        alignment="left",
        frameon=False,
        borderpad=0,
        borderaxespad=0,
        fontsize="small",
        title_fontsize="small",
        handletextpad=0.3,
        labelspacing=0.35,
    )
