"""The cross-validated scores of a panel by its size."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import format_names
from resvae._storage.tables import read_table

from ._common import CHARACTER_WIDTH, create_axes, finish_plot, format_display_names

_MAX_NAMED_FEATURES = 50  # more names would not be legible


@document_parameters
def panel(
    data: Data,
    *,
    name: str = "panel",
    modality: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show the cross-validated F1 against the size of the panel, with the feature that each step adds.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.panel` has run.
    {name, modality, key, ax, show}
    """
    table = read_table(data, key, name, modality)
    if missing := [column for column in ("feature", "size", "f1", "lowest_f1") if column not in table]:
        raise ValueError(f"name={name!r} is not a table that this plot draws: it lacks {format_names(missing)}.")
    names = format_display_names(table.get("symbol", table["feature"]))
    if "modality" in table:
        names = [
            f"{feature} ({own})" for feature, own in zip(names, format_display_names(table["modality"]), strict=True)
        ]
    is_named = len(table) <= _MAX_NAMED_FEATURES
    height = 3 + CHARACTER_WIDTH * max(map(len, names)) * is_named
    ax = create_axes(ax, max(4.5, 1.2 + 0.16 * len(table) * is_named), height)
    for column, label, color in (("f1", "mean over labels", "C0"), ("lowest_f1", "worst label", "C1")):
        ax.plot(
            table["size"], table[column], color=color, marker="o" * is_named, markersize=3, label=label, clip_on=False
        )
    ylabel = "F1 in other samples" if table.attrs.get("held_out") else "F1 on other cells"
    ax.set(xlabel="features on the panel", ylabel=ylabel, xlim=(0.5, len(table) + 0.5), ylim=(0, 1))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if is_named:
        ax.secondary_xaxis("top").set_xticks(table["size"], names, rotation=90, fontsize="small")
    ax.legend(frameon=False, fontsize="small")
    return finish_plot(ax, show)
