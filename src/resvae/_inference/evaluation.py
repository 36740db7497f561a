"""From a fit and some contrasts to ranks, statistics and sets."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from resvae._config import Config
from resvae._data.label_combinations import LabelCombinations
from resvae._stats.linear_model import compute_shrinkage_weight
from resvae._stats.p_values import compute_log10_pvalues, compute_signed_z
from resvae._threads import limit_blas_threads, map_in_threads

from .ambient import estimate_ambient_profiles
from .cell_test import compute_log2fc
from .contrasts import SHARED, ContrastMatrix, ContrastSpec, build_contrast_matrix
from .differential_test import DifferentialTester, TestResults
from .effect_sizes import EffectSizeEstimator, EffectSizes
from .fit import Fit
from .rank_aggregation import Aggregator, Consensus
from .sample_test import SampleTest
from .selection import REJECTION_REASONS, Candidates, Selection, SelectionCriteria, SelectionRule
from .settings import RunSettings
from .specificity import compute_specificity_scores
from .trend import refit_trend_on_log_scale

NO_REPLICATES = "none: cells were tested"
TOO_FEW_REPLICATES = "too few to test"
_WITHOUT_FEATURE_AXIS = ("member_cutoffs", "cutoffs")


@dataclass(frozen=True)
class FeatureStatistics:
    """Groups by features. P-values are two-sided, and adjusted within each group and direction."""

    log2fc: np.ndarray
    pct_in: np.ndarray
    pct_out: np.ndarray
    log10_pval: np.ndarray
    log10_pval_adj: np.ndarray
    rival: np.ndarray | None = None
    """An index into `ContrastResults.rivals`. Results of format 1 lack it."""
    log2fc_rival: np.ndarray | None = None
    sample_agreement: np.ndarray | None = None
    """Only with samples."""
    log10_pval_specific: np.ndarray | None = None
    """Only with `within`. It is adjusted, and zero unless the response is strongest in the row's level."""
    log2fc_se: np.ndarray | None = None
    log2fc_decoded: np.ndarray | None = None
    """The members' median, which selection thresholds. Only if all members decode log fold changes."""


@dataclass(frozen=True)
class ContrastResults:
    """A row for each reported group of each contrast. Arrays hold all features, detected or not."""

    rows: pd.DataFrame
    """`factor`, `group`, `n_cells`, `level`, `replicates`, `n_samples` and `n_samples_reference`, sorted by level."""
    rivals: np.ndarray
    consensus: Consensus
    evidence: FeatureStatistics
    selection: Selection

    def select_level(self, level: int) -> ContrastResults:
        """Return the rows of one level of `within`, or the shared ones, without copying them."""
        rows = slice(*self.rows["level"].searchsorted([level, level + 1]))
        parts = {name: _take_rows(getattr(self, name), rows) for name in ("consensus", "evidence", "selection")}
        return replace(self, rows=self.rows.iloc[rows].reset_index(drop=True), **parts)


def build_contrast_matrices(fit: Fit, specs: list[ContrastSpec], within: str | None) -> list[ContrastMatrix]:
    """Return the matrices of `specs`, except those of a level that lacks the labels."""
    contrasts = (
        build_contrast_matrix(spec, fit.combinations, fit.n_cells, fit.model, within, fit.half_reliable_cells)
        for spec in specs
    )
    return [contrast for contrast in contrasts if len(contrast.reported_groups)]


def build_effect_size_estimators(
    fit: Fit, contrasts: list[ContrastMatrix], within: str | None, n_threads: int, *, controlled: Iterable[str] = ()
) -> list[EffectSizeEstimator]:
    """Return an estimator for each contrast. `controlled` names the factors with a control, and changes no weight."""
    ambient = None if within is None else estimate_ambient_profiles(fit, within)
    return [
        EffectSizeEstimator(
            fit.decoders,
            fit.configs,
            fit.median_detected_count,
            contrast,
            is_response=within is not None or contrast.spec.factor in controlled,
            ambient=ambient,
            n_threads=n_threads,
        )
        for contrast in contrasts
    ]


def build_selection_rule(
    criteria: SelectionCriteria,
    settings: RunSettings,
    configs: list[Config],
    combinations: LabelCombinations,
    feature_count: int,
    factor: str,
    level: int,
) -> SelectionRule:
    """Return the rule for the labels of `factor` in a level of `within`, or in `SHARED`."""
    within, is_compared = settings.within, combinations.get_codes(factor) >= 0
    fixed = (factor,) if level == SHARED else (factor, within)
    crossed = [name for name in combinations.labels if (combinations.get_codes(name)[is_compared] > 0).any()]
    return replace(
        _build_basic_rule(criteria, configs, feature_count),
        has_control=factor in settings.controlled,
        stratifying_factors=tuple(name for name in crossed if name not in fixed),
        within=within,
        is_shared=within is not None and level == SHARED,
    )


def _build_basic_rule(criteria: SelectionCriteria, configs: list[Config], feature_count: int) -> SelectionRule:
    has_log_folds = all(config.weights_are_log_folds for config in configs)
    return SelectionRule(criteria, feature_count, has_log_folds, float(np.mean([config.holdout for config in configs])))


def evaluate_contrasts(
    fit: Fit,
    detected: np.ndarray,
    specs: list[ContrastSpec],
    rule: SelectionCriteria,
    settings: RunSettings,
    n_threads: int,
) -> ContrastResults:
    """Test, rank and select the features of each contrast. Undetected features get weight 0 and the last ranks."""
    within, feature_count = settings.within, int(detected.sum())
    with limit_blas_threads():
        contrasts = build_contrast_matrices(fit, specs, within)
        tester = DifferentialTester(fit, n_threads)
        tests = [
            refit_trend_on_log_scale(test, contrast, tester.sample_means)
            if contrast.spec.factor == settings.trend_key
            else test
            for contrast, test in zip(contrasts, map(tester.test_contrast, contrasts), strict=True)
        ]
        del tester
        estimators = build_effect_size_estimators(fit, contrasts, within, n_threads, controlled=settings.controlled)
    rules = [
        build_selection_rule(rule, settings, fit.configs, fit.combinations, feature_count, spec.factor, spec.level)
        for spec in (contrast.spec for contrast in contrasts)
    ]
    rows = pd.concat(
        [_describe_rows(*pair, settings.sample_key) for pair in zip(contrasts, tests, strict=True)],
        ignore_index=True,
    )
    # For each row: the index of its contrast, and its index among that contrast's reported groups.
    locations = [(i, j) for i, contrast in enumerate(contrasts) for j in range(len(contrast.reported_groups))]
    rivals = pd.Index([name for contrast in contrasts for name in contrast.names]).unique()
    rival_codes = [rivals.get_indexer(contrast.names).astype(np.int16) for contrast in contrasts]
    aggregator = Aggregator(len(fit.configs), feature_count, settings.aggregation)
    output = _RowBuffer(len(rows), detected)

    def evaluate_row(row: Any, is_selected_in_level: Any = True) -> tuple[Consensus, FeatureStatistics, Selection]:
        index, group = locations[row]
        test, sample_tests = tests[index], tests[index].sample_tests
        z, is_tested = test.compute_z_scores(group), test.get_tested_mask(group)
        effects = estimators[index].estimate_effects(contrasts[index].reported_groups[group])
        # A trend is contrasted over its whole range, and reported per unit.
        is_trend = contrasts[index].spec.factor == settings.trend_key
        scale = np.float32(1 / (settings.trend_range or 1) if is_trend else 1)
        statistics = FeatureStatistics(
            compute_log2fc(test.mean_in[group], test.mean_out[group]) * scale,
            test.pct_in[group],
            test.pct_out[group],
            *compute_log10_pvalues(z, is_tested),
            rival=rival_codes[index].take(test.rival[group]),
            log2fc_rival=test.log2fc_rival[group] * scale,
            sample_agreement=None if sample_tests is None else sample_tests[group].agreement.astype(np.float32),
            log10_pval_specific=None if within is None else np.zeros(feature_count, np.float32),
            log2fc_se=test.log2fc_se[group] * scale,
            log2fc_decoded=effects.median_log_fold * (scale / math.log(2)) if rules[index].has_log_folds else None,
        )
        consensus, has_replicates = (
            aggregator.aggregate_weights(effects.weights),
            bool(test.degrees_of_freedom[group].any()),
        )
        candidates = _build_candidates(
            effects, consensus, statistics, z, is_tested, has_replicates, is_selected_in_level
        )
        return consensus, statistics, rules[index].select_features(candidates)

    # The levels are evaluated first, because a shared response and the specificity depend on their sets.
    level_rows, shared_rows = (np.flatnonzero((rows["level"] == SHARED) == is_shared) for is_shared in (False, True))
    output.write_rows(level_rows, map_in_threads(evaluate_row, level_rows, n_threads))
    selected_in_level = {}
    for name, indices in rows.iloc[level_rows].groupby(["factor", "group"]).groups.items():
        _, statistics, selection = output.parts
        selected_in_level[name] = selection.selected[:, indices].any(axis=1)[:, output.columns]
        rejection = selection.rejection[indices][:, output.columns]
        by_level = [(contrasts[locations[row][0]], tests[locations[row][0]], locations[row][1]) for row in indices]
        for row, values in zip(indices, _test_specificity(by_level, rejection, fit), strict=True):
            statistics.log10_pval_specific[row, output.columns] = values
    names = list(zip(rows["factor"], rows["group"], strict=True))
    shared = map_in_threads(
        lambda row: evaluate_row(row, selected_in_level.get(names[row], not len(level_rows))), shared_rows, n_threads
    )
    output.write_rows(shared_rows, shared)
    return ContrastResults(rows, rivals.to_numpy(dtype=object), *output.parts)


def reselect_from_weights(
    tables: ContrastResults,
    member_weights: np.ndarray,
    detected: np.ndarray,
    configs: list[Config],
    criteria: SelectionCriteria,
) -> ContrastResults:
    """Select again in a result without a fit. `member_weights` is members by rows by features."""
    output, rows = _RowBuffer(len(tables.rows), detected), range(len(tables.rows))
    is_tested = np.ones(np.count_nonzero(detected), bool)
    rule = _build_basic_rule(criteria, configs, len(is_tested))

    def select_row(row: int) -> tuple[Selection]:
        parts: Any = tables.consensus, tables.evidence
        consensus, statistics = (
            replace(part, **{name: values[..., row, :][..., detected] for name, values in _get_arrays(part).items()})
            for part in parts
        )
        weights = member_weights[:, row][:, detected]
        effects = EffectSizes(weights, weights, consensus.weight)
        z = compute_signed_z(statistics.log10_pval, statistics.log2fc)
        return (rule.select_features(_build_candidates(effects, consensus, statistics, z, is_tested, True, True)),)

    output.write_rows(rows, map(select_row, rows))
    return replace(tables, selection=output.parts[0]) if rows else tables


def _build_candidates(effects: EffectSizes, consensus: Any, statistics: Any, *evidence: Any) -> Candidates:
    observed = statistics.log2fc, statistics.pct_in, statistics.pct_out, statistics.log10_pval_adj
    return Candidates(effects, consensus, *observed, *evidence)


def _test_specificity(
    levels: list[tuple[ContrastMatrix, TestResults, int]], rejection: np.ndarray, fit: Fit
) -> list[np.ndarray]:
    """Return, for one group in each level, the adjusted log10 p-values of a response that is strongest there."""
    cell_counts = [
        sum(stratum.compared_cells[contrast.reported_groups[group]] for stratum in contrast.strata)
        for contrast, _, group in levels
    ]
    tests, weights = [(test, group) for _, test, group in levels], compute_shrinkage_weight(np.array(cell_counts))
    is_ambient = rejection == REJECTION_REASONS.index("ambient RNA")
    scores = compute_specificity_scores(tests, rejection == 0, is_ambient, weights, fit.baseline_pseudocount)
    return [
        compute_log10_pvalues(z, test.get_tested_mask(group))[1] for z, (test, group) in zip(scores, tests, strict=True)
    ]


def _describe_rows(contrast: ContrastMatrix, results: TestResults, sample_key: str | None) -> pd.DataFrame:
    groups, tests = contrast.reported_groups, results.sample_tests
    return pd.DataFrame(
        {
            "factor": contrast.spec.factor,
            "group": np.array(contrast.names, dtype=object)[groups],
            "n_cells": contrast.n_cells[groups],
            "level": contrast.spec.level,
            "replicates": NO_REPLICATES if tests is None else [_describe_replicates(t, sample_key) for t in tests],
            "n_samples": 0 if tests is None else [test.n_group_samples for test in tests],
            "n_samples_reference": 0 if tests is None else [test.n_reference_samples for test in tests],
        }
    )


def _describe_replicates(test: SampleTest, sample_key: str | None) -> str:
    if not test.degrees_of_freedom.any():
        return f"{sample_key}: {TOO_FEW_REPLICATES}"
    return f"{sample_key}: {test.n_samples}, {'paired' if test.paired else 'unpaired'}"


class _RowBuffer:
    """Collects dataclasses of one row's arrays over the detected features, as arrays over all rows and features."""

    def __init__(self, row_count: int, detected: np.ndarray) -> None:
        self.row_count, self.detected = row_count, detected
        self.columns: Any = slice(None) if detected.all() else np.flatnonzero(detected)
        self.parts: list[Any] = []

    def write_rows(self, rows: Iterable[int], by_row: Iterable[tuple[Any, ...]]) -> None:
        for row, parts in zip(rows, by_row, strict=True):
            self.parts = self.parts or [
                replace(part, **{name: self._allocate(name, values) for name, values in _get_arrays(part).items()})
                for part in parts
            ]
            for output, part in zip(self.parts, parts, strict=True):
                for name, values in _get_arrays(part).items():
                    index = np.s_[..., row] if name in _WITHOUT_FEATURE_AXIS else np.s_[..., row, self.columns]
                    getattr(output, name)[index] = values

    def _allocate(self, name: str, values: np.ndarray) -> np.ndarray:
        if name in _WITHOUT_FEATURE_AXIS:
            return np.zeros((*values.shape, self.row_count), values.dtype)
        array = np.zeros((*values.shape[:-1], self.row_count, len(self.detected)), values.dtype)
        undetected = np.flatnonzero(~self.detected)
        fill_values = {
            "rank": np.arange(values.shape[-1], len(self.detected)) + 1,
            "rival": -1,
            "log2fc_se": np.nan,
            "rejection": REJECTION_REASONS.index("not detected"),
        }
        if name in fill_values:
            array[..., undetected] = fill_values[name]
        return array


def _take_rows(part: Any, rows: slice) -> Any:
    arrays = _get_arrays(part).items()
    return replace(part, **{n: v[..., rows] if n in _WITHOUT_FEATURE_AXIS else v[..., rows, :] for n, v in arrays})


def _get_arrays(part: Any) -> dict[str, np.ndarray]:
    return {field.name: values for field in fields(part) if (values := getattr(part, field.name)) is not None}
