import anndata as ad
import numpy as np
import pytest
from helpers import everything, run, sets
from scipy import sparse

from resvae._data.matrix import choose_matrix


def simulate_proteins(protein_count, *, staining=1, cell_count=400):
    """Return counts of two types, of which the second has tenfold more of proteins 0 and 1, in two stainings."""
    rng = np.random.default_rng(0)
    obs = {"cell_type": np.resize(list("ab"), cell_count), "arm": np.resize(list("xxyy"), cell_count)}
    means = rng.lognormal(2.5, 1.3, protein_count) * rng.lognormal(0, 0.4, (cell_count, 1))
    means[obs["cell_type"] == "b", :2] *= 10
    means[obs["arm"] == "y"] *= staining
    return ad.AnnData(rng.poisson(rng.gamma(8, means / 8)).astype(np.float32), obs=obs)


def apply_clr(adata, axis, flavor):
    import muon as mu

    return mu.prot.pp.clr(adata, inplace=False, axis=axis, flavor=flavor)


def read_counts(adata):
    return sparse.vstack([block for _, block in choose_matrix(adata).iterate_count_blocks()]).toarray()


@pytest.mark.parametrize("flavor", ["seurat", "stoeckius"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("protein_count", [14, 46, 216])
def test_clr_gives_the_sets_of_the_counts_and_passes_the_depth_null(protein_count, axis, flavor):
    counts = simulate_proteins(protein_count, staining=4)
    transformed = apply_clr(counts, axis, flavor)
    assert sets(run(transformed)) == sets(run(counts))
    assert {"0", "1"} <= sets(transformed)["b"]
    assert not everything(run(transformed, "arm"))["selected"].any()


@pytest.mark.parametrize("flavor", ["seurat", "stoeckius"])
def test_counts_are_recovered_from_a_subset_of_cells_and_proteins(flavor):
    counts = simulate_proteins(120)
    np.testing.assert_array_equal(read_counts(apply_clr(counts, 0, flavor)[::2, 5:].copy()), counts.X[::2, 5:])


def test_dsb_is_inverted_or_refused_with_the_cause():
    counts = simulate_proteins(60)
    logs = np.log(counts.X + 10)
    centred = logs - np.quantile(logs, 0.1, axis=0).astype(np.float32)
    np.testing.assert_array_equal(read_counts(ad.AnnData(centred)), counts.X)
    with pytest.raises(ValueError, match=r"dsb.*library size.*layers\['counts'\]"):
        choose_matrix(ad.AnnData(4 * (centred - centred.mean(axis=1, keepdims=True))))


def test_separately_transformed_samples_are_refused():
    counts = simulate_proteins(120, staining=4)
    joined = ad.concat([apply_clr(counts[counts.obs["arm"] == arm].copy(), 0, "seurat") for arm in "xy"])
    with pytest.raises(ValueError, match=r"layers\['counts'\]"):
        choose_matrix(joined)
