"""The rules that infer the scale of a sample of cells. `docs/inputs.md` gives them in the same order."""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse import csr_array

from .blocks import replace_values
from .detection import DetectionModel
from .scale import Kind, Scale, UnknownScaleError
from .smallest_values import LogBases, SmallestValues, invert_logs

CANDIDATE_LOGS: tuple[LogBases, ...] = ((), (math.e,), (2.0,), (10.0,), (math.e, math.e))
"""No log, `log1p` in the usual bases, and `log1p` called twice."""
PANEL_SIZE = 50
"""Fewer features than this give too few values in a cell to infer its scale."""

# The thresholds were set on public UMI, read and peak counts, each put through the common preprocessing steps.
_BINARY_PROPORTION = 0.99  # of cells with one distinct value; unbinarised peaks have a 2 in most cells
_CONFIRMING_PROPORTION = 0.3  # of cells; low, so that corrected samples may be the majority
_IMPLAUSIBLE_REPEATS = 50  # a cell without the expected 50 counts above one was binarised
_EQUAL_TOTALS_PROPORTION = 0.4  # of cells, so that two studies may have a target sum each
_EQUAL_TOTALS_WIDTH = 0.02  # relative; dropping rare genes after normalising spreads the totals by about 0.01
_EXACT_TOTALS_WIDTH = 0.001  # required of unlogged values, since sums of logs also vary little
_NEAR_INTEGER = 0.2  # removing ambient RNA takes less than this from most counts
_MODE_RATIO = 2  # values just below an integer, over those just above; near 1 for anything normalised
_MAX_TYPICAL_LOG = 12  # a cell's largest log is below this, or else...
_SKEW_OF_LOGS = 6  # ...below this many times its mean
_MAX_LOG = 30  # log2 of a billion
_RARE_FEATURE_BIAS = 1.1  # at most about 1 for counts, however normalised or logged
_COMMON_FEATURE = 0.05  # proportion of cells; rarer features say nothing about a correlation in a sample
_SMOOTHED_CORRELATION = 0.45  # of a cell with its nearest: RNA as measured reaches 0.27, and smoothed once 0.5 to 0.9
_CORRELATED_CELLS, _CORRELATED_FEATURES = 500, 2000  # enough for that median, and quick


def infer_scale(sample: csr_array) -> Scale:
    """Return the scale of some cells, each with positive values, or raise an `UnknownScaleError`."""
    extremes = SmallestValues.from_block(sample)
    if not sample.shape[0]:
        return Scale(Kind.COUNTS)
    if np.mean(extremes.distinct_count == 1) >= _BINARY_PROPORTION:
        return Scale(Kind.BINARY, detection=DetectionModel.fit(sample))
    if (logs := _find_logs_by_ratios(extremes)) is not None:
        return _build_count_scale(sample, extremes, logs)
    if (logs := _find_logs_by_modes(sample)) is not None:
        return Scale(Kind.FRACTIONAL, logs)
    repeated = SmallestValues.from_block(_select_repeated_values(sample))
    if (
        np.mean(repeated.distinct_count > 2) >= _CONFIRMING_PROPORTION
        and (logs := _find_logs_by_ratios(repeated)) is not None
    ):
        return _build_count_scale(sample, repeated, logs)
    if SmallestValues(extremes.smallest**2, extremes.largest**2).are_consecutive(()).mean() >= _CONFIRMING_PROPORTION:
        raise UnknownScaleError("holds square roots of counts")
    if _favours_rare_features(sample):
        raise UnknownScaleError("holds values that were weighted by feature, as scaling and TF-IDF do")
    if is_smoothed(sample):
        raise UnknownScaleError("holds smoothed or imputed values, in which cells are not independent")
    if scale := _infer_scale_from_totals(sample):
        return scale
    if np.median(extremes.largest) > _MAX_TYPICAL_LOG and are_skewed(sample):
        return Scale(Kind.AMOUNTS)
    raise UnknownScaleError("holds values that cannot be traced to counts, such as logs of FPKM")


def match_scale_rule(scale: Scale, cells: csr_array) -> np.ndarray:
    """Whether each cell meets the rule that gave the scale, for cells whose extremes did not confirm it."""
    linear = scale.to_linear(cells)
    if scale.kind in {Kind.COUNTS, Kind.FRACTIONAL}:
        below, above = (
            replace_values(cells, near.astype(np.float32)).sum(axis=1) for near in _split_near_integer(linear.data, 1)
        )
        return (below > _MODE_RATIO * above) & (SmallestValues.from_block(cells).distinct_count > 1)
    if scale.kind is Kind.AMOUNTS:
        return (_compute_skew(cells) > _SKEW_OF_LOGS) | (SmallestValues.from_block(cells).largest > _MAX_LOG)
    return np.abs(linear.sum(axis=1) / scale.total - 1) < _EQUAL_TOTALS_WIDTH


def are_skewed(cells: csr_array) -> bool:
    """Whether a few features hold much of a typical cell, as in counts and not in their logs."""
    return bool(np.median(_compute_skew(cells)) > _SKEW_OF_LOGS)


def _compute_skew(cells: csr_array) -> np.ndarray:
    return SmallestValues.from_block(cells).largest * np.diff(cells.indptr) / cells.sum(axis=1)


def is_smoothed(sample: csr_array) -> bool:
    """Whether cells lack the noise of counting, so that each is nearly a copy of another."""
    sample = sample[:: -(-sample.shape[0] // _CORRELATED_CELLS)]
    roots = np.sqrt(_select_common_features(sample))
    roots /= np.maximum(np.linalg.norm(roots, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    varying = roots[:, roots.std(axis=0) > 0]
    if varying.shape[1] < PANEL_SIZE:
        return False
    correlations = np.asarray(np.corrcoef((varying - varying.mean(axis=0)) / varying.std(axis=0)))
    np.fill_diagonal(correlations, 0)
    return bool(np.median(correlations.max(axis=1)) > _SMOOTHED_CORRELATION)


def _find_logs_by_ratios(extremes: SmallestValues) -> LogBases | None:
    """Find the log transform under which most cells' smallest values are multiples of one count."""
    if not (extremes := extremes[extremes.distinct_count > 1]).largest.size:
        return None
    if extremes.are_integers(()).mean() >= _CONFIRMING_PROPORTION:  # as logs of base 2 they would be integers too
        return ()
    confirming = {logs: extremes.are_consistent(logs).mean() for logs in CANDIDATE_LOGS}
    # Values near zero fit several log transforms, and rounding costs each a few cells: the closest fit decides.
    min_fraction = max(_CONFIRMING_PROPORTION, max(confirming.values()) / 2)
    return min(
        (logs for logs in CANDIDATE_LOGS if confirming[logs] >= min_fraction),
        key=lambda logs: (
            np.quantile(extremes.compute_misfit(logs), min_fraction / 2, method="lower"),
            -confirming[logs],
        ),
        default=None,
    )


def _build_count_scale(sample: csr_array, extremes: SmallestValues, logs: LogBases) -> Scale:
    confirming = extremes.are_consistent(logs)
    cells, extremes = sample[confirming], extremes[confirming]
    above_smallest = np.mean(cells.data > np.repeat(extremes.smallest[:, 0], np.diff(cells.indptr)))
    return Scale(
        Kind.COUNTS if extremes.are_integers(logs).mean() > 0.5 else Kind.NORMALISED,
        logs,
        total=float(np.median(_compute_totals(cells, logs))),
        largest=float(np.median(invert_logs(extremes.largest, logs))),
        max_equal_value_count=_IMPLAUSIBLE_REPEATS / float(above_smallest),
    )


def _find_logs_by_modes(sample: csr_array) -> LogBases | None:
    """Find the log transform under which values have modes at or just below both 1 and 2."""
    for logs in CANDIDATE_LOGS:
        linear = invert_logs(sample.data, logs)
        modes = [[np.count_nonzero(near) for near in _split_near_integer(linear, count)] for count in (1, 2)]
        if all(below > _MODE_RATIO * above + np.sqrt(sample.nnz) for below, above in modes):
            return logs
    return None


def _split_near_integer(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    offsets = values - np.float32(count * 1.002)  # float16 may have rounded an integer's log up
    return (offsets > -_NEAR_INTEGER) & (offsets <= 0), (offsets > 0) & (offsets < _NEAR_INTEGER)


def _infer_scale_from_totals(sample: csr_array) -> Scale | None:
    """Find the log transform under which the cells' totals are equal, and clearly more so than under any other."""
    n_equal = int(np.ceil(_EQUAL_TOTALS_PROPORTION * sample.shape[0]))
    found = []
    for logs in CANDIDATE_LOGS:
        totals = np.sort(_compute_totals(sample, logs))
        totals = totals[np.isfinite(totals)]
        if len(totals) > n_equal:
            widths = 1 - totals[:-n_equal] / totals[n_equal:]
            found.append((widths.min(), logs, totals[widths.argmin() + n_equal // 2]))
    if not found:
        return None
    (width, logs, total), *others = sorted(found)
    equal = width < (_EQUAL_TOTALS_WIDTH if logs else _EXACT_TOTALS_WIDTH)
    if not equal or any(other[0] < 2 * width for other in others):
        return None
    return Scale(
        Kind.EQUAL_TOTALS,
        logs,
        float(total),
        float(np.median(invert_logs(SmallestValues.from_block(sample).largest, logs))),
    )


def _compute_totals(cells: csr_array, logs: LogBases) -> np.ndarray:
    return np.add.reduceat(invert_logs(cells.data, logs), cells.indptr[:-1], dtype=float)


def _select_repeated_values(sample: csr_array) -> csr_array:
    """Keep the values that occur more than once in their cell, as integer counts do among fractional ones."""
    cells = np.repeat(np.arange(sample.shape[0]), np.diff(sample.indptr))
    _, first, repeats = np.unique(cells << 32 | sample.data.view(np.int32), return_index=True, return_counts=True)
    kept = first[repeats > 1]
    return csr_array((sample.data[kept], (cells[kept], sample.indices[kept])), shape=sample.shape)


def _favours_rare_features(sample: csr_array) -> bool:
    """Whether rarely detected features have a cell's larger values. In counts they have its smallest."""
    rarity = 1 / np.maximum(np.bincount(sample.indices, minlength=sample.shape[1]), 1)
    weighted_means = (sample @ rarity) / np.add.reduceat(rarity[sample.indices], sample.indptr[:-1])
    return bool(np.median(weighted_means * np.diff(sample.indptr) / sample.sum(axis=1)) > _RARE_FEATURE_BIAS)


def _select_common_features(sample: csr_array) -> np.ndarray:
    common = np.flatnonzero(np.bincount(sample.indices) >= _COMMON_FEATURE * sample.shape[0])
    return sample[:, common[:: len(common) // _CORRELATED_FEATURES + 1]].toarray()
