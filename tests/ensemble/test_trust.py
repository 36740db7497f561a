import numpy as np
import pandas as pd
import pytest
from helpers import everything, run, sets, small, truth
from scipy import sparse

import resvae as rv


@pytest.mark.parametrize(("fold", "direction"), [(4, "up"), (0.25, "down")])
@pytest.mark.parametrize("n_markers", [20, 200])
def test_planted_markers_are_found_and_little_else(n_markers, fold, direction):
    adata = rv.datasets.planted_markers(n_markers=n_markers, fold=fold, rng=3)
    rv.tl.ensemble(adata, "cell_type")
    found = rv.get.features(adata, direction=direction)
    true = found["group"].to_numpy() == adata.var["marker_of"][found["feature"]].to_numpy()
    assert true.mean() >= 0.95
    assert adata.var.query("marker_of.notna() and base_mean > 0.5").index.isin(found["feature"][true]).mean() >= 0.8


def test_noise_gives_no_sets_unless_evidence_is_waived(adata):
    adata.obs["cell_type"] = np.random.default_rng(0).permutation(adata.obs["cell_type"])
    assert not any(sets(run(adata)).values())
    assert rv.get.features(adata).empty
    rv.tl.select(adata, cutoff="binned", fdr=None)
    assert all(sets(adata).values())


def test_one_hot_memberships_give_what_groupby_gives(adata, fitted):
    adata.obsm["fates"] = pd.get_dummies(adata.obs["cell_type"])
    run(adata, None, memberships="fates")
    pd.testing.assert_frame_equal(everything(adata).drop(columns="factor"), everything(fitted).drop(columns="factor"))
    assert adata.obs["resvae_fates"].tolist() == adata.obs["cell_type"].tolist()


@pytest.mark.parametrize("kind", ["shares", "percent", "rounded", "overlapping"])
def test_soft_identities(kind):
    rng, adata = np.random.default_rng(0), small(label_sizes=(200, 200, 200), fold=1)
    shares = rng.random((600, 3)) < 0.4 if kind == "overlapping" else rng.dirichlet([0.6] * 3, 600)
    planted = pd.get_dummies(adata.var["marker_of"])
    adata.X = rng.poisson(1 + 4 * shares @ planted.to_numpy(float).T)
    shares = {"percent": shares * 100, "rounded": np.round(shares * 1.0, 2)}.get(kind, shares)
    adata.obsm["fates"] = pd.DataFrame(shares, adata.obs_names, list(planted))
    found = sets(run(adata, None, memberships="fates"))
    assert all(markers <= found[label] for label, markers in truth(adata).items())
    assert sum(map(len, found.values())) <= 31  # 30 are planted, and the false discovery rate is 5%


def test_batch_key_keeps_a_batchs_genes_out():
    adata, rng = small(label_sizes=(250, 250, 250), mean_count=2), np.random.default_rng(0)
    adata.obs["batch"] = rng.random(adata.n_obs) < np.where(adata.obs["cell_type"] == "type0", 0.85, 0.15)
    batch_genes = adata.var.query("marker_of.isna()").index[:20]
    adata.X = sparse.csr_matrix(
        adata.X + rng.poisson(25 * np.outer(adata.obs["batch"], adata.var_names.isin(batch_genes)))
    )
    assert len(sets(run(adata))["type0"] & set(batch_genes)) >= 10
    found = sets(run(adata, batch_key="batch"))
    assert found == truth(adata)


def test_many_labels():
    adata = rv.datasets.planted_markers([40] * 200, n_genes=2100, n_markers=5, fold=6, mean_count=1)
    found = sets(run(adata, n_members=2, config=None))
    assert np.mean([len(found[name] & own) / 5 for name, own in truth(adata).items()]) > 0.85
