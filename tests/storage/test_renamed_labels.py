import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import everything, run, saved_and_read, sets, small, top

import resvae as rv
from resvae._inference.contrasts import ContrastSpec
from resvae._storage.labels import get_current_labels
from resvae._storage.results import read_result, write_results
from resvae._storage.tables import write_table

ROTATE = {"type0": "type1", "type1": "type2", "type2": "type0"}
NAMED = {"type0": "B", "type1": "T/NK", "type2": "naïve"}


def rename_labels(adata, names, column="cell_type"):
    adata.rename_categories(column, [names.get(old, old) for old in adata.obs[column].cat.categories])


def rename_keys(names, by_label):
    return {names.get(label, label): value for label, value in by_label.items()}


def get_scanpy_top(adata, key="resvae", *, refresh=True):
    """Return the top of scanpy's view, by default after a tool has refreshed it."""
    if refresh:
        rv.tl.select(adata)
    records = adata.uns[key]["names"]
    return {label: list(records[label][:5]) for label in records.dtype.names}


def read_current_labels(data, factor="cell_type", modality=None):
    return get_current_labels(data, modality, read_result(data, "resvae", modality), factor)


@pytest.mark.parametrize("next_step", ["nothing", "subset", "view", "a.h5ad", "a.zarr", "select"])
def test_a_chain_of_renames_is_followed(fitted, tmp_path, next_step):
    before, weights, expected_top = everything(fitted), rv.get.weights(fitted), top(fitted, 5)
    rename_labels(fitted, ROTATE)
    rename_labels(fitted, NAMED)
    names = {old: NAMED[new] for old, new in ROTATE.items()}
    if next_step in ("subset", "view"):
        fitted = fitted[fitted.obs["cell_type"] != "B"]
        fitted = fitted.copy() if next_step == "subset" else fitted
    elif next_step == "select":
        rv.tl.select(fitted, cutoff=1)
        rv.tl.select(fitted)
    elif next_step != "nothing":
        fitted = saved_and_read(fitted, tmp_path / next_step)
    assert get_scanpy_top(fitted, refresh=False) == rename_keys(names, expected_top)
    pd.testing.assert_frame_equal(everything(fitted), before.replace({"group": names, "rival": names}))
    np.testing.assert_array_equal(rv.get.weights(fitted, names["type0"]), weights.sel(group=["type0"]))
    assert list(read_current_labels(fitted)) == list(fitted.obs["cell_type"])


@pytest.mark.parametrize("seed", range(6))
def test_each_cell_keeps_its_genes_through_any_mix_of_steps(fitted, seed):
    rng, expected_top = np.random.default_rng(seed), top(fitted, 5)
    fitted.obs["first"] = fitted.obs["cell_type"].astype(str)
    for step in rng.choice(["rename", "rename", "reorder", "shuffle", "copy", "read"], 8):
        categories = fitted.obs["cell_type"].cat.categories
        if step == "rename":
            fitted.rename_categories("cell_type", [f"{name}'" for name in rng.permutation(categories)])
        elif step == "reorder":
            fitted.obs["cell_type"] = fitted.obs["cell_type"].cat.reorder_categories(rng.permutation(categories))
        elif step == "shuffle":
            fitted = fitted[rng.permutation(fitted.n_obs)[10:]].copy()
        elif step == "copy":
            fitted.copy().rename_categories("cell_type", ["x", "y", "z"])
        else:
            rv.get.features(fitted)
    names = dict(zip(fitted.obs["first"], fitted.obs["cell_type"], strict=True))
    assert top(fitted, 5) == get_scanpy_top(fitted) == rename_keys(names, expected_top)


def test_renaming_a_copy_leaves_the_original(fitted):
    expected_top, copy = top(fitted, 5), fitted.copy()
    rename_labels(copy, ROTATE)
    assert top(fitted, 5) == get_scanpy_top(fitted) == expected_top
    assert top(copy, 5) == get_scanpy_top(copy) == rename_keys(ROTATE, expected_top)


def test_a_subset_can_be_renamed(fitted):
    expected_top, subset = top(fitted, 5), fitted[fitted.obs["cell_type"] != "type2"].copy()
    rename_labels(subset, ROTATE)
    assert top(subset, 5) == get_scanpy_top(subset) == rename_keys(ROTATE | {"type2": "type2 (former)"}, expected_top)
    assert top(fitted, 5) == expected_top


def test_a_control_and_a_tiny_label_have_no_row_and_are_followed(adata):
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.add_categories(["tiny", "unused"])
    adata.obs.loc[adata.obs_names[:2], "cell_type"] = "tiny"
    with pytest.warns(UserWarning, match="tiny"):
        expected_top = top(run(adata, reference="type0"), 5)
    rename_labels(adata, ROTATE | {"tiny": "rare"})
    assert top(adata, 5) == get_scanpy_top(adata) == rename_keys(ROTATE, expected_top)
    assert read_result(adata, "resvae").settings.reference == {"cell_type": "type1"}
    assert adata.uns["resvae"]["params"]["reference"] == "type1"
    assert list(adata.uns) == ["resvae"]
    assert list(read_current_labels(adata)) == list(adata.obs["cell_type"])


def test_two_factors_with_the_same_labels_are_renamed_apart(adata):
    adata.obs["other"] = pd.Categorical(np.resize(["type0", "type1"], adata.n_obs))
    run(adata, ["cell_type", "other"])
    rv.tl.overlap(adata)
    rv.tl.overlap(adata, factor="other", key_added="one")
    rv.tl.consistency(adata)
    before, names = everything(adata), {"type0": "ctrl", "type1": "stim"}
    rename_labels(adata, names, "other")
    other = before["factor"] == "other"
    before[other] = before[other].replace({"group": names, "rival": names})
    pd.testing.assert_frame_equal(everything(adata), before)
    assert list(get_scanpy_top(adata, "resvae_other")) == ["ctrl", "stim"]
    assert list(rv.get.table(adata, "one")["group_a"].unique()) == ["ctrl", "stim"]
    for name, column in [("overlap", "group_b"), ("consistency", "group")]:
        assert list(rv.get.table(adata, name)[column].unique()) == [*ROTATE, "ctrl", "stim"]


def test_the_levels_of_within_are_followed(adata, tmp_path):
    adata.obs["condition"] = pd.Categorical(np.resize(["ctrl", "stim"], adata.n_obs))
    run(adata, "condition", within="cell_type", reference="ctrl")
    before = everything(adata, within="type0")
    write_table(adata, "resvae", "t", pd.DataFrame({"within": ["type0"]}), settings={"within": "type0"})
    rename_labels(adata, ROTATE)
    adata = saved_and_read(adata, tmp_path / "a.h5ad")
    pd.testing.assert_frame_equal(everything(adata, within="type1"), before)
    table = rv.get.table(adata, "t")
    assert (table["within"][0], table.attrs["within"]) == ("type1", "type1")


def test_derived_results_follow(fitted):
    rv.tl.compare(fitted, "type0", ["type1", "type2"])
    before = everything(fitted, key="resvae_compare")
    rename_labels(fitted, ROTATE)
    rv.tl.compare(fitted, {"B": ["type1", "type2"], "type0": ["type0"]}, key_added="later")
    later = top(fitted, 5, key="later")
    rename_labels(fitted, NAMED)
    names = {"type0": "T/NK", "type1 + type2": "naïve + B"}
    pd.testing.assert_frame_equal(
        everything(fitted, key="resvae_compare"), before.replace({"group": names, "rival": names})
    )
    assert (
        top(fitted, 5, key="later")
        == get_scanpy_top(fitted, "later")
        == rename_keys({"B": "B (merged)", "type0": "B"}, later)
    )
    assert fitted.uns["resvae_compare"]["params"]["reference"] == "naïve + B"
    assert rv.get.weights(fitted, key="later").shape == (3, 2, 300)


def test_a_tree_follows_in_its_leaves(fitted):
    specs = [
        ContrastSpec("cell_type", {"node 1": ["type0", "type1"], "type2": ["type2"]}),
        ContrastSpec("cell_type", {"type0": ["type0"], "type1": ["type1"]}),
    ]
    write_results(fitted, "tree", {None: read_result(fitted, "resvae").evaluate_contrasts(specs)}, fit_of="resvae")
    nodes = pd.DataFrame({"node": ["node 1", "type2", "type0"], "parent": ["root", "root", "node 1"]})
    write_table(fitted, "tree", "nodes", nodes, settings={"parents": {"type0": "node 1"}})
    before = sets(fitted, key="tree")
    rename_labels(fitted, ROTATE)
    assert sets(fitted, key="tree") == rename_keys(ROTATE, before)
    table = rv.get.table(fitted, "nodes", key="tree")
    assert (list(table["node"]), table.attrs["parents"]) == (["node 1", "type0", "type1"], {"type1": "node 1"})


def test_tables_follow(fitted):
    sc.tl.rank_genes_groups(fitted, "cell_type", key_added="t-test")
    rv.tl.overlap(fitted, "t-test")
    rv.tl.overlap(fitted, {"type0": list(fitted.var_names[:9])}, key_added="mine")
    rv.tl.consensus(fitted, ["t-test", "resvae"])
    rv.tl.score_cells(fitted)
    blends = pd.DataFrame({"group": ["type0"], "parent_1": ["type1"], "parent_2": [""]})
    write_table(fitted, None, "blends", blends, settings={"groupby": "cell_type"})
    columns = {
        "overlap": ["group_a", "group_b"],
        "overlap_features": ["group", "partner"],
        "mine": ["group_a"],
        "consensus": ["group"],
        "score_cells": ["group"],
        "blends": ["group", "parent_1"],
    }
    before = {name: rv.get.table(fitted, name) for name in columns}
    rename_labels(fitted, ROTATE)
    for name, table in before.items():
        pd.testing.assert_frame_equal(rv.get.table(fitted, name), table.replace(dict.fromkeys(columns[name], ROTATE)))


def test_numbered_labels_are_followed(adata):
    adata.obs["cluster"] = pd.Categorical(adata.obs["cell_type"].cat.codes)
    expected_top = top(run(adata, "cluster"), 5)
    adata.rename_categories("cluster", ["1", "2", "B"])
    assert top(adata, 5) == get_scanpy_top(adata) == rename_keys({"0": "1", "1": "2", "2": "B"}, expected_top)
    assert list(adata.obs["resvae_cluster"]) == list(adata.obs["cluster"])


@pytest.mark.parametrize("where", ["MuData", "copy"])
def test_labels_of_a_mudata_are_followed(adata, where):
    mdata = md.MuData({"rna": adata})
    mdata.obs["joint"] = adata.obs["cell_type"]
    expected_top = top(run(mdata, "joint"), 5)
    if where == "MuData":
        mdata.obs["joint"] = mdata.obs["joint"].cat.rename_categories(ROTATE)
    else:
        rename_labels(adata, ROTATE, "resvae_joint")
    rv.tl.select(mdata)
    assert top(mdata, 5) == get_scanpy_top(adata, refresh=False) == rename_keys(ROTATE, expected_top)
    assert list(read_current_labels(mdata, "joint", "rna")) == list(adata.obs["cell_type"].map(ROTATE))


CHANGES = {
    "merged": lambda labels: labels.astype(str).replace("type1", "type0"),
    "reclustered": lambda labels: pd.Categorical(np.roll(labels, 3)),
    "split": lambda labels: labels.astype(str).mask(np.arange(len(labels)) < 5, "new"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_changes_stop_the_tools_that_read_cells(fitted, change, no_training):
    expected_top = top(fitted, 5)
    fitted.obs["cell_type"] = CHANGES[change](fitted.obs["cell_type"])
    assert top(fitted, 5) == get_scanpy_top(fitted) == expected_top
    with pytest.raises(ValueError, match=r"'cell_type'.* have changed.*ensemble again"):
        rv.tl.split_test(fitted)


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_cell_names_may_repeat():
    adata = small()
    adata.obs_names = [f"cell{number % 150}" for number in range(adata.n_obs)]
    subset = run(adata)[::-2].copy()
    assert list(read_current_labels(subset)) == list(subset.obs["cell_type"])
    subset.obs["cell_type"] = subset.obs["cell_type"].map(ROTATE)
    assert top(subset, 5) == rename_keys(ROTATE, top(adata, 5))


def test_cells_may_be_renamed_and_the_column_deleted(fitted):
    expected_top = top(fitted, 5)
    fitted.obs_names += "-1"
    rename_labels(fitted, ROTATE)
    assert list(read_current_labels(fitted)) == list(fitted.obs["cell_type"])
    assert top(ad.AnnData(uns=fitted.uns), 5) == rename_keys(ROTATE, expected_top)
