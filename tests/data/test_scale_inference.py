import anndata as ad
import muon as mu
import numpy as np
import preprocessing as pp
import pytest
import scanpy as sc
from helpers import real
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse

from resvae._data.matrix import choose_matrix
from resvae._data.smallest_values import SmallestValues, invert_logs


def recover_counts(values):
    return sparse.vstack([block for _, block in choose_matrix(ad.AnnData(values)).iterate_count_blocks()])


def apply_to_adata(step):
    def transform(counts):
        adata = ad.AnnData(counts.copy())
        adata.obs["batch"] = np.where(np.arange(adata.n_obs) % 2, "a", "b")
        step(adata)
        return adata.X

    return transform


def correct_some_cells(counts):
    return pp.join_cells(counts, pp.subtract_ambient(counts))


ACCEPTED = [
    ("counts", lambda x: x),
    ("counts", correct_some_cells),
    ("counts", lambda x: pp.join_cells(x, pp.normalise(x))),
    ("log1p of counts", lambda x: x.log1p()),
    ("normalised counts", pp.normalise),
    ("log1p of normalised counts", lambda x: pp.log_normalise(correct_some_cells(x))[:, ::4]),
    ("log1p of normalised counts", lambda x: pp.join_cells(pp.log_normalise(x), pp.log_normalise(x, 1e6), 0.5)),
    ("log1p of normalised counts", lambda x: pp.map_values(pp.log_normalise(x), lambda data: data.round(2))),
    ("log1p of normalised counts", lambda x: pp.log_normalise(pp.add_fractional_reads(x))[:, ::2]),
    ("log1p of log1p of normalised counts", lambda x: pp.log_normalise(x).log1p()),
    ("log1p (base 10) of normalised counts", lambda x: pp.map_values(pp.log_normalise(x, 1e6, 10), np.float16)),
    ("fractional counts", pp.subtract_ambient),
    ("log1p of fractional counts", lambda x: pp.subtract_ambient(x).log1p()),
    ("log1p of amounts with equal totals", lambda x: pp.log_normalise(pp.subtract_ambient(x))),
    ("log1p (base 2) of amounts with equal totals", lambda x: pp.log_normalise(pp.divide_by_length(x), 1e6, 2)),
    ("amounts", lambda x: pp.divide_by_length(pp.normalise(x, 1e6))),
    ("centred log ratios of counts", apply_to_adata(mu.prot.pp.clr)),
    ("binary values", pp.binarise),
    ("binary values", lambda x: pp.log_normalise(pp.binarise(x))),
]
REFUSED = [
    ("negative", lambda x: sc.pp.scale(pp.log_normalise(x).toarray())),
    ("negative", lambda x: apply_to_adata(sc.pp.combat)(pp.log_normalise(x[:, x.getnnz(axis=0) > 60]).toarray())),
    ("weighted by feature", lambda x: pp.scale_features(pp.log_normalise(x))),
    ("weighted by feature", lambda x: pp.scale_features(pp.log_normalise(x), 10)[:200]),
    ("weighted by feature", apply_to_adata(mu.atac.pp.tfidf)),
    ("smoothed", lambda x: pp.smooth_cells(pp.log_normalise(x))),
    ("smoothed", lambda x: pp.smooth_cells(pp.normalise(x))),
    ("square roots", lambda x: pp.normalise(x, 1e6).sqrt()),
    ("cannot be traced", lambda x: pp.divide_by_length(pp.normalise(x, 1e6)).log1p()),
    ("mixes scales", lambda x: pp.join_cells(x, pp.log_normalise(x))),
    ("mixes scales", lambda x: pp.join_cells(pp.log_normalise(x), pp.normalise(x, 1e6), 0.5)),
    ("mixes scales", lambda x: pp.join_cells(pp.log_normalise(x), pp.log_normalise(x, base=2))),
    ("mixes scales", lambda x: pp.join_cells(pp.log_normalise(x), pp.scale_features(pp.log_normalise(x), 10))),
    ("mixes scales", lambda x: pp.join_cells(pp.log_normalise(x), pp.smooth_cells(pp.log_normalise(x)))),
    ("mixes scales", lambda x: pp.join_cells(pp.subtract_ambient(x), pp.log_normalise(pp.subtract_ambient(x)))),
    ("mixes scales", lambda x: pp.join_cells(x, pp.binarise(x))),
]


@pytest.mark.parametrize(("scale", "transform"), ACCEPTED)
def test_accepted_scales_are_identified_and_pass_the_depth_null(counts, scale, transform):
    assert str(choose_matrix(ad.AnnData(transform(counts))).scale) == scale
    assert pp.count_false_genes_from_depth(counts, transform) <= 5


@pytest.mark.parametrize(("cause", "transform"), REFUSED)
def test_other_scales_are_refused_with_cause_and_remedy(counts, cause, transform):
    with pytest.raises(ValueError, match=rf"X .*{cause}.*layers\['counts'\]"):
        choose_matrix(ad.AnnData(transform(counts)))


def test_the_depth_null_catches_ones_that_are_read_as_counts(counts):
    assert pp.count_false_genes_from_depth(counts, pp.binarise, read=lambda values: values) > 20


@pytest.mark.parametrize(
    "transform", [pp.binarise, lambda x: pp.log_normalise(pp.subtract_ambient(x)), pp.subtract_ambient]
)
@pytest.mark.parametrize(("name", "label"), [("pbmc3k.h5ad", "CD14+ Mono"), ("pancreas_baron_human.h5ad", "beta")])
def test_the_depth_null_on_real_cells(name, label, transform):
    adata = real(name)
    assert pp.count_false_genes_from_depth(adata.X[(adata.obs["cell_type"] == label).to_numpy()], transform) <= 5


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    total=st.sampled_from([None, 1, 100, 1e4, 1e6]),
    base=st.sampled_from([None, np.e, 2, 10]),
    library_size=st.sampled_from([200, 2000, 20_000]),
    seed=st.integers(0, 100),
)
@example(total=1e4, base=np.e, library_size=200, seed=1)  # a cell with the counts 1, 2, 3 and 53
@example(total=1e4, base=np.e, library_size=200, seed=32)  # a cell with single counts only
def test_counts_are_recovered_exactly_from_a_subset_of_genes(total, base, library_size, seed):
    counts = pp.simulate_counts(60, 1000, library_size, seed)
    values = pp.log_normalise(counts, total, base) if base else pp.normalise(counts, total)
    np.testing.assert_array_equal(recover_counts(values[:, ::2]).toarray(), counts[:, ::2].toarray())


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0, 1e-30, 0.5, 1, 2, 3, 7.5, 1e30]), min_size=1, max_size=70))
def test_extremes_are_the_smallest_distinct_values(row):
    row = np.float32(row)
    extremes = SmallestValues.from_block(sparse.csr_array(row[None]))
    np.testing.assert_array_equal(extremes.smallest[0], np.append(np.unique(row[row > 0]), [np.nan] * 4)[:4])
    assert extremes.largest[0] == row.max()


@pytest.mark.parametrize("transform", [lambda x: x.copy(), pp.log_normalise])
def test_one_tiny_value_changes_no_other(counts, transform):
    values = transform(counts)
    expected = pp.read_linear_values(values).data.copy()
    values.data[5000] = expected[5000] = 1e-6
    np.testing.assert_allclose(pp.read_linear_values(values).data, expected, rtol=1e-6)


@pytest.mark.parametrize("base", [np.e, 2.0, 10.0])
def test_logs_are_inverted_to_single_precision(base):
    values = np.append(np.geomspace(1e-8, 20, 10_000), [0, 100 / np.log(base), np.nan]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = np.expm1(values * np.float32(np.log(base)))
    np.testing.assert_allclose(invert_logs(values, (base,)), expected, rtol=3e-6)


def test_integers_are_counts_unless_the_other_cells_were_normalised(counts):
    doubled = pp.join_cells(counts, 2 * counts, 0.99)
    assert not (recover_counts(doubled) != doubled).nnz
    assert not (recover_counts(pp.join_cells(pp.normalise(counts), 2 * counts, 0.99)) != counts).nnz


def test_fractional_counts_are_left_as_they_are(counts):
    values = pp.subtract_ambient(counts)
    np.testing.assert_allclose(recover_counts(values).data, values.data, atol=0.03)


def test_expected_counts_of_binary_values_add_up_to_the_counts(counts):
    common = (counts.getnnz(axis=0) > 100) & (counts.getnnz(axis=0) < 500)
    ratios = recover_counts(counts > 0).sum(axis=0)[common] / counts.sum(axis=0).A1[common]
    assert 0.85 < np.median(ratios) < 1.05


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.nan, "NaN"), (np.inf, "infinite"), (-1, "negative"), (90, "too large")]
)
@pytest.mark.parametrize("read", [pp.read_linear_values, lambda matrix: list(matrix.iterate_count_blocks())])
def test_a_bad_value_outside_the_sample_is_found_in_the_pass(value, message, read):
    values = pp.log_normalise(pp.simulate_counts(3000, 200, 300))
    values.data[-1] = value
    matrix = choose_matrix(ad.AnnData(values))
    with pytest.raises(ValueError, match=message):
        read(matrix)


@pytest.mark.parametrize("transform", [pp.log_normalise, lambda x: pp.log_normalise(pp.subtract_ambient(x))])
def test_a_small_study_outside_the_sample_is_found_in_the_pass(transform):
    counts = pp.simulate_counts(3000, 400, 500)
    matrix = choose_matrix(ad.AnnData(pp.join_cells(counts, transform(counts), 0.965)))
    with pytest.raises(ValueError, match="mixes scales"):
        pp.read_linear_values(matrix)


def test_x_falls_back_to_the_counts_layer_and_then_raw(counts, caplog):
    adata = ad.AnnData(pp.log_normalise(counts))
    adata.raw = adata.copy()
    adata.X = pp.scale_features(adata.X, 10)
    assert (choose_matrix(adata).layer, choose_matrix(adata).use_raw) == (None, True)
    with pytest.raises(ValueError, match="use_raw=True"):
        choose_matrix(adata, use_raw=False)
    adata.layers.update(counts=counts, scaled=adata.X)
    assert (choose_matrix(adata).layer, choose_matrix(adata).use_raw) == ("counts", False)
    assert "so layers['counts'] is used" in caplog.text
    with pytest.raises(ValueError, match=r"usable layers: 'counts'\.$"):
        choose_matrix(adata, layer="scaled")
    adata.X.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        choose_matrix(adata)


def test_a_panel_is_taken_as_it_is_unless_there_are_counts():
    counts = pp.simulate_counts(300, 12, 500)
    adata = ad.AnnData(pp.divide_by_length(pp.normalise(counts)).log1p())
    assert str(choose_matrix(adata).scale) == "levels of a small panel"
    adata.layers["counts"] = counts
    assert choose_matrix(adata).layer == "counts"


@pytest.mark.filterwarnings("ignore:Observation names")
def test_scanpys_data_sets():
    simulation = sc.datasets.krumsiek11()
    np.testing.assert_array_equal(pp.read_linear_values(choose_matrix(simulation)).toarray(), simulation.X.clip(0))
    blood = sc.datasets.pbmc68k_reduced()
    blood.layers.pop("counts")
    matrix = choose_matrix(blood)
    assert (matrix.use_raw, str(matrix.scale)) == (True, "log1p of normalised counts")
    assert pp.read_linear_values(matrix).shape == (700, 765)
