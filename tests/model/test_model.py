import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import torch
from helpers import real, small, truth
from scvi.model.base._log_likelihood import compute_elbo, compute_reconstruction_error
from sklearn.metrics import roc_auc_score, silhouette_score
from sklearn.neighbors import KNeighborsClassifier

import resvae as rv

ResVAE = rv.model.ResVAE


def compute_marker_auc(weights, adata):
    return np.mean(
        [roc_auc_score(adata.var_names.isin(markers), weights.loc[name]) for name, markers in truth(adata).items()]
    )


def compute_held_out_accuracy(model, labels):
    latent, labels = model.get_latent_representation(), np.asarray(labels, str)
    neighbours = KNeighborsClassifier(15).fit(latent[model.train_indices], labels[model.train_indices])
    return neighbours.score(latent[model.validation_indices], labels[model.validation_indices])


def test_the_latent_follows_variation_within_a_label(build):
    rng = np.random.default_rng(0)
    label, strength = np.repeat([0, 1, 2], 200), rng.uniform(0.5, 1.5, 600)
    means = 0.5 * np.exp(1.5 * strength[:, None] * (label[:, None] == np.arange(600) // 60))
    adata = ad.AnnData(rng.poisson(means).astype(np.float32))
    adata.obs["cell_type"] = label
    model = build(adata)
    model.train()
    assert np.corrcoef(model.get_latent_representation()[:200, 0], strength[:200])[0, 1] > 0.7
    assert not model.get_latent_representation(masked=True)[:200, 1:3].any()
    assert np.corrcoef(model.get_reconstruction().iloc[0], means[0])[0, 1] > 0.9
    expected = model.get_normalized_expression(library_size="latent", return_numpy=True)
    for genes in (slice(60), slice(60, None)):
        assert expected[:200, genes].mean() == pytest.approx(means[:200, genes].mean(), rel=0.06)


@pytest.mark.parametrize("source", [small, lambda: real("pbmc3k.h5ad")], ids=["simulated", "pbmc3k"])
def test_the_latent_tells_true_labels_apart_and_not_shuffled_ones(build, source):
    adata = source()
    adata.obs["shuffled"] = np.random.default_rng(0).permutation(adata.obs["cell_type"])
    true, shuffled = build(adata), build(adata, labels_key="shuffled")
    true.train()
    shuffled.train()
    assert compute_held_out_accuracy(true, adata.obs["cell_type"]) > 0.8
    assert silhouette_score(shuffled.get_latent_representation(), adata.obs["shuffled"]) < 0.1
    assert silhouette_score(shuffled.get_latent_representation(masked=True)[:, :-10], adata.obs["shuffled"]) > 0.4


def test_the_fold_changes_are_those_of_the_decoded_cells(trained):
    labels = trained.adata.obs["cell_type"]
    decoded = trained.get_reconstruction().groupby(labels, observed=True).mean()
    markers = decoded.loc["type0", list(truth(trained.adata)["type0"])].nlargest(4).index
    folds = np.log(decoded.loc["type0"] / decoded.drop("type0").mean())[markers]
    np.testing.assert_allclose(trained.get_label_to_feature().loc["type0", markers], folds, rtol=0.1)


def test_training_from_random_weights_reaches_the_same_lists_only_with_the_optimizer(build, monkeypatch):
    adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    adata = adata[adata.obs["bulk_labels"].map(adata.obs["bulk_labels"].value_counts()).astype(int) > 50].copy()

    def find_top_features(**options):
        model = build(adata, rv.Config(free_dims=0, **options), "bulk_labels")
        model.train()
        return [set(weights.nlargest(50).index) for _, weights in model.get_label_to_feature().iterrows()]

    def measure_overlap(found):
        return np.mean([len(first & second) / 50 for first, second in zip(found, expected, strict=True)])

    expected = find_top_features()
    assert measure_overlap(find_top_features(init_from_mean=False, max_epochs=20)) >= 0.9
    monkeypatch.setattr("resvae.model._optimizer._update_weights", lambda *args: None)
    assert measure_overlap(find_top_features(init_from_mean=False, max_epochs=1)) < 0.2


def test_the_module_takes_ordinary_minibatches(trained):
    loader = trained._make_data_loader(trained.adata, batch_size=50)
    batch = next(iter(loader))
    np.testing.assert_array_equal(batch["X"], trained.adata[:50].to_df())
    np.testing.assert_array_equal(batch["labels"][:, 0], trained.adata.obs["cell_type"].cat.codes[:50])
    encoded, _, loss = trained.module(batch)
    assert encoded["z"].shape == encoded["qz"].loc.shape == (50, 13)
    assert loss.n_obs_minibatch == 50
    with torch.no_grad():
        assert trained.get_elbo() == pytest.approx(-compute_elbo(trained.module, loader).item())
        error = compute_reconstruction_error(trained.module, loader)["reconstruction_loss"].item()
    assert trained.get_reconstruction_error()["reconstruction_loss"] == pytest.approx(error)
    last_epoch = trained.history["elbo_validation"].iloc[-1, 0]
    assert trained.get_elbo(indices=trained.validation_indices) == pytest.approx(-last_epoch, rel=1e-5)


def test_cells_need_no_label_and_any_scale_and_order_give_the_same(trained, adata, tmp_path):
    latent = trained.get_latent_representation()
    np.testing.assert_allclose(trained.get_latent_representation(indices=[7, 2], batch_size=1), latent[[7, 2]], 1e-4)
    adata.obs.loc[adata.obs_names[:5], "cell_type"] = np.nan
    assert not trained.get_latent_representation(adata, masked=True)[:5, :3].any()
    adata.write_h5ad(tmp_path / "cells.h5ad")
    on_disk = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    np.testing.assert_allclose(trained.get_latent_representation(on_disk, [7, 2]), latent[[7, 2]], 1e-4)
    bare = ad.AnnData(adata.X.astype(np.float32), var=adata.var)
    sc.pp.normalize_total(bare)
    sc.pp.log1p(bare)
    np.testing.assert_allclose(trained.get_latent_representation(bare), latent, atol=1e-3)


def test_new_cells_need_known_labels_and_features(trained, adata):
    with pytest.raises(ValueError, match="features"):
        trained.get_latent_representation(adata[:, ::-1])
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type0": "new"})
    with pytest.raises(ValueError, match="'new'"):
        trained.get_latent_representation(adata)


def test_chosen_features_keep_their_values(trained):
    whole, names = trained.get_normalized_expression(library_size=1e4), trained.adata.var_names[[9, 3]]
    np.testing.assert_allclose(whole.sum(axis=1), 1e4, rtol=1e-4)
    pd.testing.assert_frame_equal(trained.get_normalized_expression(gene_list=names, library_size=1e4), whole[names])
    with pytest.raises(KeyError, match="Did you mean"):
        trained.get_normalized_expression(gene_list=[names[0] + "x"])


def test_every_kind_of_factor_is_registered_and_may_be_missing(build, adata, tmp_path):
    rng = np.random.default_rng(0)
    adata.obs["condition"] = rng.choice(["stim", "ctrl"], adata.n_obs)
    adata.obs["run"] = pd.Categorical(rng.choice(["b", "a"], adata.n_obs), ["b", "a"])
    adata.obs["age"] = rng.normal(50, 10, adata.n_obs)
    adata.obsm["states"] = pd.DataFrame(rng.dirichlet([1, 1], adata.n_obs), adata.obs_names, ["early", "late"])
    for cell, column in enumerate(["condition", "run", "age"]):
        adata.obs.loc[adata.obs_names[cell], column] = np.nan
    adata.obs.loc[adata.obs_names[3], "condition"] = "rare"
    with pytest.warns(UserWarning, match="'rare'"):  # noqa: PT031
        model = build(
            adata,
            rv.Config(free_dims=0),
            ["cell_type", "condition"],
            memberships_key="states",
            batch_key=["age", "run"],
        )
        model.train(4)
    assert sorted([*model.train_indices, *model.validation_indices]) == list(range(4, adata.n_obs))
    assert compute_marker_auc(model.get_label_to_feature().loc["cell_type"], adata) > 0.95
    labels = model.get_label_to_neuron().index.get_level_values("group").tolist()
    assert labels == ["type0", "type1", "type2", "ctrl", "stim", "early", "late", "b", "a", "age"]

    latent = model.get_latent_representation(masked=True)
    memberships = pd.DataFrame(latent / model.get_latent_representation(), adata.obs_names, labels)
    age = adata.obs["age"]
    np.testing.assert_allclose(memberships["age"], ((age - age.mean()) / age.std(ddof=0)).fillna(0), atol=1e-5)
    np.testing.assert_allclose(memberships["late"], adata.obsm["states"]["late"], atol=1e-5)
    np.testing.assert_array_equal(memberships["stim"], adata.obs["condition"] == "stim")
    np.testing.assert_array_equal(memberships["a"], adata.obs["run"] == "a")

    model.save(tmp_path / "model")
    assert b"pandas" not in (tmp_path / "model" / "model.pt").read_bytes()  # its pickles depend on its version
    some = adata[10:40].copy()
    some.obsm["states"] = some.obsm["states"][["late", "early"]]
    loaded = ResVAE.load(tmp_path / "model", adata=some)
    loaded.view_anndata_setup()
    np.testing.assert_allclose(loaded.get_latent_representation(masked=True), latent[10:40], atol=1e-4)
    pd.testing.assert_frame_equal(loaded.get_label_to_feature(), model.get_label_to_feature())


def test_a_model_loads_without_cells_or_trains_on(trained, adata, tmp_path):
    trained.save(tmp_path, overwrite=True, save_anndata=True)
    bare = ResVAE.load(tmp_path, adata=False)
    pd.testing.assert_frame_equal(bare.get_label_to_feature(), trained.get_label_to_feature())
    with pytest.raises(ValueError, match="without cells"):
        bare.get_elbo()
    assert bare.get_elbo(adata) == pytest.approx(trained.get_elbo())
    loaded = ResVAE.load(tmp_path)
    loaded.train(1)
    assert loaded.history["train_loss"].index.tolist() == [0, 1, 2, 3, 4]
    pd.testing.assert_frame_equal(loaded.history["validation_loss"], trained.history["validation_loss"])


def test_a_newer_format_is_refused(trained, tmp_path):
    trained.save(tmp_path, overwrite=True)
    content = torch.load(tmp_path / "model.pt", weights_only=False)
    content["attr_dict"]["init_params_"]["non_kwargs"]["saved"]["format_version"] = 4
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="Upgrade resvae"):
        ResVAE.load(tmp_path, adata=False)


@pytest.mark.parametrize("contrast", ["fold", "center", "zscore"])
def test_contrasts_by_hand(build, contrast):
    adata = ad.AnnData(np.random.default_rng(0).poisson(5, (30, 2)).astype(np.float32))
    adata.obs["cell_type"] = np.tile(["c", "b", "a"], 10)
    model = build(adata, rv.Config(loss="multinomial", contrast=contrast, prior_cells=0, init_from_mean=False))
    profiles = np.array([[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]])
    model.module.decoder[0].matrix.data[0] = torch.tensor(np.log(profiles) / 10)
    logs = np.log(profiles[:, 0])
    expected = {"fold": np.log(0.8 / 0.25), "center": np.log(4), "zscore": (logs[0] - logs.mean()) / logs.std()}
    assert model.get_label_to_feature(contrast=True).iloc[0, 0] == pytest.approx(expected[contrast], rel=1e-5)


@pytest.mark.parametrize("layer", [0, 1, -1])
def test_partial_mappings_multiply_to_the_whole(build, adata, layer):
    model = build(adata, rv.Config.paper(decoder_widths=(8, 16), dims_per_label=2, free_dims=1))
    product = model.get_label_to_neuron(layer) @ model.get_neuron_to_feature(layer)
    pd.testing.assert_frame_equal(product, model.get_label_to_feature(contrast=False), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "min_auc"),
    [
        (rv.Config(init_from_mean=False), 0.95),
        (rv.Config(loss="multinomial"), 0.95),
        (rv.Config(decoder_widths=(32,), max_epochs=20), 0.75),
        (rv.Config.paper(encoder_widths=(8,), decoder_widths=(32,), max_epochs=40, learning_rate=0.01), 0.75),
    ],
    ids=["counts", "multinomial", "hidden layer", "paper"],
)
def test_the_ranking_is_learnt(build, config, min_auc):
    adata = small(n_genes=1000, n_markers=100)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.reorder_categories(["type2", "type0", "type1"])
    model = build(adata, config)
    assert compute_marker_auc(model.get_label_to_feature(), adata) == pytest.approx(0.5, abs=0.06)
    model.train()
    weights = model.get_label_to_feature()
    assert compute_marker_auc(weights, adata) > min_auc
    assert weights.index.tolist() == ["type2", "type0", "type1"]
    assert np.array_equal(
        model.get_latent_representation(masked=True)[:, :3].argmax(1), adata.obs["cell_type"].cat.codes
    )


def test_denoised_values_follow_states_within_a_label_even_without_labels(build):
    rng = np.random.default_rng(0)
    label, state, module = np.repeat([0, 1], 300), rng.normal(size=600), np.arange(300) // 20
    log_means = 1.5 * (label[:, None] == module) + 0.8 * state[:, None] * (1.0 * (module == 2) - (module == 3))
    adata = ad.AnnData(
        rng.poisson(np.exp(log_means)).astype(np.float32), pd.DataFrame({"cell_type": label}).rename(str)
    )
    model = build(adata)
    model.train()
    assert model.config == rv.Config()
    denoised = np.log(model.get_normalized_expression(return_numpy=True))
    assert np.corrcoef(denoised[:, 40], state)[0, 1] > 0.9 > np.corrcoef(adata.X[:, 40], state)[0, 1] + 0.2
    assert np.corrcoef(denoised[:300, 40], denoised[:300, 60])[0, 1] < -0.8
    unlabelled = np.log(model.get_normalized_expression(ad.AnnData(adata.X), return_numpy=True))
    np.testing.assert_allclose(unlabelled, denoised, atol=0.01)


def test_the_linear_estimator_is_no_model(build, adata):
    with pytest.raises(ValueError, match="estimator='linear'"):
        build(adata, rv.Config.linear())
