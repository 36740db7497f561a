"""Order statistics along a short first axis, such as that of the members."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numba
import numpy as np

_BLOCK_COLUMNS = 256  # a block of 20 rows fits the L1 cache


def compute_order_statistics(values: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """Return `np.sort(values, axis=0)[indices]` of a matrix without NaN.

    A sorting network applies the same comparisons to every column, so the columns are sorted in SIMD registers.
    """
    output = np.empty((len(indices), values.shape[1]), values.dtype)
    _apply_network(
        np.require(values, requirements=["C", "W"]), _build_network(len(values)), np.array(indices, np.intp), output
    )
    return output


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median of each column."""
    lower, upper = compute_order_statistics(values, [(len(values) - 1) // 2, len(values) // 2])
    return (lower + upper) / 2


@cache
def _build_network(size: int) -> np.ndarray:
    """Return the pairs of rows that Batcher's merge exchange compares (Knuth 1998, algorithm 5.2.2M)."""
    pairs, powers = [], [2**exponent for exponent in reversed(range((size - 1).bit_length()))]
    for bit in powers:
        for distance, expected in [(bit, 0), *((power - bit, bit) for power in powers if power > bit)]:
            pairs += [(row, row + distance) for row in range(size - distance) if row & bit == expected]
    return np.array(pairs, np.intp).reshape(-1, 2)


@numba.njit(cache=True, nogil=True)
def _apply_network(values: np.ndarray, pairs: np.ndarray, indices: np.ndarray, output: np.ndarray) -> None:
    block, zero = np.empty((len(values), _BLOCK_COLUMNS), values.dtype), values.dtype.type(0)
    for start in range(0, values.shape[1], _BLOCK_COLUMNS):
        width = min(_BLOCK_COLUMNS, values.shape[1] - start)
        for row in range(len(values)):
            source, target = values[row, start:], block[row]
            for column in range(width):
                target[column] = source[column]
        for pair in range(len(pairs)):
            low, high = block[pairs[pair, 0]], block[pairs[pair, 1]]
            for column in range(width):
                first, second = low[column], high[column]
                # Adding zero keeps LLVM from emitting masked stores, which are three times slower.
                low[column], high[column] = min(first, second) + zero, max(first, second) + zero
        for row in range(len(indices)):
            source, target = block[indices[row]], output[row, start:]
            for column in range(width):
                target[column] = source[column]
