"""Size factors that make the mean proportions of covariate patterns comparable."""

from __future__ import annotations

import numpy as np

from resvae._stats.linear_model import compute_shrinkage_weight

# No feature contributes more than this fraction of a pattern's library. Ten dominant genes then shift the others by
# 2%, and the rankings are the same from 0.0005 to 0.01.
_MAX_LIBRARY_FRACTION = 0.002
_COUNTS_PER_DETECTION = 2  # typical of droplet data
_MIN_COUNTS, _MIN_FEATURES = 5, 100  # for a median of ratios that is within a few percent
_POISSON_MEDIAN_GAP = 1 / 6  # the median of a count lies this far below its mean, on average


def compute_composition_factors(means: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Return a factor for each row of `means` that removes the composition effect of a few dominant features.

    Features are down-weighted equally in all rows, so that a shallow row is not biased.
    """
    highest = (means * compute_shrinkage_weight(n_cells).astype(np.float32)[:, None]).max(axis=0)
    library = means @ (1 / (1 + highest / _MAX_LIBRARY_FRACTION))
    return np.average(library, weights=n_cells) / library


def compute_median_ratio_factors(means: np.ndarray, n_cells: np.ndarray, n_detections: np.ndarray) -> np.ndarray:
    """Return a factor for each row of `means` that makes its median feature constant (Anders and Huber 2010).

    A response of hundreds of genes would otherwise deplete all the others. A row with too few counts gets 1.
    """
    reference, ratios = (
        np.average(means, axis=0, weights=compute_shrinkage_weight(n_cells)),
        np.full(len(means), np.nan),
    )
    for row, count_size in enumerate(1 / (_COUNTS_PER_DETECTION * n_detections)):
        is_measured = reference >= _MIN_COUNTS * count_size
        if np.count_nonzero(is_measured) >= _MIN_FEATURES:
            ratios[row] = np.median(
                (means[row, is_measured] + _POISSON_MEDIAN_GAP * count_size) / reference[is_measured]
            )
    is_known = ~np.isnan(ratios)
    return np.where(is_known, np.exp(np.log(ratios[is_known]).sum() / max(is_known.sum(), 1)) / ratios, 1)
