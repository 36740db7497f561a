import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import jaccard

import resvae as rv


@pytest.fixture
def adata():
    """Conditions that differ in 15 genes in both types, and in 15 more in the first type."""
    adata = rv.datasets.donor_study(4, type_sizes=(40, 30), n_genes=300, n_planted=15)
    cell = np.arange(adata.n_obs)
    adata.obs["lane"], adata.obs["age"] = (cell % 3).astype(str), cell % 7 / 4
    adata.obs["arm"] = adata.obs["condition"].map({"ctrl": "dose=0", "stim": "x/y"})
    return adata


@pytest.fixture
def run_study(resvae_run, h5ad, out):
    """Run the command, and return the annotated object, the stored settings and the table."""

    def run_study(*options):
        assert resvae_run(h5ad, "--overwrite", "--traceback", *options) == 0
        data = ad.read_h5ad(out / "annotated.h5ad")
        return data, json.loads(data.uns["resvae"]["settings"]), pd.read_csv(out / "features.tsv", sep="\t")

    return run_study


@pytest.fixture
def metadata(adata, tmp_path):
    cell = np.arange(adata.n_obs)
    donor = adata.obs["donor"].cat.codes
    columns = {"cond/day": adata.obs["condition"], "Donor": donor, "lane": cell % 3, "mito": cell / 4}
    table = pd.DataFrame(columns | {"cell_type": "other"}, adata.obs_names)
    table[:0:-1].to_csv(tmp_path / "meta.csv", sep=";", decimal=",")
    return tmp_path / "meta.csv"


def get_responding_genes(adata, *where):
    return adata.var_names[adata.var["responds_in"].isin(where)]


def test_a_response_within_types(run_study, adata, out):
    options = "--groupby condition --reference ctrl --sample-key donor --within cell_type"
    data, settings, shared = run_study(*options.split())
    assert (settings["reference"], settings["sample_key"]) == ({"condition": "ctrl"}, "donor")
    assert set(shared["group"]) == {"stim"}
    assert shared["replicates"].str.contains("donor").all()
    assert jaccard(shared["feature"], get_responding_genes(adata, "all")) > 0.6
    levels = dict(iter(pd.read_csv(out / "features_by_level.tsv", sep="\t").groupby("within")))
    assert jaccard(levels["type0"]["feature"], get_responding_genes(adata, "all", "type0")) > 0.7
    assert jaccard(levels["type1"]["feature"], get_responding_genes(adata, "all")) > 0.6
    assert set(levels["type0"].query("specific")["feature"]) <= set(get_responding_genes(adata, "type0"))
    assert levels["type1"]["feature"].tolist() == rv.get.features(data, within="type1")["feature"].tolist()

    assert run_study("--groupby", "condition", "--sample-key", "None")[1]["sample_key"] is None
    assert not (out / "features_by_level.tsv").exists()


def test_a_level_without_both_labels_is_left_out(run_study, adata, h5ad, out):
    level = adata.obs["cell_type"].astype(str).replace("type1", "=1+1")
    adata.obs["level"] = level.mask((adata.obs["condition"] == "stim") & (adata.obs["lane"] == "0"), "only stim")
    adata.write_h5ad(h5ad)
    run_study("--groupby", "condition", "--reference", "ctrl", "--within", "level")
    assert set(pd.read_csv(out / "features_by_level.tsv", sep="\t")["within"]) == {"type0", "'=1+1"}


def test_batches_covariates_and_samples_by_default(run_study, adata):
    data, settings, _ = run_study("--groupby", "condition", "--batch-key", "lane", "--batch-key", "age")
    rv.tl.ensemble(adata, "condition", batch_key=["lane", "age"], n_members=2, config=rv.Config.linear())
    assert (settings["batch_key"], settings["sample_key"]) == (["lane", "age"], "donor")
    pd.testing.assert_frame_equal(rv.get.features(data), rv.get.features(adata))


@pytest.mark.parametrize(
    ("options", "controls"),
    [
        ("--reference dose=0", {"arm": "dose=0"}),
        ("--reference arm=dose=0", {"arm": "dose=0"}),
        ("--groupby cell_type --reference cell_type=type1 --reference arm=x/y", {"arm": "x/y", "cell_type": "type1"}),
    ],
)
def test_references_by_factor(run_study, options, controls):
    _, settings, table = run_study("--groupby", "arm", *options.split())
    assert settings["reference"] == controls
    assert not set(table["group"]) & set(controls.values())


def test_one_table_has_all_levels_and_directions(run_study, adata, out):
    data, _, _ = run_study("--groupby", "condition", "--reference", "ctrl", "--within", "cell_type", "--all-features")
    table = pd.read_csv(out / "all_features.tsv.gz", sep="\t")
    assert set(table["level"]) >= {"type0", "type1"}
    rows = table.query("level == 'type0'")
    assert sorted(rows["feature"]) == sorted(adata.var_names)
    expected = rv.get.features(data, within="type0")["feature"]
    assert set(rows.query("selected and direction == 'up'")["feature"]) == set(expected)


def test_thresholds_of_the_selection(run_study):
    table = run_study("--groupby", "cell_type")[2]
    threshold = table["log2fc"].median() + 1e-3
    assert set(run_study("--groupby", "cell_type", "--min-log2fc", threshold)[2]["feature"]) == set(
        table.loc[table["log2fc"] >= threshold, "feature"]
    )


def test_a_trend_from_a_label_file(run_study, adata, tmp_path):
    dose = np.where(adata.obs["condition"] == "stim", 2, 0) + adata.obs["donor"].cat.codes % 2
    dose.rename("dose").to_csv(tmp_path / "doses.csv")
    data, _, table = run_study("--labels", tmp_path / "doses.csv", "--trend-key", "dose", "--sample-key", "none")
    assert data.obs["dose"].tolist() == dose.tolist()
    assert set(table["group"]) == {"dose"}
    assert set(table["feature"]) >= set(get_responding_genes(adata, "all")[:5])


def test_gene_symbols(run_study, adata, h5ad):
    adata.var["alias"] = "SYMBOL" + adata.var_names
    adata.write_h5ad(h5ad)
    table = run_study("--groupby", "cell_type", "--gene-symbols", "alias")[2]
    assert table["symbol"].tolist() == ("SYMBOL" + table["feature"]).tolist()


def test_use_raw(run_study, adata, h5ad):
    adata.raw = adata
    adata[:, :100].copy().write_h5ad(h5ad)
    assert len(run_study("--groupby", "cell_type", "--use-raw")[0].uns["resvae"]["features"]) == 300


@pytest.mark.parametrize("references", [("x", "y"), ("a=x", "a=y"), ("a=x", "c=y")])
def test_each_of_several_references_needs_its_factor(resvae_run, h5ad, capsys, references):
    assert resvae_run(h5ad, "--groupby=a", "--groupby=b", *(f"--reference={text}" for text in references)) == 1
    assert "FACTOR=LABEL. The factors are 'a', 'b'" in capsys.readouterr().err


def test_options_name_the_columns_of_a_label_file(run_study, adata, metadata):
    options = "--groupby cond/day --reference cond/day=ctrl --sample-key donor --batch-key lane --batch-key mito"
    data, settings, table = run_study("--labels", metadata, *options.split())
    assert [settings[name] for name in ("groupby", "reference", "sample_key", "batch_key")] == [
        ["cond_day"],
        {"cond_day": "ctrl"},
        "donor",
        ["lane", "mito"],
    ]
    assert data.obs[["cond_day", "donor", "lane", "mito"]].iloc[5].tolist() == ["ctrl", "0", "2", 1.25]
    assert (data.obs["mito"].dtype, data.obs["lane"].dtype) == (float, "category")
    assert data.obs[["cond_day", "mito"]].iloc[0].isna().all()
    assert set(table["feature"]) <= set(get_responding_genes(adata, "all", "type0"))


def test_other_columns_join_obs_but_replace_nothing(run_study, adata, metadata):
    data, settings, _ = run_study("--labels", metadata, "--groupby", "cond/day")
    assert settings["groupby"] == ["cond_day"]
    assert data.obs["Donor"].iloc[5] == 0
    assert data.obs["cell_type"].equals(adata.obs["cell_type"])


def test_a_file_may_hold_only_the_samples(run_study, adata, tmp_path):
    pd.Series(np.arange(adata.n_obs) % 4, adata.obs_names).to_csv(tmp_path / "mice.csv", header=False)
    data, settings, _ = run_study("--labels", tmp_path / "mice.csv", "--groupby", "cell_type", "--sample-key", "mouse")
    assert (settings["groupby"], settings["sample_key"]) == (["cell_type"], "mouse")
    assert data.obs["mouse"].iloc[3] == "3"
    assert data.obs["cell_type"].equals(adata.obs["cell_type"])
    assert run_study("--labels", tmp_path / "mice.csv", "--within", "cell_type")[1]["groupby"] == ["label"]


def test_a_misspelt_column_is_named(resvae_run, h5ad, metadata, capsys):
    assert resvae_run(h5ad, "--labels", metadata, "--groupby", "cell_type", "--within", "lanes") == 1
    assert "Did you mean 'lane'" in capsys.readouterr().err


def test_numbers_are_memberships_only_if_they_look_so_or_are_declared(
    run_study, resvae_run, adata, h5ad, tmp_path, capsys
):
    table = pd.DataFrame({"a": np.linspace(0, 5, adata.n_obs), "b": np.arange(adata.n_obs) % 2 * 9}, adata.obs_names)
    table.to_csv(tmp_path / "numbers.csv")
    assert resvae_run(h5ad, "--labels", tmp_path / "numbers.csv") == 1
    assert "--groupby" in capsys.readouterr().err
    data, settings, _ = run_study("--labels", tmp_path / "numbers.csv", "--memberships", "usage")
    assert settings["memberships"] == "usage"
    np.testing.assert_allclose(data.obsm["usage"], table)
