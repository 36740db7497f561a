"""How well `rv.tl.check_labels` finds swapped labels, doublets and cells that escape a perturbation."""

import anndata as ad
import mudata as md
import numpy as np
from common import DATA, cleaned, load, run_parts
from sklearn.metrics import roc_auc_score
from wrong_labels import DATASETS, swap_labels

import resvae as rv

DOUBLET_FRACTION = 0.05


def check(data, **options):
    rv.tl.ensemble(data, "cell_type", **options)
    rv.tl.check_labels(data)
    return data.obs.dropna(subset="label_score")


def summarize(obs, is_positive):
    return {
        "AUROC": roc_auc_score(is_positive, -obs["label_score"]),
        **obs["label_status"][is_positive].value_counts(normalize=True, sort=False)[1:],
        "other cells doubted": (obs["label_status"][~is_positive] != "consistent").mean(),
    }


def given_labels(names):
    for name in names:
        yield name, check(cleaned(name))["label_status"].value_counts(normalize=True, sort=False)


def swapped_labels(names):
    for name in names:
        obs = check(swap_labels(cleaned(name), 0))
        yield name, summarize(obs, obs["is_swapped"])


def simulated_doublets(names):
    """Sum the counts of two random cells of different labels, and give the sum the first one's label."""
    for name in names:
        adata, rng = cleaned(name), np.random.default_rng(0)
        first, second = rng.permutation(adata.n_obs)[: 2 * int(DOUBLET_FRACTION * adata.n_obs)].reshape(2, -1)
        labels = adata.obs["cell_type"].to_numpy()
        first, second = (cells[labels[first] != labels[second]] for cells in (first, second))
        doublets = ad.AnnData(adata.X[first] + adata.X[second], adata.obs.iloc[first], adata.var)
        obs = check(
            ad.concat(
                {"single": adata[np.setdiff1d(range(adata.n_obs), [first, second])], "doublet": doublets}, label="kind"
            )
        )
        yield name, summarize(obs, obs["kind"] == "doublet")


def annotated_doublets(_):
    """Give the spleen study's doublets the label that the model of the other cells predicts for them."""
    mdata = md.read_h5mu(DATA / "citeseq_spleen_gayoso.h5mu")
    rna = mdata["rna"]
    labels = (mdata.obs if "cell_type" in mdata.obs else rna.obs)["cell_type"].astype(object)
    is_doublet = labels.str.contains("doublet", case=False)
    for holder in (mdata, *mdata.mod.values()):
        holder.obs["cell_type"] = labels.where(~is_doublet)
    rv.tl.ensemble(rna, "cell_type", config=rv.Config.linear())
    profiles = rv.get.statistics(rna, "weight").clip(lower=0)
    profiles = profiles.div(np.linalg.norm(profiles, axis=1), axis=0)
    nearest = profiles.index[(rna[is_doublet, profiles.columns].X.sqrt() @ profiles.T.to_numpy()).argmax(axis=1)]
    for holder in (mdata, *mdata.mod.values()):
        holder.obs.loc[is_doublet, "cell_type"] = nearest
    for name, data in {"genes": rna.copy(), "genes and proteins": mdata}.items():
        obs = check(data)
        yield name, summarize(obs, is_doublet[obs.index])


def escaping_cells(_):
    """For the guides with the most doubted cells: their most depleted gene in those cells and in the others."""
    adata = load("perturb_papalexi")
    obs = check(adata, reference="non-targeting")
    table = rv.get.table(adata, "label").set_index("group")
    for guide in (table["mislabeled"] + table["mixed"]).nlargest(4).index:
        gene = rv.get.features(adata, guide, direction="down", selected=False)["feature"].iloc[0]
        values = np.ravel(adata[obs.index, gene].X.toarray()) / np.ravel(adata[obs.index].X.sum(axis=1))
        is_own, is_doubted = obs["cell_type"] == guide, obs["label_status"] != "consistent"
        control = values[obs["cell_type"] == "non-targeting"].mean()
        yield (
            f"{guide}, {gene}",
            {
                "doubted": is_doubted[is_own].mean(),
                "top gene in those, over control": values[is_own & is_doubted].mean() / control,
                "in the others": values[is_own & ~is_doubted].mean() / control,
            },
        )


if __name__ == "__main__":
    run_parts(__doc__, DATASETS, [given_labels, swapped_labels, simulated_doublets, annotated_doublets, escaping_cells])
