import os
import signal
import time
from functools import partial

import anndata as ad
import numpy as np
import preprocessing as pp
import pytest
from helpers import run, sets
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse

from resvae._data.blocks import read_slices
from resvae._data.matrix import choose_matrix

pytestmark = pytest.mark.usefixtures("small_blocks")


def add_duplicates_and_zeros(values):
    halves = np.stack([values.data / 2, np.zeros_like(values.data), values.data / 2], axis=1).ravel()
    indices = np.stack([values.indices, np.zeros_like(values.indices), values.indices], axis=1).ravel()
    return sparse.csr_matrix((halves, indices, values.indptr * 3), values.shape)


def assert_equal(a, b):
    np.testing.assert_array_equal(a.toarray(), b.toarray())


@pytest.mark.parametrize("transform", [pp.log_normalise, pp.binarise])
@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
@pytest.mark.parametrize("access", ["memory", "backed", "lazy", "dask"])
def test_every_storage_gives_the_same_values(counts, tmp_path, transform, convert, access):
    adata = ad.AnnData(convert(transform(counts)))
    if access == "backed":
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    elif access != "memory":
        adata.write_zarr(tmp_path / "a.zarr")
        adata = ad.experimental.read_lazy(tmp_path / "a.zarr")
    if access == "dask":
        adata = ad.AnnData(adata.X.rechunk((37, -1)))
    matrix, expected = choose_matrix(adata), choose_matrix(ad.AnnData(transform(counts)))
    assert_equal(pp.read_linear_values(matrix, n_threads=3), pp.read_linear_values(expected))
    assert_equal(*(sparse.vstack([block for _, block in each.iterate_count_blocks()]) for each in (matrix, expected)))


def test_a_non_canonical_matrix_is_read_correctly_and_not_modified(counts):
    values = add_duplicates_and_zeros(counts)
    before = values.data.copy(), values.indices.copy()
    read = pp.read_linear_values(values)
    for part in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(read, part), getattr(counts, part))
    np.testing.assert_array_equal((values.data, values.indices), before)


def test_counts_in_memory_are_not_copied_for_the_pass_but_are_for_the_tools(counts):
    def shares_memory(start, block):
        return [np.shares_memory(block.data, counts.data) and np.shares_memory(block.indices, counts.indices)]

    matrix = choose_matrix(ad.AnnData(counts))
    assert all(matrix.reduce_blocks(shares_memory, lambda total, more: (total or []) + more, n_threads=2))
    assert not any(np.shares_memory(block.indices, counts.indices) for _, block in matrix.iterate_count_blocks())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.integers(0, 5), max_size=5), min_size=1, max_size=6))
def test_any_order_of_indices_gives_canonical_blocks(rows):
    indices, indptr = np.array([i for row in rows for i in row], np.int32), np.cumsum([0, *map(len, rows)])
    values = sparse.csr_array((np.arange(1.0, len(indices) + 1), indices, indptr), (len(rows), 6))
    actual, expected = read_slices(values, [slice(0, len(rows))]), sparse.csr_array(values.toarray())
    assert (actual.indices.tolist(), actual.data.tolist()) == (expected.indices.tolist(), expected.data.tolist())


def test_threads_read_only_a_few_blocks_ahead(counts):
    started = []

    def combine(n_folded, _):
        time.sleep(0.005)
        assert len(started) <= (n_folded or 0) + 4
        return (n_folded or 0) + 1

    assert choose_matrix(ad.AnnData(counts)).reduce_blocks(lambda *_: started.append(1), combine, n_threads=2) > 10


def test_a_mask_applies_to_counts_only(counts):
    matrix = choose_matrix(ad.AnnData(counts), mask_var=np.arange(2000) % 4 == 0)
    assert (len(matrix.features), matrix.n_columns) == (500, 2000)
    assert_equal(pp.read_linear_values(matrix), counts)
    assert_equal(sparse.vstack([block for _, block in matrix.iterate_count_blocks()]), counts[:, ::4])
    assert_equal(sparse.vstack([block for _, block in matrix.iterate_count_blocks(masked=False)]), counts)


@pytest.mark.parametrize("transform", [lambda x: x, pp.log_normalise, pp.binarise])
def test_empty_cells_and_blocks_stay_empty(counts, transform):
    values = sparse.vstack([sparse.csr_matrix((200, 2000), dtype=np.float32), transform(counts)], format="csr")
    for read in (
        pp.read_linear_values(values),
        sparse.vstack([b for _, b in choose_matrix(ad.AnnData(values)).iterate_count_blocks()]),
    ):
        np.testing.assert_array_equal(read.indptr, values.indptr)
        assert (read.data > 0).all()
    assert not pp.read_linear_values(values[:200]).nnz


@pytest.mark.parametrize("use_raw", [False, True])
@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
@pytest.mark.parametrize("cells", [np.arange(600) % 3 > 0, np.arange(600)[::-2], slice(50, 300)])
def test_a_subset_of_a_backed_file(counts, tmp_path, convert, cells, use_raw):
    adata = ad.AnnData(convert(counts))
    adata.raw = adata
    adata.write_h5ad(tmp_path / "a.h5ad")
    subset = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")[cells, 100:]
    assert_equal(pp.read_linear_values(choose_matrix(subset, use_raw=use_raw)), counts[cells, 0 if use_raw else 100 :])


def test_a_cluster_makes_the_pass_and_survives_a_killed_worker(counts, tmp_path):
    distributed = pytest.importorskip("distributed")

    def read_on_a_worker(killed, client_pid, block, block_id=None):
        assert os.getpid() != client_pid
        # The sample that gives the scale is read first, so the second read of this chunk is in the pass.
        if block_id[0] == 12:
            with killed.open("a") as readings:
                readings.write("x")
            if killed.read_text() == "xx":
                os.kill(os.getpid(), signal.SIGKILL)
        return block

    expected = ad.AnnData(counts, obs={"cell_type": np.arange(counts.shape[0]) % 2})
    expected.X = sparse.csr_matrix(
        counts.toarray() * np.where(np.outer(expected.obs["cell_type"], np.arange(counts.shape[1]) < 20), 4, 1)
    )
    expected.write_zarr(tmp_path / "a.zarr")
    values = ad.experimental.read_lazy(tmp_path / "a.zarr").X.rechunk((25, -1))
    values = values.map_blocks(partial(read_on_a_worker, tmp_path / "killed", os.getpid()), meta=values._meta)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options, local_directory=str(tmp_path)) as cluster, distributed.Client(cluster):
        on_cluster = run(ad.AnnData(values, obs=expected.obs, var=expected.var))
    assert (tmp_path / "killed").read_text() == "xxx"
    assert len(sets(on_cluster)["1"]) >= 15
    assert sets(on_cluster) == sets(run(expected))
