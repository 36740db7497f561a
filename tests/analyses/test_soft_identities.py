import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import real, saved_and_read, sets, top
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import resvae as rv
from resvae._stats.fuzzy import compute_memberships, compute_stage_memberships, fit_c_means

EXPECTED = {
    "sA": ["burn"],
    "sB": ["early"],
    "sBmid": ["fork"],
    "sC": ["towards_C"],
    "sD": ["towards_D"],
    "sEndC": ["towards_C", "end_C"],
    "sEndD": ["towards_D", "end_D"],
}


@pytest.fixture
def fork():
    adata = rv.datasets.bifurcation()
    counts = adata.X.toarray()
    adata.obsm["X_pca"] = PCA(50, random_state=0).fit_transform(np.log1p(1000 * counts / counts.sum(1, keepdims=True)))
    return adata


def test_the_bifurcation_is_seeded_and_can_be_saved(tmp_path):
    adata = saved_and_read(rv.datasets.bifurcation(200), tmp_path / "fork.h5ad")
    assert (adata.X != rv.datasets.bifurcation(200).X).nnz == 0
    assert (adata.X != rv.datasets.bifurcation(200, rng=1).X).nnz > 0
    np.testing.assert_allclose(adata.obsm["memberships"].sum(axis=1), 1, rtol=1e-6)
    assert adata.obsm["memberships"].idxmax(axis=1).tolist() == adata.obs["cell_type"].tolist()


@pytest.mark.parametrize("labels", [{"groupby": "cell_type"}, {"memberships": "memberships"}, {"memberships": "soft"}])
def test_hard_and_soft_labels_recover_the_modules(fork, labels):
    rv.tl.soft_labels(fork, "cell_type", key_added="soft")
    rv.tl.ensemble(fork, n_members=5, **labels)
    factors = fork.var.query("kind == 'tf'")
    for state, found in sets(fork).items():
        assert set(factors.index[factors["module"].isin(EXPECTED[state])]) <= found
        assert "housekeeping" not in set(fork.var["kind"][list(found)])
        assert {"C": "D", "D": "C"}.get(state[-1]) not in set(factors["branch"][factors.index.isin(found)])


def test_c_means_finds_the_states_in_fifty_dimensions(fork):
    rv.tl.soft_labels(fork, n_clusters=7)
    memberships = fork.obsm["soft_labels"]
    assert adjusted_rand_score(memberships.idxmax(axis=1), fork.obs["cell_type"]) > 0.7
    between = fork.obsm["memberships"].max(axis=1) < 0.6
    assert memberships.max(axis=1)[between].mean() < memberships.max(axis=1)[~between].mean() - 0.05
    assert memberships.sum().is_monotonic_decreasing


def test_softening_has_known_memberships(tmp_path):
    adata = AnnData(obs=pd.DataFrame({"label": ["a/b", "a/b", "c", "c", None]}, list("vwxyz")))
    adata.obsm["X_pca"] = np.array([[-1.0], [1], [4], [4], [2]])
    rv.tl.soft_labels(adata, "label", fuzziness=2)
    memberships = saved_and_read(adata, tmp_path / "soft.h5ad").obsm["soft_labels"]
    np.testing.assert_allclose(memberships["a|b"], [25 / 26, 0.9, 0, 0, 0], atol=1e-6)
    assert memberships.loc["z"].sum() == 0


@given(st.integers(0, 1000), st.floats(1.05, 3))
def test_c_means_ends_at_a_fixed_point(seed, fuzziness):
    points = np.random.default_rng(seed).normal(size=(30, 2)) + 6 * (np.arange(30) % 2)[:, None]
    memberships = fit_c_means(points, points[:2], fuzziness)
    centres = [np.average(points, axis=0, weights=cluster**fuzziness) for cluster in memberships.T]
    np.testing.assert_allclose(compute_memberships(points, np.array(centres), fuzziness), memberships, atol=1e-4)


def test_stages_have_known_memberships_and_skip_cells_without_a_time(tmp_path):
    adata = AnnData(obs=pd.DataFrame({"time": [0, 1, 2, 30, 400, 500, np.inf, np.nan]}, list("stuvwxyz")))
    rv.tl.soft_labels(adata, pseudotime="time", n_clusters=2)
    stages = saved_and_read(adata, tmp_path / "stages.h5ad").obsm["soft_labels"]
    expected = {"stage 1": [1, 1, 2 / 3, 1 / 3, 0, 0, 0, 0], "stage 2": [0, 0, 1 / 3, 2 / 3, 1, 1, 0, 0]}
    pd.testing.assert_frame_equal(stages, pd.DataFrame(expected, adata.obs_names, dtype=np.float32))


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(2, 8))
def test_stages_follow_the_order_alone_and_none_is_redundant(times, stage_count):
    stages = compute_stage_memberships(np.array(times), stage_count)
    np.testing.assert_allclose(stages.sum(axis=1), 1)
    np.testing.assert_array_equal(stages, compute_stage_memberships(np.exp(times), stage_count))
    assert (np.diff((stages @ np.arange(stages.shape[1]))[np.argsort(times)]) > -1e-12).all()
    assert np.linalg.matrix_rank(stages) == stages.shape[1] <= stage_count


def test_ties_leave_fewer_stages():
    adata = AnnData(obs=pd.DataFrame({"day": [0, 0, 7, 7]}, list("wxyz")))
    with pytest.warns(UserWarning, match="only 2 stages"):
        rv.tl.soft_labels(adata, pseudotime="day")
    assert adata.obsm["soft_labels"].to_numpy().tolist() == [[1, 0], [1, 0], [0, 1], [0, 1]]


def test_the_stages_of_the_pancreas_run_from_ducts_to_hormones():
    adata = real("pancreas_endocrinogenesis.h5ad")
    counts = adata.X.toarray()
    time = PCA(1, random_state=0).fit_transform(np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)))[:, 0]
    adata.obs["time"] = time * np.sign(time[adata.obs["cell_type"] == "Beta"].mean())
    with pytest.raises(ValueError, match=r"soft_labels\(data, pseudotime='time'"):
        rv.tl.ensemble(adata, "time")
    rv.tl.soft_labels(adata, pseudotime="time")
    rv.tl.ensemble(adata, memberships="soft_labels", n_members=3)
    best = top(adata, 10)
    assert "Spp1" in best["stage 1"]
    assert {"Ins2", "Gcg", "Iapp", "Pyy"} & set(best["stage 4"])


def test_a_mudata_holds_them_itself_or_in_a_modality(mdata):
    mdata["rna"].obsm["X_pca"] = mdata.obsm["X_pca"] = mdata["rna"].X[:, :5].toarray()
    rv.tl.soft_labels(mdata, n_clusters=2)
    rv.tl.soft_labels(mdata, n_clusters=3, modality="rna")
    assert (mdata.obsm["soft_labels"].shape[1], mdata["rna"].obsm["soft_labels"].shape[1]) == (2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either groupby"),
        ({"n_clusters": 1}, "from 2"),
        ({"n_clusters": 2, "fuzziness": 1}, "above 1"),
        ({"n_clusters": 2, "use_rep": "X_lsi"}, "sc.pp.pca"),
        ({"pseudotime": "cell_type"}, "not numeric"),
        ({"pseudotime": "flat"}, "too few distinct"),
        ({"pseudotime": "flat", "n_clusters": 1}, "at least 2"),
        ({"pseudotime": "flat", "groupby": "cell_type"}, "Leave out groupby"),
    ],
)
def test_bad_input(adata, options, message):
    adata.obsm["X_pca"], adata.obs["flat"] = adata.X[:, :5].toarray(), 0.5
    with pytest.raises(ValueError, match=message):
        rv.tl.soft_labels(adata, **options)


def test_the_embedding_may_lack_its_prefix(adata):
    adata.obsm["pca"] = 10 * np.eye(3)[adata.obs["cell_type"].cat.codes]
    rv.tl.soft_labels(adata, "cell_type")
    assert adata.obsm["soft_labels"].idxmax(axis=1).tolist() == adata.obs["cell_type"].tolist()
