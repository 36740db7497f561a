import numpy as np
import pandas as pd
import pytest
from helpers import run, saved_and_read, sets

import resvae as rv
from resvae._storage.results import read_result
from resvae._storage.tables import list_table_names, write_table


def test_select_drops_only_what_depends_on_the_sets(fitted):
    rv.tl.score_cells(fitted)
    rv.tl.overlap(fitted, n_features=5)
    rv.tl.select(fitted, fdr=0.050001)
    assert "score_cells" in list_table_names(fitted, "resvae")
    rv.tl.select(fitted, cutoff=2)
    assert list_table_names(fitted, "resvae") == ["overlap", "overlap_features"]
    assert list(run(fitted).uns) == ["resvae"]


@pytest.mark.parametrize("key", ["resvae", "other"])
def test_a_table_replaces_another_of_its_name(adata, key):
    run(adata, key_added=key)
    for tool, column in [(rv.tl.score_cells, "n_found"), (rv.tl.consistency, "agreement")] * 2:
        tool(adata, key=key, key_added="mine")
        assert column in rv.get.table(adata, "mine", key=key)


def test_derived_results_are_dropped_with_their_fit(mdata):
    rv.tl.compare(run(mdata), "type0", "type1")
    rv.tl.consistency(mdata, key="resvae_compare", modality="rna")
    compared = sets(mdata, key="resvae_compare", modality="rna")
    rv.tl.select(mdata, cutoff=2)
    assert sets(mdata, key="resvae_compare", modality="rna") == compared
    run(mdata, modality="rna")
    assert list(mdata["rna"].uns) == ["resvae"]
    assert list(mdata.uns["resvae_compare"]["modalities"]) == ["atac"]
    mdata["atac"].uns["resvae"] = mdata["rna"].uns["resvae"]
    with pytest.raises(ValueError, match="which is gone"):
        rv.get.features(mdata, key="resvae_compare")


def test_a_shared_table_is_stored_once_and_depends_on_each_modality(mdata, tmp_path):
    table = pd.DataFrame({"group": ["type0", ""], "a/b": [1.5, 2.0]})
    write_table(run(mdata), "resvae", "joint", table, shared_by=["rna", "atac"])
    assert [list(each.uns.get("resvae_tables", [])) for each in (mdata, *mdata.mod.values())] == [
        ["resvae: joint"],
        [],
        [],
    ]
    mdata = saved_and_read(mdata, tmp_path / "a.h5mu")
    mdata["rna"].rename_categories("cell_type", ["B", "T", "NK"])
    for modality in (None, "rna", "atac"):
        pd.testing.assert_frame_equal(rv.get.table(mdata, "joint", modality=modality), table.replace("type0", "B"))
    rv.tl.select(mdata, cutoff=2, modality="atac")
    assert "resvae_tables" not in mdata.uns


def test_a_linked_table_is_dropped_when_either_modality_changes(mdata):
    write_table(run(mdata), "resvae", "t", pd.DataFrame({"x": [1]}), modality="rna", linked_modality=["atac"])
    assert list_table_names(mdata, "resvae") == list_table_names(mdata["rna"], "resvae") == ["t"]
    rv.tl.select(mdata, cutoff=2, modality="atac")
    assert list_table_names(mdata, "resvae") == []


def test_lists_of_labels_follow_renames(adata):
    adata.rename_categories("cell_type", ["a", "a + b", "c"])
    write_table(run(adata), "resvae", "t", pd.DataFrame({"positive": ["a + b + c", "a + c", ""]}))
    adata.rename_categories("cell_type", ["c", "B", "a"])
    assert rv.get.table(adata, "t")["positive"].tolist() == ["B + a", "c + a", ""]


def test_a_later_format_is_refused_and_kept(fitted):
    rv.tl.consistency(fitted)
    fitted.uns["resvae_tables"]["resvae: consistency"]["format_version"] += 1
    rv.tl.overlap(fitted)
    with pytest.raises(ValueError, match="Upgrade"):
        rv.get.table(fitted, "consistency")


def test_consistency_and_the_members_agree_with_the_sets(adata):
    """Two halves of one type have the same strong markers, which a comparison of the halves must not select."""
    labels = adata.obs["cell_type"].astype(str)
    adata.obs["cell_type"] = labels.mask((labels == "type0") & (np.arange(adata.n_obs) % 2 == 0), "half")
    rv.tl.compare(run(adata), "half", "type0")
    for key in ("resvae", "resvae_compare"):
        rv.tl.consistency(adata, key=key)
        counts = rv.get.table(adata, "consistency", key=key).groupby("group", sort=False)["n_selected"].first()
        assert counts.to_dict() == {group: len(features) for group, features in sets(adata, key=key).items()}
        member_counts = np.median(read_result(adata, key).selection.member_cutoffs[0], axis=0)
        assert (counts > 0).tolist() == (member_counts > 0).tolist() == [key == "resvae"] * len(counts)
