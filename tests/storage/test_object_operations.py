"""No operation on the object makes a getter return the genes of another label or of another run."""

import pickle

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import everything, run, sets, small, top

import resvae as rv
from resvae._storage.files import read_annotations
from resvae._storage.tables import list_table_names

SWAP = {"type0": "type1", "type1": "type0", "type2": "type2"}
SWAPS = {
    "rename_categories": lambda labels: labels.cat.rename_categories(SWAP),
    "map": lambda labels: labels.map(SWAP),
    "text": lambda labels: labels.astype(str).map(SWAP),
    "text to category": lambda labels: labels.astype(str).map(SWAP).astype("category"),
}


def renumber(adata):
    adata = adata.copy()
    adata.obs_names = np.arange(adata.n_obs).astype(str)
    return adata


@pytest.fixture(scope="module")
def _sorted():
    """Equally large labels in consecutive blocks, where neither cell counts nor cell numbers tell labels apart."""
    adata = small(label_sizes=(60, 60, 60))
    return run(renumber(adata[np.argsort(adata.obs["cell_type"].cat.codes, kind="stable")]))


@pytest.fixture
def fitted(_sorted):
    return pickle.loads(pickle.dumps(_sorted))


@pytest.mark.parametrize("cells", [np.s_[120:], np.s_[::-1], np.s_[60:], np.s_[:0]], ids=str)
def test_renumbering_cells_changes_nothing(fitted, cells):
    assert sets(renumber(fitted[cells])) == sets(fitted[cells]) == sets(fitted)


@pytest.mark.parametrize("swap", SWAPS)
def test_a_swap_is_followed(fitted, swap):
    expected = {SWAP[label]: genes for label, genes in sets(fitted).items()}
    fitted.obs["cell_type"] = SWAPS[swap](fitted.obs["cell_type"])
    assert sets(renumber(fitted[::-1])) == sets(fitted) == expected


def test_a_swap_with_further_edits_is_refused_until_the_next_run(fitted):
    expected = sets(fitted)["type0"]
    rv.tl.consistency(fitted)
    fitted.obs["cell_type"] = np.roll(fitted.obs["cell_type"].astype(str).map(SWAP), 2)
    for read in (sets, lambda adata: rv.get.table(adata, "consistency")):
        with pytest.raises(ValueError, match=r"obs\['cell_type'\].*now names cells of"):
            read(fitted)
    assert len(sets(run(fitted))["type1"] & expected) >= 0.8 * len(expected)


def test_without_codes_a_swap_is_refused_and_rename_categories_is_followed(fitted):
    expected = sets(fitted)
    del fitted.obsm["resvae_label_codes"]
    swapped = fitted.copy()
    swapped.obs["cell_type"] = swapped.obs["cell_type"].cat.rename_categories(SWAP)
    with pytest.raises(ValueError, match="either reordered or swapped"):
        sets(swapped)
    fitted.rename_categories("cell_type", list(SWAP.values()))
    assert sets(fitted)["type1"] == expected["type0"]


def test_without_codes_cell_counts_identify_a_reordering(adata):
    expected = sets(run(adata))
    del adata.obsm["resvae_label_codes"]
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.reorder_categories(["type2", "type0", "type1"])
    assert sets(adata) == expected


def test_a_swap_in_a_copy_does_not_reach_absent_labels(fitted):
    expected, subset = sets(fitted), fitted[120:].copy()
    fitted.rename_categories("cell_type", list(SWAP.values()))
    assert sets(subset) == {f"{name} (former)" if name != "type2" else name: genes for name, genes in expected.items()}


@pytest.fixture(scope="module")
def two_runs():
    """Runs with swapped labels, the second with samples, a derived result and a table."""
    first, second = small(), small()
    second.obs["cell_type"] = second.obs["cell_type"].map(SWAP)
    second.obs["donor"] = np.resize(list("wxyz"), second.n_obs)
    rv.tl.compare(run(second, sample_key="donor"), "type0", "type1")
    rv.tl.consistency(second)
    return run(first), second


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_concatenation_keeps_the_first_result_whole(two_runs, join):
    merged = ad.concat(two_runs, uns_merge="first", join=join, index_unique="-")
    pd.testing.assert_frame_equal(everything(merged), everything(two_runs[0]))
    assert list_table_names(merged, "resvae") == []
    with pytest.raises(ValueError, match="which is gone"):
        sets(merged, key="resvae_compare")
    first = two_runs[0].copy()
    for adata in (merged, first):
        rv.tl.compare(adata, "type0", "type1")
    assert sets(merged, key="resvae_compare") == sets(first, key="resvae_compare")


@pytest.mark.parametrize("uns_merge", ["same", "unique", "only"])
def test_a_mixture_of_results_is_refused_and_can_be_replaced(two_runs, uns_merge):
    merged = ad.concat(two_runs, uns_merge=uns_merge, index_unique="-")
    with pytest.raises(ValueError, match=r"Run rv\.tl\.ensemble"):
        sets(merged)
    assert list_table_names(merged, "resvae") == []
    assert sets(run(merged))["type2"]


def test_the_remains_of_a_mixture_do_not_enter_another_result(two_runs):
    remains = ad.concat(two_runs, uns_merge="same", index_unique="-")
    third = run(small()[:, ::-1].copy())
    with pytest.raises(ValueError, match="ensemble again"):
        sets(ad.concat([remains, third], uns_merge="first", index_unique="-"))


@pytest.mark.parametrize("uns_merge", ["same", "unique", "first"])
def test_splitting_and_concatenating_keeps_the_result(fitted, uns_merge):
    rv.tl.consistency(fitted)
    merged = ad.concat([fitted[100:].copy(), fitted[:100].copy()], uns_merge=uns_merge)
    pd.testing.assert_frame_equal(everything(merged), everything(fitted))
    assert list_table_names(merged, "resvae") == ["consistency"]


def test_a_view_does_not_write_to_its_parent(fitted):
    expected, view = sets(fitted), fitted[::2]
    rv.tl.select(view, cutoff=1)
    assert sets(view) == {label: set(genes) for label, genes in top(fitted, 1).items()}
    assert sets(fitted) == expected


def test_a_subset_of_a_mudata_follows_a_swap_in_its_own_obs(adata):
    mdata = md.MuData({"rna": adata})
    mdata.obs["joint"] = adata.obs["cell_type"]
    expected = sets(run(mdata, "joint"))
    mdata.obs["joint"] = mdata.obs["joint"].map(SWAP)
    assert sets(mdata[::3])["type1"] == sets(mdata[::3].copy())["type1"] == expected["type0"]


def test_the_annotations_of_a_file_include_the_label_codes(fitted, tmp_path):
    fitted.obs["cell_type"] = fitted.obs["cell_type"].map(SWAP)
    fitted.write_h5ad(tmp_path / "a.h5ad")
    assert sets(read_annotations(tmp_path / "a.h5ad")) == sets(fitted)
