import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import preprocessing as pp
import pytest
from helpers import assert_same_result, everything, jaccard, run, sets, small
from scipy import sparse

from resvae._data.aggregation import aggregate_counts
from resvae._data.covariate_patterns import CovariatePatterns
from resvae._data.matrix import choose_matrix


def add_features(adata, feature_type, means):
    counts = sparse.csr_matrix(np.random.default_rng(1).poisson(means), dtype=np.float32)
    var = pd.DataFrame({"feature_types": feature_type}, index=[f"{feature_type}{i}" for i in range(means.shape[1])])
    merged = ad.concat([adata, ad.AnnData(counts, obs=adata.obs[[]], var=var)], axis="var")
    merged.obs = adata.obs
    return merged


@pytest.fixture
def genes(counts):
    adata = ad.AnnData(counts, obs={"cell_type": np.resize(list("ab"), counts.shape[0])})
    adata.var["feature_types"] = "Gene Expression"
    return adata


@pytest.mark.parametrize("transform", [lambda values: values, pp.log_normalise])
@pytest.mark.parametrize(("feature_type", "count", "log_mean"), [("Antibody", 130, 2), ("Negative Probe", 40, -5)])
def test_a_larger_library_of_another_type_changes_nothing(genes, feature_type, count, log_mean, transform):
    staining = np.where(genes.obs["cell_type"] == "a", 4, 1)
    merged = add_features(
        genes, feature_type, np.outer(staining, np.random.default_rng(0).lognormal(log_mean, 1, count))
    )
    merged.X = transform(merged.X)
    assert not everything(run(merged))["selected"].any()


def test_markers_are_found_in_each_library():
    genes = small()
    genes.var["feature_types"] = "Gene Expression"
    means = np.full((genes.n_obs, 20), 200.0)
    means[genes.obs["cell_type"] == "type0", 0] *= 8
    found, expected = sets(run(add_features(genes, "Antibody", means))), sets(run(genes))
    assert "Antibody0" in found["type0"]
    assert len(found["type1"] ^ expected["type1"]) <= 1


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("storage", ["memory", "dense", "backed", "dask"])
def test_read_counts_reproduces_the_pseudobulks(genes, storage, tmp_path):
    adata = add_features(genes, "Antibody", np.full((genes.n_obs, 10), 30))
    cells, mask, counts = np.arange(adata.n_obs) % 100 < 20, np.arange(adata.n_vars) % 3 == 0, adata.X
    adata.X = pp.log_normalise(counts).toarray() if storage == "dense" else pp.log_normalise(counts)
    if storage == "backed":
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    elif storage == "dask":
        adata.write_zarr(tmp_path / "cells.zarr")
        adata = ad.experimental.read_lazy(tmp_path / "cells.zarr")
        adata.X = adata.X.rechunk((37, -1))
    matrix = choose_matrix(adata, mask_var=mask)
    sample = matrix.read_counts(cells, n_threads=2)
    np.testing.assert_array_equal(sample.counts.toarray(), counts[cells][:, mask].toarray())

    pattern = np.arange(cells.sum()) % 2
    patterns = CovariatePatterns(sparse.eye_array(2, format="csr"), np.bincount(pattern), None)
    aggregated = aggregate_counts(matrix, cells, patterns, pattern, np.ones(2, int), None, 2)
    proportions = (
        sample.counts.toarray()
        * (aggregated.library_scales[pattern] / sample.library_sizes)[:, sample.library_of_feature]
    )
    expected = [
        np.average(proportions[pattern == row], axis=0, weights=sample.weights[pattern == row]) for row in (0, 1)
    ]
    np.testing.assert_allclose(aggregated.pseudobulks, np.array(expected)[:, aggregated.detected], rtol=1e-4)


def test_the_feature_limit_counts_the_mask():
    adata, tile_count = small(), 2_100_000
    adata.X = pp.binarise(adata.X)
    tiles = sparse.csr_matrix((adata.X.data, adata.X.indices * 7000, adata.X.indptr), (adata.n_obs, tile_count))
    tiles = ad.AnnData(tiles, obs=adata.obs)
    run(tiles, mask_var=np.arange(tile_count) % 7000 == 0)
    found = {label: {adata.var_names[int(tile) // 7000] for tile in own} for label, own in sets(tiles).items()}
    assert min(jaccard(found[label], own) for label, own in sets(run(adata)).items()) > 0.7


def test_columns_outside_the_mask_may_share_sums(genes, monkeypatch):
    genes.X = sparse.csr_matrix(
        genes.X.multiply(np.where(np.outer(genes.obs["cell_type"] == "a", np.arange(2000) < 20), 4, 1))
    )
    expected = sets(run(genes, mask_var=np.arange(2000) < 100))
    monkeypatch.setattr("resvae._data.aggregation.MAX_UNMASKED_SLOTS", 1000)
    assert sets(run(genes, mask_var=np.arange(2000) < 100)) == expected


def test_a_modality_without_a_matrix_is_skipped_unless_named():
    mdata = md.MuData({"rna": small(), "airr": ad.AnnData(obs=pd.DataFrame(index=small().obs_names[::2]))})
    assert_same_result(run(mdata)["rna"], run(small()))
    with pytest.raises(ValueError, match="Modality 'airr': X is None"):
        run(mdata, modality="airr")
