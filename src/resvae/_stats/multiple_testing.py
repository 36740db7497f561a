"""Control of the false discovery rate."""

from __future__ import annotations

import numpy as np


def adjust_log10_pvalues(log10_pval: np.ndarray) -> np.ndarray:
    """Apply Benjamini and Hochberg's adjustment along the last axis, in log space."""
    descending = np.argsort(-log10_pval, axis=-1)
    test_count = log10_pval.shape[-1]
    scaled = np.take_along_axis(log10_pval, descending, axis=-1) + np.log10(test_count / np.arange(test_count, 0, -1))
    adjusted = np.empty_like(scaled)
    np.put_along_axis(adjusted, descending, np.minimum.accumulate(scaled, axis=-1), axis=-1)
    return adjusted
