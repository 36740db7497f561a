import anndata as ad
import numpy as np
import pandas as pd
import preprocessing as pp
import pytest
import scanpy as sc
from helpers import everything, real, run, sets
from scipy import sparse


@pytest.fixture
def cells(counts):
    """One population in six donors, of which the first three are arm a."""
    donor = np.arange(counts.shape[0]) // 100
    return ad.AnnData(counts.copy(), obs={"donor": donor.astype(str), "arm": np.where(donor < 3, "a", "b")})


def rename_and_join(adata, is_renamed_cell, fraction):
    """Give some cells other names for a fraction of the features, and join them to the rest with zeros."""
    first, second = adata[~is_renamed_cell].copy(), adata[is_renamed_cell].copy()
    is_renamed = np.random.default_rng(0).random(adata.n_vars) < fraction
    second.var_names = np.where(is_renamed, "renamed" + second.var_names, second.var_names)
    return ad.concat([first, second], join="outer")


@pytest.mark.parametrize("transform", [lambda values: values, pp.log_normalise, pp.binarise])
@pytest.mark.parametrize("fraction", [0.05, 0.3])
def test_a_join_of_two_labels_gives_no_features(cells, fraction, transform):
    cells.X = transform(cells.X)
    joined = rename_and_join(cells, cells.obs.pop("donor") >= "3", fraction)
    with pytest.warns(UserWarning, match=r"obs\['arm'\].*outer join"):
        assert not everything(run(joined, "arm"))["selected"].any()
    assert everything(run(joined, "arm", exclude_unmeasured=False))["selected"].sum() > 50


@pytest.mark.parametrize("options", [{"sample_key": "donor"}, {"batch_key": "donor"}, {}])
def test_features_that_some_donors_lack_take_no_part(cells, options):
    """Arm b is four times as frequent in the donors of the second panel, and has tenfold more of features 0 to 19."""
    is_second = cells.obs["donor"] >= "3"
    cells.obs["arm"] = np.where((np.arange(cells.n_obs) % 5 > 0) == is_second, "b", "a")
    cells.X = sparse.csr_matrix(
        cells.X.multiply(np.where(np.outer(cells.obs["arm"] == "b", np.arange(2000) < 20), 10, 1))
    )
    options = {"sample_key": None} | options
    with pytest.warns(UserWarning, match=r"obs\['donor'\]"):
        found = sets(run(rename_and_join(cells, is_second, 0.3), "arm", **options))
    assert not found["a"]
    assert len(found["b"]) >= 5
    assert found["b"] <= set(map(str, range(20)))


def test_a_panel_beside_a_transcriptome_is_normalised_on_the_panel(cells):
    joined = ad.concat([cells[:300], cells[300:, ::10]], join="outer")
    with pytest.warns(UserWarning, match="outer join"):
        table = everything(run(joined, "arm", sample_key=None))
    assert not table["selected"].any()
    assert table.loc[table["pct_in"] > 0.5, "log2fc"].abs().median() < 0.15


def test_antibodies_that_a_batch_lacks_take_no_part():
    values = np.random.default_rng(0).poisson(20, (200, 30)).astype(np.float32)
    values[100:, :4] = 0
    obs = {"batch": np.repeat(list("xy"), 100), "arm": np.repeat(list("abab"), [80, 20, 20, 80])}
    with pytest.warns(UserWarning, match="4 features"):
        table = everything(run(ad.AnnData(values, obs=obs), "arm"))
    assert not table.loc[table["feature"].isin(list("0123")), "selected"].any()
    assert table["log2fc"].abs().max() < 0.25


@pytest.mark.parametrize("arms", ["aabb", "abcd"])
def test_separate_peak_sets_are_refused(cells, arms):
    parts = [cells[index::4].copy() for index in range(4)]
    for part, arm in zip(parts, arms, strict=True):
        part.obs, part.var_names = pd.DataFrame({"arm": arm}, part.obs_names), arm + part.var_names
    with pytest.raises(ValueError, match="one peak set"):
        run(ad.concat(parts, join="outer"), "arm")


def test_exclusive_markers_and_sex_specific_genes_are_measured(cells):
    common = np.argsort(-cells.X.getnnz(axis=0))[100:]
    labels, values = np.arange(cells.n_obs) % 5, cells.X.toarray()
    values[:, common[:100]] *= labels[:, None] == np.arange(100) // 20
    values[:300, common[100:115]] = 0
    cells.X, cells.obs["cell_type"] = values, labels
    assert sets(run(cells))["0"] == set(cells.var_names[common[:20]])
    assert sets(run(cells, "arm"))["b"] == set(cells.var_names[common[100:115]])


@pytest.mark.filterwarnings("error:.*outer join")
def test_resampled_cells_are_no_join(cells):
    cells.obs["cell_type"] = np.repeat(list("abc"), [5, 45, 550])
    resampled = ad.concat([cells[:200]] * 20, index_unique="-")
    assert everything(run(resampled, sample_key=None))["pct_in"].any()


@pytest.mark.filterwarnings("error:.*outer join")
@pytest.mark.parametrize(
    "name", [None, "pbmc_facs_zheng.h5ad", "atac_hsc_buenrostro.h5ad", "pancreas_segerstolpe.h5ad"]
)
def test_real_labels_lack_features_without_a_join(name):
    adata = real(name) if name else sc.datasets.pbmc68k_reduced()
    assert any(sets(run(adata, "cell_type" if name else "bulk_labels", sample_key=None)).values())
