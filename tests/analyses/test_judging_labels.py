from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import QUICK, jaccard, real, run, saved_and_read, sets, small
from sklearn import metrics

import resvae as rv
from resvae._stats.mixtures import fit_two_label_mixtures
from resvae._storage.results import read_result
from resvae.tl._consistency import build_consistency_table


@pytest.fixture(scope="module")
def troubled():
    adata = rv.datasets.planted_markers((160, 160, 60, 20, 12, 4), n_genes=600, mean_count=1)
    labels = adata.obs["cell_type"].astype(str).replace({"type2": "mixed", "type3": "mixed"})
    adata.obs["cell_type"] = labels
    first, second = (np.flatnonzero(labels == name)[:50] for name in ("type0", "type1"))
    obs = pd.DataFrame({"cell_type": "a/b doublets"}, [f"doublet{number}" for number in range(50)])
    doublets = ad.AnnData(adata.X[first] + adata.X[second], obs, adata.var[[]])
    adata = ad.concat([adata[np.setdiff1d(np.arange(adata.n_obs), [first, second])], doublets])
    rv.tl.split_test(adata, "cell_type", n_members=3)
    return adata


def test_mixtures_and_doublets_are_flagged_and_small_labels_are_not(troubled, tmp_path):
    found = rv.get.table(saved_and_read(troubled.copy(), tmp_path / "split.h5ad"), "split_test").set_index("group")
    expected = {"a/b doublets": "doublet", "mixed": "mixed", "type5": "too small"}
    assert found["verdict"].to_dict() == dict.fromkeys(found.index, "uniform") | expected
    assert set(found.loc["a/b doublets", ["parent_1", "parent_2"]]) == {"type0", "type1"}
    assert (troubled.obs["split_test_parts"] == "mixed 2").sum() == 20


def test_the_halves_are_a_result_of_their_own(troubled):
    halves = sets(troubled, key="split_test")
    found = rv.get.table(troubled, "split_test").set_index("group")
    assert found["jaccard"]["type0"] == jaccard(halves["type0 1"], halves["type0 2"]) > 0.7
    assert troubled.obs["split_test"].value_counts()[["type0 1", "type0 2"]].tolist() == [55, 55]


def test_the_split_test_figure(troubled):
    found, ax = rv.get.table(troubled, "split_test"), rv.pl.split_test(troubled)
    for bars, column in zip(ax.containers, ["jaccard", "disputed"], strict=True):
        np.testing.assert_allclose(bars.datavalues, found[column])
    assert [text.get_text()[:10] for text in ax.texts] == ["doublet of", "mixed", "", "", "", "too small"]


def test_a_batch_is_no_mixture_and_is_taken_from_the_result(adata):
    adata.obs["batch"] = np.where(np.arange(adata.n_obs) % 2, "x", "y")
    counts = adata.X.toarray()
    counts[::2, :100] *= 4
    adata.layers["counts"], adata.X = counts, None
    rv.tl.split_test(run(adata, batch_key="batch", layer="counts"), n_members=3)
    assert not rv.get.table(adata, "split_test")["flagged"].any()


def test_a_blend_is_recovered():
    profiles = np.random.default_rng(0).dirichlet(np.ones(50), 4)
    profiles[3] = 0.7 * profiles[2] + 0.3 * profiles[0]
    fits = fit_two_label_mixtures(np.stack([profiles, profiles]))
    assert fits[3] == pytest.approx((2, 0, 0.7, 0), abs=1e-9)
    assert fits[1][3] > 0.5


def test_monocyte_halves_agree_and_differ_from_b_cells():
    adata = real("kang_ifnb.h5ad")
    rv.tl.split_test(adata, "cell_type")
    pairs = rv.get.table(adata, "overlap", key="split_test").set_index(["group_a", "group_b"])["jaccard"]
    assert pairs["CD14 Mono 1", "CD14 Mono 2"] >= 0.75
    assert pairs["CD14 Mono 1", "B 1"] < 0.05


def test_the_true_clustering_scores_best():
    adata = small(mean_count=2)
    points = adata.obsm["X_pca"] = sc.pp.pca(np.log1p(adata.X.toarray() / adata.X.sum(axis=1).A * 500), n_comps=5)
    adata.obs["too fine"] = adata.obs["cell_type"].astype(str) + np.where(np.arange(adata.n_obs) % 2, "a", "b")
    adata.obsm["soft"] = pd.get_dummies(adata.obs["cell_type"], dtype=float)
    rv.tl.score_clusterings(adata, ["cell_type", "too fine"], memberships="soft", n_members=3)
    true, fine, soft = rv.get.table(adata, "score_clusterings").itertuples()
    assert true.silhouette == soft.silhouette == pytest.approx(metrics.silhouette_score(points, adata.obs["cell_type"]))
    assert true.calinski_harabasz > fine.calinski_harabasz
    assert true.davies_bouldin < fine.davies_bouldin
    assert true.dice_nearest < 0.1 < 0.7 < fine.dice_nearest
    assert (true.n_supported, true.n_unsupported, fine.n_supported, fine.n_unsupported) == (3, 0, 0, 6)
    assert (true.recommended, fine.recommended, soft.recommended) == (True, False, False)
    assert list(adata.uns) == ["resvae_tables"]
    ax = rv.pl.clustering_scores(adata)
    assert [label.get_fontweight() for label in ax.get_yticklabels()] == ["bold", "normal", "normal"]
    assert ax.images[0].get_array()[1, :6].tolist() == [0] * 6
    assert ax.texts[0].get_text() == f"{true.silhouette:.2f}"


def test_tools_that_train_take_one_modality(mdata):
    mdata.obsm["X_pca"] = mdata["rna"].X[:, :5].toarray()
    for tool in (rv.tl.split_test, rv.tl.score_clusterings):
        with pytest.raises(ValueError, match="modality="):
            tool(mdata, "cell_type")
        tool(mdata, "cell_type", modality="atac", n_members=2, config=QUICK, max_cells=60)
    assert set(mdata["atac"].uns["resvae_tables"]) >= {"split_test", "score_clusterings"}
    assert mdata["atac"].obs["split_test"].count() == 60 + 60 + 50


def test_an_outlying_member_and_an_unstable_label_are_seen(marked):
    result, rng = read_result(marked, "resvae"), np.random.default_rng(0)
    assert not build_consistency_table(result)[["unstable", "outlying"]].any(axis=None)
    weights = result.get_member_weights(result.get_rows())
    weights[3, 0] = rng.permutation(weights[3, 0])
    weights[:, 2] = rng.permuted(weights[:, 2], axis=1)
    found = build_consistency_table(replace(result, source=weights))
    assert set(found["member"][found["outlying"]]) == {3}
    assert set(found["group"][found["unstable"]]) == {"type2"}
    assert found["correlation"][0] == pytest.approx(np.corrcoef(weights[0, 0], result.consensus.weight[0])[0, 1], 1e-3)


def test_scores_tell_the_labels_apart_in_other_cells(marked):
    other = small()[::2, ::-1][:, 20:].copy()
    sc.pp.normalize_total(other)
    sc.pp.log1p(other)
    rv.tl.score_cells(other, marked)
    best = other.obs.filter(like="score_cells_").idxmax(axis=1).str.removeprefix("score_cells_")
    assert (best == other.obs["cell_type"]).mean() > 0.95
    assert rv.get.table(other, "score_cells")["n_found"][0] == len(sets(marked)["type0"] & set(other.var_names))


def test_the_score_of_one_feature_is_its_z_score(marked):
    rv.tl.score_cells(marked, n_features=1)
    counts = marked.to_df()
    logged = np.log1p(
        counts[rv.get.feature_sets(marked)["type1"][0]] / counts.sum(axis=1) * counts.sum(axis=1).median()
    )
    # The mean and spread come from the fit's sums, which give those of the logs only nearly.
    np.testing.assert_allclose(marked.obs["score_cells_type1"], (logged - logged.mean()) / logged.std(), atol=0.25)


def test_a_score_does_not_depend_on_the_other_cells(marked):
    one_type = marked[marked.obs["cell_type"] == "type1"].copy()
    rv.tl.score_cells(marked)
    whole = marked.obs.filter(like="score_cells_")
    assert whole.mean().abs().max() < 0.1
    for reference in (None, marked):
        rv.tl.score_cells(one_type, reference)
        np.testing.assert_allclose(one_type.obs[whole.columns], whole.loc[one_type.obs_names], atol=1e-5)
    assert (one_type.obs[whole.columns].idxmax(axis=1) == "score_cells_type1").mean() > 0.95


def test_a_missing_set_scores_nan(marked):
    other = marked[:, ~marked.var_names.isin(sets(marked)["type0"])].copy()
    with pytest.warns(UserWarning, match="'type0' are empty or missing"):
        rv.tl.score_cells(other)
    assert other.obs.filter(like="score_cells_").isna().all().tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda adata: rv.tl.split_test(adata, key="none"), "groupby="),
        (lambda adata: rv.tl.split_test(adata, key_added="cell_type"), "overwrite"),
        (lambda adata: rv.tl.split_test(adata, n_member=3), "Did you mean 'n_members'"),
        (lambda adata: rv.tl.split_test(adata[:15].copy()), "10 or more cells"),
        (lambda adata: rv.tl.score_clusterings(adata), "candidates"),
        (lambda adata: rv.tl.score_clusterings(adata, "cell_type"), "sc.pp.pca"),
        (lambda adata: rv.tl.score_cells(ad.AnnData(np.ones((3, 3))), adata), "same kind of var_names"),
    ],
)
def test_bad_input(marked, no_training, call, message):
    with pytest.raises(ValueError, match=message):
        call(marked)
