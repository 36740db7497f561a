"""The sums over cells from which every test is computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SufficientStatistics:
    """Sums over each covariate pattern's cells, of a cell's weight `w` and of a feature's proportion `y`."""

    weight: np.ndarray
    squared_weight: np.ndarray
    weighted_sum: np.ndarray
    """Of `w y`, patterns by features."""
    squared_sum: np.ndarray
    """Of `(w y)^2`."""
    cross_sum: np.ndarray
    """Of `w^2 y`."""
    n_detected: np.ndarray

    def compute_means(self, features: Any = slice(None)) -> np.ndarray:
        """Return the patterns' weighted mean proportions."""
        return self.weighted_sum[:, features] / self.weight[:, None]

    def compute_residual_squares(self, fitted: np.ndarray, features: Any = slice(None)) -> np.ndarray:
        """Return each pattern's sum of squared weighted residuals around these values."""
        squares = self.squared_sum[:, features] - 2 * fitted * self.cross_sum[:, features]
        return np.maximum(squares + fitted**2 * self.squared_weight[:, None], 0)
