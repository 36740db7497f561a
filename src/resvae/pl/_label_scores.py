"""The cells' scores from `rv.tl.check_labels`."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data, get_modalities
from resvae._docs import document_parameters
from resvae._stats.label_check import STATUSES
from resvae._storage.labels import get_current_labels
from resvae._storage.results import read_result
from resvae._storage.tables import list_table_modalities, read_table

from ._common import add_side_legend, create_axes, finish_plot, format_display_names

_COLORS = dict(zip(STATUSES, ["#b0b0b0", "#d55e00", "#0072b2"], strict=True))


@document_parameters
def label_scores(
    data: Data,
    *,
    name: str = "label",
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each label's cells by their score from :func:`resvae.tl.check_labels`, coloured by their status.

    Beside a label stands the percentage of its cells that are mislabeled or mixed.

    Parameters
    ----------
    {data, name, modality, key, ax, show}
    """
    table = read_table(data, key, name, modality)
    modality = modality or next(iter(list_table_modalities(data, key, name)))
    modality = modality or next(name for name, adata in get_modalities(data).items() if key in adata.uns)
    adata = get_modalities(data)[modality]
    labels = get_current_labels(data, modality, read_result(data, key, modality), table.attrs["factor"])
    obs = adata.obs if f"{name}_score" in adata.obs else data.obs.reindex(adata.obs_names)
    rows = labels.set_categories(table["group"]).codes
    jitter = 0.7 * (np.arange(len(rows)) * 0.618034 % 1 - 0.5)
    ax = create_axes(ax, 6.5, 1.1 + 0.3 * len(table))
    for status, color in _COLORS.items():
        cells = (obs[f"{name}_status"] == status).to_numpy() & (rows >= 0)
        ax.scatter(obs[f"{name}_score"][cells], (rows + jitter)[cells], s=8, c=color, linewidths=0, rasterized=True)
    doubted = table["mislabeled"] + table["mixed"]
    texts = [
        f"{label} ({fraction:.0%})"
        for label, fraction in zip(format_display_names(table["group"]), doubted, strict=True)
    ]
    ax.set_yticks(range(len(table)), texts)
    ax.set(xlim=(-0.03, 1.03), ylim=(len(table) - 0.5, -0.5), xlabel="label score")
    ax.spines[["top", "right"]].set_visible(False)
    add_side_legend(ax, _COLORS, _COLORS.values())
    return finish_plot(ax, show)
