"""The one path from a matrix and a design to aggregated counts, for an ensemble and for a single model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from resvae._threads import limit_blas_threads

from .aggregation import AggregatedCounts, EmptyCellsError, aggregate_counts
from .covariate_patterns import CovariatePatterns, count_pseudobulks, group_cells
from .design import Design
from .factors import combine_codes
from .label_combinations import LabelCombinations, build_label_combinations
from .matrix import Matrix

logger = logging.getLogger("resvae")


@dataclass(frozen=True)
class PreparedData:
    """The usable cells of a design, and their aggregated counts."""

    design: Design
    combinations: LabelCombinations
    memberships: sparse.csr_array
    """The design matrix: usable cells by label combinations, batches and covariates."""
    patterns: CovariatePatterns
    pattern_of_cell: np.ndarray
    counts: AggregatedCounts


def prepare_data(
    matrix: Matrix,
    design: Design,
    *,
    max_crossed: int,
    pseudobulks_per_label: int,
    validate: Callable[[Design, LabelCombinations, CovariatePatterns], None],
    n_threads: int,
) -> PreparedData:
    """Build the design matrix, call `validate` on it, and aggregate the counts.

    Hard factors are crossed if they have at most `max_crossed` combinations. The matrix is read once, and a second
    time if the design includes cells without counts.
    """

    def aggregate(design: Design) -> PreparedData:
        combinations, memberships = build_label_combinations(design, crossed=design.count_combinations() <= max_crossed)
        patterns, pattern_of_cell = group_cells(design, memberships, combinations.n_exclusive)
        validate(design, combinations, patterns)
        per_pattern = count_pseudobulks(patterns, pseudobulks_per_label)
        strata = _find_normalization_strata(design, combinations)
        counts = aggregate_counts(matrix, design.cells, patterns, pattern_of_cell, per_pattern, strata, n_threads)
        return PreparedData(design, combinations, memberships, patterns, pattern_of_cell, counts)

    design = design.drop_unusable()
    with limit_blas_threads():
        try:
            return aggregate(design)
        except EmptyCellsError as error:
            empty = error.args[0]
        logger.warning("%d cells have no counts and are left out.", empty.sum())
        return aggregate(design.drop_cells(empty))


def _find_normalization_strata(design: Design, combinations: LabelCombinations) -> np.ndarray | None:
    """Return a code for each exclusive combination. The median feature is assumed constant within a code.

    That holds between conditions, but cell types may differ in too many features. The condition is the compared
    factor with `within`, and otherwise the factor with the fewest labels.
    """
    if within := design.get_factors("within"):
        return combinations.get_codes(within[0].name)[: combinations.n_exclusive]
    if design.samples is None:
        return None
    codes = combinations.codes[: combinations.n_exclusive].T
    condition = np.argmin([len(labels) for labels in combinations.labels.values()])
    return combine_codes([np.zeros(combinations.n_exclusive, int), *np.delete(codes + 1, condition, axis=0)])
