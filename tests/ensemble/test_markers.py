"""A label's markers are its own, and stay so beside awkward cells and genes."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import everything, jaccard, run, sets, small, top, truth

import resvae as rv
from resvae._storage.results import read_result


def add_genes(adata, **genes):
    values = np.column_stack([adata.X.toarray(), *genes.values()]).astype(np.float32)
    return ad.AnnData(values, adata.obs.copy(), pd.DataFrame(index=[*adata.var_names, *genes]))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def larger():
    return small(label_sizes=(200, 150, 150, 100), n_genes=1000, n_markers=60)


def test_a_labels_own_gene_outranks_a_stronger_one_that_its_relative_has_more_of(larger, rng):
    label = larger.obs["cell_type"].cat.codes.to_numpy()
    adata = add_genes(
        larger,
        mine=rng.poisson(np.array([3, 0.2, 0.2, 0.2])[label]),
        ours=rng.poisson(np.array([10, 30, 0.01, 0.01])[label]),
    )
    table = everything(run(adata), group="type0").set_index("feature")
    assert table["rank"]["mine"] <= 10 < 50 < table["rank"]["ours"]
    assert table["rival"]["ours"] == "type1"
    assert table["log2fc_rival"]["ours"] < 0 < table["log2fc_rival"]["mine"]


def test_weight_and_fold_change_answer_the_same_comparison(larger):
    rv.tl.ensemble(larger, "cell_type")
    clear = everything(larger).query("abs(log2fc) > 0.3 and pct_in > 0.1")
    assert (np.sign(clear["weight"]) == np.sign(clear["log2fc"])).all()


@pytest.mark.parametrize("kind", ["strays", "label in its own batch"])
def test_an_awkward_label_leaves_the_others_sets_alone(larger, rng, kind):
    expected = sets(run(larger.copy(), n_members=10))
    chosen = np.flatnonzero(larger.obs["cell_type"] == "type0")[: 3 if kind == "strays" else 40]
    larger.obs["cell_type"] = np.where(np.isin(np.arange(larger.n_obs), chosen), "odd", larger.obs["cell_type"])
    larger.obs["batch"] = np.isin(
        np.arange(larger.n_obs), [*chosen, np.flatnonzero(larger.obs["cell_type"] == "type1")[0]]
    )
    found = sets(run(larger, batch_key=None if kind == "strays" else "batch", n_members=10))
    assert min(jaccard(found[label], expected[label]) for label in expected) >= 0.85


@pytest.mark.parametrize("n_cells", [2, 3, 4])
def test_debris_in_a_few_cells_is_no_marker(larger, n_cells):
    debris = np.zeros(larger.n_obs)
    debris[np.flatnonzero(larger.obs["cell_type"] == "type1")[:n_cells]] = 500
    row = (
        everything(run(add_genes(larger, debris=debris), n_members=10), group="type1")
        .set_index("feature")
        .loc["debris"]
    )
    assert not row["selected"]
    assert row["rank"] > 30


def test_a_hormone_that_leaks_into_every_cell_comes_first(larger, rng):
    rate = np.ravel(larger.X.sum(axis=1)) * np.where(larger.obs["cell_type"] == "type2", 0.3, 0.02)
    assert top(run(add_genes(larger, hormone=rng.poisson(rate))), 1)["type2"] == ["hormone"]


@pytest.mark.parametrize("n_dominant", [1, 8])
def test_dominant_genes_make_nothing_else_enriched_or_depleted(rng, n_dominant):
    adata = small(label_sizes=(300, 300), n_genes=1000, n_markers=0, mean_count=2)
    rate = np.ravel(adata.X.sum(axis=1)) * np.where(adata.obs["cell_type"] == "type0", 2, 0.01) / n_dominant
    dominant = {f"globin{number}": rng.poisson(rate) for number in range(n_dominant)}
    assert sets(run(add_genes(adata, **dominant), n_members=10)) == {"type0": set(dominant), "type1": set()}


@pytest.mark.parametrize("concentration", [5, 20, 200])
def test_nearly_constant_memberships_find_nothing(larger, rng, concentration):
    larger.obsm["noise"] = rng.dirichlet([concentration] * 4, larger.n_obs)
    assert sum(map(len, sets(run(larger, None, memberships="noise")).values())) <= 1


def test_a_set_has_no_cap():
    adata = small(label_sizes=(200, 200), n_genes=4000, n_markers=600, mean_count=2)
    assert len(sets(run(adata))["type0"] & truth(adata)["type0"]) >= 590


def test_a_marker_holds_under_each_level_of_another_factor(larger, rng):
    larger.obs["condition"] = np.where(rng.random(larger.n_obs) < 0.5, "ctrl", "stim")
    induced = (larger.obs["cell_type"] == "type0") & (larger.obs["condition"] == "stim")
    adata = add_genes(larger, induced=rng.poisson(np.where(induced, 30, 0.02)))
    assert "induced" in top(run(adata.copy()), 20)["type0"]
    found = sets(run(adata, ["cell_type", "condition"]))
    assert "induced" not in found["type0"]
    assert len(found["type0"] & truth(larger)["type0"]) >= 50


def test_copies_of_one_member_agree_on_everything(larger):
    result = read_result(run(larger, n_members=10), "resvae")
    assert len(np.unique(result.selection.votes)) == 11
    decoders = replace(result.fit.decoders, values=result.fit.decoders.values[[0] * 10])
    copies = replace(result, source=replace(result.fit, decoders=decoders)).evaluate_contrasts(result.specs)
    assert set(np.unique(copies.selection.votes)) == {0, 10}


def test_members_differ_as_much_as_sampling_noise_would_make_them():
    adata = small(label_sizes=(400, 400), n_genes=1000, n_markers=0, mean_count=3)
    decoded = read_result(run(adata, n_members=20), "resvae").fit.decoders.values
    folds = (decoded[:, 0] - decoded[:, 1])[:, adata.var["base_mean"].to_numpy() > 2]
    # No gene differs in truth, so the spread of the fold changes over the genes is their sampling noise.
    assert folds.var(axis=0).mean() / np.median(folds, axis=0).var() == pytest.approx(1, abs=0.2)


def test_a_members_weights_follow_its_own_resample(rng):
    adata = rv.datasets.donor_study(4, paired=False, type_sizes=[100], n_genes=300, n_planted=0)
    private = {
        name: rng.poisson(np.where(adata.obs["sample"] == name, 20, 0.1))
        for name in adata.obs["sample"].cat.categories[4:]
    }
    adata = run(add_genes(adata, **private), "condition", n_members=10)
    weights = rv.get.weights(adata, "stim").sel(feature=list(private)).to_numpy()[:, 0]
    has_sample = weights > 0.5 * weights.max(axis=0)
    assert (has_sample.sum(axis=1) == 2).all()
    assert (has_sample[::2] == ~has_sample[1::2]).all()
    assert len(np.unique(has_sample, axis=0)) > 2


def test_an_untrained_ensemble_is_the_linear_estimator(larger):
    untrained = rv.get.weights(run(larger, config=rv.Config(learning_rate=1e-12, max_epochs=1)))
    np.testing.assert_allclose(untrained, rv.get.weights(run(larger)), atol=1e-6)


def test_large_decoders_lose_little_in_a_byte(larger, monkeypatch):
    expected = run(larger.copy(), n_members=10)
    monkeypatch.setattr("resvae._inference.fit._PACKED_FROM_BYTES", 0)
    assert read_result(run(larger, n_members=10), "resvae").fit.decoders.values.dtype == np.uint8
    assert np.isclose(rv.get.weights(larger), rv.get.weights(expected), rtol=0.1, atol=0.01).mean() > 0.99
    assert min(jaccard(genes, sets(expected)[label]) for label, genes in sets(larger).items()) > 0.95
