"""Meta-analysis by information content (Li et al. 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np

# As in pymaic: when to stop, and the lower bound of the curve's slope.
_TOLERANCE, _MAX_ITERATIONS = 0.01, 100
_MIN_SLOPE = 1e-8
# The grid of decay rates runs from nearly linear over the whole list to negligible after one position.
_MIN_DECAY, _MAX_RATE = 0.1, 10
_MIN_RATES, _MAX_RATES, _GRID_VALUES = 128, 1024, 2_000_000  # 16 MB, unless a list is very long
_MAX_EXPONENT = 200  # the square of such a decay is still a normal float
_SINGULAR_TOLERANCE = 1e-13  # a few hundred rounding errors


def compute_maic_scores(
    lists: Sequence[np.ndarray], n_items: int, ranked: Sequence[bool], categories: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's score and each list's weight. `lists` and `categories` hold integer codes."""
    curves = {len(items): _get_curve(len(items)) for items, is_ranked in zip(lists, ranked, strict=True) if is_ranked}
    weights, values = np.ones(len(lists)), [np.ones(len(items)) for items in lists]
    for _ in range(_MAX_ITERATIONS):
        best = np.full((categories.max() + 1, n_items), -np.inf)
        for category, items, value in zip(categories, lists, values, strict=True):
            best[category, items] = np.maximum(best[category, items], value)
        scores = best.sum(axis=0, where=np.isfinite(best))
        running = [np.sqrt(np.cumsum(scores[items]) / np.arange(1, len(items) + 1)) for items in lists]
        values = [
            curves[len(y)].fit(y) if is_ranked else np.full(len(y), y[-1])
            for y, is_ranked in zip(running, ranked, strict=True)
        ]
        previous, weights = weights, np.array([y[-1] for y in running])
        if np.abs(weights - previous).max() <= _TOLERANCE:
            break
    return scores, weights


class _Curve:
    """Fits `a exp(-b p) - c p + d`, with no negative parameter, to the positions of a list of one length.

    For a given `b` the fit is linear. Solving it on a fine grid of `b`, for each choice of parameters held at their
    bound, finds the best fit a hundred times faster than an iterative solver.
    """

    def __init__(self, length: int) -> None:
        self.position = np.arange(1, length + 1)
        importance = 1 / self.position[::-1] ** 2.0
        self.importance = importance / importance.sum()
        rates = np.geomspace(_MIN_DECAY / length, _MAX_RATE, np.clip(_GRID_VALUES // length, _MIN_RATES, _MAX_RATES))
        self.decays = np.exp(-np.minimum(np.outer(rates, self.position - 1), _MAX_EXPONENT))
        self.line = np.stack([-self.position / length, np.ones(length)])
        gram = np.empty((len(rates), 3, 3))
        gram[:, 0, 0] = self.decays**2 @ self.importance
        gram[:, 0, 1:] = gram[:, 1:, 0] = self.decays @ (self.line * self.importance).T
        gram[:, 1:, 1:] = self.line @ (self.line * self.importance).T
        free = np.array([(*choice, 1) for choice in product([0, 1], repeat=2)])
        self.solvers = np.linalg.pinv(
            gram * free[:, None, :, None] * free[:, None, None, :], _SINGULAR_TOLERANCE, hermitian=True
        )
        self.solvers *= free[:, None, :, None]

    def fit(self, y: np.ndarray) -> np.ndarray:
        """Return the fitted values. `y` is positive, so the bound on `d` is rarely active."""
        min_decline = _MIN_SLOPE * self.position
        weighted = (y + min_decline) * self.importance
        sums = np.column_stack([self.decays @ weighted, np.tile(self.line @ weighted, (len(self.decays), 1))])
        fits = np.einsum("frij,rj->fri", self.solvers, sums)
        explained = np.where(fits.min(axis=2) >= 0, np.einsum("fri,ri->fr", fits, sums), -np.inf)
        choice, rate = np.unravel_index(explained.argmax(), explained.shape)
        return fits[choice, rate, 0] * self.decays[rate] + fits[choice, rate, 1:] @ self.line - min_decline


_get_curve = lru_cache(maxsize=1)(_Curve)
