"""How a matrix's values relate to counts, and their conversion to linear values or counts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy.sparse import csr_array

from .blocks import replace_values
from .detection import DetectionModel
from .log_ratios import LogRatios
from .smallest_values import LogBases, SmallestValues, invert_logs

_ROUNDING_ERROR = 5e-3  # relative; a recovered count this near an integer is that number, even from float16


class ScaleError(ValueError):
    """Values that cannot be read as counts. The message continues a sentence that starts with the matrix's name."""


class MissingValuesError(ScaleError):
    """A matrix that is `None` or not finite, for which there is no fallback to another one."""


class UnknownScaleError(ScaleError):
    """Non-negative values that meet no rule for counts."""


class Kind(StrEnum):
    """What the values are once any log is undone."""

    COUNTS = "counts"
    NORMALISED = "normalised counts"
    FRACTIONAL = "fractional counts"
    EQUAL_TOTALS = "amounts with equal totals"
    AMOUNTS = "amounts"
    LOG_RATIOS = "centred log ratios of counts"
    BINARY = "binary values"
    PANEL = "levels of a small panel"


@dataclass(frozen=True)
class Scale:
    """How a matrix's values relate to counts."""

    kind: Kind
    logs: LogBases = ()
    total: float = np.nan
    """A typical cell's sum of linear values."""
    largest: float = np.nan
    """A typical cell's largest linear value."""
    max_equal_value_count: float = np.inf
    """A cell with more values than this, all equal, was binarised."""
    detection: DetectionModel | None = None
    log_ratios: LogRatios | None = None
    negative_noise: float = 0.0
    """Values between minus this and zero are read as zero."""

    def __str__(self) -> str:
        steps = ["log1p of " if base == math.e else f"log1p (base {base:g}) of " for base in self.logs]
        return "".join(steps) + self.kind

    def clean_block(self, block: csr_array) -> tuple[csr_array, SmallestValues]:
        """Return the positive values that the other methods take, and their extremes. `block` is not modified."""
        if self.log_ratios is not None and np.isfinite(block.data).all():
            if (counts := self.log_ratios.invert(block)) is None:
                raise ScaleError("mixes scales: only some cells hold centred log ratios of counts")
            block = counts
        return select_positive_values(block, self.negative_noise)

    def to_linear(self, block: csr_array) -> csr_array:
        """Return values that are proportional to the counts within each cell. They may be the block's own."""
        values = self.detection.compute_expected_counts(block) if self.detection else invert_logs(block.data, self.logs)
        return replace_values(block, values)

    def to_counts(self, block: csr_array, extremes: SmallestValues) -> csr_array:
        """Return a new block of counts. A cell whose unit is unknown gets one count per detected feature."""
        linear = self.to_linear(block)
        if self.detection:
            return linear.copy()
        n_detected, unit = np.diff(block.indptr), extremes.find_count_unit(self.logs)
        if unnormalised := self.kind in {Kind.COUNTS, Kind.FRACTIONAL, Kind.LOG_RATIOS}:
            unit[extremes.are_integers(self.logs)] = 1
        is_known = ~np.isnan(unit)
        if not is_known.all():
            unit[~is_known] = 1 if unnormalised else (linear.sum(axis=1) / np.maximum(n_detected, 1))[~is_known]
            # Equal values are exactly one count each.
            is_known |= (extremes.distinct_count == 1) & (not unnormalised)
        if not self.logs and (unit == 1).all():
            return linear.copy()
        counts = linear.data / np.repeat(unit, n_detected)
        nearest = np.rint(counts)
        rounds = np.repeat(is_known, n_detected) & (np.abs(counts - nearest) < _ROUNDING_ERROR * counts)
        return replace_values(block, np.where(rounds, nearest, counts)).copy()


def select_positive_values(block: csr_array, negative_noise: float) -> tuple[csr_array, SmallestValues]:
    """Refuse NaN and negative values, and drop stored zeros and negative noise. The given block is not changed."""
    extremes = SmallestValues.from_block(block)
    has_values = np.diff(block.indptr) > 0
    if (extremes.smallest[has_values, 0] > 0).all() and np.isfinite(extremes.largest).all():
        return block, extremes
    if not np.isfinite(block.data).all():
        raise MissingValuesError("holds NaN or infinite values")
    if block.data.min() < -negative_noise:
        raise ScaleError(
            "holds negative values, as scaled, batch-corrected or dsb-normalised data does, in which a difference in "
            "library size would be mistaken for one in expression"
        )
    block = replace_values(block, np.maximum(block.data, 0)).copy()
    block.eliminate_zeros()
    return block, SmallestValues.from_block(block)
