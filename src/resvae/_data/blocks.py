"""Reading a matrix in memory, on disk or in Dask, as sparse blocks of cells. Callers must not modify a block."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from typing import Any

import numba
import numpy as np
from scipy import sparse

_VALUES_PER_BLOCK = 2_000_000  # 8 MB of values: they stay in the cache between steps, and Python's overhead is small
_BLOCKS_PER_DASK_TASK = 4  # a task costs about a millisecond, and its result may have to be transferred
_PARTIALS_PER_DASK_TASK = 4  # few wait in a worker's memory, and the reduction tree stays shallow


def convert_to_row_major(values: Any) -> Any:
    """Convert column-major sparse storage, which every block of cells would otherwise read entirely."""
    if getattr(values, "format", "csr") == "csr":
        return values
    return (values if sparse.issparse(values) else values.to_memory()).tocsr()


def get_cells_per_block(values_per_cell: float) -> int:
    """Return the number of cells in a block."""
    return max(1, int(_VALUES_PER_BLOCK / max(values_per_cell, 1)))


def replace_values(block: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    """Return a block with the same sparsity pattern and other values."""
    return wrap_arrays(values, block.indices, block.indptr, block.shape[1])


def wrap_arrays(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, column_count: int) -> sparse.csr_array:
    """Build CSR around arrays. SciPy's constructor would copy any that is a small view of a large one."""
    block = sparse.csr_array((len(indptr) - 1, column_count), dtype=np.float32)
    block.data, block.indices, block.indptr = data, indices, indptr
    return block


def view_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, so that numba compiles one specialisation for writable and read-only arrays."""
    view = array.view()
    view.flags.writeable = False
    return view


def read_slices(values: Any, slices: Sequence[slice]) -> sparse.csr_array:
    """Read a few slices of cells into one block."""
    if _is_dask(values):
        import dask

        blocks = [_canonicalise(part) for part in dask.compute(*(values[rows] for rows in slices))]
    else:
        blocks = [_read_block(values, rows.start, rows.stop) for rows in slices]
    return sparse.vstack(blocks, format="csr")


def map_blocks[T](
    values: Any, step: int, function: Callable[[int, sparse.csr_array], T], n_threads: int
) -> Iterator[T]:
    """Yield `function(index of the first cell, block)` for all blocks in order, prefetching a few."""
    if not _is_dask(values):
        starts = range(0, values.shape[0], step)
        yield from _prefetch(lambda start: function(start, _read_block(values, start, start + step)), starts, n_threads)
        return
    import dask

    def map_group(group: tuple[int, list[Any]]) -> list[T]:
        return list(_map_chunks(function, step, group[0], dask.compute(*group[1])))

    for results in _prefetch(map_group, _group_chunks(values, step), n_threads):
        yield from results


def map_selected_cells[T](
    values: Any, cells: np.ndarray, step: int, function: Callable[[sparse.csr_array], T], n_threads: int
) -> list[T]:
    """Apply `function` to blocks of the cells in the mask `cells`. For a Dask array, the workers do so."""
    if sparse.issparse(values):
        indices = np.flatnonzero(cells)
        parts = np.split(indices, range(step, len(indices), step))
        return list(_prefetch(lambda rows: function(_canonicalise(values[rows])), parts, n_threads))
    if not _is_dask(values):
        starts = [start for start in range(0, len(cells), step) if cells[start : start + step].any()]

        def map_block(start: int) -> T:
            return function(_read_block(values, start, start + step)[cells[start : start + step]])

        return list(_prefetch(map_block, starts, n_threads))
    import dask

    masks, shared = np.split(cells, np.cumsum(values.chunks[0])[:-1]), dask.delayed([function], traverse=False)
    chunks = zip(values.rechunk({1: -1}).to_delayed()[:, 0], masks, strict=True)
    tasks = [dask.delayed(_map_selected_rows)(shared, chunk, mask) for chunk, mask in chunks if mask.any()]
    return list(dask.compute(*tasks, num_workers=n_threads))


def reduce_blocks[T](
    values: Any,
    step: int,
    summarise: Callable[[int, sparse.csr_array], T],
    combine: Callable[[T | None, T], T],
    n_threads: int,
) -> T:
    """Summarise all blocks and fold the results in cell order. For a Dask array, its scheduler does both."""
    if not _is_dask(values):
        return _fold_partials(combine, map_blocks(values, step, summarise, n_threads))
    import dask

    # As a node of the graph, the callables are sent to a worker once and not with each task.
    callables = dask.delayed((summarise, combine), traverse=False)
    totals = [
        dask.delayed(_summarise_chunks)(callables, step, start, *chunks)
        for start, chunks in _group_chunks(values, step)
    ]
    while len(totals) > 1:
        starts = range(0, len(totals), _PARTIALS_PER_DASK_TASK)
        totals = [dask.delayed(_combine_totals)(callables, *totals[i : i + _PARTIALS_PER_DASK_TASK]) for i in starts]
    return totals[0].compute(num_workers=n_threads)


def _fold_partials(combine: Callable[[Any, Any], Any], partials: Iterable[Any]) -> Any:
    return reduce(combine, partials, None)


def _prefetch[T](function: Callable[[Any], T], items: Iterable[Any], n_threads: int) -> Iterator[T]:
    """Map in threads, in order, with a bounded number of pending results."""
    with ThreadPoolExecutor(n_threads) as threads:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > n_threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _is_dask(values: Any) -> bool:
    return hasattr(values, "to_delayed")


def _group_chunks(values: Any, step: int) -> list[tuple[int, list[Any]]]:
    """Group a Dask array's chunks of cells into tasks, each with the index of its first cell."""
    chunks, sizes = values.rechunk({1: -1}).to_delayed()[:, 0], np.array(values.chunks[0])
    chunks, starts = chunks[sizes > 0], (np.cumsum(sizes) - sizes)[sizes > 0]
    # A task holds all its chunks at once, and dense chunks store their zeros.
    step = step if sparse.issparse(values._meta) else get_cells_per_block(values.shape[1])
    firsts = np.unique(starts // (step * _BLOCKS_PER_DASK_TASK), return_index=True)[1]
    return [(int(starts[i]), list(group)) for i, group in zip(firsts, np.split(chunks, firsts[1:]), strict=True)]


def _map_chunks[T](function: Callable[..., T], step: int, start: int, chunks: Iterable[Any]) -> Iterator[T]:
    for chunk in map(convert_to_row_major, chunks):
        for offset in range(0, chunk.shape[0], step):
            yield function(start + offset, _read_block(chunk, offset, offset + step))
        start += chunk.shape[0]


def _map_selected_rows(functions: list[Any], chunk: Any, mask: np.ndarray) -> Any:
    return functions[0](_canonicalise(convert_to_row_major(chunk)[mask]))


def _summarise_chunks(callables: tuple[Any, Any], step: int, start: int, *chunks: Any) -> Any:
    summarise, combine = callables
    return _fold_partials(combine, _map_chunks(summarise, step, start, chunks))


def _combine_totals(callables: tuple[Any, Any], first: Any, *others: Any) -> Any:
    # `combine` may add in place, and a task that is retried must find its inputs unchanged.
    return reduce(callables[1], others, copy.deepcopy(first))


def _read_block(values: Any, start: int, stop: int) -> sparse.csr_array:
    stop = min(stop, values.shape[0])
    if sparse.issparse(values):
        indptr = values.indptr[start : stop + 1]
        stored = slice(indptr[0], indptr[-1])
        block = wrap_arrays(values.data[stored], values.indices[stored], indptr - indptr[0], values.shape[1])
        return _canonicalise(block)
    if hasattr(values, "format"):
        return _canonicalise(values[start:stop])
    # Dense cells are converted in pieces, so that blocks hold the same cells as for sparse storage.
    step = get_cells_per_block(values.shape[1])
    pieces = [_canonicalise(values[first : min(first + step, stop)]) for first in range(start, stop, step)]
    return sparse.vstack(pieces, format="csr")


def _canonicalise(block: Any) -> sparse.csr_array:
    """Return float32 CSR with sorted, distinct int32 indices, copying only what has to change."""
    if not sparse.issparse(block):
        block = np.asarray(block, dtype=np.float32)
        return wrap_arrays(*_compress_rows(view_read_only(np.ascontiguousarray(block))), block.shape[1])
    block = block.tocsr()
    arrays = (block.data, np.float32), (block.indices, np.int32), (block.indptr, np.int32)
    data, indices, indptr = (np.ascontiguousarray(array, dtype) for array, dtype in arrays)
    block = wrap_arrays(data, indices, indptr, block.shape[1])
    if not _are_indices_ascending(view_read_only(indices), view_read_only(indptr)):
        block = block.copy()
        block.sum_duplicates()
    return block


# SciPy's `has_canonical_format` is not vectorised, and would take a fifth of the pass.
@numba.njit(cache=True, nogil=True)
def _are_indices_ascending(indices: np.ndarray, indptr: np.ndarray) -> bool:
    descent_count = 0
    following = indices[1 : indptr[-1]]
    for entry in range(len(following)):
        descent_count += following[entry] <= indices[entry]
    for row in range(1, len(indptr) - 1):
        if 0 < indptr[row] < indptr[row + 1]:
            descent_count -= indices[indptr[row]] <= indices[indptr[row] - 1]
    return descent_count == 0


# SciPy converts dense arrays through COO, which would take most of the pass.
@numba.njit(cache=True, nogil=True)
def _compress_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size = np.count_nonzero(values) + 1
    data, indices, indptr = np.empty(size, np.float32), np.empty(size, np.int32), np.zeros(len(values) + 1, np.int32)
    entry = 0
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            data[entry], indices[entry] = values[row, column], column
            entry += values[row, column] != 0
        indptr[row + 1] = entry
    return data[:entry], indices[:entry], indptr
