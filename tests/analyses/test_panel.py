import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import run, saved_and_read
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import resvae as rv
from resvae._stats import panel as panel_stats


def choose_panel(data, n_features, **options):
    rv.tl.panel(data, n_features, **options)
    return rv.get.table(data, "panel")["feature"].tolist()


def simulate_four_types(seed=0):
    """Three copies of a gene tell types 0 and 1 from 2 and 3, and a weaker gene tells odd types from even ones."""
    rng, codes = np.random.default_rng(seed), np.arange(400) % 4
    counts = rng.poisson(3, (400, 300)).astype(np.float32)
    counts[:, :3] = rng.poisson(np.where(codes < 2, 40, 0.3))[:, None]
    counts[:, 3] = rng.poisson(np.where(codes % 2, 12, 1))
    obs = pd.DataFrame({"cell_type": pd.Categorical.from_codes(codes, ["a/b", "c", "d", "e"])}).rename(index=str)
    return run(ad.AnnData(counts, obs, pd.DataFrame(index=[f"gene{number}" for number in range(300)])))


@pytest.mark.parametrize("seed", range(3))
def test_redundant_features_are_skipped(seed, tmp_path):
    adata = simulate_four_types(seed)
    assert choose_panel(adata, 2) == ["gene0", "gene3"]
    adata = saved_and_read(adata, tmp_path / "saved.h5ad")
    table, by_label = rv.get.table(adata, "panel"), rv.get.table(adata, "panel_labels")
    assert table["f1"].tolist() == pytest.approx([0.5, 1], abs=0.08)
    assert by_label["group"].tolist() == ["a/b", "c", "d", "e"]
    assert by_label[["precision", "recall"]].min(axis=None) > 0.85
    assert by_label["f1"].mean() == pytest.approx(table["f1"].iloc[-1])


def test_include_and_candidates():
    adata = simulate_four_types()
    assert choose_panel(adata, 3, include=["gene9", "gene2"]) == ["gene9", "gene2", "gene3"]
    assert choose_panel(adata, 1, include="gene9") == ["gene9"]
    assert choose_panel(adata, 2, candidates=adata.var_names != "gene0") == ["gene1", "gene3"]
    with pytest.warns(UserWarning, match="1 candidates are not in the data"):
        assert choose_panel(adata, 2, candidates={"gene2", "gene7", "GFP"}, include="gene3") == ["gene3", "gene2"]


def test_smaller_panel_is_prefix_of_larger_backed_panel(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "fitted.h5ad")
    backed = ad.read_h5ad(tmp_path / "fitted.h5ad", backed="r")
    larger = choose_panel(backed, 40)
    assert choose_panel(fitted, 9) == larger[:9]
    assert fitted.var["marker_of"][larger[:9]].notna().all()
    assert len(set(choose_panel(fitted, 250))) == 250
    backed.file.close()


def test_scores_are_cross_validated(adata):
    adata.obs["cell_type"] = np.random.default_rng(0).choice(["a", "b"], adata.n_obs)
    choose_panel(run(adata), 40)
    assert rv.get.table(adata, "panel")["f1"].iloc[-1] < 0.6


def test_precision_is_that_among_all_cells(monkeypatch):
    adata = simulate_four_types()
    adata.obs["cell_type"] = np.where(np.arange(400) < 40, "rare", "common")
    monkeypatch.setattr("resvae.tl._panel._SAMPLED_CELLS", 80)
    monkeypatch.setattr("resvae.tl._panel._MIN_SAMPLED_PER_LABEL", 40)
    choose_panel(run(adata), 3)
    assert rv.get.table(adata, "panel_labels")["precision"].tolist() == pytest.approx([0.9, 0.1], abs=0.06)


def test_the_groups_of_a_comparison_a_control_and_a_modality(mdata):
    adata = simulate_four_types()
    rv.tl.compare(adata, {"odd": ["c", "e"]}, ["a/b", "d"])
    rv.tl.panel(adata, 1, key="resvae_compare")
    assert rv.get.table(adata, "panel", key="resvae_compare").loc[0, ["feature", "group"]].tolist() == ["gene3", "odd"]
    choose_panel(run(mdata, reference="type0"), 6, modality="atac")
    assert rv.get.table(mdata, "panel")["feature"].str.startswith("chr1").all()
    assert rv.get.table(mdata, "panel_labels")["group"].tolist() == ["type0", "type1", "type2"]


@pytest.mark.parametrize("seed", range(3))
def test_each_size_is_classified_as_by_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr(panel_stats, "_RIDGE", 0)
    rng, codes = np.random.default_rng(seed), np.arange(300) % 3
    values = (rng.normal(size=(300, 5)) + rng.normal(size=(3, 5))[codes]) @ rng.normal(size=(5, 5))
    cells = panel_stats.LabeledCells(sparse.csr_array(values), codes, 0 * codes, sparse.csr_array((300, 0)))
    for size, predicted in enumerate(panel_stats.classify_by_size(cells, cells), start=1):
        expected = LinearDiscriminantAnalysis().fit(values[:, :size], codes).predict(values[:, :size])
        np.testing.assert_array_equal(predicted, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_features": 0}, "whole number"),
        ({"n_features": 301}, "to choose from"),
        ({"include": ["gene001", "gene002", "gene003"]}, "3 features to include"),
        ({"include": "Gene001"}, "Did you mean 'gene001'"),
        ({"candidates": ["CD3D"]}, "No candidate"),
        ({"candidates": []}, "No candidate"),
        ({"candidates": [True, False]}, "300 booleans"),
        ({"factor": "type"}, "no factor"),
    ],
)
def test_bad_input(fitted, options, message):
    with pytest.raises(ValueError, match=message):
        rv.tl.panel(fitted, **{"n_features": 2} | options)


def test_the_plot_draws_the_table(fitted):
    features = choose_panel(fitted, 5)
    ax = rv.pl.panel(fitted, show=False)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), rv.get.table(fitted, "panel")[["size", "f1"]])
    assert [label.get_text() for label in ax.child_axes[0].get_xticklabels()] == features
    plt.close(ax.figure)


def test_thresholds_reproduce_the_positive_labels():
    adata = simulate_four_types()
    choose_panel(adata, 2)
    table, gates = rv.get.table(adata, "panel"), rv.get.table(adata, "panel_gates")
    assert table["positive"].tolist() == ["a/b + c", "c + e"]
    values = np.log1p(1e4 * adata.to_df().div(adata.X.sum(axis=1), axis=0))
    for gate in gates.itertuples():
        fraction = (values.loc[adata.obs["cell_type"] == gate.group, gate.feature] > gate.threshold).mean()
        assert gate.fraction == pytest.approx(fraction, abs=1e-4)
        assert gate.fraction == pytest.approx(float(gate.is_positive), abs=0.06)
    adata.rename_categories("cell_type", ["B", "T", "NK", "DC"])
    assert rv.get.table(adata, "panel")["positive"].tolist() == ["B + T", "T + DC"]


@pytest.mark.parametrize("cell_count", [3, 6])
def test_small_labels_do_not_decide_the_panel(cell_count, recwarn):
    adata = simulate_four_types()
    counts, labels = adata.X.copy(), adata.obs["cell_type"].astype(str).to_numpy(copy=True)
    for index in range(4):
        cells = np.arange(cell_count) * 4 + 4 * cell_count * index
        counts[cells, 10 + index], labels[cells] = 300, f"debris{index}"
    adata.X, adata.obs["cell_type"] = counts, labels
    assert choose_panel(run(adata), 2) == ["gene0", "gene3"]
    f1 = rv.get.table(adata, "panel_labels").set_index("group")["f1"]
    is_excluded = cell_count == 3
    assert f1.isna().tolist() == [is_excluded and label.startswith("debris") for label in f1.index]
    assert any("fewer than 5 cells" in str(warning.message) for warning in recwarn) == is_excluded


def test_identifiers_are_kept_and_symbols_are_accepted_and_shown():
    adata = simulate_four_types()
    adata.var["feature_name"], adata.var_names = adata.var_names, [f"ENSG{index:011d}" for index in range(300)]
    features = choose_panel(run(adata), 2, include="gene2", candidates=["gene3", "ENSG00000000001"])
    assert features == ["ENSG00000000002", "ENSG00000000003"]
    assert rv.get.table(adata, "panel")["symbol"].tolist() == ["gene2", "gene3"]
    assert [label.get_text() for label in rv.pl.panel(adata).child_axes[0].get_xticklabels()] == ["gene2", "gene3"]


@given(st.integers(0, 1000))
def test_adjusted_moments_match_least_squares(seed):
    rng, codes = np.random.default_rng(seed), np.arange(60) % 3
    covariates, values = rng.normal(size=(60, 2)) + codes[:, None], rng.poisson(2, (60, 4)).astype(float)
    cells = panel_stats.LabeledCells(sparse.csr_array(values), codes, 0 * codes, sparse.csr_array(covariates))
    design = np.column_stack([np.eye(3)[codes], covariates - covariates.mean(axis=0)])
    coefficients = np.linalg.lstsq(design, values)[0]
    squares = np.square(values - design @ coefficients)
    np.testing.assert_allclose(cells.means - cells.means[0], coefficients[:3] - coefficients[0], atol=1e-4)
    np.testing.assert_allclose(cells.variances, [squares[codes == label].mean(axis=0) for label in range(3)], atol=1e-4)
