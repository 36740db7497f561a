"""The split test's figure."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae.get._table import table

from ._common import CHARACTER_WIDTH, create_axes, finish_plot, format_display_names
from ._grid import get_text_width

_LONGEST_VERDICT = 44  # characters: it may name two labels


@document_parameters
def split_test(
    data: Data,
    name: str = "split_test",
    *,
    modality: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show how well the two halves of each label agree, how much its most different parts dispute, and the verdict.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.split_test` has run.
    {name, modality, ax, show}
    """
    tested = table(data, name, modality=modality)
    rows = np.arange(len(tested))
    blends = "doublet of " + tested["parent_1"] + " + " + tested["parent_2"]
    notes = format_display_names(
        tested["verdict"].mask(tested["verdict"] == "doublet", blends).replace("uniform", ""), _LONGEST_VERDICT
    )
    ax = create_axes(
        ax, 4.2 + get_text_width(tested["group"]) + CHARACTER_WIDTH * max(map(len, notes)), 0.26 * len(tested) + 1.3
    )
    ax.barh(rows - 0.2, tested["jaccard"], 0.4, color="0.6", label="Jaccard index of random halves")
    ax.barh(rows + 0.2, tested["disputed"], 0.4, color="tab:red", label="proportion that the parts dispute")
    ax.axvline(tested.attrs["limits"]["disputed"], color="tab:red", linestyle=":", linewidth=1)
    for row, (note, flagged) in enumerate(zip(notes, tested["flagged"], strict=True)):
        ax.text(1.02, row, note, va="center", fontsize="small", color="tab:red" if flagged else "0.4")
    names = [
        f"{label} ({n_cells})"
        for label, n_cells in zip(format_display_names(tested["group"]), tested["n_cells"], strict=True)
    ]
    ax.set_yticks(rows, names, fontsize="small")
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6), ylabel="label (cells)")
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), fontsize="small", borderaxespad=0.1)
    return finish_plot(ax, show)
