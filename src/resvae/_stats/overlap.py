"""Overlap statistics of sets."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse


def count_shared_items(first: Sequence[Collection], second: Sequence[Collection]) -> np.ndarray:
    """Count the items that each set of `first` shares with each of `second`."""
    sets = [*first, *second]
    items = pd.factorize(np.fromiter(chain.from_iterable(sets), dtype=object))[0]
    set_indices = np.repeat(np.arange(len(sets)), [len(members) for members in sets])
    incidence = sparse.csr_array(
        (np.ones(len(items), int), (set_indices, items)), (len(sets), items.max(initial=0) + 1)
    )
    return (incidence[: len(first)] @ incidence[len(first) :].T).toarray()


def compute_jaccard(n_shared: np.ndarray, n_a: np.ndarray, n_b: np.ndarray) -> np.ndarray:
    """Return the intersection's size over that of the union. It is 0 for two empty sets."""
    return n_shared / np.maximum(n_a + n_b - n_shared, 1)


def compute_dice(n_shared: np.ndarray, n_a: np.ndarray, n_b: np.ndarray) -> np.ndarray:
    """Return the intersection's size over the sets' mean size. It is 0 for two empty sets."""
    return 2 * n_shared / np.maximum(n_a + n_b, 1)
