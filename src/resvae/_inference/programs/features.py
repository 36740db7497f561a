"""The refit of all features on the programs' usage: fold changes, detection rates and p-values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from resvae._data.blocks import replace_values
from resvae._data.factors import encode_one_hot
from resvae._inference.evaluation import FeatureStatistics
from resvae._stats.p_values import compute_log10_pvalues

from .activity import compute_activity
from .residuals import DesignProjection, LibraryResiduals

_PSEUDOCOUNT_ERRORS = 4  # standard errors, so that a 1.5-fold weight needs a z-score of 2 even over a mean of zero


@dataclass(frozen=True)
class ActivityContrast:
    """Programs by features: mean counts in the active cells, and in the other cells of the same design rows."""

    active: np.ndarray
    inactive: np.ndarray
    standard_error: np.ndarray
    cell_weights: np.ndarray
    """Cells by programs: positive for active cells, and negative for the others."""

    @classmethod
    def from_usage(cls, library: LibraryResiduals, usage: np.ndarray, is_used: np.ndarray) -> ActivityContrast:
        """Contrast the cells in the mask `is_used` by their activity, less what the design explains of it."""
        cells = np.flatnonzero(is_used & (library.depths > 0))
        depths, counts = library.depths[cells, None], library.counts[cells]
        projection = DesignProjection(library.projection.design[cells], np.ones(len(cells)))
        weights = projection.remove(compute_activity(usage[cells]) * np.sqrt(depths)) / np.sqrt(depths)
        weights /= np.maximum(np.sum(np.maximum(weights, 0) * depths, axis=0), 1e-30)
        active, inactive = np.split((counts.T @ np.hstack([weights, -weights]).clip(0)).T, 2)
        by_row = encode_one_hot(library.rows[cells], len(library.model.means)).T @ (np.square(weights) * depths)
        cell_weights = np.zeros(usage.shape, np.float32)
        cell_weights[cells] = weights
        return cls(active, inactive, np.sqrt(by_row.T @ np.square(library.model.deviations)), cell_weights)

    def compute_log_folds(self, pseudocount_errors: float = _PSEUDOCOUNT_ERRORS) -> np.ndarray:
        """Return natural log fold changes, with a pseudocount that is a multiple of the standard error."""
        pseudocount = pseudocount_errors * self.standard_error + 1e-30
        return np.log(self.active + pseudocount) - np.log(self.inactive + pseudocount)


def compute_feature_statistics(
    library: LibraryResiduals, contrast: ActivityContrast, usage: np.ndarray, own_weights: np.ndarray
) -> FeatureStatistics:
    r"""Test each feature's correlation with the usage that all other features imply.

    With the residuals :math:`r` and the feature's weight :math:`w` in the usage :math:`u`, which `own_weights` has as
    features by programs, the z-score is :math:`\sqrt{n}\,\mathrm{cor}(r, u - w r)`.
    """
    usage = library.projection.remove(usage * (library.depths > 0)[:, None])
    squares, products = library.compute_sums_of_squares()[:, None], library.standardized.T @ usage
    other_squares = np.square(usage).sum(axis=0) - 2 * own_weights * products + np.square(own_weights) * squares
    correlations = (products - own_weights * squares) / np.sqrt(np.maximum(squares * other_squares, 1e-6))
    z = correlations.clip(-1, 1).T * np.sqrt(np.count_nonzero(library.depths))
    log2fc = contrast.compute_log_folds(0.1) / np.float32(np.log(2))
    z[z * log2fc <= 0] = 0
    log10_pvalues = np.reshape(
        [compute_log10_pvalues(row, np.ones(len(row), bool)) for row in z], (len(z), 2, len(squares))
    )
    detected = replace_values(library.counts, np.ones_like(library.counts.data))
    sides = np.maximum(contrast.cell_weights, 0), np.maximum(-contrast.cell_weights, 0)
    pct_in, pct_out = ((detected.T @ side / np.maximum(side.sum(axis=0), 1e-30)).T.clip(0, 1) for side in sides)
    return FeatureStatistics(log2fc, pct_in, pct_out, log10_pvalues[:, 0], log10_pvalues[:, 1])
