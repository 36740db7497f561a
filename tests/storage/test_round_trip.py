from dataclasses import dataclass, field

import anndata as ad
import joblib
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same_result, everything, run, saved_and_read, sets, small
from scipy import sparse

import resvae as rv
from resvae._inference.selection import SelectionCriteria
from resvae._inference.settings import RunSettings
from resvae._storage.member_weights import build_result_from_weights
from resvae._storage.packing import pack, unpack
from resvae._storage.results import read_result, write_results


@dataclass(frozen=True)
class Layer:
    weights: list[np.ndarray]
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    layers: dict[str, Layer]
    matrix: sparse.csr_array
    table: pd.DataFrame
    criteria: SelectionCriteria
    optional: np.ndarray | None
    names: list[str] = field(default_factory=list)


def test_any_dataclass_survives_a_file(tmp_path):
    table = pd.DataFrame({"z": ["x", "é"], "a/b": [1, 2]})
    model = Model(
        {"a/b": Layer([np.eye(2), np.arange(3)], (8,))}, sparse.eye_array(2), table, SelectionCriteria(3), None
    )
    read = unpack(Model, saved_and_read(ad.AnnData(uns={"model": pack(model)}), tmp_path / "a.h5ad").uns["model"])
    assert (read.layers["a/b"].widths, read.criteria, read.optional, read.names) == ((8,), model.criteria, None, [])
    assert [weights.tolist() for weights in read.layers["a/b"].weights] == [[[1, 0], [0, 1]], [0, 1, 2]]
    np.testing.assert_array_equal(read.matrix.toarray(), np.eye(2))
    pd.testing.assert_frame_equal(read.table, table)


@pytest.mark.parametrize(("file", "large"), [("a.h5ad", False), ("a.h5mu", True), ("a.zarr", True)])
def test_a_result_survives_a_file(tmp_path, request, monkeypatch, file, large):
    if large:
        request.getfixturevalue("compress_all")
        monkeypatch.setattr("resvae._inference.fit._PACKED_FROM_BYTES", 0)
    adata = small()
    adata.rename_categories("cell_type", ["CD4+ T/naïve", "细胞 1", "nan"])
    adata.obs["donor"] = np.resize(list("abcdef"), adata.n_obs)
    adata.obs["dose"] = pd.Categorical(np.resize(["0/none", "1", "2.5"], adata.n_obs))
    data = md.MuData({"rna": adata}) if file.endswith("h5mu") else adata
    run(data, "dose", within="cell_type", sample_key="donor", reference="0/none")
    rv.tl.compare(data, "1", "2.5")
    rv.tl.consistency(data)
    readings = [{}, {"within": "nan"}, {"key": "resvae_compare", "within": "细胞 1"}]
    before = [everything(data, **options) for options in readings]
    read = saved_and_read(data, tmp_path / file)
    for table, options in zip(before, readings, strict=True):
        pd.testing.assert_frame_equal(everything(read, **options), table, check_exact=True)
    assert_same_result(read, data)
    pd.testing.assert_frame_equal(rv.get.table(read, "consistency"), rv.get.table(data, "consistency"))

    (read["rna"] if file.endswith("h5mu") else read).rename_categories("dose", ["none", "2.5", "1"])
    rv.tl.select(read, cutoff=None, fdr=None)
    weights = everything(read, group="1")["weight"]
    np.testing.assert_allclose(
        weights, before[0].query("group == '2.5'")["weight"], atol=1e-3 * large, rtol=0.005 * large
    )


def test_compression_keeps_ranks_and_significant_features_exact(fitted, adata, compress_all):
    run(adata)
    assert "blosc" in adata.uns["resvae"]["consensus"]["rank"]
    actual, expected = everything(adata), everything(fitted)
    is_exact = (expected["pval_adj"] <= 0.05) | (expected["rank"] <= 10)
    pd.testing.assert_frame_equal(actual[is_exact], expected[is_exact], check_exact=True)
    pd.testing.assert_frame_equal(actual, expected, rtol=0.004, atol=0)
    np.testing.assert_allclose(actual[["pval", "pval_adj"]], expected[["pval", "pval_adj"]], rtol=2e-4)
    assert not actual["log2fc"].equals(expected["log2fc"])


def test_a_lazy_file_is_read_without_evaluating_the_fit(adata, compress_all, monkeypatch, tmp_path):
    expected = sets(run(adata))
    adata.write_h5ad(tmp_path / "a.h5ad")
    monkeypatch.setattr("resvae._storage.result.evaluate_contrasts", None)
    lazy = ad.experimental.read_lazy(tmp_path / "a.h5ad")
    assert sets(lazy) == expected
    assert rv.get.weights(lazy).shape == (3, 3, 300)


def test_reading_does_not_write(adata):
    adata.obs["cluster"] = pd.Categorical(adata.obs["cell_type"].cat.codes)
    rv.tl.consistency(run(adata, "cluster", reference=0))
    adata.rename_categories("cluster", ["a", "b", "c"])
    before = joblib.hash([adata.uns, adata.obs.to_dict("list"), dict(adata.obsm)])
    assert set(rv.get.table(adata, "consistency")["group"]) == set(sets(adata)) == {"b", "c"}
    with pytest.raises(ValueError, match="read-only"):
        read_result(adata, "resvae").consensus.rank[...] = 0
    assert joblib.hash([adata.uns, adata.obs.to_dict("list"), dict(adata.obsm)]) == before


def test_symbols_are_stored_and_used(adata, tmp_path):
    adata.var["gene_symbols"] = symbols = adata.var_names.str.upper()
    adata.var_names = [f"ENSG{index:011d}" for index in range(adata.n_vars)]
    adata = saved_and_read(run(run(adata), key_added="second", rng=1), tmp_path / "a.h5ad")
    assert rv.get.weights(adata)["symbol"].values.tolist() == list(symbols)
    markers = rv.get.features(adata, "type1")
    rv.tl.overlap(adata, {"mine": [*markers["symbol"][:3], markers["feature"][0], markers["feature"][3]]})
    assert rv.get.table(adata, "overlap")["n_shared"].tolist() == [0, 4, 0]
    rv.tl.consensus(adata, ["resvae", "second"])
    for name in ("overlap_features", "consensus"):
        table = rv.get.table(adata, name)
        assert table["symbol"].tolist() == adata.var["gene_symbols"][table["feature"]].tolist()


def test_a_result_needs_neither_a_fit_nor_labels_nor_p_values(adata, tmp_path):
    weights = np.random.default_rng(0).normal(0, 0.05, (3, 2, adata.n_vars))
    weights[:, 0, :5] += 2
    weights[:, 1, 5:8] += 2
    detected, settings = np.arange(adata.n_vars) != 9, RunSettings()
    result = build_result_from_weights(
        weights, adata.var_names, ["a", "b"], factor="program", settings=settings, detected=detected
    )
    write_results(adata, "resvae", {None: result})
    adata = saved_and_read(adata, tmp_path / "a.h5ad")
    rv.tl.select(adata)
    assert sets(adata) == {"a": set(adata.var_names[:5]), "b": set(adata.var_names[5:8])}
    table = everything(adata, group="b")
    assert table["pval"].isna().all()
    assert table["feature"].iloc[-1] == adata.var_names[9]
    np.testing.assert_allclose(rv.get.weights(adata), weights, rtol=1e-6)
    np.testing.assert_allclose(
        rv.get.statistics(adata, "weight").iloc[:, :9], np.median(weights, axis=0)[:, :9], rtol=1e-6
    )
    assert sc.get.rank_genes_groups_df(adata, "b", key="resvae")["names"].tolist()[:3] == table["feature"].tolist()[:3]
    rv.tl.consistency(adata)
    rv.tl.select(adata, cutoff=2)
    assert rv.get.features(adata)["group"].tolist() == list("aabb")
    with pytest.raises(ValueError, match="no fit"):
        rv.tl.compare(adata, "a", "b")
