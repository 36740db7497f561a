from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import scvi
import torch
from helpers import run
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

import resvae as rv
from resvae._data.factors import encode_one_hot
from resvae._data.training_dataset import TrainingDataset
from resvae._storage.results import read_result
from resvae.model._minibatches import _iterate_draws

QUICK = rv.Config(steps_per_epoch=3, holdout=0.1)
FROZEN = {"lr": 1e-30}


class RateRecorder(Callback):
    def __init__(self):
        self.by_epoch = []

    def on_train_epoch_start(self, trainer, plan):
        self.by_epoch.append(trainer.optimizers[0].param_groups[0]["lr"])


@pytest.fixture
def model(build, adata):
    return build(adata, QUICK)


def test_history_has_scvi_tools_names_and_adds_up(model):
    with pytest.raises(RuntimeError, match="train"):
        model.get_latent_representation()
    model.train(4, check_val_every_n_epoch=2, train_size=None, plan_kwargs={"n_epochs_kl_warmup": 2})
    history = {name: table[name] for name, table in model.history.items()}
    assert history["validation_loss"].index.tolist() == [1, 3]
    assert history["kl_weight"].tolist() == [0, 0.5, 1, 1]
    for stage in ("train", "validation"):
        reconstruction, kl = history[f"reconstruction_loss_{stage}"], history[f"kl_local_{stage}"]
        np.testing.assert_allclose(history[f"elbo_{stage}"], reconstruction + kl, 1e-5)
        np.testing.assert_allclose(history[f"{stage}_loss"], reconstruction + kl * history["kl_weight"][kl.index], 1e-5)


def test_only_the_training_cells_train_and_each_label_is_split_alike(build, adata):
    model = build(adata, QUICK)
    model.train(2, train_size=0.7, validation_size=0.2)
    parts = model.train_indices, model.validation_indices, model.test_indices
    assert sorted(np.concatenate(parts)) == list(range(adata.n_obs))
    for cells, proportion in zip(parts, (0.7, 0.2, 0.1), strict=True):
        counts = adata.obs["cell_type"].iloc[cells].value_counts(sort=False)
        np.testing.assert_allclose(counts, proportion * np.array([90, 70, 50]), atol=1)
    assert len(model.history["elbo_validation"]) == 2

    marked = adata.copy()
    marked.X = marked.to_df().to_numpy(copy=True)
    marked.X[np.concatenate(parts[1:]), 0] += 300
    other = build(marked, QUICK)
    other.train(20, train_size=0.7, validation_size=0.2)
    expected, unmarked = (fitted.get_normalized_expression(indices=parts[0]).iloc[:, 0] for fitted in (other, model))
    assert expected.mean() < unmarked.mean() + 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"early_stopping": True, "early_stopping_patience": 2},
        {"early_stopping": True, "stop_patience": 2, "early_stopping_monitor": "reconstruction_loss_validation"},
        {"callbacks": [EarlyStopping("elbo_validation", patience=2)]},
        {"callbacks": EarlyStopping("elbo_train", patience=2, min_delta=1)},
        {"schedule": "plateau", "stop_patience": 2},
    ],
)
def test_a_flat_loss_stops_training(model, options):
    model.train(20, plan_kwargs=FROZEN, **options)
    assert len(model.history["validation_loss"]) == 3


@pytest.mark.parametrize(
    ("options", "plan", "fall"),
    [
        ({"schedule": "plateau", "lr_patience": 1}, {}, 0.2),
        ({}, {"reduce_lr_on_plateau": True, "lr_patience": 0, "lr_factor": 0.5, "lr_threshold": 1}, 0.5),
    ],
)
def test_a_flat_loss_lowers_the_rate(model, options, plan, fall):
    rates = RateRecorder()
    model.train(4, plan_kwargs={"lr": 1e-6} | plan, callbacks=[rates], **options)
    np.testing.assert_allclose(rates.by_epoch, 1e-6 * fall ** np.array([0, 0, 1, 2]))


@pytest.mark.parametrize("optimizer", ["RAdam", "Adam", "AdamW"])
def test_weight_decay_shrinks_the_weights(build, adata, optimizer):
    norms = []
    for decay in (0, 5):
        model = build(adata, replace(QUICK, loss="multinomial", init_from_mean=False))
        model.train(3, plan_kwargs={"optimizer": optimizer, "weight_decay": decay, "eps": 0.01, "lr": 0.02})
        norms.append(model.module.encoder[0].weight.norm().item())
    assert norms[1] < 0.9 * norms[0]


@pytest.mark.parametrize("precision", ["bf16-mixed", 64])
def test_other_precisions_learn_the_same(build, adata, precision):
    plain, other = build(adata, QUICK), build(adata, QUICK)
    plain.train()
    other.train(precision=precision)
    assert np.corrcoef(*(model.get_label_to_feature().to_numpy().ravel() for model in (plain, other)))[0, 1] > 0.99
    assert other.get_latent_representation().dtype == np.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan_kwargs": {"learning_rate": 0.1}}, "plan_kwargs.*'lr'"),
        ({"plan_kwargs": {"lr": -1}}, "above 0"),
        ({"plan_kwargs": {"reduce_lr_on_plateau": True}, "train_size": 1}, "validation cells"),
        ({"early_stopping": True, "train_size": 1}, "validation cells"),
        ({"train_size": 0}, "train_size"),
        ({"train_size": 0.9, "validation_size": 0.2}, "validation_size"),
        ({"precision": "16-true"}, "precision"),
        ({"shuffle_set_split": False}, "cannot apply"),
    ],
)
def test_what_cannot_apply_is_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.train(**options)
    assert not model.is_trained


def test_divergence_is_an_error(model):
    with pytest.raises(RuntimeError, match="diverged"):
        model.train(plan_kwargs={"lr": 1e4})


def test_a_last_minibatch_of_one_cell_trains(model, adata):
    model.train(2, train_size=1, steps_per_epoch=None, batch_size=adata.n_obs - 1)
    assert np.isfinite(model.history["train_loss"]).all(axis=None)


def test_scvi_tools_saves_checkpoints(model, tmp_path):
    model.train(2, callbacks=[scvi.train.SaveCheckpoint(str(tmp_path), monitor="elbo_validation")])
    (directory,) = tmp_path.iterdir()
    assert rv.model.ResVAE.load(directory, adata=False).get_label_to_feature().shape == (3, 300)


@pytest.mark.parametrize("plan", [scvi.train.TrainingPlan, rv.model.ResVAETrainingPlan])
def test_a_training_plan_learns_from_scvi_tools_loader(model, adata, plan):
    loader = model._make_data_loader(adata)
    batch = next(iter(loader))
    before = model.module.eval()(batch)[2].loss.item()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(max_epochs=10, **quiet).fit(plan(model.module.train(), lr=0.01, eps=1e-8), loader)
    with torch.no_grad():
        assert model.module.eval()(batch)[2].loss.item() < before - 0.005


def test_members_that_train_side_by_side_stop_as_they_would_alone(adata, monkeypatch):
    config = rv.Config.paper(
        encoder_widths=(8,), decoder_widths=(8,), learning_rate=0.2, lr_patience=2, stop_patience=3
    )
    monkeypatch.setattr("resvae._ensemble.member_batches._choose_batch_size", lambda *args: 4)
    result = read_result(run(adata, config=config, n_members=4), "resvae")
    assert result.members["n_epochs"].nunique() > 1
    for _, losses in result.history.groupby("member")["validation"]:
        best, flat_count = np.inf, 0
        for loss in losses:
            assert flat_count < 3
            best, flat_count = (loss, 0) if loss < best - 1e-5 else (best, flat_count + 1)
        assert flat_count == 3


@given(st.integers(0, 1000))
def test_cells_are_drawn_as_often_as_their_probabilities_say(seed):
    rng = np.random.default_rng(seed)
    labels, is_training = np.append([0, 1, 2], rng.integers(3, size=37)), np.append([True] * 3, rng.random(37) < 0.5)
    fields = dict.fromkeys(TrainingDataset.__dataclass_fields__)
    fields |= {"memberships": encode_one_hot(labels, 3), "label_count": 3, "design_row": labels}
    dataset = TrainingDataset(**fields | {"sample_weights": rng.uniform(0.2, 1, 40)})
    draws = np.concatenate(list(islice(_iterate_draws(dataset, is_training, 50, rng), 6)))
    expected = 300 * dataset.compute_draw_probabilities(is_training)
    assert is_training[draws].all()
    np.testing.assert_allclose(np.bincount(draws, minlength=40), expected, atol=2)
