import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import everything, real, run, sets, shared, top

import resvae as rv


@pytest.mark.parametrize("rng", [0, 1])
def test_krumsiek11(rng):
    adata = sc.datasets.krumsiek11()
    rv.tl.ensemble(adata, "cell_type", rng=rng)
    found = top(adata, 4)
    assert (found["Ery"][0], found["Mk"][0]) == ("EKLF", "Fli1")
    assert "Gata1" in found["Ery"]
    assert "Gata1" in found["Mk"]
    assert "Gfi1" in found["Neu"][:2]
    assert set(found["Mo"]) == {"Pu.1", "cJun", "EgrNab", "Cebpa"}


def test_krumsiek11_with_the_published_method():
    found = top(run(sc.datasets.krumsiek11(), config=rv.Config.paper(max_epochs=60), n_members=2), 3)
    assert "EKLF" in found["Ery"]
    assert "Fli1" in found["Mk"]
    assert "Gfi1" in found["Neu"]


def test_pbmc3k():
    adata = real("pbmc3k.h5ad")
    rv.tl.ensemble(adata, "cell_type")
    found = top(adata, 20)
    expected = {"B": "CD79A MS4A1", "NK": "GNLY GZMB", "CD14+ Mono": "S100A8", "DC": "FCER1A", "Platelet": "PPBP"}
    for label, genes in expected.items():
        assert set(genes.split()) <= set(found[label]) & sets(adata)[label]
    assert all(20 <= len(own) <= 1000 for own in sets(adata).values())

    assert {"GZMK", "CD8A"} <= set(found["CD8 T"][:3])
    best = rv.get.features(adata).query("rank <= 10")
    assert (best["log2fc_rival"] > 0).mean() > 0.8

    logged = adata.copy()
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    rv.tl.ensemble(logged, "cell_type")
    assert sets(logged) == sets(adata)


def test_insulin_leads_the_beta_cells():
    adata = real("pancreas_baron_human.h5ad")
    rv.tl.ensemble(adata, "cell_type")
    assert "INS" in top(adata, 2)["beta"]


def test_the_response_of_each_type_in_donors():
    adata = real("kang_full.h5ad")
    rv.tl.ensemble(adata, "condition", within="cell_type", sample_key="donor")
    common = top(adata, 100)["stim"]
    assert {"ISG15", "IFIT1"} <= set(common[:30])
    assert not {"CCL7", "IL1RN"} & set(common)
    monocytes = rv.get.features(adata, "stim", within="CD14 Mono").set_index("feature")
    assert monocytes["specific"][["CCL7", "IL1RN", "ISG15"]].tolist() == [True, True, False]
    theirs = pd.read_csv(shared("data/ref/kang_full_pydeseq2.tsv.gz"), sep="\t").query("log2FoldChange >= 1")
    for label, genes in theirs.groupby("cell_type")["gene"]:
        ours = everything(adata, group="stim", within=label).query("pval_adj < 0.05 and log2fc > 0")
        assert genes.isin(ours["feature"]).mean() >= 0.85


def test_knocked_out_genes_are_depleted_against_the_control():
    adata = real("perturb_papalexi.h5ad")
    rv.tl.ensemble(adata, "cell_type", reference="non-targeting", sample_key=None)
    depleted = sets(adata, direction="down")
    assert all(target in genes for target, genes in depleted.items() if target in adata.var_names)
    controls = adata[adata.obs["cell_type"] == "non-targeting"].copy()
    assert not any(sets(run(controls, "guide", n_members=20)).values())


def test_genes_and_peaks_from_one_call():
    mdata = run(real("multiome_snare_cortex.h5mu"), modality=["rna", "atac"])
    sizes = everything(mdata).groupby(["modality", "group"]).size()
    assert sizes["rna"].tolist() == [1677] * 15
    assert sizes["atac"].tolist() == [25734] * 15


def test_cell_type_with_condition():
    adata = run(real("kang_ifnb.h5ad"), ["cell_type", "condition"], config=None)
    table = pd.read_csv(shared("data/ref/kang_tableS1_stim_vs_ctrl_DE.tsv.gz"), sep="\t")
    before = top(adata, 20)
    assert len(set(before["stim"]) & set(table.query("log2FoldChange > 0")["symbol"])) >= 15
    assert "CCL8" not in before["CD14 Mono"]
    controls = (adata.obs["cell_type"] == "CD14 Mono") & (adata.obs["condition"] == "ctrl")
    fewer = adata[~(controls & (np.random.default_rng(0).random(adata.n_obs) < 0.9))].copy()
    after = top(run(fewer, ["cell_type", "condition"], config=None), 20)
    assert len(set(after["CD14 Mono"]) & set(before["CD14 Mono"])) >= 17


@pytest.mark.parametrize("name", ["pbmc3k.h5ad", "atac_bmmc_granja.h5ad"])
def test_shuffled_labels_and_thinned_cells_give_no_sets(name):
    adata, rng = real(name), np.random.default_rng(0)
    adata.obs["shuffled"] = rng.permutation(adata.obs["cell_type"])
    assert not any(sets(run(adata, "shuffled")).values())
    adata = adata[adata.obs["cell_type"] == adata.obs["cell_type"].mode()[0]].copy()
    adata.obs["thin"] = rng.random(adata.n_obs) < 0.5
    adata.X.data = rng.binomial(
        adata.X.data.astype(int), np.repeat(np.where(adata.obs["thin"], 1 / 3, 1), np.diff(adata.X.indptr))
    )
    assert not any(sets(run(adata, "thin")).values())
