"""Files that released versions wrote, under pandas 2 and pandas 3. They are never rewritten."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import resvae as rv

FORMAT_1_DIRECTORIES = sorted((Path(__file__).parent / "stored").glob("format1-*"))


def read_expected(directory, name):
    return pd.read_csv(directory / f"{name}.csv")


@pytest.mark.parametrize(
    "directory", sorted(FORMAT_1_DIRECTORIES[0].parent.glob("format*")), ids=lambda directory: directory.name
)
def test_results_open_whole(directory):
    adata = ad.read_h5ad(directory / "result.h5ad")
    for _ in range(2):
        expected = read_expected(directory, "features")
        pd.testing.assert_frame_equal(rv.get.features(adata, selected=False), expected, check_dtype=False)
        pd.testing.assert_frame_equal(
            rv.get.table(adata, "consistency"), read_expected(directory, "consistency"), check_dtype=False
        )
        rv.tl.select(adata)
    assert rv.get.weights(adata).shape == (3, 2, 12)
    assert len(sc.get.rank_genes_groups_df(adata, "naïve/β", key="resvae")) == 12


@pytest.mark.parametrize("with_cells", [True, False])
@pytest.mark.parametrize("directory", FORMAT_1_DIRECTORIES, ids=lambda directory: directory.name)
def test_models_of_format_1_open_whole(directory, with_cells, tmp_path):
    adata = ad.read_h5ad(directory / "result.h5ad")
    model = rv.model.ResVAE.load(directory, adata=with_cells and adata)
    model.save(tmp_path, overwrite=True)
    for opened in (model, rv.model.ResVAE.load(tmp_path, adata=False)):
        latent = opened.get_latent_representation(adata.copy(), masked=True)
        np.testing.assert_allclose(latent, read_expected(directory, "latent"), atol=1e-3)
        np.testing.assert_allclose(opened.history["elbo_train"], opened.history["train_loss"], rtol=1e-5)
        markers = adata.var["marker_of"].dropna().map({"type0": "B", "type1": "naïve/β"})
        assert opened.get_label_to_feature()[markers.index].idxmax().tolist() == markers.tolist()
    model.train(1)
    assert len(model.history["train_loss"]) == 3


def test_models_of_format_2_open_whole():
    directory = Path(__file__).parent / "stored" / "model-format2"
    model = rv.model.ResVAE.load(directory)
    np.testing.assert_allclose(model.get_latent_representation(), read_expected(directory, "latent"), atol=1e-3)
    # The first cell has no label, and is now decoded with the label that explains it best.
    np.testing.assert_allclose(
        model.get_normalized_expression()[1:], read_expected(directory, "expression")[1:], atol=1e-4
    )
    assert model.get_label_to_feature().index[:2].tolist() == [("cell_type", "naïve/β"), ("cell_type", "B")]
    assert len(model.history["elbo_validation"]) == 2
    assert len(model.train_indices) + len(model.validation_indices) == model.adata.n_obs - 1
