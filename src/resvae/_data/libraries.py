"""Library sizes of cells whose features are of several types, such as genes and antibodies.

`libraries` holds a code for each column. `None` means one library, and -1 marks a column that takes no part.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from .blocks import wrap_arrays

EXCLUDED = -1


def get_library_count(libraries: np.ndarray | None) -> int:
    """Return the number of libraries."""
    return 1 if libraries is None else int(libraries.max(initial=0)) + 1


def drop_excluded_columns(block: sparse.csr_array, libraries: np.ndarray | None) -> sparse.csr_array:
    """Return the block without stored values in the excluded columns."""
    if libraries is None or libraries.min() > EXCLUDED:
        return block
    entries = np.flatnonzero((libraries != EXCLUDED).take(block.indices))
    indptr = np.searchsorted(entries, block.indptr).astype(np.int32)
    return wrap_arrays(block.data[entries], block.indices[entries], indptr, block.shape[1])


def compute_library_sizes(block: sparse.csr_array, libraries: np.ndarray | None) -> np.ndarray:
    """Return cells by libraries: the sum of a cell's values in each library. The block has all columns."""
    if libraries is not None:
        return block @ (libraries[:, None] == np.arange(get_library_count(libraries))).astype(np.float32)
    has_values = np.diff(block.indptr) > 0
    sizes = np.zeros((len(has_values), 1), np.float32)
    sizes[has_values, 0] = np.add.reduceat(block.data, block.indptr[:-1][has_values])
    return sizes
