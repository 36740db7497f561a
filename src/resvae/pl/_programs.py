"""Each program's top features, and its activity by label."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from resvae._data.factors import convert_labels_to_text
from resvae._data.modalities import Data, get_obs_column, get_obsm_table
from resvae._docs import document_parameters
from resvae._inference.programs.activity import compute_activity
from resvae._storage.results import read_results
from resvae._storage.tables import read_table

from ._common import CHARACTER_WIDTH, create_axes, finish_plot, format_display_names

_MAX_CAPTION_LENGTH = 75  # characters
_MAX_LABELS = 50  # more names would not be legible


@document_parameters
def programs(
    data: Data,
    groupby: str | None = None,
    *,
    modality: str | None = None,
    key: str = "resvae_programs",
    cmap: str = "Reds",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show each program's top features, and the fraction of each label's cells in which it is active.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.find_programs` has run.
    groupby
        An `obs` column, such as a condition. `None` takes the run's first. Of more than 50 labels, those with the most
        active cells are shown.
    key
        The `key_added` of :func:`resvae.tl.find_programs`.
    {modality, cmap, ax, show}
    """
    results = read_results(data, key, modality)
    table = pd.concat([read_table(data, key, "programs", name) for name in results]).drop_duplicates("group")
    if table.empty:
        raise ValueError(f"key={key!r} holds no program, so there is nothing to draw.")
    groupby = groupby or next(iter(next(iter(results.values())).settings.groupby), None)
    fractions = pd.concat([_compute_active_fractions(data, name, key, groupby) for name in results])
    fractions = fractions.groupby(level=0, sort=False).first()[table["group"]]
    fractions = fractions[fractions.max(axis=1).rank(method="first", ascending=False) <= _MAX_LABELS]
    captions = [_write_caption(*row) for row in zip(table["top_features"], table["resembles"], strict=True)]
    labels = format_display_names(fractions.index)
    width = 1.8 + 0.24 * max(len(labels), 4) + CHARACTER_WIDTH * max(map(len, captions))
    ax = create_axes(ax, width, 1.5 + 0.24 * len(table) + CHARACTER_WIDTH * max(map(len, labels)))
    image = ax.imshow(fractions.T.to_numpy(), cmap=cmap, vmin=0, aspect="auto")
    ax.set_xticks(range(len(labels)), labels, rotation=90, fontsize="small")
    ax.set_yticks(range(len(table)), format_display_names(table["group"]), fontsize="small")
    ax.secondary_yaxis("right").set_yticks(range(len(table)), captions, fontsize="small")
    ax.figure.colorbar(image, ax=ax, location="top", aspect=25, label="fraction of cells active")
    return finish_plot(ax, show)


def _compute_active_fractions(data: Data, modality: str | None, key: str, groupby: str | None) -> pd.DataFrame:
    """Return labels by programs, over one modality's cells."""
    usage = get_obsm_table(data, modality, key)
    activity = pd.DataFrame(compute_activity(np.nan_to_num(usage.to_numpy(float))), usage.index, usage.columns)
    labels = ["all cells"] * len(usage) if groupby is None else get_obs_column(data, modality, groupby)
    return activity.where(usage.notna()).groupby(convert_labels_to_text(pd.Series(labels)), observed=True).mean()


def _write_caption(top_features: str, resembles: str) -> str:
    warning = f" (like {format_display_names([resembles])[0]})" if resembles else ""
    names = format_display_names(top_features.split(", "))
    lengths = np.cumsum([len(name) + 2 for name in names]) + len(warning)
    return ", ".join(names[: max(int(np.sum(lengths <= _MAX_CAPTION_LENGTH)), 1)]) + warning
