"""Where each method ranks the consensus's best features."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from resvae._data.modalities import Data, as_list, get_modalities
from resvae._docs import document_parameters
from resvae._genomics.modalities import get_peak_genes
from resvae._inference.selection import is_count
from resvae._messages import check_choice
from resvae._storage.schema import is_result
from resvae._storage.tables import list_table_modalities
from resvae.get._table import table

from ._common import append_gene_names, finish_plot, format_display_names
from ._grid import draw_grid
from ._notes import annotate_missing_groups
from ._top_features import GroupSelection

_TOTAL_FEATURE_COUNT = 24  # they fit the height of a page
_MIN_RANK_LIMIT = 100  # at the least, so that rank 5 of 5 does not look poor


@document_parameters
def consensus(
    data: Data,
    groups: Any = None,
    *,
    n_features: int | None = None,
    name: str = "consensus",
    modality: str | None = None,
    cmap: str = "Blues_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show the rank that each method gives to the best features of the consensus. Grey is unranked.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.consensus` has run.
    {groups}
    n_features
        For each label. By default about 24 in all.
    {name, modality, cmap, ax, show}
    """
    merged = table(data, name, modality=modality)
    labels = [str(label) for label in as_list(groups)] or merged["group"].unique().tolist()
    for label in labels:
        check_choice("group", label, merged["group"].unique())
    n_features = -(-_TOTAL_FEATURE_COUNT // len(labels)) if n_features is None else n_features
    if not is_count(n_features):
        raise ValueError(f"n_features must be a whole number of at least 1, not {n_features!r}.")
    merged = merged[merged["rank"] <= n_features]
    best = pd.concat([merged[merged["group"] == label] for label in labels]).set_index("feature")
    ranks = best.filter(regex="^rank_").set_axis(merged.attrs["keys"], axis=1)
    text = ranks.map(lambda rank: "" if np.isnan(rank) else f"{rank:.0f}")
    norm = LogNorm(1, max(_MIN_RANK_LIMIT, ranks.max().max()))
    location = list_table_modalities(data, "resvae", name, modality)[0]
    runs = [key for key in merged.attrs["keys"] if is_result(get_modalities(data, location)[location].uns.get(key))]
    run = GroupSelection.from_result(data, None, None, location, runs[0]) if runs else None
    genes = None if run is None else get_peak_genes(data, run.key, location, run.result)
    names = ranks.index
    if run is not None:
        indices = run.result.features.get_indexer(names)
        names = names.where(indices < 0, run.result.display_names[indices])
    row_names = append_gene_names(names, genes)
    ax = draw_grid(ranks, ax, None, text, row_names=row_names, cmap=cmap, norm=norm)
    sizes = best.groupby("group", sort=False).size().to_numpy()
    ends = np.cumsum(sizes) - 0.5
    ax.hlines(ends[:-1], -0.5, ranks.shape[1] - 0.5, color="black", linewidth=0.8)
    label_axis = ax.secondary_yaxis("right")
    label_axis.set_ticks(ends - sizes / 2, format_display_names(labels), fontsize="small")
    ax.set(facecolor="0.85", title="rank")
    if run is not None:
        empty = [
            label for label, has_set in zip(run.names, run.has_set(), strict=True) if not has_set and label in labels
        ]
        annotate_missing_groups(ax, empty, len(labels), f"{format_display_names([run.key])[0]} selects no feature")
    return finish_plot(ax, show)
