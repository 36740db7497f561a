"""Cells' scores, by group of cells."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from resvae._data.factors import convert_labels_to_text
from resvae._data.modalities import Data, get_obs_column
from resvae._docs import document_parameters
from resvae._messages import check_choice
from resvae._storage.tables import list_table_modalities
from resvae.get._table import table

from ._common import finish_plot
from ._grid import draw_grid
from ._notes import annotate_missing_groups


@document_parameters
def cell_scores(
    data: Data,
    groupby: str | None = None,
    *,
    name: str = "score_cells",
    factor: str | None = None,
    modality: str | None = None,
    cmap: str = "RdBu_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show each set's mean score in each group of cells.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.score_cells` has run.
    groupby
        An `obs` column. By default, the labels of `factor`, or of the ensemble's first factor.
    {name}
    factor
        The factor whose labels group the cells.
    {modality, cmap, ax, show}
    """
    sets = table(data, name, modality=modality)
    modality = list_table_modalities(data, "resvae", name, modality)[0]
    columns = sets.attrs["columns"]
    if groupby is None:
        factor = factor or next(iter(columns))
        check_choice("factor", factor, columns)
        groupby = columns[factor]
    scores = np.column_stack([get_obs_column(data, modality, column) for column in sets["column"]])
    labels = convert_labels_to_text(get_obs_column(data, modality, groupby))
    means = pd.DataFrame(scores, columns=sets["group"]).groupby(labels, observed=True).mean()
    ax = draw_grid(means, ax, "mean score", cmap=cmap, norm=CenteredNorm())
    ax.set(facecolor="0.85", xlabel="set", ylabel=groupby)
    annotate_missing_groups(ax, sets["group"][sets["n_found"] == 0].tolist(), len(sets), "There is no feature to score")
    return finish_plot(ax, show)
