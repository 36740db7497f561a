import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from helpers import assert_same_result, run, sets


@pytest.mark.parametrize(
    "options",
    [
        {"use": A.layers["umis"], "mask": A.var["keep"]},
        {"use": "layers.umis", "mask": "var.keep"},
        {"layer": "umis", "mask": np.arange(300) < 200},
        {"layer": "umis", "mask_var": A.var["keep"]},
    ],
)
def test_references_equal_names(adata, options):
    adata.layers["umis"], adata.X = adata.X, None
    adata.var["keep"], adata.obs["lane"] = np.arange(300) < 200, np.resize(list("xy"), adata.n_obs)
    expected = run(adata.copy(), layer="umis", mask_var="keep", batch_key="lane")
    assert_same_result(run(adata, A.obs["cell_type"], batch_key=[A.obs["lane"]], **options), expected)


def test_references_to_memberships_and_modalities(mdata):
    from mudata.acc import A as M

    rna = mdata["rna"].copy()
    rna.obsm["fates"] = pd.get_dummies(rna.obs["cell_type"]) * 0.9
    assert sets(run(rna.copy(), None, memberships=A.obsm["fates"])) == sets(run(rna, None, memberships="fates"))
    assert sets(run(mdata, M.mod["rna"].obs["cell_type"], modality="rna")) == sets(run(rna))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": A.var["marker_of"]}, "groupby=A.var"),
        ({"use": A.obsm["pca"]}, "use=A.obsm"),
        ({"use": A.X, "layer": "counts"}, "not both"),
        ({"mask": "var.a", "mask_var": "a"}, "not both"),
    ],
)
def test_invalid_references_are_named(adata, options, message):
    with pytest.raises(ValueError, match=message):
        run(adata, **options)


@pytest.mark.skipif(not hasattr(sc, "Preset"), reason="needs scanpy's presets")
def test_the_recipes_under_the_preview_of_scanpy_2(adata, fitted, monkeypatch):
    monkeypatch.setattr(sc.settings, "preset", sc.Preset.ScanpyV2Preview)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    assert sets(run(adata)) == sets(fitted)
    table = sc.get.rank_genes_groups_df(adata, None, key="resvae")
    assert table.groupby("group", observed=True)["names"].first()["type0"] in sets(fitted)["type0"]
