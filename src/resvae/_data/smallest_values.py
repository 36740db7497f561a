"""A cell's smallest distinct values, whose ratios of 1:2:3:4 identify counts however the cell was normalised."""

from __future__ import annotations

from dataclasses import dataclass

import numba
import numpy as np
from scipy.sparse import csr_array

from .blocks import view_read_only

LogBases = tuple[float, ...]
"""The bases of the `log1p` steps that the values went through."""

_VALUE_COUNT = 4  # the first three of a double log can have the ratios 1:2:3 in base 10
_RELATIVE_ERROR = 0.015  # logs stored as float16 or with two decimals stay within this
_MAX_ERROR = 0.1  # in counts; a wider margin lets any value pass for a large multiple
_MAX_MULTIPLE = 40  # beyond it, rounding errors exceed that margin
_SMALLEST_COUNTS = (1, 2, 3)  # the possible counts of a cell's smallest value; deep panels have no single counts
_INTEGER_TOLERANCE = 0.005  # in counts; a logged count of up to 1,000 comes back from float32 within this
_DECIMAL_STEPS = (0.1, 0.01, 0.001, 0.0001)  # rounded values are multiples of these, counts or not
_NAN_BITS = np.iinfo(np.int32).max
_MAX_EXPONENT = np.float32(88)  # exp(89) overflows float32


def invert_logs(values: np.ndarray, logs: LogBases) -> np.ndarray:
    """Undo `log1p` steps. Values that are too large to be logs become infinite."""
    for base in logs:
        flat = view_read_only(np.ascontiguousarray(values, np.float32).reshape(-1))
        values = _compute_expm1(flat, np.float32(np.log(base))).reshape(values.shape)
    return values


@dataclass(frozen=True)
class SmallestValues:
    """The extremes of each cell's stored values."""

    smallest: np.ndarray
    """Cells by the smallest distinct values, ascending, and NaN where a cell has no more."""
    largest: np.ndarray

    @classmethod
    def from_block(cls, block: csr_array) -> SmallestValues:
        """Find the extremes. Negative values come first, but in no particular order."""
        smallest, largest = _find_extremes(view_read_only(block.data.view(np.int32)), block.indptr.astype(np.int64))
        return cls(smallest.view(np.float32), largest.view(np.float32))

    def __getitem__(self, cells: np.ndarray) -> SmallestValues:
        return SmallestValues(self.smallest[cells], self.largest[cells])

    @property
    def distinct_count(self) -> np.ndarray:
        """The number of each cell's distinct values, up to four."""
        return (~np.isnan(self.smallest)).sum(axis=1)

    def are_integers(self, logs: LogBases) -> np.ndarray:
        """Whether each cell's extremes are integers once the logs are undone."""
        extremes = invert_logs(self.smallest, logs)
        with np.errstate(invalid="ignore"):
            whole = (np.abs(extremes - np.rint(extremes)) <= _INTEGER_TOLERANCE) & (extremes > 0.5)
        if logs:  # every large float is whole
            whole &= extremes * np.finfo(np.float32).eps < _INTEGER_TOLERANCE / 10
        return (whole | np.isnan(extremes)).all(axis=1)

    def compute_misfit(self, logs: LogBases, smallest_count: int = 1) -> np.ndarray:
        """How far each cell's extremes are from distinct multiples of one count; at most 1 if they fit."""
        extremes = invert_logs(self.smallest, logs)
        with np.errstate(invalid="ignore", over="ignore"):
            counts = smallest_count * (extremes / extremes[:, :1])
            # A shallow cell's last value may be one very common gene, too large to check. The others then decide.
            counts[counts[:, -1] > _MAX_MULTIPLE, -1] = np.nan
            nearest = np.rint(counts)
            error = np.abs(counts - nearest) / np.minimum(_RELATIVE_ERROR * nearest, _MAX_ERROR)
            is_rejected = (nearest > _MAX_MULTIPLE).any(axis=1) | (np.diff(nearest, axis=1) == 0).any(axis=1)
        is_rejected |= np.isinf(extremes).any(axis=1) | (self.distinct_count < min(1 + smallest_count, _VALUE_COUNT))
        is_rejected |= (self.distinct_count == 2) & (nearest[:, 1] > _VALUE_COUNT)  # 1:2 in base 2 is 1:10 in base 10
        is_rejected |= np.isclose(self.smallest[:, :1] / smallest_count, _DECIMAL_STEPS, rtol=1e-6, atol=0).any(axis=1)
        return np.where(is_rejected, np.inf, np.fmax.reduce(error, axis=1))

    def find_count_unit(self, logs: LogBases) -> np.ndarray:
        """Return the linear value of one count in each cell, or NaN where the extremes' ratios do not give it."""
        unit = np.full(len(self.largest), np.nan, np.float32)
        for count in _SMALLEST_COUNTS:
            if not (unknown := np.flatnonzero(np.isnan(unit))).size:
                break
            is_known = unknown[self[unknown].compute_misfit(logs, count) <= 1]
            unit[is_known] = invert_logs(self.smallest[is_known, 0], logs) / count
        return unit

    def are_consistent(self, logs: LogBases) -> np.ndarray:
        """Whether each cell has several distinct values, and they are integers or multiples of one count."""
        return (self.distinct_count > 1) & (self.are_integers(logs) | ~np.isnan(self.find_count_unit(logs)))

    def are_consecutive(self, logs: LogBases) -> np.ndarray:
        """Whether each cell's extremes are exactly 1:2:3:4, which other values very rarely are."""
        extremes = invert_logs(self.smallest, logs)
        return (self.compute_misfit(logs) <= 1) & (extremes[:, -1] / (_VALUE_COUNT + 0.5) < extremes[:, 0])


# NumPy vectorises expm1 only with AVX-512. Elsewhere it would take half of the pass over log values.
@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def _compute_expm1(values: np.ndarray, factor: np.float32) -> np.ndarray:
    """Return `expm1(factor * values)` of non-negative values to single precision, as `2^k expm1(r) + 2^k - 1`."""
    f32, results = np.float32, np.empty(len(values), np.float32)
    for index in range(len(values)):
        x = values[index] * factor
        k = np.floor(x * f32(1.442695) + f32(0.5)) if x < _MAX_EXPONENT else f32(0)
        r = x - k * f32(0.693359375) + k * f32(2.1219444e-4)  # log(2) in two parts, the first exact in products
        series = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
        series = r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series)))
        power = np.int32((np.int32(k) + 127) << 23).view(np.float32)
        results[index] = power * series + (power - f32(1)) if x < _MAX_EXPONENT else x * f32(np.inf)
    return results


# NumPy needs a masked copy of the block for each distinct value, which would make the pass several times as long.
@numba.njit(cache=True, nogil=True)
def _find_extremes(bits: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positive floats sort as their bits do, and the compiler vectorises the minimum of integers only."""
    n_cells = len(indptr) - 1
    smallest, largest = np.full((n_cells, _VALUE_COUNT), _NAN_BITS, np.int32), np.zeros(n_cells, np.int32)
    for cell in range(n_cells):
        row = bits[indptr[cell] : indptr[cell + 1]]
        low, high = np.int32(_NAN_BITS), np.int32(0)
        for i in range(len(row)):
            low, high = min(low, row[i]), max(high, row[i])
        smallest[cell, 0], largest[cell] = low, high
        for rank in range(1, _VALUE_COUNT):
            previous, low = low, np.int32(_NAN_BITS)
            for i in range(len(row)):
                low = min(low, row[i] if row[i] > previous else np.int32(_NAN_BITS))
            smallest[cell, rank] = low
    return smallest, largest
