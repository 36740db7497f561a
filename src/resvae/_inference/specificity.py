"""Whether a response is strongest in one level of `within`."""

from __future__ import annotations

import numpy as np

from resvae._stats.p_values import convert_t_to_z

from .cell_test import compute_log2fc
from .differential_test import TestResults
from .sample_test import compute_logarithmic_mean

_MIN_RATIO = 2  # of a level's log fold change to the mean of the other levels'


def compute_specificity_scores(
    levels: list[tuple[TestResults, int]],
    is_selected: np.ndarray,
    is_ambient: np.ndarray,
    level_weights: np.ndarray,
    pseudocount: float,
) -> np.ndarray:
    r"""Return levels by features: a z-score for a stronger response than in the other levels, or 0.

    `levels` holds one group's results in each level, and its row there. With the log fold changes :math:`f_l`, which
    include `pseudocount`, and their weighted mean :math:`\bar f` over the other levels, the statistic is
    :math:`(f_l - \bar f) / \sqrt{v_l + \bar v}`. It is 0 unless :math:`f_l` is the most extreme of all levels and
    twice :math:`\bar f`, and `log2fc` is more extreme than in every other level that `is_selected` masks. Where
    `is_ambient` is true, :math:`f_l` is 0.
    """
    mean_in, mean_out, error, degrees = (
        np.array([getattr(results, name)[row] for results, row in levels])
        for name in ("mean_in", "mean_out", "standard_error", "degrees_of_freedom")
    )
    log2fc = compute_log2fc(mean_in, mean_out)
    mean_in, mean_out = (np.maximum(mean, 0).astype(float) + max(pseudocount, 1e-15) for mean in (mean_in, mean_out))
    folds = np.log(mean_in / mean_out) * ~is_ambient
    variance = np.square(error / compute_logarithmic_mean(mean_in, mean_out)) * (degrees > 0)
    others = (1 - np.eye(len(levels))) * level_weights * degrees.any(axis=1)
    totals = others.sum(axis=1, keepdims=True)
    others /= np.maximum(totals, 1e-30)
    other_folds = others @ folds
    z = convert_t_to_z((folds - other_folds) / np.sqrt(variance + others**2 @ variance + 1e-30), degrees)
    is_strongest = _find_extremes(folds * (degrees > 0)) & _find_extremes(log2fc * is_selected)
    is_large = np.abs(folds) >= _MIN_RATIO * other_folds * np.sign(folds)
    return z * (is_strongest & is_large & (z * folds > 0) & (totals > 0))


def _find_extremes(values: np.ndarray) -> np.ndarray:
    """Mask each column's maximum if it is positive, and its minimum if that is negative."""
    return ((values > 0) & (values == values.max(axis=0))) | ((values < 0) & (values == values.min(axis=0)))
