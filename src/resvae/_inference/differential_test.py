"""A contrast evaluated on the counts: means, detection rates, rivals, and the test between cells or samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from resvae._stats.linear_model import choose_storage, compute_shrinkage_weight, to_dense
from resvae._stats.p_values import convert_t_to_z
from resvae._threads import map_in_threads

from .cell_test import PSEUDO_PROPORTION, CellTest, CellVariances, compute_log2fc
from .contrasts import ContrastMatrix
from .fit import Fit
from .sample_means import SampleTester
from .sample_test import SampleTest, compute_logarithmic_mean

_BLOCK_SIZE, _MIN_BLOCK_FEATURES = 100_000, 64  # values in a temporary array, so that it stays in the cache
_MIN_FRACTION_OF_PLAIN_MEAN = 0.1  # a linear fit through soft labels or batches may extrapolate below zero


@dataclass(frozen=True)
class TestResults:
    """Arrays are reported groups by detected features."""

    mean_in: np.ndarray
    mean_out: np.ndarray
    difference: np.ndarray
    """The test's estimate of `mean_in - mean_out`."""
    standard_error: np.ndarray
    degrees_of_freedom: np.ndarray
    """It may have a single column. It is 0 without replicates."""
    log2fc_se: np.ndarray
    pct_in: np.ndarray
    pct_out: np.ndarray
    rival: np.ndarray
    """The index of the other group in which the feature is highest."""
    log2fc_rival: np.ndarray
    sample_tests: list[SampleTest] | None

    def compute_z_scores(self, row: int) -> np.ndarray:
        """Return the normal deviates that have the p-values of one group."""
        return convert_t_to_z(self.difference[row] / self.standard_error[row], self.degrees_of_freedom[row])

    def get_tested_mask(self, row: int) -> np.ndarray:
        """Mask the features that count as tests."""
        return np.ones(self.mean_in.shape[1], bool) if self.sample_tests is None else self.sample_tests[row].tested


class DifferentialTester:
    """Test any contrast of one fit. `means` and `detection` are label combinations by features."""

    def __init__(self, fit: Fit, n_threads: int) -> None:
        self.fit, self.n_threads = fit, n_threads
        combination_count, patterns = len(fit.combinations), fit.groups
        influence = fit.model.compute_influence(sparse.eye_array(combination_count, format="csr"))
        pattern_means = fit.sums.weighted_sum / fit.sums.weight.astype(np.float32)[:, None]
        self.means = self.estimates = influence.astype(np.float32) @ pattern_means
        averaging = sparse.diags_array(1 / fit.n_cells) @ patterns.memberships[:, :combination_count].T
        averaging = choose_storage(averaging).astype(np.float32)
        self.detection = averaging @ fit.sums.n_detected.astype(np.float32)
        if fit.model.slopes.any():
            self.means = np.maximum(self.estimates, _MIN_FRACTION_OF_PLAIN_MEAN * (averaging @ pattern_means))

    def test_contrast(self, contrast: ContrastMatrix) -> TestResults:
        """Return the statistics of the contrast's reported groups."""
        fit, reported = self.fit, contrast.reported_groups
        group, reference = contrast.compute_weights()
        cell_test = None
        if fit.groups.sample is None:
            cell_test = CellTest(self._cell_variances, *map(fit.model.compute_influence, (group, reference)))
        pooled = contrast.pool_groups(compute_shrinkage_weight)
        is_absent = np.diff(pooled.indptr) == 0
        to_group, to_reference, to_pooled = (choose_storage(w).astype(np.float32) for w in (group, reference, pooled))
        shape = len(reported), self.means.shape[1]
        mean_in, mean_out, difference, error, log2fc_se, log2fc_rival = (np.empty(shape, np.float32) for _ in range(6))
        rival = np.empty(shape, np.int16)

        def fill_block(features: slice) -> None:
            block, means = np.s_[:, features], np.ascontiguousarray(self.means[:, features])
            mean_in[block], mean_out[block] = estimates = to_group @ means, to_reference @ means
            rival[block], log2fc_rival[block] = find_rivals(to_pooled @ means, reported, is_absent)
            if cell_test is not None:
                if self.estimates is not self.means:
                    estimates = to_group @ self.estimates[block], to_reference @ self.estimates[block]
                difference[block] = estimates[0] - estimates[1]
                error[block], log2fc_se[block] = cell_test.compute_errors(features, *estimates)

        self._map_blocks(fill_block, len(contrast.names))
        sample_tests = None
        if cell_test is not None:
            degrees_of_freedom = cell_test.degrees_of_freedom[:, None]
        else:
            pairs = zip(to_dense(group), to_dense(reference), strict=True)
            sample_tests = list(map_in_threads(self.sample_means.test, pairs, self.n_threads))
            difference[:], error[:] = [test.estimate for test in sample_tests], [test.error for test in sample_tests]
            degrees_of_freedom = np.array([test.degrees_of_freedom for test in sample_tests])
            slope = compute_logarithmic_mean(*(np.maximum(mean, 0) + PSEUDO_PROPORTION for mean in (mean_in, mean_out)))
            log2fc_se[:] = np.where(degrees_of_freedom > 0, error / slope / np.log(2), np.nan)
        if cell_test is None or self.estimates is not self.means:
            # The test weights samples and extrapolates in its own way, so a small difference may have the other sign.
            difference *= difference * np.sign(mean_in - mean_out) > 0
        return TestResults(
            mean_in,
            mean_out,
            difference,
            error,
            degrees_of_freedom,
            log2fc_se,
            *self.compute_detection_rates(contrast),
            rival,
            log2fc_rival,
            sample_tests,
        )

    def compute_detection_rates(self, contrast: ContrastMatrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the fraction of cells with each feature, in each reported group and in its control or all others."""
        is_member: Any = sum(stratum.sides for stratum in contrast.strata) > 0
        cells = sparse.csr_array(is_member.multiply(self.fit.n_cells))
        reported, control = contrast.reported_groups, contrast.strata[0].control
        counts, detected = cells.sum(axis=1)[:, None], choose_storage(cells).astype(np.float32) @ self.detection
        inside = detected[reported]
        if control is None:
            outside = (detected.sum(axis=0, dtype=float) - inside) / (counts.sum() - counts[reported])
            outside = np.clip(outside, 0, 1, dtype=np.float32)
        else:
            outside = np.broadcast_to(detected[control] / np.float32(counts[control, 0]), inside.shape)
        inside /= counts[reported].astype(np.float32)
        return np.minimum(inside, 1, out=inside), outside

    def _map_blocks(self, function: Callable[[slice], None], row_count: int) -> None:
        step = max(_BLOCK_SIZE // row_count, _MIN_BLOCK_FEATURES)
        blocks = [slice(start, start + step) for start in range(0, self.means.shape[1], step)]
        list(map_in_threads(function, blocks, min(self.n_threads, len(blocks))))

    @cached_property
    def _cell_variances(self) -> CellVariances:
        variances = CellVariances(self.fit.sums, self.fit.groups.n_cells, self.fit.model)
        self._map_blocks(variances.estimate_block, len(self.fit.groups))
        return variances

    @cached_property
    def sample_means(self) -> SampleTester:
        """The per-sample means, which all contrasts share."""
        return SampleTester(self.fit)


def find_rivals(means: np.ndarray, groups: np.ndarray, is_absent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for `groups` by features, the other row of `means` that is highest, and the log2 fold change over it."""
    features, remaining = np.arange(means.shape[1]), means.copy()
    remaining[is_absent] = -np.inf
    first = remaining.argmax(axis=0)
    remaining[first, features] = -np.inf
    second, is_first = remaining.argmax(axis=0), groups[:, None] == first
    rival_means = np.where(is_first, means[second, features], means[first, features])
    return np.where(is_first, second.astype(np.int16), first.astype(np.int16)), compute_log2fc(
        means[groups], rival_means
    )
