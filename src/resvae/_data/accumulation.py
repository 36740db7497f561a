"""The sums that the pass over the cells accumulates, and the compiled kernel that adds a block to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from scipy import sparse

from resvae._threads import map_in_threads

from .blocks import view_read_only, wrap_arrays
from .libraries import compute_library_sizes, drop_excluded_columns, get_library_count

MOMENT_COUNT = 4


@dataclass(frozen=True)
class PendingBlock:
    """Cells that are still to be added. Dense sums for each block would cost more than its cells do."""

    start: int
    values: sparse.csr_array
    """Cells by slots."""
    divisors: np.ndarray
    """Of each cell's values, to give proportions."""


@dataclass
class Totals:
    """Sums over cells of a cell's weight `w` and a feature's proportion `y`. The second axis holds the slots."""

    pseudobulks: np.ndarray
    """Of `w y`, by pseudobulk."""
    moments: np.ndarray
    """Of `(w y)^2`, `w^2 y`, `w sqrt(y)` and `y > 0` along the last axis, by covariate pattern."""
    source_detections: np.ndarray
    """Of `y > 0`, by source."""
    detected_counts: list[np.ndarray]
    """The number of features in each cell, by block."""


@dataclass(frozen=True)
class Accumulator:
    """The two picklable steps of :meth:`Matrix.reduce_blocks` that give :class:`Totals`."""

    pseudobulk_of_cell: np.ndarray
    """-1 for a cell that takes no part."""
    pattern_of_pseudobulk: np.ndarray
    source_of_cell: np.ndarray | None
    """Groups of cells that cut across the patterns, and whose detections are counted too."""
    libraries: np.ndarray | None
    slot_of_column: np.ndarray | None
    """The index at which each column is accumulated. `None` is the identity."""
    slot_count: int
    dtype: type
    n_threads: int

    def prepare_block(self, start: int, block: sparse.csr_array) -> PendingBlock | Totals:
        """Find the library sizes of a block of linear values, and map its columns to slots."""
        block = drop_excluded_columns(block, self.libraries)
        sizes, data = compute_library_sizes(block, self.libraries), block.data
        if self.libraries is not None and get_library_count(self.libraries) > 1:
            cell_of_entry = np.repeat(np.arange(len(sizes), dtype=np.int32), np.diff(block.indptr))
            data, sizes = data / sizes[cell_of_entry, self.libraries[block.indices]], np.ones_like(sizes)
        slots = block.indices if self.slot_of_column is None else self.slot_of_column[block.indices]
        return PendingBlock(start, wrap_arrays(data, slots, block.indptr, self.slot_count), sizes[:, 0].copy())

    def add(self, totals: PendingBlock | Totals | None, addend: PendingBlock | Totals) -> PendingBlock | Totals:
        """Add a block or other totals in place."""
        if totals is None:
            if isinstance(addend, Totals):
                return addend
            totals = self._allocate_totals()
        assert isinstance(totals, Totals)
        if isinstance(addend, PendingBlock):
            self._add_block(totals, addend)
        else:
            totals.pseudobulks += addend.pseudobulks
            totals.moments += addend.moments
            totals.source_detections += addend.source_detections
            totals.detected_counts += addend.detected_counts
        return totals

    def _allocate_totals(self) -> Totals:
        source_count = 0 if self.source_of_cell is None else self.source_of_cell.max() + 1
        return Totals(
            np.zeros((len(self.pattern_of_pseudobulk), self.slot_count), np.float32),
            np.zeros((self.pattern_of_pseudobulk[-1] + 1, self.slot_count, MOMENT_COUNT), self.dtype),
            np.zeros((source_count, self.slot_count), np.int32),
            [],
        )

    def _add_block(self, totals: Totals, block: PendingBlock) -> None:
        values, detected_counts = block.values, np.diff(block.values.indptr)
        cells = slice(block.start, block.start + len(detected_counts))
        pseudobulk = np.where(detected_counts > 0, self.pseudobulk_of_cell[cells], np.int32(-1))
        # The cells of a pseudobulk, and the pseudobulks of a pattern, are consecutive so that their sums stay cached.
        order = np.argsort(pseudobulk, kind="stable")[np.count_nonzero(pseudobulk < 0) :]
        data, indptr = view_read_only(values.data), values.indptr.astype(np.uint64)
        slots = view_read_only(values.indices.astype(np.int32, copy=False).view(np.uint32))

        def add_cells(rows: np.ndarray) -> None:
            arguments = block.divisors, pseudobulk, self.pattern_of_pseudobulk, totals.pseudobulks, totals.moments
            _add_moments(data, slots, indptr, rows, *arguments)

        # Each thread takes whole patterns, so that no sum depends on the number of threads.
        pattern = self.pattern_of_pseudobulk[pseudobulk[order]]
        quantiles = len(pattern) * np.arange(1, self.n_threads) // self.n_threads
        boundaries: Any = np.searchsorted(pattern, pattern[quantiles]) if len(pattern) else []
        list(map_in_threads(add_cells, np.split(order, boundaries), self.n_threads))
        if self.source_of_cell is not None:
            _count_detections(slots, indptr, np.sort(order), self.source_of_cell[cells], totals.source_detections)
        totals.detected_counts.append(detected_counts)


@intrinsic
def _add_vector(typing_context: Any, array: Any, row: Any, values: Any) -> Any:
    """Compile `array[row, :] += values` to one SIMD addition, which LLVM does not do for numba's scalar code."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_type = ir.VectorType(context.get_data_type(array.dtype), MOMENT_COUNT)
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointer = builder.gep(builder.bitcast(data, vector_type.as_pointer()), [arguments[1]], source_etype=vector_type)
        vector = ir.Constant(vector_type, ir.Undefined)
        for index in range(MOMENT_COUNT):
            value = context.cast(builder, builder.extract_value(arguments[2], index), values.dtype, array.dtype)
            vector = builder.insert_element(vector, value, ir.IntType(32)(index))
        builder.store(builder.fadd(builder.load(pointer, align=4, typ=vector_type), vector), pointer, align=4)

    return numba.void(array, numba.uint64, values), generate


# With sparse products in place of this kernel, 100,000 cells take several times as long.
@numba.njit(cache=True, nogil=True, error_model="numpy")
def _add_moments(
    values: np.ndarray,
    slots: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    divisors: np.ndarray,
    pseudobulk_of_row: np.ndarray,
    pattern_of_pseudobulk: np.ndarray,
    pseudobulks: np.ndarray,
    moments: np.ndarray,
) -> None:
    scratch = np.empty((2, (indptr[1:] - indptr[:-1]).max()), np.float32)
    weighted, roots = scratch[0], scratch[1]
    for row in rows:
        row_values, row_slots = values[indptr[row] : indptr[row + 1]], slots[indptr[row] : indptr[row + 1]]
        weight, reciprocal = np.float32(np.sqrt(len(row_values))), np.float32(1) / divisors[row]
        profile, sums = pseudobulks[pseudobulk_of_row[row]], moments[pattern_of_pseudobulk[pseudobulk_of_row[row]]]
        # As separate loops, the arithmetic is vectorised and more cache misses overlap.
        for entry in range(len(row_values)):
            proportion = row_values[entry] * reciprocal
            weighted[entry], roots[entry] = weight * proportion, weight * np.sqrt(proportion)
        for entry in range(len(row_values)):
            profile[row_slots[entry]] += weighted[entry]
        for entry in range(len(row_values)):
            value = weighted[entry]
            _add_vector(sums, row_slots[entry], (value * value, weight * value, roots[entry], np.float32(1)))  # type: ignore[call-arg]


@numba.njit(cache=True, nogil=True)
def _count_detections(
    slots: np.ndarray, indptr: np.ndarray, rows: np.ndarray, source_of_row: np.ndarray, detections: np.ndarray
) -> None:
    for row in rows:
        counts = detections[source_of_row[row]]
        for entry in range(indptr[row], indptr[row + 1]):
            counts[slots[entry]] += 1
