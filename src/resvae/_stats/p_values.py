"""Conversions between test statistics and p-values, in log space."""

from __future__ import annotations

import numpy as np
from scipy import special


def convert_t_to_z(t: np.ndarray, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Apply Wallace's (1959) approximation to Student's t, which stays finite far into the tail."""
    degrees = np.maximum(degrees_of_freedom, 1).astype(t.dtype)
    return np.sign(t) * np.sqrt((degrees - 0.5) * np.log1p(t**2 / degrees))


def compute_log10_pvalues(z: np.ndarray, tested: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two-sided p-values, and the same adjusted for the `tested` features within each direction.

    Adjusted together, a label's many depleted features would raise the false discovery rate of its few enriched ones.
    """
    order = np.argsort(z)
    ascending, is_tested = z[order].astype(float), tested[order]
    size = np.abs(ascending) / np.sqrt(2)
    sorted_raw = np.minimum((np.log(special.erfcx(size)) - size**2) / np.log(10), 0)
    raw, adjusted = np.zeros((2, len(z)), np.float32)
    raw[order] = sorted_raw
    # Benjamini and Hochberg's adjustment, from the least significant feature of each direction to the most.
    for indices in (np.flatnonzero(is_tested & (ascending > 0)), np.flatnonzero(is_tested & (ascending < 0))[::-1]):
        scaled = sorted_raw[indices] + np.log10(np.count_nonzero(tested) / np.arange(len(indices), 0, -1))
        adjusted[order[indices]] = np.minimum(np.minimum.accumulate(scaled), 0)
    return raw, adjusted


def compute_pvalues(log10_pval: np.ndarray) -> np.ndarray:
    """Return `10 ** log10_pval`, or the smallest positive float where that underflows."""
    return np.maximum(10 ** log10_pval.astype(float), np.finfo(float).tiny)


def convert_pvalues_to_z(log10_pval: np.ndarray) -> np.ndarray:
    """Return the sizes of the normal deviates that have these two-sided p-values."""
    return -special.ndtri_exp(log10_pval * np.log(10) - np.log(2))


def compute_signed_z(log10_pval: np.ndarray, log2fc: np.ndarray) -> np.ndarray:
    """Return the normal deviates that have these two-sided p-values, with the sign of `log2fc`."""
    return (np.abs(convert_pvalues_to_z(log10_pval.astype(float))) * np.sign(log2fc) + 0.0).astype(np.float32)
