"""Features along the x axis, in a named block for each label."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.transforms import ScaledTranslation

from ._common import CHARACTER_WIDTH, format_display_names
from ._notes import annotate_missing_groups

COLUMN_WIDTH = 0.19  # inches: a line of matplotlib's small font, and its spacing
_BAR_OFFSET = 0.04  # inches above the axes
_NAME_GAP = 1.5  # characters between two names
_MIN_WIDTH = 1.5  # inches: a few features still leave room for a title
_LINE_HEIGHT = 0.125  # inches
_MIN_ANGLE = 30  # degrees: a flatter name is hard to assign to its block
_MAX_VERTICAL_LENGTH = 14  # characters


def _compute_min_angle(spacing: float) -> float:
    """Return the angle, in degrees, at which names that start `spacing` inches apart are one line apart."""
    return float(np.degrees(np.arcsin(min(_LINE_HEIGHT / spacing, 1))))


@dataclass(frozen=True)
class Blocks:
    """The features that a plot shows."""

    positions: np.ndarray
    """Indices into the result's features."""
    feature_names: list[str]
    sizes: dict[str, int]
    """The number of features in each block, which may be 0. Features that the user listed have no blocks."""
    colors: np.ndarray
    """An RGBA row for each block."""

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def spans(self) -> dict[str, range]:
        """The columns of each block that has any."""
        stops = np.cumsum(list(self.sizes.values()), dtype=int)
        return {name: range(stop - n, stop) for (name, n), stop in zip(self.sizes.items(), stops, strict=True) if n}

    @property
    def _block_angle(self) -> float:
        """The smallest angle, in degrees, at which the blocks' names do not touch."""
        widths = CHARACTER_WIDTH * np.array([len(name) + _NAME_GAP for name in format_display_names(self.spans)])
        spacings = COLUMN_WIDTH * np.array([len(span) for span in self.spans.values()])
        distances = (spacings[1:] + spacings[:-1]) / 2
        if (distances >= (widths[1:] + widths[:-1]) / 2).all():
            return 0
        return max(_compute_min_angle(distances.min()), _MIN_ANGLE)

    @property
    def _feature_angle(self) -> float:
        """Long names, such as those of peaks, are slanted to save height."""
        return 90 if max(map(len, self.feature_names)) <= _MAX_VERTICAL_LENGTH else _compute_min_angle(COLUMN_WIDTH)

    @property
    def text_height(self) -> float:
        """The inches that the names above and below the axes take."""
        below = max(map(len, self.feature_names)) * np.sin(np.radians(self._feature_angle))
        above = max(map(len, format_display_names(self.spans)), default=0) * np.sin(np.radians(self._block_angle))
        return float(CHARACTER_WIDTH * (below + max(above, 2)))

    def figure_size(self, side_width: float, height: float) -> tuple[float, float]:
        """Return the inches for axes of this height, with the names above and below and `side_width` beside them."""
        overhang = CHARACTER_WIDTH * len(self.feature_names[0]) * np.cos(np.radians(self._feature_angle))
        width = max(COLUMN_WIDTH * len(self), _MIN_WIDTH) + side_width + max(overhang - side_width / 3, 0)
        return width, height + self.text_height + 0.7

    def label(self, ax: Axes, *, note: bool = True) -> None:
        """Name the features below the axes and the blocks above, and say which labels have none."""
        style: dict[str, Any] = {"fontsize": "small", "rotation_mode": "anchor"}
        ax.set_xticks(
            range(len(self)), self.feature_names, rotation=self._feature_angle, ha="right", va="center", **style
        )
        ax.set_xlim(-0.5, len(self) - 0.5)
        if spans := self.spans:
            starts, stops = np.array([[span.start, span.stop] for span in spans.values()]).T - 0.5
            top = ax.secondary_xaxis("top")
            angle = self._block_angle
            top.set_xticks(
                (starts + stops) / 2,
                format_display_names(spans),
                rotation=angle,
                ha="left" if angle else "center",
                **style,
            )
            top.tick_params(length=0, pad=7)
            top.spines["top"].set_visible(False)
            colors, transform = self.colors[np.flatnonzero(list(self.sizes.values()))], ax.get_xaxis_transform()
            bar_transform = transform + ScaledTranslation(0, _BAR_OFFSET, ax.figure.dpi_scale_trans)
            bars = [[(start + 0.1, 1), (stop - 0.1, 1)] for start, stop in zip(starts, stops, strict=True)]
            dividers = [[(start, 0), (start, 1)] for start in starts[1:]]
            for lines in (
                LineCollection(bars, colors=colors, linewidths=3.5, transform=bar_transform, clip_on=False),
                LineCollection(dividers, colors="0.8", linewidths=0.6, transform=transform, zorder=0.9),
            ):
                ax.add_collection(lines, autolim=False)
        if note:
            annotate_missing_groups(ax, [name for name, n in self.sizes.items() if not n], len(self.sizes))
