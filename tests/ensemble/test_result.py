import random

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import torch
from helpers import QUICK, assert_same_result, everything, run, saved_and_read, sets, small

import resvae as rv
from resvae._storage.results import read_result


def test_table_is_ranked_without_ties_and_selection_obeys_its_rule(fitted):
    table = everything(fitted)
    assert " ".join(table) == (
        "factor group feature rank selected weight rra_score confidence log2fc log2fc_se log2fc_decoded pct_in pct_out "
        "stat pval pval_adj rival log2fc_rival replicates n_samples n_samples_reference rejection_reason"
    )
    for _, rows in table.groupby("group"):
        assert rows["rank"].tolist() == list(range(1, 301))
        assert rows["weight"][rows["weight"] != 0].is_monotonic_decreasing
    selected = table[table["selected"]]
    assert ((selected["weight"] > 0) & (selected["log2fc"] > 0) & (selected["pval_adj"] <= 0.05)).all()
    pd.testing.assert_frame_equal(rv.get.features(fitted), selected.reset_index(drop=True))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_rra_aggregates_the_members_weights(adata, direction):
    fitted = run(adata, aggregation="rra")
    weights = rv.get.weights(fitted).sel(group="type1").to_pandas().loc[:, fitted.to_df().any()]
    lists = [rows.sort_values(ascending=direction == "down").index for _, rows in weights.iterrows()]
    expected = rv.tl.aggregate_ranks(lists).set_index("item")
    table = everything(fitted, group="type1", direction=direction).set_index("feature").loc[weights.columns]
    np.testing.assert_allclose(table["rra_score"], expected["rra_score"][table.index], atol=1e-5)
    assert table.sort_values("rank")["rra_score"].is_monotonic_decreasing
    np.testing.assert_allclose(table["weight"], weights.median()[table.index], atol=1e-6)


@pytest.mark.parametrize("cutoff", ["auto", "binned", "elbow", 4, None])
def test_select_equals_a_run_with_that_rule(adata, fitted, cutoff):
    before = everything(fitted)
    rv.tl.select(fitted, cutoff=cutoff, fdr=0.01)
    assert_same_result(fitted, run(adata, cutoff=cutoff, fdr=0.01))
    assert everything(fitted)["feature"].equals(before["feature"])


def test_confidence_is_the_fraction_of_members_that_select_a_feature(fitted):
    rv.tl.select(fitted, cutoff=12, fdr=None)
    kept = rv.get.weights(fitted).sel(group="type0").to_pandas().rank(axis=1, ascending=False) <= 12
    table = everything(fitted, group="type0").set_index("feature")
    np.testing.assert_allclose(table["confidence"], kept.mean()[table.index])
    assert table["selected"].sum() == 12


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_survives_saving_with_unusual_labels(adata, tmp_path, name):
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(["CD4/CD8 T", "naïve β", "单核 细胞"])
    read = saved_and_read(run(adata), tmp_path / name)
    rv.tl.select(read)
    assert_same_result(read, adata)
    assert set(sc.get.rank_genes_groups_df(read, None, key="resvae")["group"]) == set(adata.obs["cell_type"])


def test_survives_h5mu_and_subsetting(mdata, fitted, tmp_path):
    read = saved_and_read(run(mdata), tmp_path / "a.h5mu")
    assert list(read.uns["resvae"]["modalities"]) == ["rna", "atac"]
    pd.testing.assert_frame_equal(everything(read), everything(mdata))
    assert_same_result(fitted[:20, ::-3].copy(), fitted)


def test_a_newer_format_is_refused(fitted):
    fitted.uns["resvae"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        rv.get.features(fitted)


def test_scanpy_reads_both_ends():
    adata = run(small(n_genes=2500))
    table = sc.get.rank_genes_groups_df(adata, "type0", key="resvae")
    assert table["names"].is_unique
    assert table["scores"].is_monotonic_decreasing
    assert table["names"][:50].tolist() == everything(adata, group="type0")["feature"][:50].tolist()
    assert (
        table["names"][::-1][:50].tolist()
        == everything(adata, group="type0", direction="down")["feature"][:50].tolist()
    )
    plot = sc.pl.rank_genes_groups_dotplot(adata, key="resvae", n_genes=2, dendrogram=False, return_fig=True)
    assert list(plot.var_names[:2]) == table["names"][:2].tolist()


def test_a_run_has_no_side_effects(adata, tmp_path, monkeypatch, capfd):
    def get_states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    monkeypatch.chdir(tmp_path)
    before, copy = get_states(), adata.copy()
    run(adata)
    assert get_states() == before
    assert (adata.X != copy.X).nnz == 0
    pd.testing.assert_frame_equal(adata.obs, copy.obs)
    assert list(adata.uns) == ["resvae"]
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_the_seed_decides_the_result(adata, fitted):
    assert_same_result(run(adata), fitted)
    assert not np.array_equal(rv.get.weights(run(adata, rng=1)), rv.get.weights(fitted))


def test_members_differ_and_cycle_through_configurations(adata):
    other = rv.Config.paper(encoder_widths=(8,), decoder_widths=(8,), max_epochs=1)
    result = read_result(run(adata, config=[rv.Config(spread=1.5), other], n_members=5), "resvae")
    assert [config.loss for config in result.configs] == ["nb", "squared"] * 2 + ["nb"]
    assert len({c.alpha for c in result.configs[::2]}) == len({c.beta for c in result.configs[::2]}) == 3
    assert result.members["seed"].is_unique
    assert result.settings.aggregation == "rra"


def test_no_member_diverges_with_few_features():
    adata = sc.datasets.krumsiek11()
    adata.obs_names_make_unique()
    rv.tl.ensemble(adata, "cell_type")
    assert read_result(adata, "resvae").settings.diverged == []


def test_a_member_that_diverges_is_named_and_left_out(adata):
    divergent = rv.Config(learning_rate=1e4, max_epochs=2)
    with pytest.warns(UserWarning, match=r"members \[2\] diverged"):
        run(adata, config=[QUICK, QUICK, divergent])
    assert rv.get.weights(adata)["member"].values.tolist() == [0, 1]
    assert all(sets(adata).values())
    with pytest.raises(RuntimeError, match="Every member diverged"):
        run(small(), config=divergent)


def test_a_key_that_holds_something_else_is_kept(adata):
    adata.uns["neighbors"] = {"params": {}}
    with pytest.raises(ValueError, match="key_added"):
        run(adata, key_added="neighbors")
