"""Validating every cell against the scale that was inferred from a sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .scale import Kind, Scale, ScaleError
from .scale_inference import CANDIDATE_LOGS, PANEL_SIZE, are_skewed, infer_scale, is_smoothed, match_scale_rule
from .smallest_values import SmallestValues, invert_logs

_MAX_AMOUNT = 1e12  # no library is this large, so a value that unlogs to more was no log
_CHANCE_CONTRADICTION_RATE = 5e-4  # by order statistics, about 2e-5 of cells fit a given log transform by chance
_MIN_CONTRADICTION_COUNT = 3  # in small data, one or two can be chance
_SAMPLED_CELL_COUNT = 1000  # evenly spaced cells are kept if unconfirmed; there are between one and two times this many
_MIN_CELLS_TO_INFER = 20  # fewer cells allow no inference, and are at most 2% of large data
_SIMILAR_FOLD = 2  # cell types differ this much in the totals of a subset of genes; other scales differ by more


@dataclass(frozen=True)
class ScaleValidation:
    """The evidence against a scale in some cells. The validations of blocks can be added."""

    contradiction_count: int = 0
    """Cells whose extremes fit another log transform."""
    unconfirmed: tuple[sparse.csr_array, ...] = ()
    """A sample of the cells whose extremes do not confirm the scale."""

    @classmethod
    def from_block(
        cls, scale: Scale, block: sparse.csr_array, extremes: SmallestValues, start: int, n_cells: int
    ) -> ScaleValidation:
        """Check a block of positive values that starts at cell `start` of `n_cells`."""
        if scale.logs and invert_logs(extremes.largest, scale.logs).max(initial=0) > _MAX_AMOUNT:
            raise _build_mixed_error(scale, "values too large to be logs")
        if scale.kind in {Kind.PANEL, Kind.LOG_RATIOS}:
            return cls()
        is_unconfirmed = extremes.distinct_count > 1
        if scale.kind is not Kind.BINARY:
            binarised = np.diff(block.indptr) > scale.max_equal_value_count
            is_unconfirmed = np.where(is_unconfirmed, ~extremes.are_consistent(scale.logs), binarised)
        if not (cells := np.flatnonzero(is_unconfirmed)).size:
            return cls()
        contradicting = np.any([extremes[cells].are_consecutive(logs) for logs in CANDIDATE_LOGS], axis=0)
        kept = cells[(start + cells) % max(1, n_cells // _SAMPLED_CELL_COUNT) == 0]
        return cls(int(contradicting.sum()), (block[kept],) if kept.size else ())

    def __add__(self, other: ScaleValidation) -> ScaleValidation:
        return ScaleValidation(
            self.contradiction_count + other.contradiction_count, self.unconfirmed + other.unconfirmed
        )

    def raise_if_mixed(self, scale: Scale, n_cells: int) -> None:
        """Raise a `ScaleError` if a part of the cells is on another scale."""
        if self.contradiction_count >= max(_MIN_CONTRADICTION_COUNT, _CHANCE_CONTRADICTION_RATE * n_cells):
            raise _build_mixed_error(scale, "counts on another scale")
        if not self.unconfirmed:
            return
        cells = sparse.vstack(self.unconfirmed, format="csr")
        cells = cells[~match_scale_rule(scale, cells)]
        if cells.shape[0] < _MIN_CELLS_TO_INFER:
            return
        try:
            other = infer_scale(cells)
        except ScaleError:
            other = None
        if other and (other.logs, other.kind is Kind.BINARY) == (scale.logs, scale.kind is Kind.BINARY):
            return
        # These cells were picked for lacking modes, so modes under another log transform are weak evidence.
        if other and other.kind is not Kind.FRACTIONAL:
            raise _build_mixed_error(scale, str(other))
        if cells.shape[1] >= PANEL_SIZE and not _have_similar_range(scale, cells):
            raise _build_mixed_error(scale, str(other or "values that cannot be traced to counts"))


def _have_similar_range(scale: Scale, cells: sparse.csr_array) -> bool:
    """Whether cells of unknown scale span the range of the others, as heavily corrected counts do."""
    if scale.kind is Kind.BINARY or is_smoothed(cells):
        return False
    linear = scale.to_linear(cells)
    if scale.kind not in {Kind.NORMALISED, Kind.EQUAL_TOTALS}:
        return are_skewed(linear)
    folds = np.median(
        [linear.sum(axis=1) / scale.total, SmallestValues.from_block(linear).largest / scale.largest], axis=1
    )
    return bool((np.abs(np.log(folds)) < np.log(_SIMILAR_FOLD)).all())


def _build_mixed_error(scale: Scale, other: str) -> ScaleError:
    return ScaleError(f"mixes scales, as joined studies may: some cells hold {scale}, and others {other}")
