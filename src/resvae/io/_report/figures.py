"""The page's figures."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox
from PIL import Image

from resvae import pl
from resvae._data.modalities import get_modalities, get_obsm_table
from resvae._storage.result import get_direction_index
from resvae.pl._common import format_display_names
from resvae.pl._expression import has_saturated_detection

from .section import Section
from .tree import read_stored_tree

_EMBEDDINGS = ("umap", "tsne", "draw_graph", "spatial")  # parts of the names in `obsm`, in order of preference
_MAX_DRAWN_CELLS = 30_000  # more only cover each other
_TOTAL_DOT_AREA = 15_000  # square points for all cells together: about a fifth of the figure
_OTHER_CELL_COLOR = "#d9d9d9"
_DPI, _CSS_DPI = 144, 96
_CROP_MARGIN = 4  # pixels
_LEGIBLE_SCALE = 0.85  # matplotlib's small text is then 9 to 10 pixels high
MAX_PLOTTED_LABELS, _MAX_RESPONSES, _MAX_VOLCANOES = 60, 4, 12  # more would be slow to draw
_DOT_CAPTION = "A dot's size is the percentage of cells that have the feature, and its colour is the mean level."
_LEVEL_CAPTION = "Nearly every cell has every feature, so a dot's size and colour both show the mean level."
_RING_CAPTION = "A black ring means selected."


@dataclass(frozen=True)
class ImageCrop:
    """Part of an image as a PNG in base64. Its offsets and its width are percentages of the image's width."""

    png: str
    left: float
    top: float
    width: float


@dataclass(frozen=True)
class RenderedFigure:
    """A PNG in base64, with its size in CSS pixels."""

    title: str
    caption: str
    png: str
    width: int
    height: int
    legible_width: int
    row_names: ImageCrop | None = None
    """They stay in view while a wide figure scrolls."""
    legend: dict[str, str] = field(default_factory=dict)


def render_figure(
    draw: Callable[[], Axes], title: str, caption: str, *, has_row_names: bool = False, **fields: Any
) -> RenderedFigure:
    """Call `draw`, and return its figure as an image."""
    # The page is white, whatever style the user's session has.
    with mpl.style.context("default"), plt.ioff():
        ax = draw()
        figure = cast(Figure, ax.figure)
        plt.close(figure)
        canvas = FigureCanvasAgg(figure)
        figure.set_dpi(_DPI)
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3])
        row_names = _crop_row_names(ax, image) if has_row_names else None
    width, height = (round(inches * _CSS_DPI) for inches in figure.get_size_inches())
    min_width = round(width * _LEGIBLE_SCALE)
    return RenderedFigure(title, caption, _encode_png(image), width, height, min_width, row_names, **fields)


def _crop_row_names(ax: Axes, image: Image.Image) -> ImageCrop:
    names = Bbox.union([label.get_window_extent() for label in ax.get_yticklabels()])
    left, top = max(int(names.x0) - _CROP_MARGIN, 0), int(image.height - ax.bbox.y1)
    crop = image.crop((left, top, int(ax.bbox.x0), int(image.height - ax.bbox.y0)))
    return ImageCrop(_encode_png(crop), *(round(100 * pixels / image.width, 3) for pixels in (left, top, crop.width)))


def _encode_png(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def draw_embedding(section: Section, colors: list[str]) -> RenderedFigure | None:
    """Draw the cells by label, if the object has an embedding. `colors` has one for each of the result's groups."""
    data, modality, result = section.data, section.modality, section.result
    holders = (*get_modalities(data, modality).values(), data)
    names = [name for holder in holders for name in sorted(holder.obsm) if holder.obsm[name].shape[1:] in [(2,), (3,)]]
    name = next((name for kind in _EMBEDDINGS for name in names if kind in name.lower()), None)
    if name is None or section.cell_labels is None:
        return None
    points = get_obsm_table(data, modality, name).to_numpy(dtype=float)[:, :2]
    # A label is drawn with the smallest group that it is part of, which in a tree is its leaf.
    groups = sorted((item for spec in section.specs for item in spec.groups.items()), key=lambda item: -len(item[1]))
    group_by_label = {label: group for group, merged in groups for label in merged}
    color_by_group = dict(zip(result.groups["group"][section.rows], np.take(colors, section.rows), strict=True))
    drawn_groups = set(group_by_label.values())
    legend = {group: color_by_group.get(group, "#808080") for group, _ in groups if group in drawn_groups}

    cells = pd.DataFrame(points, columns=["x", "y"]).assign(
        group=section.cell_labels.astype(object).map(group_by_label).to_numpy()
    )
    cells = cells[np.isfinite(points).all(axis=1) & points.any(axis=1)]  # cells that the embedding lacks are at 0
    if cells["group"].isna().all():
        return None
    cells = cells.sample(min(len(cells), _MAX_DRAWN_CELLS), random_state=0)
    fills = mpl.colors.to_rgba_array([*legend.values(), _OTHER_CELL_COLOR])[
        pd.Index(legend).get_indexer(cells["group"])
    ]
    caption = f"Each dot is a cell, placed as in {name}."
    caption += " Pale grey cells were not compared." * bool(cells["group"].isna().any())
    return render_figure(
        partial(_draw_cells, cells, fills),
        "The cells",
        caption,
        legend=legend if len(legend) <= MAX_PLOTTED_LABELS else {},
    )


def _draw_cells(cells: pd.DataFrame, fills: np.ndarray) -> Axes:
    """Draw the cells. Each name stands above its most central cell, unless a larger label's name overlaps it."""
    ax = Figure(figsize=(4.4, 4)).add_axes((0.08, 0.01, 0.84, 0.96))
    ax.set_axis_off()
    ax.scatter(cells["x"], cells["y"], s=np.clip(_TOTAL_DOT_AREA / len(cells), 1, 20), c=fills, linewidths=0)
    ax.autoscale_view()
    style: dict[str, Any] = {"ha": "center", "size": 9, "path_effects": [withStroke(linewidth=2, foreground="white")]}
    name_boxes: list[Bbox] = []
    indices = cells.groupby("group").indices
    for group in sorted(indices, key=lambda group: -len(indices[group]))[:MAX_PLOTTED_LABELS]:
        points = cells[["x", "y"]].to_numpy()[indices[group]]
        centre = points[np.abs(points - np.median(points, axis=0)).sum(axis=1).argmin()]
        text = ax.annotate(format_display_names([group])[0], centre, (0, 4), textcoords="offset points", **style)
        if (box := text.get_window_extent()).count_overlaps(name_boxes):
            text.remove()
        else:
            name_boxes.append(box)
    return ax


def draw_marker_plots(section: Section) -> Iterator[RenderedFigure]:
    """Draw the best features of each set. A result of `rv.tl.hierarchy` has them beside its tree."""
    data, result, rows = section.data, section.result, section.rows
    if read_stored_tree(section, section.key) is not None:
        draw = partial(pl.hierarchy, data, modality=section.modality, key=section.key, show=False)
        boxes = "A box holds the markers that tell a branch from its siblings. "
        boxes += "Dotted and dashed splits are not supported, and get no markers."
        yield render_figure(draw, "The markers of each branch", f"{_DOT_CAPTION} {boxes}", has_row_names=True)
        return
    if np.isnan(result.evidence.log2fc[rows]).all():
        return
    largest = result.groups.loc[rows].nlargest(MAX_PLOTTED_LABELS, "n_cells").sort_index()
    caption = f"{_LEVEL_CAPTION if has_saturated_detection(result) else _DOT_CAPTION} {_RING_CAPTION}"
    caption += f" Only the {len(largest)} largest labels are drawn." * (len(largest) < len(rows))
    titles = {"up": "The best markers", "down": "The features that are lower than in the reference"}
    for direction in section.directions:
        if result.selection.selected[get_direction_index(direction), largest.index].any():
            groups = largest["group"].tolist()
            draw = partial(pl.dotplot, data, groups, direction=direction, show=False, **section.arguments)
            yield render_figure(draw, titles[direction], caption, has_row_names=True)


def draw_response_plots(section: Section) -> Iterator[RenderedFigure]:
    """Draw the response by level of `within`. Of two labels, the second one's response describes both."""
    result, names = (
        section.result,
        section.result.groups["group"][section.rows].tolist(),
    )
    if not section.levels or not result.tables.selection.selected[0].any():
        return
    names = names[1:] if len(names) == 2 and section.directions == ["up"] else names
    caption = "A dot's colour is the fold change, and its size the percentage of cells that have the feature. "
    caption += _RING_CAPTION
    for name in names if len(names) <= _MAX_RESPONSES else []:
        draw = partial(pl.response, section.data, name, show=False, **section.arguments)
        yield render_figure(draw, f"The response in {name}, by {result.settings.within}", caption, has_row_names=True)


def draw_volcano_plots(section: Section) -> dict[str, RenderedFigure]:
    """Draw the comparisons with a control or of two labels, by anchor. Shared responses and large sets come first."""
    (spec, *other_specs), candidates = section.specs, []
    if other_specs or not section.result.has_fit or (spec.reference is None and len(spec.groups) != 2):
        return {}
    for level in [None, *section.levels]:
        result = section.result.select_level(level)
        rows = result.get_rows(factor=section.factor)
        # Of two labels, the first one's plot mirrors the second one's.
        for row in rows[1:] if spec.reference is None else rows:
            if size := int(result.selection.selected[:, row].sum()):
                anchor = section.format_anchor(result.level, row)
                candidates.append((level is not None, -size, anchor, result.groups["group"][row], level))
    caption = "Each dot is a feature. A grey dot above the dashed line is significant, but fails another criterion."
    return {
        anchor: render_figure(
            partial(pl.volcano, section.data, group, within=level, show=False, **section.arguments),
            f"Volcano plot of {section.format_label(group, level)}",
            caption,
        )
        for _, _, anchor, group, level in sorted(candidates)[:_MAX_VOLCANOES]
    }
