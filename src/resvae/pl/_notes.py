"""Saying which labels have nothing to show."""

from __future__ import annotations

import textwrap
from typing import Any

from matplotlib.axes import Axes

from ._common import CHARACTER_WIDTH, create_axes, format_display_names

_NOTHING_SELECTED = "No feature is selected"
_MAX_NAMES = 12  # as in messages
_MIN_LINE_LENGTH = 30  # characters


def annotate_missing_groups(ax: Axes, names: list[str], n_groups: int, prefix: str = _NOTHING_SELECTED) -> None:
    """Name, under the x axis and its text, those of `n_groups` labels that lack something."""
    if names:
        annotate_below_axes(ax, format_missing_note(names, n_groups, prefix))


def annotate_below_axes(ax: Axes, text: str) -> None:
    """Write under the x axis and its text."""
    width = max(int(ax.bbox.width / ax.figure.dpi / CHARACTER_WIDTH), _MIN_LINE_LENGTH)
    style: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": "small", "color": "0.35"}
    ax.annotate(
        textwrap.fill(text, width), (0.5, 0), (0, -3), ("axes fraction", ax.xaxis.label), "offset points", **style
    )


def draw_empty_axes(ax: Axes | None, names: list[str], prefix: str = _NOTHING_SELECTED) -> Axes:
    """Return empty axes that say why they are empty."""
    ax = create_axes(ax, 4, 1.6)
    ax.set(xticks=[], yticks=[])
    note = textwrap.fill(format_missing_note(names, len(names), prefix), _MIN_LINE_LENGTH)
    ax.text(0.5, 0.5, note, ha="center", va="center", transform=ax.transAxes)
    return ax


def format_missing_note(names: list[str], n_groups: int, prefix: str) -> str:
    """Say which of `n_groups` labels lack something."""
    if len(names) == n_groups > 1:
        return f"{prefix} for any of the {n_groups} labels."
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return f"{prefix} for {', '.join(format_display_names(names[:_MAX_NAMES]))}{more}."
