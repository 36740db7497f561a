"""The complete table, its matrix for decoupler, its files and its volcano plot."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import everything, run, small
from scipy import stats

import resvae as rv
from resvae.get._columns import COLUMN_DESCRIPTIONS
from resvae.io._text_table import unescape_formula, write_text_table


@pytest.fixture(scope="module")
def study():
    """Four donors, with identifiers. The last two features share a symbol, and type2 has no control cells."""
    adata = rv.datasets.donor_study(4, type_sizes=(80, 60, 40), n_genes=400, n_planted=20)
    adata = adata[(adata.obs["cell_type"] != "type2") | (adata.obs["condition"] == "stim")].copy()
    adata.var["feature_name"] = ["SEPT7", *adata.var_names[1:-2], "TWIN", "TWIN"]
    adata.var_names = [f"ENSG{index:011d}" for index in range(adata.n_vars)]
    return run(adata, "condition", within="cell_type", sample_key="donor", reference="ctrl", n_members=6)


def test_one_table_holds_all_levels_and_both_directions(study):
    table = everything(study, by_level=True, direction="both")
    assert table.groupby("level")["feature"].nunique().to_dict() == {"type0": 400, "type1": 400}
    assert len(table) == 800
    assert list(table) == [name for name in COLUMN_DESCRIPTIONS if name in table]
    for (level, direction), part in table[table["selected"]].groupby(["level", "direction"]):
        expected = rv.get.features(study, within=level, direction=direction)
        pd.testing.assert_frame_equal(part[list(expected)].reset_index(drop=True), expected)
    assert set(table["n_samples"]) == set(table["n_samples_reference"]) == {4}
    assert table["symbol"].tolist() == study.var["feature_name"][table["feature"]].tolist()


def test_by_level_needs_a_run_with_levels(study, fitted):
    with pytest.raises(ValueError, match="by_level=True needs"):
        rv.get.features(fitted, by_level=True)
    with pytest.raises(ValueError, match="within must be None, not 'type0'"):
        rv.get.features(study, by_level=True, within="type0")


def test_stat_is_the_signed_z_score_of_the_pvalue(study):
    table = everything(study, within="type0")
    np.testing.assert_allclose(2 * stats.norm.sf(table["stat"].abs()), table["pval"], rtol=1e-3)
    assert (table["stat"] * table["log2fc"] >= 0).all()


@pytest.mark.parametrize("fold", [1, 4, 0.25])
def test_the_standard_error_of_cells_covers_the_true_fold_change(fold):
    adata = run(small(label_sizes=(300, 60), n_genes=2000, n_markers=100, fold=fold, mean_count=2))
    table = everything(adata, group="type1").set_index("feature").loc[adata.var_names]
    is_measured, marker_of = adata.var["base_mean"] > 0.5, adata.var["marker_of"]
    offset = table["log2fc"][is_measured & marker_of.isna()].median()
    for label, sign in [("type1", 1), ("type0", -1)]:
        errors = (table["log2fc"] - offset - sign * np.log2(fold)) / table["log2fc_se"]
        assert np.sqrt(np.mean(errors[is_measured & (marker_of == label)] ** 2)) == pytest.approx(1, abs=0.25)


def test_the_standard_error_of_samples_covers_the_true_fold_change(study):
    table = everything(study, within="type0").set_index("feature").loc[study.var_names]
    errors = (table["log2fc"] - 2 * study.var["responds_in"].notna()) / table["log2fc_se"]
    assert 0.88 < (errors.abs() < 2.2).mean() < 0.995


def test_pct_out_counts_the_controls_cells(study):
    table = everything(study, within="type1").set_index("feature").loc[study.var_names]
    cells = study[(study.obs["cell_type"] == "type1") & (study.obs["condition"] == "ctrl")]
    np.testing.assert_allclose(table["pct_out"], (cells.to_df() > 0).mean(), atol=1e-6)


def test_statistics_are_the_table_as_a_matrix(study):
    table = everything(study, by_level=True, direction="both")
    for column in ("stat", "log2fc", "confidence"):
        actual = rv.get.statistics(study, column, by_level=True, use_symbols=False)
        assert actual.index.tolist() == ["type0:stim", "type1:stim"]
        np.testing.assert_array_equal(actual, table.pivot(index="level", columns="feature", values=column))
    by_symbol = rv.get.statistics(study, within="type0")
    assert by_symbol.columns.is_unique
    most_detected = (study[:, -2:].to_df() > 0).mean().idxmax()
    assert by_symbol.loc["stim", "TWIN"] == table.set_index(["level", "feature"])["stat"]["type0", most_detected]
    with pytest.raises(ValueError, match="no statistic 'rival'"):
        rv.get.statistics(study, "rival")


def test_decoupler_finds_the_planted_pathways_in_both_directions(study):
    decoupler = pytest.importorskip("decoupler")
    var, data = study.var.iloc[:-2], study.copy()
    network = pd.DataFrame({"source": var["responds_in"].astype(object), "target": var["feature_name"]}).dropna()
    scores, pvalues = decoupler.mt.ulm(rv.get.statistics(data, by_level=True), network)
    assert (pvalues < 1e-3).to_dict("index") == {
        "type0:stim": {"all": True, "type0": True},
        "type1:stim": {"all": True, "type0": False},
    }
    assert (scores["all"] > 5).all()
    rv.tl.compare(data, "ctrl", "stim")
    scores, _ = decoupler.mt.ulm(rv.get.statistics(data, within="type0", key="resvae_compare"), network)
    assert (scores.loc["ctrl"] < -5).all()


def test_the_complete_table_is_written_as_text_and_as_a_workbook(study, tmp_path):
    options = {"by_level": True, "direction": "both", "selected": False}
    for name in ("table.tsv", "table.xlsx"):
        rv.io.write_table(study, tmp_path / name, **options)
    sheets, expected = pd.read_excel(tmp_path / "table.xlsx", None), rv.get.features(study, **options)
    for actual in (pd.read_table(tmp_path / "table.tsv"), sheets["stim"]):
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-6)
    assert "SEPT7" in sheets["stim"]["symbol"].tolist()
    assert sheets["About the columns"].dropna()["column"].tolist() == list(expected)


def test_the_escape_of_formulas_is_reversible(tmp_path):
    texts = ["+LPS", "'+LPS", "'tis", "-1", "=1+1"]
    write_text_table(pd.DataFrame({"label": texts}), tmp_path / "labels.csv")
    assert pd.read_csv(tmp_path / "labels.csv", dtype=str)["label"].map(unescape_formula).tolist() == texts


def test_the_volcano_draws_the_table(study):
    ax = rv.pl.volcano(study, within="type0", n_features=5, show=False)
    table = rv.get.features(study, within="type0")
    expected = np.column_stack([table["log2fc"], -np.log10(table["pval_adj"])])
    np.testing.assert_allclose(np.sort(ax.collections[2].get_offsets(), axis=0), np.sort(expected, axis=0), rtol=1e-5)
    assert sum(len(points.get_offsets()) for points in ax.collections) == study.n_vars
    assert {text.get_text() for text in ax.texts} >= set(table["symbol"][:5])
    named = rv.pl.volcano(study, "stim", features=["SEPT7"], show=False)
    assert [text.get_text() for text in named.texts] == ["SEPT7"]
    plt.close("all")


def test_the_volcano_needs_one_label(fitted):
    with pytest.raises(ValueError, match="one label"):
        rv.pl.volcano(fitted, show=False)
