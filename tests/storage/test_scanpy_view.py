import anndata as ad
import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import everything, run, sets, small, top, truth

import resvae as rv


def build_log_normalized():
    adata = small()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def run_variant(kind):
    """Return the object that scanpy is given, and the key."""
    adata = build_log_normalized()
    if kind == "MuData":
        mdata = md.MuData({"rna": adata})
        mdata.obs["joint"] = adata.obs["cell_type"]
        return run(mdata, "joint")["rna"], "resvae"
    if kind in ("integer", "boolean"):
        codes = adata.obs["cell_type"].cat.codes
        adata.obs["label"] = codes if kind == "integer" else codes == 0
        return run(adata, "label"), "resvae"
    run(adata, reference="type0" if kind == "reference" else None)
    if kind == "compare":
        rv.tl.compare(adata, {"merged": ["type0", "type1"], "type2": ["type2"]})
    return adata, "resvae_compare" if kind == "compare" else "resvae"


@pytest.mark.parametrize("kind", ["integer", "boolean", "MuData", "reference", "compare"])
def test_scanpy_reads_the_result(kind):
    adata, key = run_variant(kind)
    expected = everything(adata, key=key).set_index(["group", "feature"])
    actual = sc.get.rank_genes_groups_df(adata, None, key=key).set_index(["group", "names"])
    np.testing.assert_array_equal(actual["logfoldchanges"], expected["log2fc"][actual.index])
    group, options = expected.index[0][0], {"key": key, "dendrogram": False, "show": False}

    shown = {"values_to_plot": "logfoldchanges", "return_fig": True, **options}
    matrix = sc.pl.rank_genes_groups_matrixplot(adata, n_genes=-5, **shown)
    assert list(matrix.var_names[:5]) == top(adata, 5, key=key, direction="down")[group][::-1]
    assert matrix.values_df.loc[group].iloc[0] == expected["log2fc"][group, matrix.var_names[0]]
    # scanpy's dot plot wants a value for every category, so it cannot colour its own result with a reference either.
    if kind not in ("reference", "compare"):
        dots = sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, **shown)
        assert set(dots.dot_color_df.index) == set(sets(adata))
        sc.tl.filter_rank_genes_groups(adata, key=key, max_out_group_fraction=1.1)
        assert sets(adata, key="rank_genes_groups_filtered")[group]
    sc.pl.rank_genes_groups(adata, key=key, n_genes=2, show=False)
    sc.pl.rank_genes_groups_violin(adata, groups=[group], key=key, n_genes=1, strip=False, show=False)
    for plot in ("dotplot", "heatmap", "tracksplot", "stacked_violin"):
        getattr(sc.pl, f"rank_genes_groups_{plot}")(adata, n_genes=1, **options)
    assert sc.tl.marker_gene_overlap(adata, truth(adata), key=key).to_numpy().max() == 10
    plt.close("all")


def test_the_users_column_stays_as_it_is(adata):
    adata.obs["cluster"] = adata.obs["cell_type"].cat.codes
    assert run(adata, "cluster").obs["cluster"].dtype == np.int8


def test_a_filtered_result_is_read_as_filtered():
    adata = run(build_log_normalized())
    whole, key = sets(adata), "filtered"
    sc.tl.filter_rank_genes_groups(adata, key="resvae", key_added=key, max_out_group_fraction=0.4)
    kept = {label: list(names.dropna()) for label, names in pd.DataFrame(adata.uns[key]["names"]).items()}
    assert top(adata, 300, key=key) == kept
    assert sets(adata, key=key) == {label: whole[label] & set(kept[label]) for label in whole} != whole == sets(adata)

    rv.tl.overlap(adata, key)
    pairs = rv.get.table(adata, "overlap").query("group_a == group_b")
    assert list(pairs["n_b"]) == [len(features) for features in sets(adata, key=key).values()]
    rv.tl.consensus(adata, ["resvae", key], n_features=None)
    ranked = rv.get.table(adata, "consensus").dropna(subset="rank_filtered")
    assert set(ranked.query("group == 'type0'")["feature"]) == set(kept["type0"])

    with pytest.raises(ValueError, match="filter again"):
        rv.tl.select(adata, key=key, cutoff=2)
    sc.tl.filter_rank_genes_groups(adata, key="resvae", key_added=key, max_out_group_fraction=0.9)
    with pytest.raises(KeyError, match="no table"):
        rv.get.table(adata, "overlap")
    filtered = sets(adata, key=key)
    adata.rename_categories("cell_type", ["a", "b", "c"])
    assert sets(run(adata, rng=1), key=key) == dict(zip("abc", filtered.values(), strict=True))


def test_a_second_factor_can_be_filtered():
    adata = build_log_normalized()
    adata.obs["half"] = np.resize(["x", "y"], adata.n_obs)
    run(adata, ["half", "cell_type"])
    sc.tl.filter_rank_genes_groups(adata, key="resvae_cell_type", key_added="filtered", max_out_group_fraction=0.4)
    kept = {label: list(names.dropna()) for label, names in pd.DataFrame(adata.uns["filtered"]["names"]).items()}
    assert top(adata, 300, key="filtered", factor="cell_type") == kept
    rv.tl.overlap(adata, key="filtered", factor="cell_type")
    assert set(rv.get.table(adata, "overlap_features", key="filtered")["feature"]) <= set().union(*kept.values())
    rv.tl.compare(adata, "type0", "type1", key="filtered")
    assert adata.uns["resvae_compare"]["fit_of"] == "resvae"


def test_a_large_view_keeps_both_ends(monkeypatch):
    monkeypatch.setattr("resvae._storage.scanpy_view._MAX_WHOLE_SIZE", 100)
    monkeypatch.setattr("resvae._storage.scanpy_view._ROWS_PER_END", 10)
    monkeypatch.setattr("resvae._storage.scanpy_view._SHARED_ROWS_PER_END", 10)
    adata = run(small())
    names = list(adata.uns["resvae"]["names"]["type1"])
    assert len(names) < 100
    assert (names[:10], names[:-11:-1]) == (top(adata, 10)["type1"], top(adata, 10, direction="down")["type1"])


def test_a_subset_of_a_backed_file_is_refused_before_training_and_can_be_read(fitted, tmp_path, no_training):
    fitted.write_h5ad(tmp_path / "a.h5ad")
    subset = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")[:150]
    with pytest.raises(ValueError, match="to_memory"):
        run(subset)
    assert sets(subset) == sets(fitted)


@pytest.mark.parametrize("mode", ["backed", "subset on disk", "lazy", "view"])
def test_numbered_labels_in_objects_that_are_not_plain(adata, tmp_path, mode):
    adata.obs["cluster"] = adata.obs["cell_type"].cat.codes
    adata.write_h5ad(tmp_path / "a.h5ad")
    if mode == "lazy":
        opened = ad.experimental.read_lazy(tmp_path / "a.h5ad")
    else:
        opened = adata[:] if mode == "view" else ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    opened = opened[:].copy(tmp_path / "b.h5ad") if mode == "subset on disk" else opened
    assert set(top(run(opened, "cluster"), 5)["0"]) <= truth(adata)["type0"]
    assert not adata.uns
