"""Motif matches in peaks, and the bins of comparable peaks that serve as their background."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from resvae._messages import check_choice, format_names

from .motifs import Motifs, read_motifs
from .peaks import get_peak_indices, parse_peaks
from .sequences import build_match_mask, check_threshold, compute_gc_content, read_sequences

# At this resolution, none of the three properties alone enriches a motif in simulated peaks.
_GC_STEP = 0.01
_ACCESSIBILITY_BIN_COUNT = 10
_WIDTH_BINS_PER_DOUBLING = 3


@dataclass(frozen=True)
class MotifMatches:
    """Which peaks contain each motif, and the peaks' properties that confound this."""

    names: pd.Index
    mask: sparse.csr_array
    """Motifs by peaks."""
    gc_content: np.ndarray
    widths: np.ndarray

    def assign_background_bins(self, accessibility: np.ndarray) -> np.ndarray:
        """Return a code for each peak, which peaks of similar GC content, accessibility and width share."""
        quantiles = np.quantile(accessibility, np.arange(1, _ACCESSIBILITY_BIN_COUNT) / _ACCESSIBILITY_BIN_COUNT)
        bins = [
            # GC steps are fixed, since quantile bins are wide in the tails.
            np.round(np.nan_to_num(self.gc_content, nan=-1) / _GC_STEP),
            np.searchsorted(quantiles, accessibility),
            np.round(_WIDTH_BINS_PER_DOUBLING * np.log2(self.widths / np.median(self.widths))),
        ]
        return np.unique(np.array(bins, int), axis=1, return_inverse=True)[1].ravel()


def find_motif_matches(
    adata: AnnData,
    peak_names: pd.Index,
    motifs: Motifs | pd.DataFrame,
    *,
    genome: str | Path | None,
    gc: str | None,
    threshold: float,
) -> MotifMatches:
    """Scan the peaks for `motifs`, or read a precomputed table of matches. See :func:`resvae.tl.enrich_motifs`."""
    check_threshold(threshold)
    peaks, is_precomputed = parse_peaks(peak_names), isinstance(motifs, pd.DataFrame)
    if genome is None and not is_precomputed:
        raise ValueError("Scanning for motifs needs genome=, a FASTA file. Or pass a DataFrame of peaks by motifs.")
    if gc is False or (genome is None and gc is None):
        raise ValueError(
            f"Peaks must be matched for GC content, or GC-rich motifs are false positives, but gc={gc!r}. Pass "
            "genome=, a FASTA file, or gc=, a var column with each peak's GC content."
        )
    matrices = {} if is_precomputed else read_motifs(motifs)
    sequences = [] if genome is None else read_sequences(genome, peaks)
    gc_content = compute_gc_content(sequences) if gc is None else _get_gc_column(adata, gc, peak_names)
    names = pd.Index([str(name) for name in (motifs.columns if isinstance(motifs, pd.DataFrame) else matrices)])
    mask = _align_matches(motifs, peak_names) if is_precomputed else build_match_mask(matrices, sequences, threshold)
    return MotifMatches(names, mask, gc_content, (peaks["end"] - peaks["start"]).to_numpy())


def _get_gc_column(adata: AnnData, column: str, peak_names: pd.Index) -> np.ndarray:
    check_choice("var column", column, adata.var.columns)
    content = pd.to_numeric(adata.var[column], errors="coerce").reindex(peak_names).to_numpy(float, na_value=np.nan)
    if not ((content >= 0) & (content <= 1)).all():
        raise ValueError(f"var[{column!r}] must hold a GC content from 0 to 1 for every modelled peak.")
    return content


def _align_matches(table: pd.DataFrame, peak_names: pd.Index) -> sparse.csr_array:
    if table.empty or not all(map(pd.api.types.is_numeric_dtype, table.dtypes)):
        raise ValueError("A DataFrame passed as motifs needs peak names as its index and a numeric column a motif.")
    rows = get_peak_indices(peak_names, table.index)
    if len(missing := peak_names[rows < 0]):
        raise ValueError(
            f"The table passed as motifs lacks {len(missing)} modelled peaks, such as {format_names(missing[:3])}. "
            "It needs a row for each, since they are the background."
        )
    # One column at a time, so that a sparse table never becomes dense.
    indices = [np.flatnonzero(column.to_numpy(float, na_value=0)[rows] > 0) for _, column in table.items()]
    indptr = np.cumsum([0, *map(len, indices)])
    return sparse.csr_array((np.ones(indptr[-1], bool), np.concatenate(indices), indptr), (len(indices), len(rows)))
