"""The members' losses."""

from __future__ import annotations

from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from resvae._data.members import HISTORY_COLUMNS
from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import check_choice
from resvae._storage.results import read_result

from ._common import add_side_legend, create_axes, finish_plot


@document_parameters
def training_curves(
    data: Data,
    metric: Literal["loss", "reconstruction", "kl", "validation"] = "loss",
    *,
    relative: bool = True,
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw each member's `metric` by epoch, and its validation loss beside the loss if it has one.

    Parameters
    ----------
    {data}
    metric
        What to draw.
    relative
        Divide each curve by its first value, since members with other settings weigh their losses differently.
    {modality, key, ax, show}
    """
    check_choice("metric", metric, HISTORY_COLUMNS)
    result = read_result(data, key, modality)
    history = result.history
    if history.empty:
        raise ValueError(
            f"The members under key={key!r} have no training history. The linear estimator trains nothing."
        )
    candidates = {metric: "C0", "validation": "C1"} if metric == "loss" else {metric: "C0"}
    colors = {name: color for name, color in candidates.items() if history[name].notna().any()}
    if not colors:
        raise ValueError(f"metric={metric!r} was not recorded. Only Config(schedule='plateau') validates.")
    ax = create_axes(ax, 6, 3.5)
    style: dict[str, Any] = {"linewidth": 0.9, "marker": ".", "markersize": 3}
    for _, member in history.groupby("member"):
        scale = member[metric].iloc[0] if relative else 1
        for name, color in colors.items():
            ax.plot(member["epoch"] + 1, member[name] / scale, color=color, alpha=0.5, label="member", **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="epoch", ylabel=f"{metric} / first epoch's" if relative else metric)
    if len(colors) > 1:
        add_side_legend(ax, ["training", "validation"], colors.values())
    return finish_plot(ax, show)
