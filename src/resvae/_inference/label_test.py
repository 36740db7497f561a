"""The test of whether two groups of labels differ, are the same, or cannot be told apart, under a run's design."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pandas as pd

from resvae._data.replicates import is_aggregated
from resvae._stats.p_values import compute_log10_pvalues
from resvae._stats.separation import (
    GroupDifference,
    Moments,
    compute_compared_cells,
    compute_separation,
    count_markers,
    estimate_heterogeneity,
    has_exclusive_marker,
    standardize_strata,
)
from resvae._stats.tree import CellGroup, Verdict, compute_distances

from .contrasts import SHARED, ContrastSpec, build_contrast_matrix
from .differential_test import DifferentialTester
from .fit import Fit
from .label_moments import compute_label_profiles, count_label_cells, get_strata, iterate_block_moments

# These five were tuned on real labels, random splits and Leiden clusterings of noise: benchmarks/hierarchy.py.
MIN_CELLS_TO_MERGE = 5
_EQUIVALENCE_MARGIN = 0.25  # on the mean squared log fold change: the typical feature differs less than 1.65-fold
_CORRELATED_NOISE = 0.1  # the fraction of the sampling variance that is added to the bound for correlated features
_MAX_RELATED_DISTANCE = 0.5  # one minus the correlation of two profiles
_MAX_MARKERS = 4
_SAMPLE_FDR = 0.01  # the chance that a difference between samples alone is confirmed
_MIN_BLOCK_CELLS = 1.5  # a block with one cell has no variance; effective numbers are fractional
# Groups are compared within samples if that leaves this many compared cells, or this fraction of them.
_MIN_PAIRED_CELLS, _MIN_PAIRED_FRACTION = 20, 0.8


@dataclass(frozen=True)
class ModalityFit:
    """The fit of one modality, with the `within` factor of its run."""

    fit: Fit
    within: str | None

    @property
    def has_pseudobulk_rows(self) -> bool:
        """Whether the rows are whole samples, which no clustering has chosen, so that the sample test decides alone."""
        return self.fit.groups.sample is not None and is_aggregated(self.fit.groups.n_cells)

    @cached_property
    def tester(self) -> DifferentialTester:
        """The stage that tests contrasts between samples."""
        return DifferentialTester(self.fit, n_threads=1)


class _Block(NamedTuple):
    modality: int
    level: int
    """Of `within`."""
    stratum: int
    sample: int


@dataclass(frozen=True)
class _Evidence:
    verdict: Verdict
    separation: float
    could_be_noise: bool
    """Whether the groups could be two clusters of one type, by the lenient criteria."""


class LabelTester:
    """Tests pairs of groups of one factor's labels, in the fits of one or several modalities of the same cells.

    Groups are compared within the strata of the other factors, and within samples where they share enough of them.
    Each modality gives one comparison, and with `within` each level gives another. The verdict is:

    - supported, if a comparison's separation exceeds 1 and, where the run has samples, the sample test confirms it;
    - merged, if a comparison passes the equivalence test and none shows a difference;
    - too few samples, if a separation exceeds 1 and the sample test does not confirm it;
    - too few cells, otherwise.
    """

    def __init__(self, modalities: Sequence[ModalityFit], factor: str) -> None:
        self.modalities, self.factor = modalities, factor
        by_modality = [modality.fit.combinations.labels[factor] for modality in modalities]
        self.labels = list(dict.fromkeys(label for labels in by_modality for label in labels))
        self._evidence: dict[frozenset[tuple[int, ...]], _Evidence] = {}

    @cached_property
    def groups(self) -> list[CellGroup]:
        """The cells of each label. In a modality that lacks a label, it has no blocks and an average profile."""
        n_cells, profiles = np.zeros(len(self.labels)), []
        moments: list[dict[_Block, Moments]] = [{} for _ in self.labels]
        for index, modality in enumerate(self.modalities):
            fit, combinations = modality.fit, modality.fit.combinations
            rows = pd.Index(self.labels).get_indexer(combinations.labels[self.factor])
            n_cells[rows] = np.maximum(n_cells[rows], count_label_cells(fit, self.factor))
            own_profiles = compute_label_profiles(fit, self.factor)
            profiles.append(np.zeros((len(self.labels), own_profiles.shape[1])))
            profiles[-1][rows] = own_profiles
            labels, strata = rows[combinations.get_codes(self.factor)], get_strata(fit, self.factor)
            levels = (
                np.full(len(strata), SHARED) if modality.within is None else combinations.get_codes(modality.within)
            )
            for combination, sample, block_moments in iterate_block_moments(fit, self.factor):
                block = _Block(index, int(levels[combination]), int(strata[combination]), sample)
                moments[labels[combination]][block] = block_moments
        parts = zip(n_cells.tolist(), np.hstack(profiles), moments, strict=True)
        return [CellGroup((label,), *part) for label, part in enumerate(parts)]

    def test_split(self, a: CellGroup, b: CellGroup) -> tuple[Verdict, float]:
        """Return the verdict on two groups, and their largest separation."""
        evidence = self._get_evidence(a, b)
        return evidence.verdict, evidence.separation

    def test_split_leniently(self, a: CellGroup, b: CellGroup) -> tuple[Verdict, float]:
        """Merge also the groups that could be clusters of one type, however small they are."""
        evidence = self._get_evidence(a, b)
        return Verdict.MERGED if evidence.could_be_noise else evidence.verdict, evidence.separation

    def _get_evidence(self, a: CellGroup, b: CellGroup) -> _Evidence:
        if (key := frozenset((a.labels, b.labels))) not in self._evidence:
            self._evidence[key] = self._compute_evidence(a, b)
        return self._evidence[key]

    def _compute_evidence(self, a: CellGroup, b: CellGroup) -> _Evidence:
        separations, differences = [], []
        for modality, level, difference in self._iterate_comparisons(a, b):
            separations.append(compute_separation(difference))
            is_candidate = separations[-1] > 1 or modality.has_pseudobulk_rows
            if is_candidate and self._is_confirmed_by_samples(modality, level, a, b):
                return _Evidence(Verdict.SUPPORTED, max(separations), could_be_noise=False)
            differences.append(difference)
        separation = max(separations, default=np.nan)
        if separation > 1:
            return _Evidence(Verdict.TOO_FEW_SAMPLES, separation, could_be_noise=False)
        if not differences:
            return _Evidence(Verdict.TOO_FEW_CELLS, separation, could_be_noise=False)

        estimate, error, noise = np.array(list(map(estimate_heterogeneity, differences))).T
        upper_bound = estimate + 2 * error
        is_large = (estimate - 2 * error - _CORRELATED_NOISE * noise > _EQUIVALENCE_MARGIN).any()
        # Groups that differ from the other labels in the same direction have further evidence of being the same.
        is_related = compute_distances(np.array([a.profile, b.profile]))[0, 1] <= _MAX_RELATED_DISTANCE
        is_equivalent = (upper_bound + (not is_related) * _CORRELATED_NOISE * noise < _EQUIVALENCE_MARGIN).any()
        has_cells = min(a.n_cells, b.n_cells) >= MIN_CELLS_TO_MERGE
        has_markers = any(has_exclusive_marker(own) or count_markers(own) > _MAX_MARKERS for own in differences)
        if is_equivalent and has_cells and not is_large and not has_markers:
            return _Evidence(Verdict.MERGED, separation, could_be_noise=True)
        could_be_noise = (
            upper_bound.min() < _EQUIVALENCE_MARGIN
            and not is_large
            and all(count_markers(difference, empirical_null=True) <= _MAX_MARKERS for difference in differences)
        )
        return _Evidence(Verdict.TOO_FEW_CELLS, separation, bool(could_be_noise))

    def _iterate_comparisons(self, a: CellGroup, b: CellGroup) -> Iterator[tuple[ModalityFit, int, GroupDifference]]:
        """Yield the difference in each modality, and then in each level of its `within`."""
        for index, modality in enumerate(self.modalities):
            levels = [] if modality.within is None else range(len(modality.fit.combinations.labels[modality.within]))
            for level in [SHARED, *levels]:
                first, second = (
                    {
                        block: moments
                        for block, moments in group.moments.items()
                        if block.modality == index and level in (SHARED, block.level)
                    }
                    for group in (a, b)
                )
                if pairs := _match_blocks(first, second):
                    pair = pairs[0] if len(pairs) == 1 else standardize_strata(pairs)
                    yield modality, level, GroupDifference.from_moments(*pair)

    def _is_confirmed_by_samples(self, modality: ModalityFit, level: int, a: CellGroup, b: CellGroup) -> bool:
        """Return whether any feature is significant in the sample test, which is Simes' (1986) global test."""
        fit = modality.fit
        if fit.groups.sample is None:
            return True
        known = set(fit.combinations.labels[self.factor])
        groups = {
            name: [self.labels[label] for label in group.labels if self.labels[label] in known]
            for name, group in (("a", a), ("b", b))
        }
        try:
            contrast = build_contrast_matrix(
                ContrastSpec(self.factor, groups, "b", level), fit.combinations, fit.n_cells, fit.model, modality.within
            )
        except ValueError:  # the groups are confounded with a batch
            return False
        results = modality.tester.test_contrast(contrast)
        log10_adjusted = compute_log10_pvalues(results.compute_z_scores(0), results.get_tested_mask(0))[1]
        return bool(log10_adjusted.min() <= np.log10(_SAMPLE_FDR))


def _match_blocks(a: dict[_Block, Moments], b: dict[_Block, Moments]) -> list[tuple[Moments, Moments]]:
    """Return the groups' moments in each sample and stratum that they share, or else in each stratum."""

    def match(first: dict[_Block, Moments], second: dict[_Block, Moments]) -> list[tuple[Moments, Moments]]:
        pairs = [(moments, second[block]) for block, moments in first.items() if block in second]
        return [pair for pair in pairs if min(moments.n_cells for moments in pair) >= _MIN_BLOCK_CELLS]

    def pool_samples(blocks: dict[_Block, Moments]) -> dict[_Block, Moments]:
        by_stratum = defaultdict(list)
        for block, moments in blocks.items():
            by_stratum[block._replace(sample=0)].append(moments)
        return {block: reduce(add, parts) for block, parts in by_stratum.items()}

    def count_cells(pairs: list[tuple[Moments, Moments]]) -> float:
        return sum(compute_compared_cells(*pair) for pair in pairs)

    paired = match(a, b)
    if count_cells(paired) >= _MIN_PAIRED_CELLS:
        return paired
    unpaired = match(pool_samples(a), pool_samples(b))
    return paired if count_cells(paired) >= _MIN_PAIRED_FRACTION * count_cells(unpaired) else unpaired
