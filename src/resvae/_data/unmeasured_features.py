"""Features that some cells lack because they were not measured, as after an outer join of peak sets or gene panels."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from resvae._messages import format_names, warn

from .factors import Factor
from .modalities import Data, get_modalities, get_obs_column

_SOURCE_COLUMN = re.compile(
    r"(?:batch|(?:bio)?sample|donor|patient|library|data.?set|study|source|panel|assay|orig.?ident)(?:.?(?:id|name))?",
    re.I,
)
_MIN_EXPECTED_DETECTIONS = 10  # none of them occurs by chance with a probability of 5e-5
_MIN_EXPECTED_TO_EXCLUDE = 3  # a zero where fewer are expected cannot become a significant difference
_DEPLETION_FOLD = 4
# Among the cell types, donors and conditions of 24 public matrices, absent features reach 0.8 times the depleted ones.
_ABSENT_PER_DEPLETED = 2
_MIN_ABSENT_COUNT = 30  # more than the expressed genes of a Y chromosome
_MIN_ABSENT_FRACTION, _MIN_ABSENT_COUNT_IN_PANEL = 0.05, 3  # for a sample or batch of a small panel
_COMMON_FEATURE_COUNT, _MIN_RELATIVE_ABSENCE = 200, 1 / 3  # resampled cells lack many features, but few common ones
_MAX_SOURCE_LEVELS = 500  # each level of an undeclared column needs a counter for each feature


@dataclass(frozen=True)
class Partition:
    """An `obs` column whose levels may come from matrices with different features."""

    name: str
    levels: pd.Categorical
    is_label: bool
    """Whether the levels are biological labels, which may well lack features."""


def find_partitions(data: Data, modality: str | None, factors: Iterable[Factor | None]) -> tuple[Partition, ...]:
    """Return the hard factors of a design, and the other `obs` columns that are named like batches or samples."""
    partitions = {
        factor.name: Partition(factor.name, factor.get_strongest_labels(), factor.role in ("compared", "within"))
        for factor in factors
        if factor is not None and factor.role != "covariate" and factor.exclusive
    }
    columns = [*data.obs.columns, *([] if modality is None else get_modalities(data)[modality].obs.columns)]
    for name in dict.fromkeys(filter(_SOURCE_COLUMN.fullmatch, map(str, columns))):
        if name not in partitions:
            with suppress(ValueError):  # repeated cell names prevent the alignment
                levels = pd.Categorical(get_obs_column(data, modality, name))
                if 1 < len(levels.categories) <= _MAX_SOURCE_LEVELS:
                    partitions[name] = Partition(name, levels, is_label=False)
    return tuple(partitions.values())


def find_unmeasured_features(partition: Partition, detections: np.ndarray, cell_counts: np.ndarray) -> np.ndarray:
    r"""Return a mask of the features that were not measured in some level, and warn about them.

    `detections` is levels by features: the number of a level's `cell_counts` cells that have the feature.

    Of a feature's :math:`T` detections, a level with the fraction :math:`s` of the cells has none with probability
    :math:`(1 - s)^T`. Where that is negligible, the feature is *absent* from a level that has no detection, and
    *depleted* in one that has at most a quarter of the expected number. Biological fold changes are continuous, so
    depleted features outnumber absent ones. A level with twice as many absent as depleted features, the commonest
    among them, was measured on other features. All that it lacks beyond chance is taken as unmeasured.

    Raises a `ValueError` if the levels have too little in common to be compared.
    """
    totals, is_unmeasured = detections.sum(axis=0), np.zeros(detections.shape[1], bool)
    fractions = cell_counts / cell_counts.sum()
    levels = _find_incomplete_levels(detections, totals, fractions, is_label=partition.is_label)
    if not levels:
        return is_unmeasured
    lacking_fraction = np.minimum(fractions[levels] @ (detections[levels] == 0), 1 - 1e-9)
    is_unmeasured = -totals * np.log1p(-lacking_fraction) >= _MIN_EXPECTED_TO_EXCLUDE
    cause = (
        f"{is_unmeasured.sum():,} features are exactly zero in all cells of "
        f"{format_names(partition.levels.categories[levels], most=3)} in obs[{partition.name!r}], as after an outer "
        "join of different peak sets or gene panels."
    )
    if (detections[:, is_unmeasured].sum(axis=1) > detections.sum(axis=1) / 2)[cell_counts > 0].all():
        raise ValueError(
            f"{cause} Too few features are shared. Count all samples in one peak set, or join them with "
            "join='inner'. If the zeros were measured, pass exclude_unmeasured=False."
        )
    warn(f"{cause} They take no part in the comparison. If the zeros were measured, pass exclude_unmeasured=False.")
    return is_unmeasured


def _find_incomplete_levels(
    detections: np.ndarray, totals: np.ndarray, fractions: np.ndarray, *, is_label: bool
) -> list[int]:
    present = np.flatnonzero((fractions > 0) & (fractions < 1))
    is_informative = np.ones(len(totals), bool)
    if is_label and len(present) > 2:
        # A feature of one label among several is a marker, unless most of the matrix is like that.
        is_shared = np.count_nonzero(detections, axis=0) > 1
        is_informative = is_shared | (totals[is_shared].sum() < totals.sum() / 2)
    order = np.flatnonzero(is_informative)[np.argsort(-totals[is_informative], kind="stable")]
    negated_totals, levels = -totals[order].astype(float), []

    def select_testable(fraction: float) -> np.ndarray:
        return order[: np.searchsorted(negated_totals, _MIN_EXPECTED_DETECTIONS / np.log1p(-fraction), side="right")]

    for level in present.tolist():
        observed = detections[level]
        if np.count_nonzero(observed[select_testable(fractions[level])] == 0) < _MIN_ABSENT_COUNT_IN_PANEL:
            continue
        # Shallow cells account for less than their fraction of the detections.
        fraction = min(fractions[level], (observed.sum() + 1) / (totals @ (observed > 0) + 1))
        features = select_testable(fraction)
        observed, expected = observed[features], (totals - observed)[features] * fraction / (1 - fraction)
        absent_count = np.count_nonzero(observed == 0)
        depleted_count = np.count_nonzero((observed > 0) & (observed <= expected / _DEPLETION_FOLD))
        min_count = np.clip(
            np.inf if is_label else _MIN_ABSENT_FRACTION * len(features), _MIN_ABSENT_COUNT_IN_PANEL, _MIN_ABSENT_COUNT
        )
        if absent_count >= max(min_count, _ABSENT_PER_DEPLETED * depleted_count):
            # Other levels may lack the same features, so abundance is the highest detection rate in any of them.
            weights = (np.arange(len(fractions)) != level) / (fractions + 1 / len(fractions))
            abundance = (detections[:, features] * weights[:, None]).max(axis=0)
            commonest = observed[np.argsort(-abundance)[:_COMMON_FEATURE_COUNT]]
            if np.mean(commonest == 0) >= _MIN_RELATIVE_ABSENCE * absent_count / len(features):
                levels.append(level)
    return levels
