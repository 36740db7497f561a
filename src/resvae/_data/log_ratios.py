"""Recovering counts from the centred log ratios (CLR) of antibody panels, as muon and Seurat compute them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from .blocks import replace_values
from .smallest_values import SmallestValues

_MAX_SMALLEST_COUNT, _CANDIDATES_AT_ONCE = 1024, 32  # an antibody's background may be hundreds of counts
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-3, 3e-6  # in counts; the rounding error of float32 logs
_MAX_COMMON_DIVISOR = 12  # four counts share a larger one with a probability of 2e-4
_MAX_INEXACT_FRACTION = 0.02  # of the values; a rare feature's unit may be misjudged in a sample
_DSB_PSEUDOCOUNT = 10
_SCREENED_COUNT = 64  # of cells or features


@dataclass(frozen=True, eq=False)
class LogRatios:
    r"""A transform of counts :math:`x` with a geometric mean :math:`g` for each feature or for each cell.

    Seurat's form is :math:`\log(1 + x / g)`, and that of Stoeckius et al. (2017) is :math:`\log((x + 1) / g)`.
    After the exponential, a feature's or a cell's values are integer multiples of :math:`1 / g`. This unit follows
    from the ratios of the smallest values, so it can be found in any subset of the cells or features.
    """

    pseudocount: int
    """0 for Seurat's form, 1 for the original one, and 10 for dsb without its scaling and denoising."""
    feature_units: np.ndarray | None
    """`None` if each cell has its own unit."""

    @classmethod
    def fit(cls, sample: csr_array) -> LogRatios | None:
        """Return the transform that turns a sample of finite values into integers, if there is one."""
        pseudocount = int(sample.data.min(initial=0) < 0)
        # Most matrices that get here hold no log ratios, which a part of the sample shows quickly.
        parts = {True: sample[:, :: sample.shape[1] // _SCREENED_COUNT + 1], False: sample[:_SCREENED_COUNT]}
        for by_feature, part in parts.items():
            if cls._from_sample(part, pseudocount, by_feature).invert(part) is not None:
                transform = cls._from_sample(sample, pseudocount, by_feature)
                if transform.invert(sample) is not None:
                    return transform
        return None

    @classmethod
    def _from_sample(cls, sample: csr_array, pseudocount: int, by_feature: bool) -> LogRatios:
        if not by_feature:
            return cls(pseudocount, None)
        ratios = _exponentiate(sample, pseudocount)
        units = _find_row_units(ratios.T.tocsr())
        is_dsb = pseudocount and np.rint((ratios.data / units[ratios.indices]).min(initial=np.inf)) == _DSB_PSEUDOCOUNT
        return cls(_DSB_PSEUDOCOUNT if is_dsb else pseudocount, units)

    def invert(self, block: csr_array) -> csr_array | None:
        """Return the counts of a block, or `None` if they are no integers."""
        ratios = _exponentiate(block, self.pseudocount)
        if self.feature_units is None:
            units = np.repeat(_find_row_units(ratios), np.diff(ratios.indptr))
        else:
            units = self.feature_units[ratios.indices]
        counts = ratios.data / units
        is_exact = _are_integers(counts)
        if np.count_nonzero(~is_exact) > _MAX_INEXACT_FRACTION * len(counts):
            return None
        counts = np.maximum(np.where(is_exact, np.rint(counts), counts) - self.pseudocount, 0)
        return replace_values(ratios, counts.astype(np.float32))


def _exponentiate(block: csr_array, pseudocount: int) -> csr_array:
    with np.errstate(over="ignore"):
        return csr_array(np.exp(block.toarray())) if pseudocount else replace_values(block, np.expm1(block.data))


def _find_row_units(ratios: csr_array) -> np.ndarray:
    """Return for each row the largest unit of which its values are multiples. Without one, it is arbitrary."""
    smallest = SmallestValues.from_block(ratios).smallest.astype(float)
    units, rows = np.ones(len(smallest)), np.flatnonzero(np.isfinite(smallest[:, 0]) & (smallest[:, 0] > 0))
    for first in range(1, _MAX_SMALLEST_COUNT, _CANDIDATES_AT_ONCE):
        candidates = np.arange(first, first + _CANDIDATES_AT_ONCE)
        counts = (smallest[rows] / smallest[rows, :1])[:, None, :] * candidates[:, None]
        with np.errstate(invalid="ignore"):
            fits = (_are_integers(counts) | np.isnan(counts)).all(axis=2) & ~(np.diff(counts) < 0.5).any(axis=2)
        is_found = fits.any(axis=1)
        units[rows[is_found]] = smallest[rows[is_found], 0] / candidates[fits[is_found].argmax(axis=1)]
        if not len(rows := rows[~is_found]):
            break
    # The smallest counts may share a divisor that the others lack.
    rows = np.arange(len(units))
    for divisor in range(1, _MAX_COMMON_DIVISOR + 1):
        part = ratios[rows]
        is_inexact = ~_are_integers(part.data * np.repeat(divisor / units[rows], np.diff(part.indptr)))
        fits = replace_values(part, is_inexact.astype(np.float32)).sum(axis=1) == 0
        units[rows[fits]] /= divisor
        rows = rows[~fits]
    return units


def _are_integers(counts: np.ndarray) -> np.ndarray:
    """Compare with the nearest positive integer. A value too large for its rounding error to show fails."""
    with np.errstate(invalid="ignore"):
        tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * counts
        return (np.abs(counts - np.maximum(np.rint(counts), 1)) < tolerance) & (tolerance < 0.5)
