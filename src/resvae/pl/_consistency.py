"""The members' agreement, label by label."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import check_choice

from ._common import format_display_names
from ._grid import draw_grid, pivot_table
from ._top_features import GroupSelection

_MAX_NAMED_MEMBERS = 50  # more tick labels would overlap


@document_parameters
def consistency(
    data: Data,
    groups: Any = None,
    *,
    value: Literal["agreement", "correlation"] = "agreement",
    name: str = "consistency",
    factor: str | None = None,
    modality: str | None = None,
    key: str = "resvae",
    cmap: str = "viridis",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show each member's agreement with the consensus. Unstable labels and outlying members are red, with a star.

    A label for which nothing is selected is grey, since members that share cells also agree on noise.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.consistency` has run.
    {groups}
    value
        The column that sets the colour.
    {name, factor, modality, key, cmap, ax, show}
    """
    check_choice("value", value, ("agreement", "correlation"))
    requested_groups, stored = GroupSelection.from_table(data, name, [value], groups, factor, modality, key)
    labels = requested_groups.result.groups.iloc[requested_groups.rows][["factor", "group"]].assign(
        name=requested_groups.names
    )
    rows = labels.merge(stored)
    values = pivot_table(rows, "name", "member", value)
    values.loc[~requested_groups.has_set()] = np.nan
    unstable = rows.groupby("name", sort=False)["unstable"].first()
    outlying = rows.groupby("member", sort=False)["outlying"].first()
    step = 1 + (len(outlying) - 1) // _MAX_NAMED_MEMBERS
    ax = draw_grid(values, ax, f"{value} with consensus", cmap=cmap, vmin=0, vmax=1)
    for axis, flags, every in [(ax.yaxis, unstable, 1), (ax.xaxis, outlying, step)]:
        indices = [index for index, flagged in enumerate(flags) if flagged or index % every == 0]
        named = flags.iloc[indices]
        axis.set_ticks(
            indices,
            ["* " * flagged + text for text, flagged in zip(format_display_names(named.index), named, strict=True)],
        )
        for text, flagged in zip(axis.get_ticklabels(), named, strict=True):
            if flagged:
                text.set(color="tab:red", fontweight="bold")
    ax.set(xlabel="member", facecolor="0.85")
    requested_groups.note_empty_sets(ax)
    return requested_groups.finish_plot(ax, show)
