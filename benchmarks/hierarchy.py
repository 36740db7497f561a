"""The tree of labels: which labels it merges, which classes it recovers, and whether it merges false splits."""

import logging
import time

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import NO_TYPE, cleaned, load, logged, parser, show
from scipy import sparse

import resvae as rv

DATASETS = [
    "pbmc3k",
    "kang_ifnb",
    "pbmc_facs_zheng",
    "pancreas_baron_human",
    "pancreas_endocrinogenesis",
    "paul15",
    "brain_zeisel",
    "atac_bmmc_granja",
    "atac_hsc_buenrostro",
]
KEY = "resvae_hierarchy"
RESOLUTIONS = (0.5, 1, 2)
MIN_CELLS_TO_SPLIT = 40


def get_merged_labels(adata, column, sample_key=None):
    """Run both tools, and return the labels of each merged group. The verdicts do not depend on the estimator."""
    rv.tl.ensemble(adata, column, sample_key=sample_key, config=rv.Config.linear(), n_members=1)
    rv.tl.hierarchy(adata)
    return [sorted(labels) for labels in adata.obs.groupby(KEY, observed=True)[column].unique()]


def score_real_labels(adata):
    groups = get_merged_labels(adata, "cell_type", "auto")
    verdicts = rv.get.table(adata, "hierarchy", key=KEY).query("leaf")["verdict"]
    return {
        "labels": len(verdicts),
        "kept": len(groups),
        "supported": (verdicts == "supported").sum(),
        "merged": "; ".join(" + ".join(labels) for labels in groups if len(labels) > 1),
    }


def score_small_labels(adata, rng):
    """Reduce a third of the labels to 3 to 11 cells, and count those that are then merged with another."""
    cells = adata.obs.groupby("cell_type", observed=True).indices
    small = set(rng.choice(list(cells), len(cells) // 3, replace=False))
    kept = [rng.permutation(own)[: rng.integers(3, 12) if label in small else None] for label, own in cells.items()]
    groups = get_merged_labels(adata[np.concatenate(kept)].copy(), "cell_type")
    return {"reduced": len(small), "reduced and merged": sum(len(small & set(own)) for own in groups if len(own) > 1)}


def measure_speed(label_count):
    """Return the CPU seconds of `hierarchy` after a run of 20 members, where each label has markers of its own."""
    adata = rv.datasets.planted_markers((20,) * label_count, n_genes=2 * label_count, n_markers=2, fold=20)
    rv.tl.ensemble(adata, "cell_type", config=rv.Config.linear())
    start = time.process_time()
    rv.tl.hierarchy(adata)
    return time.process_time() - start


def score_classes(name, coarse):
    """Return each class's Jaccard index with the best node, over the labels."""
    adata = load(name)
    adata.obs["class"] = load(f"{name.partition('#')[0]}#{coarse}").obs["cell_type"]
    adata = adata[adata.obs["cell_type"].notna() & ~adata.obs["cell_type"].isin(NO_TYPE)].copy()
    get_merged_labels(adata, "cell_type")
    table = rv.get.table(adata, "hierarchy", key=KEY)
    below = {leaf: {leaf} for leaf in table["node"][table["leaf"]]}
    for node, parent in zip(table["node"][::-1], table["parent"][::-1], strict=True):
        below.setdefault(parent, set()).update(below[node])
    classes = adata.obs["class"].groupby(adata.obs["cell_type"].astype(str)).agg(lambda cells: cells.mode()[0])
    return pd.Series(
        {
            name_of_class: max(len(node & set(labels)) / len(node | set(labels)) for node in below.values())
            for name_of_class, labels in classes.groupby(classes, observed=True).groups.items()
        }
    )


def rejoin_random_splits(adata, rng):
    """Split every larger label into two to four unequal parts. Return whether each is merged again."""
    labels = adata.obs["cell_type"]
    adata.obs["parts"], parts = labels.astype(str), []
    for label in labels.value_counts().loc[lambda sizes: sizes >= MIN_CELLS_TO_SPLIT].index:
        parts.append([f"{label} ({number})" for number in range(rng.integers(2, 5))])
        proportions = rng.dirichlet(np.full(len(parts[-1]), 3))
        adata.obs.loc[labels == label, "parts"] = rng.choice(parts[-1], (labels == label).sum(), p=proportions)
    groups, drawn = get_merged_labels(adata, "parts"), set(adata.obs["parts"])
    return [any(drawn.intersection(names) <= set(group) for group in groups) for names in parts]


def simulate_one_type(adata, rng):
    """Simulate cells around one label's mean profile, with independent negative binomial noise."""
    label = rng.choice(adata.obs["cell_type"])
    profile = np.ravel(adata.X[(adata.obs["cell_type"] == label).to_numpy()].sum(axis=0)).astype(float)
    profile = rng.permutation(profile[profile > 0])[: rng.choice([300, 2000, 10_000])]
    n_cells, library_size = rng.choice([200, 600, 2000]), rng.choice([500, 2000, 8000])
    dispersion = rng.choice([0.05, 0.3, 1]) * rng.lognormal(0, rng.choice([0, 0.7]), len(profile))
    means = np.outer(rng.lognormal(np.log(library_size), 0.4, n_cells), profile / profile.sum())
    counts = rng.poisson(rng.gamma(1 / dispersion, means * dispersion))
    return ad.AnnData(sparse.csr_matrix(counts[:, counts.any(axis=0)], dtype=np.float32))


def compute_neighbours(adata, *, scale):
    """Return the usual preprocessing of a copy."""
    adata = logged(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars), subset=True)
    if scale:
        sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 30, svd_solver="arpack")
    sc.pp.neighbors(adata)
    return adata


def run_leiden(embedded, resolution):
    sc.tl.leiden(embedded, resolution=resolution, flavor="igraph", n_iterations=2)
    return embedded.obs["leiden"]


def cluster_noise(adata, rng):
    """Yield how many Leiden clusters simulated cells of one type make, and how many of them are kept."""
    simulated, scale = simulate_one_type(adata, rng), bool(rng.integers(2))
    embedded = compute_neighbours(simulated, scale=scale)
    for resolution in RESOLUTIONS:
        simulated.obs["leiden"] = run_leiden(embedded, resolution)
        if (n_clusters := simulated.obs["leiden"].nunique()) > 1:
            shape = {"cells": simulated.n_obs, "features": simulated.n_vars, "scaled": scale, "resolution": resolution}
            yield shape | {"clusters": n_clusters, "kept": len(get_merged_labels(simulated, "leiden"))}


def main():
    arguments = parser(__doc__, DATASETS)
    arguments.add_argument("--repeats", type=int, default=1, help="random splits and simulations per data set")
    arguments.add_argument("--classes", help="an obs column of coarser labels that the tree should recover")
    arguments.add_argument("--speed", type=int, metavar="LABELS", help="only time a tree of this many labels")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    logging.getLogger("resvae").setLevel(logging.ERROR)
    if options.speed:
        print(f"{options.speed} labels: {measure_speed(options.speed):.1f} CPU seconds")
        return
    rng, rows, noise = np.random.default_rng(options.seed), {}, []
    for name in options.data:
        adata = cleaned(name)
        rejoined = [merged for _ in range(options.repeats) for merged in rejoin_random_splits(adata, rng)]
        rows[name] = {"random splits": len(rejoined), "rejoined": sum(rejoined)} | score_real_labels(adata)
        rows[name] |= score_small_labels(adata, rng)
        noise += [{"data": name} | row for _ in range(options.repeats) for row in cluster_noise(adata, rng)]
        if coarse := options.classes or (name == "brain_zeisel" and "cell_type"):
            print(f"{name}: the Jaccard index of each class with its best node")
            show(score_classes(name, coarse))
    show(pd.DataFrame(rows).T.infer_objects())
    failed = [row for row in noise if row["kept"] > 1]
    print(
        f"Leiden clusterings of one simulated type that were merged whole: {len(noise) - len(failed)} of {len(noise)}"
    )
    if failed:
        show(pd.DataFrame(failed))


if __name__ == "__main__":
    main()
