"""`hierarchy`, `panel` and `score_clusterings` under designs with samples, strata, low power and paired modalities."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import QUICK, run, saved_and_read
from mudata import MuData
from scipy import sparse

import resvae as rv

pytestmark = pytest.mark.filterwarnings("ignore:var_names are not unique")

KEY = "resvae_hierarchy"
TOO_FEW_CELLS, TOO_FEW_SAMPLES = "too few cells to tell", "too few samples to tell"
GENE_COUNT = 400


def build_obs(sizes, columns):
    """Return the cells of a dict that maps a tuple of column values to their number of cells."""
    return pd.DataFrame([key for key, size in sizes.items() for _ in range(size)], columns=columns).rename(index=str)


def simulate(obs, deviations, log_offsets=0, *, library_size=800, seed=0):
    """Return negative binomial counts. `deviations` maps a column to the standard deviation of its log effects."""
    rng = np.random.default_rng(seed)
    log_means = rng.normal(0, 1, GENE_COUNT) + np.zeros((len(obs), 1)) + log_offsets
    for column, deviation in deviations.items():
        codes = pd.factorize(obs[column])[0]
        log_means += rng.normal(0, deviation, (codes.max() + 1, GENE_COUNT))[codes]
    means = np.exp(log_means) * library_size / np.exp(log_means).sum(axis=1, keepdims=True)
    counts = sparse.csr_matrix(rng.poisson(means * rng.gamma(5, 0.2, means.shape)), dtype=np.float32)
    return AnnData(counts, obs.copy(), pd.DataFrame(index=[f"g{index}" for index in range(GENE_COUNT)]))


def build_response(cells, genes, fold):
    return np.log(fold) * np.outer(cells, np.isin(np.arange(GENE_COUNT), genes))


def get_verdicts(data, **options):
    rv.tl.hierarchy(data, **options)
    table = rv.get.table(data, "hierarchy", key=KEY, modality=options.get("modality"))
    return table[table["leaf"]].set_index("node")["verdict"].to_dict()


def get_panel(data, n_features=10, **options):
    rv.tl.panel(data, n_features, **options)
    return rv.get.table(data, "panel")


def build_arms(arms="aaaabbbb", cell_count=80):
    return build_obs({(f"d{index}", arm): cell_count for index, arm in enumerate(arms)}, ["donor", "arm"])


@pytest.mark.parametrize("arms", ["aaaabbbb", "aabb", "aabbccdd"])
def test_null_arms_of_donors_have_no_support_and_no_panel(arms):
    adata = run(simulate(build_arms(arms), {"donor": 0.4}), "arm", sample_key="donor")
    assert set(get_verdicts(adata).values()) == {TOO_FEW_SAMPLES}
    assert not rv.get.table(adata, "hierarchy", key=KEY)["supported"].any()
    assert adata.obs[KEY].tolist() == adata.obs["arm"].tolist()
    assert get_panel(adata)["f1"].iloc[-1] < 1 / len(set(arms)) + 0.2
    run(adata, "arm", sample_key=None)
    assert set(get_verdicts(adata).values()) == {"supported"}
    assert get_panel(adata)["f1"].iloc[-1] > 1 / len(set(arms)) + 0.25


def test_null_arms_of_paired_samples_have_no_support():
    obs = build_obs({(f"d{i}", arm, f"{arm}{i}"): 80 for i in range(4) for arm in "ab"}, ["donor", "arm", "library"])
    adata = run(simulate(obs, {"donor": 0.3, "library": 0.4}), "arm", sample_key="donor")
    assert set(get_verdicts(adata).values()) == {TOO_FEW_SAMPLES}


def test_paired_pseudobulks_are_judged_by_the_sample_test():
    obs = build_obs({(f"d{index}", arm): 1 for index in range(6) for arm in "ab"}, ["donor", "arm"])
    adata = simulate(obs, {"donor": 0.8}, build_response(obs["arm"] == "b", range(10), 6), library_size=100_000)
    assert set(get_verdicts(run(adata, "arm", sample_key="donor")).values()) == {"supported"}


def test_response_across_donors_is_supported_and_chosen_over_donor_effects():
    obs = build_arms()
    is_donor_gene = np.arange(GENE_COUNT) >= 300
    donor_effects = np.random.default_rng(1).normal(0, 1.5, (8, GENE_COUNT))[pd.factorize(obs["donor"])[0]]
    offsets = build_response(obs["arm"] == "b", range(60), 2.5) + donor_effects * is_donor_gene
    adata = run(simulate(obs, {"donor": 0.05}, offsets, library_size=2000), "arm", sample_key="donor")
    assert set(get_verdicts(adata).values()) == {"supported"}
    table = get_panel(adata)
    assert table["f1"].iloc[-1] > 0.75
    assert (table["feature"].str[1:].astype(int) < 60).sum() >= 9
    assert rv.pl.panel(adata).get_ylabel() == "F1 in other samples"


@pytest.mark.parametrize("options", [{"within": "type"}, {"batch_key": "type"}, {"groupby": ["arm", "type"]}])
def test_composition_shift_is_not_a_difference(options):
    obs = build_obs({("a", "T"): 300, ("a", "M"): 60, ("b", "T"): 60, ("b", "M"): 300}, ["arm", "type"])
    adata = run(simulate(obs, {"type": 0.8}), **{"groupby": "arm"} | options)
    assert get_verdicts(adata, factor="arm") == {"a": "merged", "b": "merged"}
    assert get_panel(adata)["f1"].iloc[-1] < 0.6


def test_response_in_one_small_level_of_within_is_supported():
    obs = build_obs({("a", "T"): 500, ("b", "T"): 500, ("a", "M"): 30, ("b", "M"): 30}, ["arm", "type"])
    offsets = build_response((obs["arm"] == "b") & (obs["type"] == "M"), range(30), 5)
    assert set(get_verdicts(run(simulate(obs, {"type": 0.5}, offsets), "arm", within="type")).values()) == {"supported"}


def test_types_across_donors_stay_apart_and_donor_driven_clusters_are_merged():
    sizes = {(f"d{index}", label): 40 for index in range(4) for label in ("T", "B")} | {("d0", "rare"): 40}
    obs = build_obs(sizes, ["donor", "cell_type"])
    is_first = obs["donor"].isin(["d0", "d1"]) ^ (np.arange(len(obs)) % 5 == 0)
    obs["cluster"] = np.where(obs["cell_type"] == "T", np.where(is_first, "T1", "T2"), obs["cell_type"])
    adata = run(simulate(obs, {"cell_type": 0.7, "donor": 0.6}), "cluster", sample_key="donor")
    assert get_verdicts(adata) == {"T1": "merged", "T2": "merged", "B": "supported", "rare": "supported"}
    assert get_verdicts(run(adata, "cluster", sample_key=None))["T1"] == "supported"

    with pytest.warns(UserWarning, match="'rare' get no score"):
        table = get_panel(run(adata, sample_key="donor"))
    by_label = rv.get.table(adata, "panel_labels").set_index("group")
    assert by_label["n_cells"].to_dict() == {"B": 160, "T": 160, "rare": 0}
    assert table["f1"].iloc[-1] == pytest.approx(by_label["f1"].mean())
    assert table["lowest_f1"].iloc[-1] > 0.8
    assert "rare" in set(table["positive"].str.split(" + ", regex=False).sum())


def test_score_clusterings_gives_no_points_for_donors():
    obs = build_obs({(f"d{index}", label): 40 for index in range(4) for label in "TB"}, ["donor", "cell_type"])
    obs["by donors"] = obs["cell_type"] + np.where(obs["donor"] < "d2", "1", "2")
    adata = simulate(obs, {"cell_type": 0.7, "donor": 0.4})
    adata.obsm["X_pca"] = np.log1p(adata.X[:, :20].toarray())
    for sample_key, expected in (("auto", [2, 0]), (None, [2, 4])):
        rv.tl.score_clusterings(adata, ["cell_type", "by donors"], sample_key=sample_key, n_members=1, config=QUICK)
        table = rv.get.table(adata, "score_clusterings")
        assert table["n_supported"].tolist() == expected
        assert table["n_inconclusive"].tolist() == [0, 4 - expected[1]]
        assert table["n_supported"][table["recommended"]].item() == max(expected)


@pytest.mark.parametrize(
    ("sizes", "deviation", "library_size"),
    [({"T": 200, "B": 200, "NK": 4}, 0.15, 800), ({"T": 200, "NK": 4}, 0.15, 800), ({"T": 12, "NK": 12}, 0.5, 30)],
)
def test_low_power_merges_nothing(sizes, deviation, library_size):
    obs = build_obs({(label, label == "B"): size for label, size in sizes.items()}, ["cell_type", "lineage"])
    adata = run(simulate(obs, {"cell_type": deviation, "lineage": 0.8}, library_size=library_size))
    assert get_verdicts(adata)["NK"] == TOO_FEW_CELLS
    assert adata.obs[KEY].tolist() == obs["cell_type"].tolist()
    assert rv.get.table(adata, "hierarchy", key=KEY).set_index("node").loc["NK", "nearest"] == "T"
    assert TOO_FEW_CELLS in [text.get_text() for text in rv.pl.hierarchy(adata).get_legend().get_texts()]


def test_labels_with_many_markers_below_the_separation_limit_are_not_merged():
    obs = build_obs({("naive",): 1500, ("memory",): 1500}, ["cell_type"])
    adata = run(simulate(obs, {}, build_response(obs["cell_type"] == "memory", range(15), 3), library_size=30))
    assert set(get_verdicts(adata).values()) == {TOO_FEW_CELLS}


def test_one_exclusive_marker_prevents_a_merge():
    obs = build_obs({("CD4", "T"): 80, ("CD8", "T"): 80, ("B", "B"): 80}, ["cell_type", "lineage"])
    adata = simulate(obs, {"lineage": 0.8})
    marker = np.random.default_rng(0).poisson(np.where(obs["cell_type"] == "CD8", 1.5, 0.02))
    adata.X = np.column_stack([marker, adata.X[:, 1:].toarray()]).astype(np.float32)
    assert get_verdicts(run(adata)) == {"B": "supported", "CD4": TOO_FEW_CELLS, "CD8": TOO_FEW_CELLS}


def test_merged_names_list_all_members_and_long_branches_are_numbered():
    parts = [f"a long name of part {index}" for index in range(12)]
    sizes = {(part, "T", "lymphoid"): 25 for part in parts} | {("B", "B", "lymphoid"): 50, ("M", "M", "myeloid"): 400}
    obs = build_obs(sizes, ["cluster", "cell_type", "lineage"])
    adata = run(simulate(obs, {"cell_type": 0.4, "lineage": 0.9}), "cluster")
    rv.tl.hierarchy(adata)
    merged = " + ".join(sorted(parts))
    assert set(adata.obs[KEY]) == {"B", "M", merged}
    table = rv.get.table(adata, "hierarchy", key=KEY).set_index("node")
    assert set(table.loc[parts, "parent"]) == {merged}
    assert table.loc["B", "parent"] == "node 1 (13 labels)"
    rv.tl.hierarchy(adata, {"T cells": parts})
    assert set(adata.obs[KEY]) == {"B", "M", "T cells"}


@pytest.fixture
def paired():
    """RNA tells the lineages apart and proteins the subsets. The last 20 cells have no proteins."""
    sizes = {(f"{lineage}{subset}", lineage, subset): 60 for lineage in "TB" for subset in "12"}
    obs = build_obs(sizes, ["cell_type", "lineage", "subset"])
    obs.loc[obs.index[:30], "cell_type"] = "T1 too"
    rna = simulate(obs, {}, build_response(obs["lineage"] == "T", range(20), 12), library_size=5000)
    adt = simulate(obs, {}, build_response(obs["subset"] == "1", range(20, 40), 12), library_size=5000, seed=1)
    return MuData({"rna": rna, "adt": adt[:-20][::-1].copy()})


def test_paired_modalities_get_one_tree(paired, tmp_path):
    rv.tl.hierarchy(run(paired))
    mdata = saved_and_read(paired, tmp_path / "paired.h5mu")
    expected = mdata["rna"].obs["cell_type"].astype(str).replace(["T1", "T1 too"], "T1 + T1 too")
    for obs in (mdata.obs, mdata["rna"].obs, mdata["adt"].obs):
        assert obs[KEY].tolist() == expected[obs.index].tolist()
    assert rv.get.table(mdata, "hierarchy", key=KEY)["leaf"].sum() == 5
    assert len(rv.get.features(mdata, key=KEY, modality="adt")) >= 20
    columns = [len(rv.pl.hierarchy(mdata, n_features=1, modality=name).get_xticks()) for name in (None, "rna", "adt")]
    assert columns[0] == columns[1] + columns[2]

    rv.tl.hierarchy(mdata, modality="rna")
    assert mdata["rna"].obs[KEY].nunique() == 2
    assert KEY not in mdata.obs


@pytest.mark.parametrize("difference", ["cells", "labels"])
def test_unpaired_modalities_get_separate_trees_and_no_joint_panel(paired, difference):
    adt = paired["adt"].copy()
    if difference == "cells":
        adt.obs_names = "other" + adt.obs_names
    else:
        adt.obs["cell_type"] = adt.obs["subset"]
    mdata = run(MuData({"rna": paired["rna"], "adt": adt}))
    rv.tl.hierarchy(mdata)
    assert [mdata[name].obs[KEY].nunique() for name in ("rna", "adt")] == [2, 2]
    assert KEY not in mdata.obs
    with pytest.raises(ValueError, match="Choose one with modality="):
        rv.tl.panel(mdata, 2)


def test_paired_modalities_get_one_panel(paired, tmp_path):
    for adata in paired.mod.values():
        adata.obs["cell_type"] = adata.obs["cell_type"].replace("T1 too", "T1")
    rv.tl.panel(run(paired), 2)
    table = rv.get.table(saved_and_read(paired, tmp_path / "paired.h5mu"), "panel")
    assert table.set_index("modality")["positive"].to_dict() == {"rna": "T1 + T2", "adt": "B1 + T1"}
    assert table["f1"].iloc[-1] > 0.9
    assert rv.get.table(paired, "panel_labels")["n_cells"].sum() == 220
    assert rv.pl.panel(paired).child_axes[0].get_xticklabels()[0].get_text().endswith(")")

    table = get_panel(paired, 3, include="adt:g399", candidates={"rna": ["g5"]})
    assert table.loc[0, ["modality", "feature"]].tolist() == ["adt", "g399"]
    assert table["feature"][table["modality"] == "rna"].tolist() == ["g5"]
    with pytest.raises(ValueError, match="'rna:g3', 'adt:g3'"):
        rv.tl.panel(paired, 2, include="g3")
    assert get_panel(paired, 2, modality="rna")["f1"].iloc[-1] < 0.65
