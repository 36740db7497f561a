"""The null distribution of a link: the same gene with matched peaks on other chromosomes."""

from __future__ import annotations

import numpy as np
from scipy import stats

from .annotation import CHROMOSOME_SPAN, GenomeLayout, find_nearest_genes

_MAX_ACCESSIBILITY_BINS, _MIN_PEAKS_PER_BIN = 20, 200
_PROMOTER_DISTANCE = 1000  # bases
_DISTANCE_BIN_EDGES = (1_000, 10_000, 30_000, 100_000)  # bases
_SIGNAL_PVALUE = 0.01  # the excess of p-values below this estimates the fraction of true links
# Markers of one label pair up by chance, so only the richest bins reach a low FDR. Proportional weights miss them.
_WEIGHT_EXPONENT = 3
_MIN_WEIGHT = 0.1


def assign_peak_bins(layout: GenomeLayout, accessibility: np.ndarray) -> np.ndarray:
    """Return a code for each peak, from its accessibility quantile and whether it is at a promoter."""
    bin_count = np.clip(len(accessibility) // _MIN_PEAKS_PER_BIN, 1, _MAX_ACCESSIBILITY_BINS)
    quantile = np.searchsorted(np.quantile(accessibility, np.arange(1, bin_count) / bin_count), accessibility)
    first, last = np.searchsorted(layout.tss, [layout.start - _PROMOTER_DISTANCE, layout.end + _PROMOTER_DISTANCE])
    return np.unique(2 * quantile + (last > first), return_inverse=True)[1]


def draw_matched_peaks(
    positions: np.ndarray, bins: np.ndarray, draw_count: int, min_distance: int, rng: np.random.Generator
) -> np.ndarray:
    """Return draws by peaks: a random peak of the same bin on another chromosome, or -1 if there is none.

    If all peaks are on one chromosome, those beyond `min_distance` are drawn instead.
    """
    chromosome_start = positions - positions % CHROMOSOME_SPAN
    if np.ptp(chromosome_start):
        excluded = np.array([chromosome_start, chromosome_start + CHROMOSOME_SPAN])
    else:
        excluded = np.array([positions - min_distance, positions + min_distance + 1])
    matched = np.full((draw_count, len(positions)), -1, np.int32)
    for code in np.unique(bins):
        peaks = np.flatnonzero(bins == code)
        peaks = peaks[np.argsort(positions[peaks])]
        first, last = np.searchsorted(positions[peaks], excluded[:, peaks])
        candidate_counts = len(peaks) - (last - first)
        draws = (rng.random((draw_count, len(peaks))) * candidate_counts).astype(int)
        matched[:, peaks] = np.append(peaks, -1)[np.where(draws < first, draws, draws + last - first)]
    return matched


def compute_empirical_pvalues(statistics: np.ndarray, null_statistics: np.ndarray) -> np.ndarray:
    """Return (1 + null values at least as large) / (1 + null values), as in Phipson and Smyth (2010)."""
    return 1 - np.searchsorted(np.sort(null_statistics), statistics) / (len(null_statistics) + 1)


def assign_distance_bins(layout: GenomeLayout, peaks: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return a code for each pair, from its range of distance and whether another gene is nearer to the peak."""
    is_nearest = np.abs(distances) <= find_nearest_genes(layout)["distance"].abs().to_numpy()[peaks]
    return 2 * np.digitize(np.abs(distances), _DISTANCE_BIN_EDGES) + is_nearest


def adjust_weighted(pvalues: np.ndarray, bins: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Apply Benjamini and Hochberg's adjustment with a weight for each of `bins`.

    A weight grows with the bin's excess of small p-values in the other `folds`, so that no p-value sets its own weight
    (independent hypothesis weighting; Ignatiadis and Huber 2021). The weights of each fold have a mean of 1.
    """
    folds = np.unique(folds, return_inverse=True)[1]
    pair_counts, small_counts = np.zeros((2, folds.max() + 1, bins.max() + 1))
    np.add.at(pair_counts, (folds, bins), 1)
    np.add.at(small_counts, (folds, bins), pvalues <= _SIGNAL_PVALUE)
    other_pairs, other_small = (counts.sum(axis=0) - counts for counts in (pair_counts, small_counts))
    excess = np.maximum(other_small - _SIGNAL_PVALUE * other_pairs, 0) / (other_pairs + 1 / _SIGNAL_PVALUE)
    weights = ((excess + _SIGNAL_PVALUE / 2) ** _WEIGHT_EXPONENT)[folds, bins]
    weights = _MIN_WEIGHT + (1 - _MIN_WEIGHT) * weights / (np.bincount(folds, weights) / np.bincount(folds))[folds]
    return np.maximum(stats.false_discovery_control(np.minimum(pvalues / weights, 1)), pvalues)
