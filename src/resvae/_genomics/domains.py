"""Regulatory domains, by GREAT's rule of a basal domain plus an extension (McLean et al. 2010), and their peaks."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

import bioframe
import numpy as np
import pandas as pd
from scipy import sparse

from .annotation import CHROMOSOME_SPAN, GenomeLayout
from .gene_names import get_name_variants, match_names
from .gene_sets import build_pair_mask

_MAX_DISTANCE = 10**10  # bases; enough for any genome, and well within CHROMOSOME_SPAN


def check_distance(parameter: str, value: object) -> int:
    """Return a distance as an integer, or raise if it is invalid."""
    if not isinstance(value, Real) or not 0 <= float(value) <= _MAX_DISTANCE:
        raise ValueError(f"{parameter} must be a number of bases, from 0 to {_MAX_DISTANCE:.0e}, not {value!r}.")
    return int(float(value))


@dataclass(frozen=True)
class DomainSpec:
    """The extent of a domain around its TSS, in bases."""

    upstream: int
    downstream: int
    max_extension: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, check_distance(name, value))


def compute_domains(layout: GenomeLayout, spec: DomainSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of each TSS's domain. The TSS itself is the first base downstream."""
    tss, is_forward = layout.tss, layout.strand > 0
    basal_start = np.where(is_forward, tss - spec.upstream, tss + 1 - spec.downstream)
    basal_end = basal_start + spec.upstream + spec.downstream
    # Genes that share a TSS are not each other's neighbours.
    previous_end = np.r_[0, np.maximum.accumulate(basal_end)][np.searchsorted(tss, tss, "left")]
    next_start = np.r_[np.minimum.accumulate(basal_start[::-1])[::-1], np.iinfo(np.int64).max][
        np.searchsorted(tss, tss, "right")
    ]
    origin = tss + ~is_forward
    start = np.minimum(basal_start, np.maximum(previous_end, origin - spec.max_extension))
    end = np.maximum(basal_end, np.minimum(next_start, origin + spec.max_extension))
    return np.maximum(start, tss - tss % CHROMOSOME_SPAN), end


def _find_peaks_in_domains(layout: GenomeLayout, spec: DomainSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each TSS and peak for which the peak's midpoint is in the domain."""
    start, end = compute_domains(layout, spec)
    site, peak = bioframe.core.arrops.overlap_intervals(start, end, layout.midpoints, layout.midpoints + 1)
    # bioframe treats an empty interval as a point.
    has_length = end[site] > start[site]
    return site[has_length], peak[has_length]


def build_domain_mask(layout: GenomeLayout, spec: DomainSpec) -> sparse.csr_array:
    """Return a mask of the annotation's genes by the peaks in their domains."""
    site, peak = _find_peaks_in_domains(layout, spec)
    return build_pair_mask(layout.gene[site], peak, (len(layout.names), len(layout.start)))


def find_gene_peak_pairs(
    layout: GenomeLayout, spec: DomainSpec, genes: pd.Index, symbols: pd.Index, *, ignore_case: bool
) -> tuple[pd.DataFrame, np.ndarray]:
    """Pair `genes` with the peaks in their domains.

    Returns a table of `gene` and `peak` (indices), with the `distance`, `tss` and `strand` of the gene's nearest TSS,
    and a mask of the genes that the annotation contains.
    """
    modelled_keys, annotation_keys = match_names(
        get_name_variants(genes, symbols),
        get_name_variants(layout.ids, layout.names),
        ignore_case=ignore_case,
        sources=("the modelled genes", "the annotation"),
    )
    site, peak = _find_peaks_in_domains(layout, spec)
    distinct_keys = annotation_keys.unique()
    pairs = pd.DataFrame(
        {
            "key": distinct_keys.get_indexer(annotation_keys)[layout.gene[site]],
            "peak": peak,
            "distance": layout.compute_distances(peak, site),
            "tss": layout.tss[site] % CHROMOSOME_SPAN,
            "strand": layout.strand[site],
        }
    )
    gene_keys = pd.DataFrame({"key": distinct_keys.get_indexer(modelled_keys)}).reset_index(names="gene")
    pairs = gene_keys.merge(pairs).drop(columns="key").sort_values("distance", key=np.abs, kind="stable")
    return pairs.drop_duplicates(["gene", "peak"], ignore_index=True), gene_keys["key"].to_numpy() >= 0
