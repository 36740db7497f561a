"""The one pass over the cells: the pseudobulks that members are fitted to, and the sums that the tests need."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resvae._stats.linear_model import compute_shrinkage_weight

from .accumulation import Accumulator, Totals
from .covariate_patterns import CovariatePatterns, assign_pseudobulks
from .factors import combine_codes, encode_one_hot
from .libraries import EXCLUDED, get_library_count
from .library_sizes import compute_composition_factors, compute_median_ratio_factors
from .matrix import Matrix
from .sufficient_statistics import SufficientStatistics
from .unmeasured_features import Partition, find_unmeasured_features

MAX_UNMASKED_SLOTS = 100_000  # so that memory follows the mask; more than any genome's genes
_CELLS_PER_VISIT = 8  # of a pseudobulk in each block, to amortise loading its sums into the cache
_MAX_CELLS_IN_SINGLE_PRECISION = 50_000  # of one pattern; its sums then have a relative error of about 1e-5
_MAX_SOURCE_COUNTERS = 25_000_000  # 100 MB


@dataclass(frozen=True)
class AggregatedCounts:
    """The output of the pass. Arrays over features hold the detected ones among those of the mask."""

    detected: np.ndarray
    """A mask of the features that were measured in all cells of the design, and that any of them has."""
    sums: SufficientStatistics
    root_means: np.ndarray
    """Patterns by features: the mean square root of the proportions."""
    pseudobulks: np.ndarray
    """Pseudobulks by features: weighted mean proportions."""
    pseudobulk_weights: np.ndarray
    pattern_of_pseudobulk: np.ndarray
    median_detected_count: float
    """The median number of features detected in a cell."""
    libraries: np.ndarray | None
    """The matrix's libraries, with -1 for unmeasured features."""
    library_scales: np.ndarray
    """Patterns by libraries. A cell's proportion is its count over its library size, times this."""


class EmptyCellsError(Exception):
    """Some cells of the design have no counts. Its argument masks them."""


def aggregate_counts(
    matrix: Matrix,
    cells: np.ndarray,
    patterns: CovariatePatterns,
    pattern_of_cell: np.ndarray,
    pseudobulks_per_pattern: np.ndarray,
    normalization_strata: np.ndarray | None,
    n_threads: int,
) -> AggregatedCounts:
    r"""Sum the proportions of the cells in the mask `cells`, by pseudobulk and by covariate pattern.

    A cell's proportion of a feature is :math:`y = s x / L`, with the count :math:`x`, the size :math:`L` of the
    feature's library in the cell, and a scale :math:`s` for the pattern and library. The cell's weight is the square
    root of its number of detected features. `normalization_strata` has a code for each exclusive label combination,
    and the median feature is assumed constant within a code.

    The matrix is read once, and a second time if it has unmeasured features, which must leave the library sizes.
    """
    pseudobulk_of_cell = np.full(len(cells), -1, np.int32)
    pseudobulk_of_cell[cells] = pseudobulk = assign_pseudobulks(pattern_of_cell, pseudobulks_per_pattern)
    pattern_of_pseudobulk = np.repeat(np.arange(len(patterns), dtype=np.int32), pseudobulks_per_pattern)
    slot_of_column, library_of_slot = _assign_slots(matrix)
    sources = _Sources(matrix.partitions, cells, pattern_of_cell, len(library_of_slot))
    accumulator = Accumulator(
        pseudobulk_of_cell,
        pattern_of_pseudobulk,
        sources.source_of_cell,
        matrix.libraries,
        slot_of_column,
        len(library_of_slot),
        np.float32 if patterns.n_cells.max() <= _MAX_CELLS_IN_SINGLE_PRECISION else np.float64,
        n_threads,
    )
    totals, detected_counts = _accumulate_totals(matrix, accumulator)
    if (is_empty := cells & (detected_counts == 0)).any():
        raise EmptyCellsError(is_empty)
    if (is_unmeasured := sources.find_unmeasured_slots(totals)).any():
        libraries = np.where(is_unmeasured, EXCLUDED, library_of_slot).astype(np.int32)
        libraries = libraries if slot_of_column is None else libraries[slot_of_column]
        accumulator = replace(accumulator, libraries=libraries, source_of_cell=None)
        del totals
        totals, detected_counts = _accumulate_totals(matrix, accumulator)
    # A cell that has only unmeasured features counts as zeros, with the smallest weight.
    detected_counts = np.maximum(detected_counts[cells], 1)

    pseudobulk_weights = np.bincount(pseudobulk, np.sqrt(detected_counts))
    weight = np.bincount(pattern_of_pseudobulk, pseudobulk_weights)
    squared_weight = np.bincount(pattern_of_cell, detected_counts)
    weighted_sum = encode_one_hot(pattern_of_pseudobulk, len(patterns)).T @ totals.pseudobulks
    means = weighted_sum / weight.astype(np.float32)[:, None]
    if matrix.libraries is None:
        scales = _compute_library_scale(means, patterns, squared_weight, normalization_strata)[:, None]
    else:
        libraries_means = (means[:, library_of_slot == code] for code in range(get_library_count(matrix.libraries)))
        scales = np.column_stack(
            [_compute_library_scale(own, patterns, squared_weight, normalization_strata) for own in libraries_means]
        )
        # The pseudocount and the tests assume that a count is a small proportion, in a sparse library too.
        detections = np.bincount(library_of_slot, totals.moments[..., -1].sum(axis=0))
        scales *= detections / detections.max()

    reported = np.arange(len(matrix.features)) if slot_of_column is None else slot_of_column[matrix.columns]
    detected = weighted_sum.any(axis=0)[reported]
    slots = reported[detected]
    if len(slots) < 2:
        raise ValueError(f"{matrix.name} has fewer than two detected features among the labelled cells and mask_var.")

    def select_slots(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return the detected features of the mask, times factors by library."""
        is_copied = len(slots) < values.shape[1]
        values = values.take(slots, axis=1) if is_copied else values
        factors = factors.astype(np.float32)
        factors = factors if scales.shape[1] == 1 else factors[:, library_of_slot[slots]]
        in_place = values.flags.c_contiguous and values.dtype == np.float32
        return np.multiply(values, factors, out=values if in_place else np.empty(values.shape, np.float32))

    moments = totals.moments if len(slots) == len(library_of_slot) else totals.moments.take(slots, axis=1)
    squares, cross_products, roots, detections = np.moveaxis(moments, -1, 0)
    sums = SufficientStatistics(
        weight=weight,
        squared_weight=squared_weight,
        weighted_sum=select_slots(weighted_sum, scales),
        squared_sum=select_slots(squares, scales**2),
        cross_sum=select_slots(cross_products, scales),
        n_detected=detections.astype(np.min_scalar_type(patterns.n_cells.max())),
    )
    return AggregatedCounts(
        detected,
        sums,
        select_slots(roots, np.sqrt(scales) / weight[:, None]),
        select_slots(totals.pseudobulks, scales[pattern_of_pseudobulk] / pseudobulk_weights[:, None]),
        pseudobulk_weights,
        pattern_of_pseudobulk,
        float(np.median(detected_counts)),
        accumulator.libraries,
        scales,
    )


def _accumulate_totals(matrix: Matrix, accumulator: Accumulator) -> tuple[Totals, np.ndarray]:
    """Return the totals, and the number of features in each cell."""
    min_cells = _CELLS_PER_VISIT * len(accumulator.pattern_of_pseudobulk)
    totals = matrix.reduce_blocks(
        accumulator.prepare_block, accumulator.add, n_threads=accumulator.n_threads, min_cells=min_cells
    )
    assert isinstance(totals, Totals)
    return totals, np.concatenate(totals.detected_counts)


def _assign_slots(matrix: Matrix) -> tuple[np.ndarray | None, np.ndarray]:
    """Return each column's index in the sums, or `None` for its own index, and the library at each index.

    Columns outside the mask only serve to scale the libraries, so beyond a limit they share indices.
    """
    libraries = np.zeros(matrix.n_columns, np.int32) if matrix.libraries is None else matrix.libraries
    if matrix.columns is None:
        return None, libraries
    slot_of_column = np.full(matrix.n_columns, -1, np.int32)
    slot_of_column[matrix.columns] = np.arange(len(matrix.columns))
    library_of_slot = [libraries[matrix.columns]]
    for library in range(get_library_count(matrix.libraries)):
        columns = np.flatnonzero((slot_of_column < 0) & (libraries == library))
        slot_of_column[columns] = sum(map(len, library_of_slot)) + np.arange(len(columns)) % MAX_UNMASKED_SLOTS
        library_of_slot.append(np.full(min(len(columns), MAX_UNMASKED_SLOTS), library, np.int32))
    return slot_of_column, np.concatenate(library_of_slot)


class _Sources:
    """The detections in each level of some partitions.

    A partition that is constant within each pattern gets them from the patterns' sums. The others are crossed, and
    the pass counts the detections in each of their combinations, called sources.
    """

    def __init__(
        self, partitions: tuple[Partition, ...], cells: np.ndarray, pattern_of_cell: np.ndarray, slot_count: int
    ) -> None:
        self._pattern_of_cell, self._source = pattern_of_cell, np.zeros(len(pattern_of_cell), int)
        self._codes: list[tuple[Partition, np.ndarray, bool]] = []
        for partition in partitions:
            codes = partition.levels.codes[cells].astype(int)
            if (_get_group_codes(pattern_of_cell, codes)[pattern_of_cell] == codes).all():
                self._codes.append((partition, codes, True))
            elif ((crossed := combine_codes([self._source, codes + 1])).max() + 1) * slot_count <= _MAX_SOURCE_COUNTERS:
                self._source = crossed
                self._codes.append((partition, codes, False))
        self.source_of_cell: np.ndarray | None = None
        if self._source.any():
            self.source_of_cell = np.zeros(len(cells), np.int32)
            self.source_of_cell[cells] = self._source

    def find_unmeasured_slots(self, totals: Totals) -> np.ndarray:
        """Return a mask of the slots that a level of any partition has not measured."""
        is_unmeasured = np.zeros(totals.moments.shape[1], bool)
        by_pattern = np.ascontiguousarray(totals.moments[..., -1], np.float32) if self._codes else None
        for partition, codes, is_by_pattern in self._codes:
            groups, sums = (
                (self._pattern_of_cell, by_pattern) if is_by_pattern else (self._source, totals.source_detections)
            )
            level_count = len(partition.levels.categories)
            detections: Any = encode_one_hot(_get_group_codes(groups, codes), level_count).T @ sums
            # The next partition is not to report the same features again.
            detections[:, is_unmeasured] = 0
            cell_counts = np.bincount(codes[codes >= 0], minlength=level_count)
            is_unmeasured |= find_unmeasured_features(partition, detections, cell_counts)
        return is_unmeasured


def _get_group_codes(group_of_cell: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the code of one cell of each group."""
    by_group = np.empty(group_of_cell.max() + 1, codes.dtype)
    by_group[group_of_cell] = codes
    return by_group


def _compute_library_scale(
    means: np.ndarray, patterns: CovariatePatterns, n_detections: np.ndarray, normalization_strata: np.ndarray | None
) -> np.ndarray:
    """Return a factor for each pattern, from its mean proportions of one library's features."""
    scale, has_counts = np.ones(len(means)), means.any(axis=1)
    if not has_counts.all():
        if has_counts.any():
            scale[has_counts] = compute_composition_factors(means[has_counts], patterns.n_cells[has_counts])
        return scale
    scale = compute_composition_factors(means, patterns.n_cells)
    if normalization_strata is None or not len(normalization_strata):
        return scale
    combination = patterns.memberships[:, : len(normalization_strata)].indices
    weights = compute_shrinkage_weight(patterns.n_cells)
    weights = scale * weights / np.bincount(combination, weights)[combination]
    pooled = encode_one_hot(combination, len(normalization_strata)).T.multiply(weights) @ means
    sizes, detections = np.bincount(combination, patterns.n_cells), np.bincount(combination, n_detections)
    centring = np.empty(len(normalization_strata))
    for stratum in np.unique(normalization_strata):
        rows = normalization_strata == stratum
        centring[rows] = compute_median_ratio_factors(pooled[rows], sizes[rows], detections[rows])
    return scale * centring[combination]
