"""The top lists of resvae and of its peers, from counts, as tables with a column for each label."""

import cosg
import numpy as np
import pandas as pd
import scanpy as sc
from common import logged

import resvae as rv

TOP = 50


def label_means(adata, values):
    labels = adata.obs["cell_type"]
    one_hot = pd.get_dummies(labels).to_numpy(np.float32)
    return pd.DataFrame((values.T @ (one_hot / one_hot.sum(axis=0))).T, labels.cat.categories, adata.var_names)


def best_first(scores):
    """Break ties at random, since an order that follows the features would pass for a list that repeats."""
    shuffled = scores.sample(frac=1, axis=1, random_state=int(abs(np.nansum(scores.to_numpy())) * 1e3) % 2**31)
    return pd.DataFrame({label: row.nlargest(TOP).index for label, row in shuffled.iterrows()})


def stored_scores(entry):
    names, scores = pd.DataFrame(entry["names"]), pd.DataFrame(entry["scores"])
    return pd.DataFrame({label: pd.Series(scores[label].to_numpy(), names[label]) for label in names}).T


def wilcoxon(adata):
    adata = logged(adata)
    sc.tl.rank_genes_groups(adata, "cell_type", method="wilcoxon")
    return best_first(stored_scores(adata.uns["rank_genes_groups"]))


def cosg_lists(adata):
    adata = logged(adata)
    cosg.cosg(adata, groupby="cell_type", key_added="cosg", n_genes_user=adata.n_vars)
    return best_first(stored_scores(adata.uns["cosg"]))


def fold_change(adata):
    means = label_means(adata, logged(adata).X.expm1())
    sizes = adata.obs["cell_type"].value_counts()[means.index]
    sums = means.mul(sizes, axis=0)
    return best_first((means + 1) / ((sums.sum() - sums).div(sizes.sum() - sizes, axis=0) + 1))


def resvae(adata, **options):
    rv.tl.ensemble(adata, "cell_type", **options)
    return pd.DataFrame(rv.get.feature_sets(adata, selected=False)).head(TOP)


PEERS = {"Wilcoxon": wilcoxon, "COSG": cosg_lists, "fold change": fold_change}
