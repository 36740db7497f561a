import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import jaccard, run, saved_and_read, sets, small, truth
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import resvae as rv
from resvae._stats.label_check import LabelScores, check_cell_labels

SWAPPED, DOUBLETS = np.arange(0, 40), np.arange(40, 60)


def simulate_faulty_labels():
    adata = small(label_sizes=(150, 150, 150), n_genes=600, n_markers=80)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    codes, counts = adata.obs["cell_type"].cat.codes.to_numpy().copy(), adata.X.toarray()
    adata.obs["true_type"] = adata.obs["cell_type"]
    for cell in DOUBLETS:
        counts[cell] += counts[np.flatnonzero(codes != codes[cell])[-1 - cell]]
    codes[SWAPPED] = (codes[SWAPPED] + 1) % 3
    adata.obs["cell_type"] = pd.Categorical.from_codes(codes, adata.obs["cell_type"].cat.categories)
    return ad.AnnData(counts, adata.obs, adata.var)


@pytest.fixture(scope="module")
def checked():
    adata = run(simulate_faulty_labels())
    rv.tl.check_labels(adata)
    return adata


def test_swapped_cells_and_doublets_are_found(checked):
    statuses, scores = checked.obs["label_status"].to_numpy(), checked.obs["label_score"].to_numpy()
    assert (statuses[SWAPPED] == "mislabeled").mean() >= 0.9
    assert (statuses[DOUBLETS] == "mixed").mean() >= 0.7
    assert (statuses[60:] != "consistent").mean() <= 0.02
    assert np.median(scores[SWAPPED]) < 0.1 < np.median(scores[DOUBLETS]) < 0.9 < np.median(scores[60:])
    assert roc_auc_score(np.arange(len(scores) - 40) < 20, -scores[40:]) > 0.95
    suggested = checked.obsm["label_memberships"].idxmax(axis=1)
    assert (suggested == checked.obs["true_type"]).iloc[SWAPPED].mean() >= 0.9


def test_table_counts_the_statuses(checked, tmp_path):
    table = rv.get.table(saved_and_read(checked, tmp_path / "cells.h5ad"), "label").set_index("group")
    expected = pd.crosstab(checked.obs["cell_type"], checked.obs["label_status"], normalize="index")
    np.testing.assert_allclose(table[["mislabeled", "mixed"]], expected[["mislabeled", "mixed"]], atol=1e-6)
    assert table["rival"].tolist() == ["type2", "type0", "type1"]


def test_memberships_give_the_true_markers(checked):
    found = sets(run(checked.copy(), None, memberships="label_memberships"))
    assert min(jaccard(found[label], markers) for label, markers in truth(checked).items()) > 0.8


def test_plot_draws_each_cell_at_its_score(checked):
    ax = rv.pl.label_scores(checked, show=False)
    for dots, status in zip(ax.collections, ["consistent", "mislabeled", "mixed"], strict=True):
        cells = checked.obs[checked.obs["label_status"] == status]
        np.testing.assert_allclose(dots.get_offsets()[:, 0], cells["label_score"])
        np.testing.assert_array_equal(np.rint(dots.get_offsets()[:, 1]), cells["cell_type"].cat.codes)


def test_random_labels_give_no_evidence_against_a_cell():
    adata = small(label_sizes=(200, 200), n_markers=0)
    rv.tl.check_labels(run(adata))
    assert (adata.obs["label_status"] == "consistent").mean() > 0.98


def test_a_condition_is_checked_within_its_cell_type():
    adata = rv.datasets.donor_study(2, type_sizes=(60, 60), n_planted=60)
    swapped = adata.obs.query("condition == 'stim'").index[::20]
    adata.obs.loc[swapped, "condition"] = "ctrl"
    rv.tl.check_labels(run(adata, "condition", within="cell_type", sample_key=None))
    assert adata.obsm["label_memberships"].columns.tolist() == ["ctrl", "stim"]
    assert roc_auc_score(adata.obs_names.isin(swapped), -adata.obs["label_score"]) > 0.95


def test_paired_modalities_give_one_answer_and_cells_may_lack_one_or_a_label():
    rna = simulate_faulty_labels()
    rna.obs.loc[rna.obs_names[-1], "cell_type"] = np.nan
    proteins = rna[::-1, ::2].copy()
    proteins.var_names = "adt_" + proteins.var_names
    mdata = md.MuData({"rna": rna[10:].copy(), "adt": proteins})
    rv.tl.check_labels(run(mdata))
    obs = mdata.obs.loc[rna.obs_names]
    assert "label_score" not in mdata["rna"].obs
    assert (obs["label_status"].iloc[SWAPPED] == "mislabeled").mean() >= 0.9
    assert obs.iloc[-1][["label_score", "label_status"]].isna().all()
    assert len(rv.pl.label_scores(mdata, show=False).get_yticks()) == 3


def test_a_column_of_the_user_is_not_replaced(fitted):
    fitted.obs["label_score"] = 1
    with pytest.raises(ValueError, match="key_added"):
        rv.tl.check_labels(fitted)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_memberships_are_probabilities(seed, label_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-1, label_count, 40)
    view = LabelScores(rng.normal(size=(40, label_count)).astype(np.float32), rng.integers(0, 50, 40))
    check = check_cell_labels([view], labels, ~np.eye(label_count, dtype=bool))
    is_checked = (labels >= 0) & (view.detected_counts > 0)
    np.testing.assert_allclose(check.memberships.sum(axis=1), is_checked, atol=1e-5)
    np.testing.assert_array_equal(check.statuses >= 0, is_checked)
    np.testing.assert_allclose(check.scores[is_checked], check.memberships[is_checked, labels[is_checked]], atol=1e-6)
