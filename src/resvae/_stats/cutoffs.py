"""The paper's rules for how many features a ranking keeps.

Each rule takes weights sorted along the last axis, ascending, and returns the counts kept at the top and at the bottom.
"""

from __future__ import annotations

import numpy as np


def compute_binned_cutoffs(ascending: np.ndarray, bins: int = 5) -> np.ndarray:
    """Cut where the curve's slope equals that of its outermost bin (Ten et al. 2023)."""
    n_features = ascending.shape[-1]
    width = n_features // bins
    if width < 2:
        return np.full((2, *ascending.shape[:-1]), n_features)
    ascending = ascending.astype(np.float64)
    steps = np.arange(n_features) / ((width - 1) / 2)
    lower, upper = (width - 1) // 2, width // 2
    top_rise = ascending[..., -1] - (ascending[..., -1 - lower] + ascending[..., -1 - upper]) / 2
    bottom_rise = (ascending[..., lower] + ascending[..., upper]) / 2 - ascending[..., 0]
    top = n_features - np.argmin(ascending - top_rise[..., None] * steps, axis=-1)
    return np.stack([top, np.argmax(ascending - bottom_rise[..., None] * steps, axis=-1) + 1])


def compute_elbow_cutoffs(ascending: np.ndarray) -> np.ndarray:
    """Cut each side of zero where it lies farthest below its chord (Lukassen et al. 2020). An empty side keeps none."""
    counts = np.zeros((2, *ascending.shape[:-1]), int)
    for row in np.ndindex(ascending.shape[:-1]):
        weights = ascending[row].astype(np.float64)
        zero = np.searchsorted(weights, 0)
        for end, sizes in enumerate([weights[zero:], -weights[:zero][::-1]]):
            if sizes.any():
                counts[(end, *row)] = len(sizes) - np.argmax(np.arange(len(sizes)) / len(sizes) - sizes / sizes[-1])
    return counts


def compute_median_count(member_counts: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the median of the members' counts, rounded down."""
    return np.floor(np.median(member_counts, axis=axis)).astype(int)
