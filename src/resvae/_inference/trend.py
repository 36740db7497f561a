"""The effect size of a trend."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from resvae._stats.linear_model import to_dense

from .contrasts import ContrastMatrix
from .differential_test import TestResults
from .sample_means import SampleTester
from .sample_test import compute_logarithmic_mean

_MAX_LOG2_RANGE = 40  # keeps the means at both ends within single precision


def refit_trend_on_log_scale(results: TestResults, contrast: ContrastMatrix, sample_means: SampleTester) -> TestResults:
    """Return `results` with the means at the trend's ends taken from a log-linear fit. The p-values do not change.

    A straight line through the proportions has no constant fold change per unit, and may end below zero.
    """
    weights = zip(*map(to_dense, contrast.compute_weights()), strict=True)
    tests = results.sample_tests or list(map(sample_means.test, weights))
    log2fc, statistic = np.array([test.log2fc for test in tests]), results.difference / results.standard_error
    # Between cells, the test is of the straight line, and the standard error is the one that its statistic implies.
    implied_se = np.divide(np.abs(log2fc), np.abs(statistic), out=results.log2fc_se.copy(), where=statistic != 0)
    log2fc_se = implied_se if results.sample_tests is None else np.array([t.log2fc_se for t in tests], np.float32)
    ratio = np.exp2(log2fc.clip(-_MAX_LOG2_RANGE, _MAX_LOG2_RANGE)).astype(np.float32)
    mean_out = np.maximum(results.mean_in + results.mean_out, 1e-12) / (1 + ratio)
    mean_in = mean_out * ratio
    error = np.nan_to_num(log2fc_se, nan=1) * np.log(2) * compute_logarithmic_mean(mean_in, mean_out) + 1e-30
    difference = statistic * error * (statistic * log2fc > 0)
    return replace(
        results,
        mean_in=mean_in,
        mean_out=mean_out,
        difference=difference.astype(np.float32),
        standard_error=error.astype(np.float32),
        log2fc_se=log2fc_se,
        log2fc_rival=log2fc.astype(np.float32),
    )
