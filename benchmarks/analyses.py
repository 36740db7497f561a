"""How well the split test and soft labels work. A column `condition`, if there is one, is the split test's batch."""

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from common import cleaned, run_parts
from sklearn.metrics import roc_auc_score

import resvae as rv

# The limits of the flags were set on the first two.
MATRICES = ["pbmc3k", "kang_ifnb", "paul15", "multiome_snare_cortex:rna", "atac_bmmc_granja"]
SEEDS = range(10, 14)
CELLS_LEFT = 60  # to a label that gives cells to a planted cluster


def batch_key_of(adata):
    return "condition" if "condition" in adata.obs else None


def halves(names):
    """Compare the sets of the largest label's random halves, with each other and with the other labels'."""
    for name in names:
        adata = cleaned(name)
        rv.tl.split_test(adata, "cell_type", batch_key=batch_key_of(adata))
        largest = adata.obs["cell_type"].value_counts().index[0]
        pairs = rv.get.table(adata, "overlap", key="split_test")
        of_largest = pairs[["group_a", "group_b"]].isin([f"{largest} 1", f"{largest} 2"]).sum(axis=1)
        figures = {
            "each other": rv.get.table(adata, "split_test").set_index("group")["jaccard"][largest],
            "another label, at most": pairs["jaccard"][of_largest == 1].max(),
        }
        yield f"{name}, {largest}", figures


def with_planted(adata, batch_key, seed):
    """Add two mixtures, a cluster of doublets and two small samples, made of cells taken from the large labels."""
    rng = np.random.default_rng(seed)
    labels = adata.obs["cell_type"].astype(str)
    free = {name: list(rng.permutation(cells)) for name, cells in labels.groupby(labels).indices.items()}
    batches = adata.obs[batch_key].astype(str).to_numpy() if batch_key else np.full(adata.n_obs, "")
    added = []

    def take(sizes):
        chosen = []
        for size in sizes:
            large = [name for name in free if len(free[name]) >= size + CELLS_LEFT and name not in dict(chosen)]
            if not large:
                raise SystemExit("Too few large labels to plant clusters from. Four labels of 200 cells are enough.")
            name = rng.choice(large)
            chosen.append((name, [free[name].pop() for _ in range(size)]))
        return chosen

    def add(kind, chosen, counts, cells):
        name = f"{kind}: " + " + ".join(name for name, _ in chosen)
        obs = pd.DataFrame({"cell_type": name, batch_key or "batch": batches[cells]}, [f"{name}{i}" for i in cells])
        added.append(ad.AnnData(counts, obs, adata.var[[]]))

    for kind, sizes in {"mixed 50:50": (40, 40), "mixed 80:20": (64, 16), "12 cells": (12,), "30 cells": (30,)}.items():
        chosen = take(sizes)
        cells = np.concatenate([taken for _, taken in chosen])
        add(kind, chosen, adata.X[cells], cells)
    chosen = take((40, 40))
    # The two cells of a doublet come from one batch, as far as possible.
    first, second = (sorted(taken, key=lambda cell: batches[cell]) for _, taken in chosen)
    add("doublet", chosen, adata.X[first] + adata.X[second], first)
    return ad.concat([adata[np.concatenate(list(free.values())).astype(int)], *added])


def verdicts(name):
    """Return the split test's rows for each seed's planted clusters, with their `kind`."""
    adata, tables = cleaned(name), []
    batch_key = batch_key_of(adata)
    for seed in SEEDS:
        planted = with_planted(adata, batch_key, seed)
        rv.tl.split_test(planted, "cell_type", batch_key=batch_key, rng=seed, n_members=5, max_cells=300)
        tables.append(rv.get.table(planted, "split_test"))
    found = pd.concat(tables)
    kind = found["group"].str.extract("^(mixed .{5}|doublet|.. cells):", expand=False).fillna("as labelled")
    return found.assign(data=name, kind=kind)


def flags(names):
    """Give the proportion of each kind of cluster that is flagged."""
    found = pd.concat(map(verdicts, names), ignore_index=True)
    # The paper's sign is a low Jaccard index of random halves. Give it as many flags as ours raises.
    found["by_paper"] = found["jaccard"].rank(method="first") <= found["flagged"].sum()
    for kind, rows in found.groupby("kind"):
        by_data = rows.groupby("data", sort=False)["flagged"].mean().to_dict()
        yield kind, by_data | {"all": rows["flagged"].mean(), "random halves": rows["by_paper"].mean()}
    yield "AUC", {"random halves": roc_auc_score(found["kind"].str.match("mixed|doublet"), -found["jaccard"])}


def bifurcation(_):
    """Count the most errors in a simulated branch's sets over three seeds, with hard, soft and softened labels."""
    rows = []
    for seed in range(3):
        adata = rv.datasets.bifurcation(rng=seed)
        adata.obsm["X_pca"] = sc.pp.pca(sc.pp.normalize_total(adata, inplace=False)["X"].log1p().toarray())
        rv.tl.soft_labels(adata, "cell_type")
        factors = adata.var.query("kind == 'tf'")
        for labels in [{"groupby": "cell_type"}, {"memberships": "memberships"}, {"memberships": "soft_labels"}]:
            rv.tl.ensemble(adata, **labels)
            sets = rv.get.feature_sets(adata)
            for branch, other in ["CD", "DC"]:
                chosen = factors.index.isin(sets[f"s{branch}"] + sets[f"sEnd{branch}"])
                rows.append(
                    {
                        "labels": next(iter(labels.values())),
                        "its factors missed": (~chosen[factors["branch"] == branch]).sum(),
                        "the other's factors": chosen[factors["branch"] == other].sum(),
                        "housekeeping": rv.get.features(adata)["feature"].str.startswith("HK").sum(),
                    }
                )
    yield from pd.DataFrame(rows).groupby("labels").max().to_dict("index").items()


if __name__ == "__main__":
    run_parts(__doc__, MATRICES, [halves, flags, bifurcation])
