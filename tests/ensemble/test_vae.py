"""What training adds to the linear estimator, in one modality and in paired ones."""

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import everything, run, small, top, truth

import resvae as rv
from resvae._storage.results import read_result
from resvae.model._optimizer import LookaheadRAdam

VAE = {"config": None, "n_members": 10}


def swap_labels(adata, fraction=0.13):
    swapped, rng = adata.copy(), np.random.default_rng(1)
    labels = swapped.obs["cell_type"].cat
    shifts = rng.integers(1, len(labels.categories), adata.n_obs) * (rng.random(adata.n_obs) < fraction)
    swapped.obs["cell_type"] = pd.Categorical.from_codes(
        (labels.codes + shifts) % len(labels.categories), labels.categories
    )
    return swapped


def get_marker_log2fc(adata, column="log2fc_decoded", **options):
    table = everything(adata, **options).set_index(["group", "feature"])
    var = (adata[options["modality"]] if options else adata).var.dropna(subset="marker_of")
    return table.loc[list(zip(var["marker_of"], var.index, strict=True)), column]


def disable_optimizer(monkeypatch):
    monkeypatch.setattr(LookaheadRAdam, "_step_group", lambda self, group: None)


@pytest.fixture(scope="module")
def distinct_types():
    return small(label_sizes=(200, 150, 100), n_genes=400, n_markers=40, fold=10)


@pytest.mark.parametrize("max_features", [600, 60], ids=["all features", "informative features"])
def test_fold_changes_withstand_swapped_labels_only_through_training(distinct_types, max_features, monkeypatch):
    options = VAE | {"config": rv.Config(max_features=max_features)}
    clean = get_marker_log2fc(run(distinct_types.copy(), **options)).sum()
    assert get_marker_log2fc(run(swap_labels(distinct_types), **options)).sum() / clean > 0.96
    disable_optimizer(monkeypatch)
    assert get_marker_log2fc(run(swap_labels(distinct_types), **options)).sum() / clean < 0.85


def test_a_sample_of_the_cells_is_enough(distinct_types, monkeypatch):
    monkeypatch.setattr("resvae._ensemble.training_task._MIN_CELLS_PER_LABEL", 1)
    clean = get_marker_log2fc(run(distinct_types.copy())).sum()
    swapped = run(swap_labels(distinct_types), **VAE | {"config": rv.Config(max_cells=240)})
    assert get_marker_log2fc(swapped).sum() / clean == pytest.approx(1, abs=0.08)


def test_training_from_random_weights_corrects_the_lists_only_with_the_optimizer(monkeypatch):
    adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    adata = adata[adata.obs["bulk_labels"].map(adata.obs["bulk_labels"].value_counts()).astype(int) > 50].copy()
    adata.obs["cell_type"] = adata.obs["bulk_labels"]
    adata = swap_labels(adata, 0.25)
    expected = top(run(adata, **VAE), 50)

    def measure_overlap():
        found = top(run(adata, **VAE | {"config": rv.Config(init_from_mean=False, max_epochs=12)}), 50)
        return np.mean([len(set(found[label]) & set(genes)) / 50 for label, genes in expected.items()])

    assert measure_overlap() >= 0.95
    disable_optimizer(monkeypatch)
    assert measure_overlap() < 0.95


def test_a_condition_that_spans_cell_types_keeps_its_whole_response():
    adata, options = rv.datasets.donor_study(type_sizes=(60, 30, 10), n_genes=400), {"sample_key": None}
    trained, linear = (
        everything(run(adata, "condition", **options | config)).set_index(["group", "feature"]) for config in (VAE, {})
    )
    responding = linear.query("selected").index
    ratios = (trained["log2fc_decoded"] / linear["log2fc_decoded"])[responding]
    assert ratios.min() > 0.8
    assert ratios.median() == pytest.approx(1, abs=0.08)


def test_p_values_come_from_the_labels_as_given(distinct_types):
    tables = [everything(run(swap_labels(distinct_types), **options)) for options in (VAE, {})]
    trained, linear = (table.set_index(["group", "feature"]).sort_index() for table in tables)
    pd.testing.assert_frame_equal(trained[["pval", "pval_adj", "log2fc"]], linear[["pval", "pval_adj", "log2fc"]])
    assert tables[0].groupby("group")["rra_score"].is_monotonic_decreasing.all()


def test_shuffled_labels_and_depth_alone_give_nothing(distinct_types):
    adata, rng = distinct_types.copy(), np.random.default_rng(0)
    adata.obs["is_shallow"] = rng.random(adata.n_obs) < 0.5
    kept = np.repeat(np.where(adata.obs["is_shallow"], 1 / 3, 1), np.diff(adata.X.indptr))
    adata.X.data = rng.binomial(adata.X.data.astype(int), kept).astype(np.float32)
    assert rv.get.features(run(adata, "is_shallow", **VAE)).empty


@pytest.mark.parametrize(
    "options",
    [
        {"groupby": ["cell_type", "condition"], "sample_key": None},
        {"groupby": "condition", "within": "cell_type", "reference": "ctrl"},
        {"groupby": "cell_type", "batch_key": ["condition", "age"], "sample_key": None},
        {"groupby": None, "memberships": "soft", "sample_key": None},
    ],
    ids=["two factors", "within", "batches", "soft labels"],
)
def test_every_design_gives_about_the_linear_sets_for_right_labels(options):
    adata, rng = rv.datasets.donor_study(type_sizes=(40, 30, 20), n_genes=400), np.random.default_rng(0)
    adata.obs["age"] = rng.normal(size=adata.n_obs)
    adata.obsm["soft"] = 0.85 * pd.get_dummies(adata.obs["cell_type"]) + 0.15 * rng.dirichlet([1] * 3, adata.n_obs)
    tables = [rv.get.features(run(adata, **options | VAE | config)) for config in ({}, {"config": rv.Config.linear()})]
    trained, linear = (set(zip(table["group"], table["feature"], strict=True)) for table in tables)
    assert len(trained & linear) >= 0.85 * len(trained | linear) > 10


def build_paired_data(adata):
    """Return the cells with a second modality, too shallow to tell their types apart by itself."""
    shallow = adata.copy()
    shallow.X.data = np.random.default_rng(0).binomial(shallow.X.data.astype(int), 0.02).astype(np.float32)
    shallow.var_names = "shallow_" + shallow.var_names
    return md.MuData({"deep": adata.copy(), "shallow": shallow})


def test_a_deep_modality_corrects_the_labels_of_a_shallow_one(distinct_types):
    config = rv.Config(free_dims=1, max_features=200)
    joint, apart = (build_paired_data(swap_labels(distinct_types, 0.25)) for _ in range(2))
    run(joint, **VAE | {"config": config})
    run(apart, modality="shallow", **VAE | {"config": config})
    assert (
        get_marker_log2fc(joint, modality="shallow").sum() > 1.05 * get_marker_log2fc(apart, modality="shallow").sum()
    )


def test_cells_may_lack_a_modality_or_be_in_another_order(distinct_types):
    first, second = distinct_types[:400].copy(), distinct_types[:40:-1].copy()
    second.var_names = "second_" + second.var_names
    mdata = run(md.MuData({"first": first, "second": second}), config=rv.Config(free_dims=2, max_features=150))
    for name in mdata.mod:
        assert read_result(mdata, "resvae", name).fit.free_encoder.weights.shape == (3, 150, 2)
        assert all(set(genes) <= truth(mdata[name])[label] for label, genes in top(mdata, 15, modality=name).items())


@pytest.mark.parametrize("difference", ["cells", "labels"])
def test_modalities_with_other_cells_or_labels_run_apart(adata, difference):
    other = ad.AnnData(adata.X, adata.obs.copy(), pd.DataFrame(index="other_" + adata.var_names))
    if difference == "cells":
        other.obs_names = "other_" + other.obs_names
    else:
        other.obs["cell_type"] = np.roll(other.obs["cell_type"], 1)
    config = rv.Config(max_epochs=1)
    mdata = run(md.MuData({"rna": adata.copy(), "other": other}), config=config)
    np.testing.assert_array_equal(rv.get.weights(mdata, modality="rna"), rv.get.weights(run(adata, config=config)))
