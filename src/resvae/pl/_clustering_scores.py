"""The scores of candidate clusterings."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae.get._table import table

from ._common import finish_plot
from ._grid import draw_grid

# Each score's axis label, and 1 if a high value is good or -1 if a low one is.
_SCORES = {
    "silhouette": ("silhouette ↑", 1),
    "calinski_harabasz": ("Calinski-Harabasz ↑", 1),
    "davies_bouldin": ("Davies-Bouldin ↓", -1),
    "dice": ("Dice, all pairs ↓", -1),
    "dice_nonzero": ("Dice, overlapping pairs ↓", -1),
    "dice_nearest": ("Dice, nearest ↓", -1),
    "n_empty": ("empty sets ↓", -1),
    "n_supported": ("supported clusters ↑", 1),
    "n_unsupported": ("merged clusters ↓", -1),
    "n_inconclusive": ("too few to tell ↓", -1),
}


@document_parameters
def clustering_scores(
    data: Data,
    name: str = "score_clusterings",
    *,
    modality: str | None = None,
    cmap: str = "Greens",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Show each candidate's scores, coloured from the worst to the best of each. The recommended one is bold.

    Parameters
    ----------
    data
        An object on which :func:`resvae.tl.score_clusterings` has run.
    {name, modality, cmap, ax, show}
    """
    candidates = table(data, name, modality=modality)
    candidates = candidates.set_axis(candidates["clustering"] + " (" + candidates["n_clusters"].astype(str) + ")")
    scores = {column: score for column, score in _SCORES.items() if column in candidates}  # older tables have fewer
    signed = pd.DataFrame({label: sign * candidates[column] for column, (label, sign) in scores.items()})
    relative = ((signed - signed.min()) / (signed.max() - signed.min())).fillna(1)
    text = candidates[list(scores)].map(
        lambda score: f"{score:.0f}" if score >= 10 or score % 1 == 0 else f"{score:.2f}"
    )
    ax = draw_grid(relative, ax, "worst (0) to best (1)", text, cmap=cmap, vmin=0, vmax=1)
    for label, recommended in zip(ax.get_yticklabels(), candidates.get("recommended", ()), strict=False):
        label.set_fontweight("bold" if recommended else "normal")
    ax.set_ylabel("clustering (clusters)")
    return finish_plot(ax, show)
