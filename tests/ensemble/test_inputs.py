import anndata as ad
import mudata as md
import muon as mu
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import QUICK, assert_same_result, everything, jaccard, real, run, sets, small, top, truth
from scipy import sparse

import resvae as rv


def reverse_indices(matrix):
    order = np.concatenate([np.arange(a, b)[::-1] for a, b in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True)])
    return sparse.csr_matrix((matrix.data[order], matrix.indices[order], matrix.indptr), matrix.shape)


def widen_indices(matrix):
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def store_zeros(matrix):
    full = sparse.csr_matrix(matrix.toarray() + 1)
    full.data -= 1
    return full


def make_read_only(matrix):
    for part in (matrix.data, matrix.indices, matrix.indptr):
        part.flags.writeable = False
    return matrix


CONVERSIONS = [
    lambda x: x.toarray(),
    lambda x: np.asfortranarray(x.toarray().astype(np.float16)),
    sparse.csc_matrix,
    sparse.csr_array,
    lambda x: x.astype(np.uint16),
    lambda x: x.astype(np.float64),
    reverse_indices,
    widen_indices,
    store_zeros,
    make_read_only,
]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_every_storage_gives_the_same_result_and_is_not_modified(adata, fitted, convert):
    adata.X = matrix = convert(adata.X)
    before = matrix.copy()
    assert_same_result(run(adata), fitted)
    assert adata.X is matrix
    for part in ("data", "indices") if sparse.issparse(matrix) else ("T",):
        np.testing.assert_array_equal(getattr(matrix, part), getattr(before, part))


def test_booleans_are_ones(adata):
    other = adata.copy()
    adata.X, other.X = adata.X > 0, (adata.X > 0).astype(np.float32)
    assert_same_result(run(adata), run(other))


def test_sparse_input_is_never_dense_as_a_whole(adata, monkeypatch):
    for kind in (sparse.csr_matrix, sparse.csr_array):
        original = kind.toarray

        def guarded(self, *args, original=original, **kwargs):
            assert self.shape != adata.shape
            return original(self, *args, **kwargs)

        monkeypatch.setattr(kind, "toarray", guarded)
    assert all(sets(run(adata, config=[QUICK, rv.Config(pools_per_label=None)])).values())


@pytest.mark.parametrize("target_sum", [None, 1, 1e4, 1e6])
@pytest.mark.parametrize("base", ["no log", None, 2])
def test_normalised_and_logged_values_give_the_sets_of_the_counts(adata, fitted, target_sum, base):
    sc.pp.normalize_total(adata, target_sum=target_sum)
    if base != "no log":
        sc.pp.log1p(adata, base=base)
        del adata.uns["log1p"]
    assert sets(run(adata)) == sets(fitted)


def test_deep_normalised_values_give_nearly_the_same_sets():
    counts = small(mean_count=300)
    logged = counts.copy()
    sc.pp.normalize_total(logged, target_sum=1e4)
    sc.pp.log1p(logged)
    actual, expected = sets(run(logged)), sets(run(counts))
    assert min(jaccard(actual[name], expected[name]) for name in expected) > 0.8


def test_scaled_x_falls_back_to_raw_with_a_message(caplog):
    adata = sc.datasets.pbmc68k_reduced()
    adata.layers.pop("counts")
    run(adata, "bulk_labels")
    assert ".raw is used" in caplog.text
    assert adata.uns["resvae"]["params"]["use_raw"]
    assert "CD79A" in rv.get.feature_sets(adata)["CD19+ B"][:5]


def test_x_is_preferred_to_raw(adata, fitted):
    adata.raw = small(rng=5)
    assert_same_result(run(adata), fitted)
    assert sets(run(adata, use_raw=True)) != sets(fitted)


def test_scaled_x_without_raw_lists_the_usable_layers(adata, fitted):
    adata.layers["umis"] = adata.X.copy()
    adata.X = adata.layers["scaled"] = sc.pp.scale(adata.X.toarray())
    with pytest.raises(ValueError, match=r"usable layers: 'umis'\."):
        run(adata)
    assert_same_result(run(adata, layer="umis"), fitted)


def test_binarised_values_work(adata):
    mu.atac.pp.binarize(adata)
    found = top(run(adata), 10)
    assert np.mean([len(markers & set(found[name])) for name, markers in truth(adata).items()]) >= 6


def test_tfidf_falls_back_to_the_counts_layer(adata, fitted):
    counts = adata.X.copy()
    mu.atac.pp.tfidf(adata)
    with pytest.raises(ValueError, match="counts"):
        run(adata)
    adata.layers["counts"] = counts
    assert_same_result(run(adata), fitted)


def test_a_small_panel_is_selected_by_sign_and_evidence():
    table = everything(run(small(n_genes=10, n_markers=2, mean_count=30)))
    assert table["selected"].any()
    assert table["selected"].equals((table["weight"] > 0) & (table["log2fc"] > 0) & (table["pval_adj"] <= 0.05))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinite"), (-3, "negative")])
def test_one_bad_value_anywhere_is_an_error(value, message):
    adata = small(label_sizes=(400, 400))
    adata.X.data[-5] = value
    with pytest.raises(ValueError, match=message):
        run(adata)
    assert not adata.uns


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": None}, "Give groupby"),
        ({"groupby": "celltype"}, "Did you mean 'cell_type'"),
        ({"layer": "count"}, "Did you mean 'counts'"),
        ({"mask_var": "marker"}, "Did you mean 'marker_of'"),
        ({"mask_var": "base_mean"}, "boolean"),
        ({"mask_var": np.zeros(300, bool)}, "fewer than two"),
        ({"memberships": "fate"}, "Did you mean 'fates'"),
        ({"groupby": "one"}, "at least two labels"),
        ({"groupby": "continuous"}, "continuous.*pseudotime="),
        ({"groupby": "barcode"}, "distinct"),
        ({"groupby": ["cell_type", "copy"]}, "fully confounded"),
        ({"batch_key": "copy"}, "fully confounded"),
        ({"memberships": "negative"}, "negative"),
        ({"memberships": "with_nan"}, "NaN"),
        ({"reference": "Type0"}, "Did you mean 'type0'"),
        ({"reference": {"celltype": "type0"}}, "Did you mean 'cell_type'"),
        ({"sample_key": "copy"}, "no replicates"),
        ({"sample_key": "cell_type"}, "both the labels and their replicates"),
        ({"within": "copy"}, "fully confounded"),
        ({"within": "cell_type"}, "given twice"),
        ({"modality": "rna"}, "needs a MuData"),
        ({"use_raw": True}, "no .raw"),
        ({"n_members": 0}, "n_members"),
        ({"n_members": 5000}, "n_members"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"cutoff": "knee"}, "cutoff"),
        ({"fdr": 5}, "fdr"),
        ({"aggregation": "RRA"}, "Did you mean 'rra'"),
        ({"accelerator": "tpu"}, "accelerator"),
        ({"key_added": "a/b"}, "without '/'"),
    ],
)
def test_bad_arguments_fail_early_and_change_nothing(adata, options, message):
    adata.layers["counts"], n = adata.X, adata.n_obs
    adata.obs = adata.obs.assign(
        one="a", continuous=np.linspace(0, 1, n), barcode=adata.obs_names, copy=adata.obs["cell_type"]
    )
    adata.obsm.update(fates=np.ones((n, 2)), negative=-np.ones((n, 2)), with_nan=np.full((n, 2), np.nan))
    before = adata.obs.copy()
    with pytest.raises(ValueError, match=message):
        run(adata, **options)
    assert not adata.uns
    pd.testing.assert_frame_equal(adata.obs, before)


def test_missing_matrix_and_repeated_features_are_errors(adata):
    with pytest.raises(ValueError, match="X is None"):
        run(ad.AnnData(obs=adata.obs, var=adata.var))
    adata.var_names = ["twice", "twice", *adata.var_names[2:]]
    with pytest.raises(ValueError, match="var_names_make_unique"):
        run(adata)


def test_misspelt_keys_and_groups_suggest_the_nearest(fitted):
    with pytest.raises(KeyError, match="Did you mean 'resvae'"):
        rv.get.features(fitted, key="resave")
    with pytest.raises(KeyError, match="Did you mean 'type0'"):
        rv.get.features(fitted, "Type0")


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_view_gets_the_result_and_its_parent_does_not(adata):
    assert_same_result(run(adata[10:, 5:]), run(adata[10:, 5:].copy()))
    assert not adata.uns


def test_a_mask_chooses_the_features_and_changes_none_of_their_statistics(adata, fitted):
    adata.var["some"] = (adata.var["marker_of"] == "type0") | (np.arange(adata.n_vars) % 5 == 0)
    masked, whole = (everything(data).set_index(["group", "feature"]) for data in (run(adata, mask_var="some"), fitted))
    assert set(masked.index.levels[1]) == set(adata.var_names[adata.var["some"]])
    columns = ["log2fc", "pval", "weight"]
    pd.testing.assert_frame_equal(masked[columns], whole.loc[masked.index, columns], rtol=0.02, atol=0.002)


def test_sorted_cells_and_repeated_cell_names_change_nothing(adata, fitted):
    adata = adata[np.argsort(adata.obs["cell_type"], kind="stable")].copy()
    adata.obs_names = ["cell"] * adata.n_obs
    assert sets(run(adata)) == sets(fitted)


def test_cells_without_a_label_or_counts_are_left_out_and_counted(adata, caplog):
    expected = run(adata[12:].copy())
    adata.obs.iloc[:7, 0] = np.nan
    adata.X = sparse.diags((np.arange(adata.n_obs) >= 12) * 1.0) @ adata.X
    assert_same_result(run(adata), expected)
    assert caplog.messages == ["7 cells have no label and are left out.", "5 cells have no counts and are left out."]


def test_real_missing_labels(caplog):
    assert "nan" not in sets(run(real("kang_harmony.h5ad")))
    assert "891 cells have no label" in caplog.text


@pytest.mark.parametrize(
    "recode",
    [
        lambda labels: labels.cat.codes,
        lambda labels: labels.cat.codes.astype(float),
        lambda labels: labels.astype(str),
        lambda labels: labels.cat.set_categories(["unused", "type2", "type0", "type1"]),
    ],
)
def test_the_type_and_order_of_labels_do_not_matter(adata, fitted, recode):
    adata.obs["cell_type"] = recode(adata.obs["cell_type"])
    found = rv.get.feature_sets(run(adata))
    assert {f"type{name[-1]}": own for name, own in found.items()} == rv.get.feature_sets(fitted)


def test_two_labels_mirror_each_other(adata):
    adata.obs["flag"] = adata.obs["cell_type"] == "type0"
    up, down = (rv.get.feature_sets(run(adata, "flag"), direction=direction) for direction in ("up", "down"))
    assert up["True"]
    assert (up["True"], up["False"]) == (down["False"], down["True"])


def test_a_tiny_label_is_named_and_the_others_are_fitted(adata):
    adata.obs["cell_type"] = ["rare", "rare", *adata.obs["cell_type"][2:]]
    with pytest.warns(UserWarning, match="'rare'"):
        run(adata)
    assert_same_result(adata, run(adata[2:].copy()))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_undetected_features_rank_last_even_if_a_cutoff_asks_for_more(adata, direction):
    adata.X = adata.X @ sparse.diags((np.arange(adata.n_vars) >= 2) * 1.0)
    table = everything(run(adata, cutoff=10_000, fdr=None), direction=direction)
    undetected = table[table["feature"].isin(adata.var_names[:2])]
    assert (undetected["rank"] > np.count_nonzero(adata.X.sum(axis=0))).all()
    assert not undetected["selected"].any()
    assert not table.drop(columns=["rejection_reason", "log2fc_se"]).isna().any(axis=None)
    assert table["log2fc_se"].isna().equals(table["rejection_reason"] == "not detected")


def test_the_same_label_in_two_factors_is_kept_apart(adata):
    adata.obs["other"] = np.where(np.arange(adata.n_obs) % 2, "type0", "x")
    found = sets(run(adata, ["cell_type", "other"]))
    assert found["cell_type:type0"]
    assert not found["other:type0"]
    with pytest.raises(ValueError, match="factor="):
        rv.get.features(adata, "type0")
    assert set(sc.get.rank_genes_groups_df(adata, None, key="resvae_other")["group"]) == {"type0", "x"}
    assert "resvae_other" not in run(adata).uns


@pytest.mark.parametrize("location", ["global", "other modality", "prefixed"])
def test_mudata_labels_are_found_and_aligned_by_name(adata, location):
    atac = adata[np.random.default_rng(0).permutation(adata.n_obs)[:150]].copy()
    atac.var_names = "peak" + atac.var_names
    expected = run(atac.copy())
    del atac.obs["cell_type"]
    labels = adata.obs.pop("cell_type") if location == "global" else None
    mdata = md.MuData({"rna": adata, "atac": atac})
    if location == "global":
        mdata.obs["cell_type"] = labels
    run(mdata, "rna:cell_type" if location == "prefixed" else "cell_type", modality="atac")
    assert sets(mdata) == sets(expected)
    assert "resvae" not in mdata["rna"].uns


def test_mudata_options_by_modality(mdata):
    run(mdata, mask_var={"atac": np.arange(300) < 100}, config={"rna": QUICK})
    assert everything(mdata, group="type0")["modality"].value_counts().to_dict() == {"rna": 300, "atac": 100}
    with pytest.raises(ValueError, match="modality="):
        rv.get.feature_sets(mdata)
    with pytest.raises(KeyError, match="Did you mean 'atac'"):
        run(mdata, modality="ATAC")


@pytest.mark.usefixtures("no_training")
def test_one_unusable_modality_stops_all(mdata):
    mdata["atac"].X.data[-1] = np.nan
    with pytest.raises(ValueError, match=r"Modality 'atac'.*NaN"):
        run(mdata)
    assert not mdata["rna"].uns
