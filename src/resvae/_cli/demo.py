"""`resvae demo`."""

from __future__ import annotations

from argparse import Namespace

import numpy as np
import pandas as pd
import scanpy as sc
from matplotlib.figure import Figure

import resvae as rv

# The data set's sorted subsets overlap in these 700 cells, so the demo takes their main types.
_MAIN_TYPES = {"CD4+": "CD4 T", "CD8+": "CD8 T", "CD14": "Monocyte", "CD19": "B", "CD34": "CD34+", "CD56": "NK"}
_SWAPPED_FRACTION = 0.1


def execute(options: Namespace) -> None:
    """Give a tenth of some blood cells a wrong label, and then find the markers, those cells, and programs."""
    adata, rng = sc.datasets.pbmc68k_reduced().raw.to_adata(), np.random.default_rng(0)
    labels = pd.Categorical([_MAIN_TYPES.get(label[:4], label) for label in adata.obs["bulk_labels"]])
    is_drawn = rng.random(adata.n_obs) < _SWAPPED_FRACTION
    adata.obs["cell_type"] = pd.Series(labels, adata.obs_names).mask(is_drawn, rng.permutation(labels))
    is_swapped = adata.obs["cell_type"] != labels

    rv.tl.ensemble(adata, "cell_type")
    print(f"Markers, although {is_swapped.sum()} of {adata.n_obs} cells were given a wrong label:")
    for label, genes in rv.get.feature_sets(adata).items():
        print(f"  {label:<11}{len(genes):>4} genes  {' '.join(genes[:8])}")
    rv.tl.check_labels(adata)
    is_doubted = adata.obs["label_status"] != "consistent"
    print(f"{(is_doubted & is_swapped).sum()} of them are doubted. So are {(is_doubted & ~is_swapped).sum()} others,")
    print("whose labels the data set took from their correlation with sorted cells.")

    adata.obs["checked_type"] = adata.obs["cell_type"].mask(is_doubted)
    rv.tl.find_programs(adata, "checked_type")
    print("Programs that the labels do not explain:")
    for program, genes in rv.get.feature_sets(adata, key="resvae_programs").items():
        print(f"  {program:<11}{len(genes):>4} genes  {' '.join(genes[:8])}")

    figure = Figure((11.5, 7.5), layout="constrained")
    grid = figure.add_gridspec(2, 2, height_ratios=[4, 3], width_ratios=[2, 3])
    top, left, right = map(figure.add_subfigure, (grid[0, :], grid[1, 0], grid[1, 1]))
    rv.pl.dotplot(adata, n_features=4, ax=top.subplots(), show=False)
    rv.pl.label_scores(adata, ax=left.subplots(), show=False)
    rv.pl.programs(adata, ax=right.subplots(), show=False)
    figure.savefig(options.out, dpi=100)
    print(f"Saved the plot to {options.out}")
