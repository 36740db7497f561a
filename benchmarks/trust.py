"""Whether the sets can be trusted: noise, planted markers, confidence, seeds and further comparisons."""

import numpy as np
import pandas as pd
from common import cleaned, halves, resampled, run_parts, seconds
from scorecard import MATRICES

import resvae as rv

DIRECTIONS = ("up", "down")


def count_selected(adata, direction="up"):
    return pd.Series(
        {name: len(features) for name, features in rv.get.feature_sets(adata, direction=direction).items()}
    )


def get_top_sets(adata, n, **options):
    return {name: set(ranked[:n]) for name, ranked in rv.get.feature_sets(adata, selected=False, **options).items()}


def check_shuffled_labels(names, n_shuffles=3):
    for name in names:
        adata, rng = cleaned(name), np.random.default_rng(0)
        for _ in range(n_shuffles):
            adata.obs["shuffled"] = rng.permutation(adata.obs["cell_type"].to_numpy())
            rv.tl.ensemble(adata, "shuffled", sample_key=None)
            yield name, {f"labels with a set, {end}": (count_selected(adata, end) > 0).mean() for end in DIRECTIONS}


def check_thinned_cells(names):
    for name in names:
        whole = cleaned(name)
        for label in whole.obs["cell_type"].value_counts().index[:2]:
            adata, rng = whole[whole.obs["cell_type"] == label].copy(), np.random.default_rng(0)
            adata.obs["thin"] = rng.random(adata.n_obs) < 0.5
            kept = np.repeat(np.where(adata.obs["thin"], 1 / 3, 1), np.diff(adata.X.indptr))
            adata.X.data = rng.binomial(adata.X.data.astype(int), kept)
            rv.tl.ensemble(adata, "thin")
            yield name, {"features selected": count_selected(adata).sum()}


def check_planted_markers(_):
    for n_markers in (20, 200):
        for fold, direction in zip((4, 0.25), DIRECTIONS, strict=True):
            for n_genes, mean_count, sizes in [
                (2000, 0.5, (400, 250, 150, 100, 60)),
                (8000, 0.1, (1500, 600, 300, 100, 50, 30)),
                (1500, 5, (3000, 1000, 200)),
            ]:
                adata = rv.datasets.planted_markers(
                    sizes, n_genes=n_genes, n_markers=n_markers, fold=fold, mean_count=mean_count
                )
                rv.tl.ensemble(adata, "cell_type")
                found = rv.get.features(adata, direction=direction)
                true = found["group"].to_numpy() == adata.var["marker_of"][found["feature"]].to_numpy()
                expressed = adata.var.query("marker_of.notna() and base_mean >= 1").index
                figures = {"false": 1 - true.mean(), "found": expressed.isin(found["feature"][true]).mean()}
                yield f"{n_markers} markers, {direction}, {n_genes} genes", figures


def find_large_labels(adata):
    return adata.obs["cell_type"].value_counts().loc[lambda n: n >= 100].index


def check_confidence(names):
    """How often a feature that is selected in one half of the cells is selected in the other, by its confidence."""
    for name in names:
        adata = cleaned(name)
        a, b = halves(adata, 0)
        for part in (a, b, adata):
            rv.tl.ensemble(part, "cell_type")
        first, second = (rv.get.features(part).set_index(["group", "feature"])["confidence"] for part in (a, b))
        again = pd.Series(np.r_[first.index.isin(second.index), second.index.isin(first.index)])
        bands = pd.cut(
            np.r_[first, second], [0, 0.7, 0.9, 1.1], right=False, labels=["below 0.7", "0.7 to 0.9", "0.9 or more"]
        )
        large = find_large_labels(adata)
        confident_counts = (
            rv.get.features(adata, large)
            .query("confidence >= 0.9")["group"]
            .value_counts()
            .reindex(large, fill_value=0)
        )
        figures = {"fewest confident": confident_counts.min(), "labels with under 10": (confident_counts < 10).sum()}
        yield name, again.groupby(bands, observed=False).mean().to_dict() | figures


def check_many_cells(names):
    """With 200,000 cells, sampling noise is small, and so is the part of the features that members disagree on."""
    for name in names[:2]:
        adata = resampled(cleaned(name), 200_000)
        rv.tl.ensemble(adata, "cell_type")
        kept = rv.get.features(adata, selected=False).query("confidence >= 0.5")["confidence"]
        yield name, {"of confidence 0.5 or more, under 0.9": (kept < 0.9).mean()}


def check_seeds(names):
    for name in names:
        adata = cleaned(name)
        large = find_large_labels(adata)
        reordered = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
        lists = []
        for data, rng in [(adata, 0), (adata, 1), (reordered, 1)]:
            rv.tl.ensemble(data, "cell_type", rng=rng)
            lists.append(get_top_sets(data, 50))
        seed, order = ([len(lists[0][label] & other[label]) / 50 for label in large] for other in lists[1:])
        yield (
            name,
            {
                "mean": np.mean(seed),
                "least": min(seed),
                "cells reordered too: mean": np.mean(order),
                "its least": min(order),
            },
        )


def check_pairs(names):
    """`rv.tl.compare` for the two largest labels and the next two, beside a new run on their cells."""
    for name in names:
        adata = cleaned(name)
        rv.tl.ensemble(adata, "cell_type")
        by_size = adata.obs["cell_type"].value_counts().index
        for pair in [by_size[:2], by_size[2:4]][: len(by_size) // 2]:
            time = seconds(rv.tl.compare, adata, list(pair))
            subset = adata[adata.obs["cell_type"].isin(pair)].copy()
            rv.tl.ensemble(subset, "cell_type")
            shared = [
                len(get_top_sets(adata, 20, key="resvae_compare")[label] & get_top_sets(subset, 20)[label])
                for label in pair
            ]
            yield name, {"seconds": time, "of the top 20 shared": np.mean(shared), "least": min(shared)}


if __name__ == "__main__":
    run_parts(
        __doc__,
        MATRICES,
        [
            check_shuffled_labels,
            check_thinned_cells,
            check_planted_markers,
            check_confidence,
            check_many_cells,
            check_seeds,
            check_pairs,
        ],
    )
