import numpy as np
import pytest
import torch
from helpers import run, sets, small, top, truth

import resvae as rv
from resvae._storage.results import read_result

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SMALL_PAPER = rv.Config.paper(encoder_widths=(32,), decoder_widths=(32,), learning_rate=0.01, stop_patience=4)


def test_default_sets_match_the_cpu():
    on_gpu, on_cpu = (run(small(), config=None, n_members=10, accelerator=device) for device in ("gpu", "cpu"))
    for label, expected in sets(on_cpu).items():
        assert len(sets(on_gpu)[label] ^ expected) <= 1
        assert len(set(top(on_gpu, 20)[label]) & set(top(on_cpu, 20)[label])) >= 17


def test_paired_modalities_train_jointly(mdata):
    run(mdata, config=None, accelerator="gpu")
    assert read_result(mdata, "resvae", "atac").fit.free_encoder.weights.shape == (3, 300, 10)
    assert sets(mdata, modality="rna")["type0"] <= truth(mdata["rna"])["type0"]


def test_paper_members_stop_at_their_own_epochs(adata):
    epoch_counts = read_result(run(adata, config=SMALL_PAPER, n_members=6, accelerator="gpu"), "resvae").members[
        "n_epochs"
    ]
    assert epoch_counts.nunique() > 1
    assert epoch_counts.max() < SMALL_PAPER.max_epochs


@pytest.mark.parametrize("config", [rv.Config(max_epochs=1), rv.Config.paper(max_epochs=1)], ids=["default", "paper"])
def test_training_steps_never_synchronize(adata, config, monkeypatch):
    plan, checked_steps = rv.model.ResVAETrainingPlan, []

    def start_step(self, batch, index):
        checked_steps.append(index)
        torch.cuda.set_sync_debug_mode("error" if 0 < index < self.trainer.num_training_batches - 1 else "default")

    monkeypatch.setattr(plan, "on_train_batch_start", start_step)
    try:
        run(adata, config=config, accelerator="gpu")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(checked_steps) > 3


def test_single_model_moves_between_devices(adata, tmp_path):
    rv.model.ResVAE.setup_anndata(adata, "cell_type")
    model = rv.model.ResVAE(adata)
    model.train(accelerator="gpu")
    model.save(tmp_path, overwrite=True)
    on_cpu = rv.model.ResVAE.load(tmp_path, adata, accelerator="cpu")
    assert (model.device, str(on_cpu.device)) == ("cuda:0", "cpu")
    np.testing.assert_allclose(model.get_latent_representation(), on_cpu.get_latent_representation(), atol=1e-3)
    np.testing.assert_allclose(model.get_normalized_expression(), on_cpu.get_normalized_expression(), atol=1e-5)
    np.testing.assert_allclose(model.get_label_to_feature(), on_cpu.get_label_to_feature(), atol=1e-3)
