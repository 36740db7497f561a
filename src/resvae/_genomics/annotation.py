"""Transcription start sites (TSSs) and peaks in one coordinate system, and the nearest gene of each peak."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import bioframe
import numpy as np
import pandas as pd

from resvae._messages import format_names, warn

from .intervals import Intervals, read_intervals
from .peaks import find_chromosomes, get_peak_indices, normalize_chromosome_names, parse_peaks

CHROMOSOME_SPAN = 2**40  # longer than any chromosome with its domains
_CONTROL_SHIFTS = (-43_000, -17_000, 23_000, 37_000)  # bases; outside promoters, and in equally gene-rich regions
_MIN_CONTROL_COUNT = 50  # with fewer peaks at the shifted sites, the enrichment is too noisy to check
_MIN_TSS_ENRICHMENT = 2


@dataclass(frozen=True)
class GenomeLayout:
    """Peaks and TSSs on one axis, on which chromosome `i` begins at `i * CHROMOSOME_SPAN`."""

    start: np.ndarray
    end: np.ndarray
    tss: np.ndarray
    """Sorted. A gene may have several."""
    strand: np.ndarray
    is_coding: np.ndarray
    """For each TSS: whether the annotation marks its gene as protein-coding."""
    gene: np.ndarray
    """For each TSS: its index in `names` and `ids`."""
    names: pd.Index
    """Genes with different identifiers may have the same name."""
    ids: pd.Index

    @property
    def midpoints(self) -> np.ndarray:
        """The peaks' midpoints."""
        return (self.start + self.end) // 2

    def merge_genes(self, keys: pd.Index) -> GenomeLayout:
        """Merge the genes that have the same value in `keys`."""
        is_first = ~keys.duplicated()
        return replace(self, gene=keys.factorize()[0][self.gene], names=self.names[is_first], ids=self.ids[is_first])

    def compute_distances(self, peak: np.ndarray, site: np.ndarray) -> np.ndarray:
        """Return the distance from each TSS to its peak's nearest base: negative upstream, and 0 if they overlap."""
        return (np.clip(self.tss[site], self.start[peak], self.end[peak] - 1) - self.tss[site]) * self.strand[site]


def build_layout(peak_names: pd.Index, annotation: Intervals) -> GenomeLayout:
    """Read `annotation`, and map its TSSs and the peaks to one axis."""
    peaks, genes = parse_peaks(peak_names), _find_start_sites(read_intervals(annotation))
    find_chromosomes(peaks["chrom"], genes["chrom"], "the annotation")
    codes = pd.factorize(normalize_chromosome_names([*peaks["chrom"], *genes["chrom"]]))[0]
    peak_offsets, gene_offsets = np.split(codes.astype(np.int64) * CHROMOSOME_SPAN, [len(peaks)])
    genes = genes.assign(tss=genes["tss"] + gene_offsets).sort_values(["tss", "name", "id", "strand"])
    distinct = genes.drop_duplicates(["name", "id"])
    layout = GenomeLayout(
        start=peaks["start"].to_numpy() + peak_offsets,
        end=peaks["end"].to_numpy() + peak_offsets,
        tss=genes["tss"].to_numpy(),
        strand=genes["strand"].to_numpy(),
        is_coding=genes["is_coding"].to_numpy(bool),
        gene=genes.groupby(["name", "id"], sort=False).ngroup().to_numpy(),
        names=pd.Index(distinct["name"].to_numpy()),
        ids=pd.Index(distinct["id"].where(distinct["id"] != "", distinct["name"]).to_numpy()),
    )
    _check_assembly(layout)
    return layout


def _find_start_sites(genes: pd.DataFrame) -> pd.DataFrame:
    genes = genes.assign(name=genes["name"].where(genes["name"] != "", genes["id"]))
    is_unnamed, is_unstranded = genes["name"] == "", genes["strand"] == 0
    if is_unnamed.all():
        raise ValueError("The annotation names no genes. Provide BED's fourth column, or a table with 'gene_name'.")
    lacks_tss = is_unstranded & (genes["end"] - genes["start"] > 1)
    if is_unstranded.all() and lacks_tss.any():
        raise ValueError(
            "The annotation has no strands, so its start sites are undefined. "
            "Provide BED's sixth column, or a table with 'strand'."
        )
    if is_unnamed.any():
        warn(f"{is_unnamed.sum()} genes in the annotation have no name and are excluded.")
    if lacks_tss.any():
        warn(f"{lacks_tss.sum()} genes have no strand and are excluded: {format_names(genes['name'][lacks_tss], 3)}.")
    is_reverse = genes["strand"] < 0
    tss = genes["start"].mask(is_reverse, np.maximum(genes["end"] - 1, genes["start"]))
    genes = genes.assign(tss=tss, strand=np.where(is_reverse, -1, 1))[~is_unnamed & ~lacks_tss]
    return genes.drop_duplicates(["chrom", "tss", "strand", "name", "id"])


def _check_assembly(layout: GenomeLayout) -> None:
    """Warn if peaks are not enriched at TSSs. Promoters are accessible, so that indicates different assemblies."""
    observed, *controls = (
        np.count_nonzero(
            np.searchsorted(layout.tss + shift, layout.end) > np.searchsorted(layout.tss + shift, layout.start)
        )
        for shift in (0, *_CONTROL_SHIFTS)
    )
    expected = float(np.median(controls))
    if expected >= _MIN_CONTROL_COUNT and observed < _MIN_TSS_ENRICHMENT * expected:
        warn(
            f"{observed} peaks overlap a start site of the annotation, and {expected:.0f} would by chance. Unless "
            "promoter peaks were removed, the annotation and the peaks are of different genome assemblies."
        )


def find_nearest_genes(layout: GenomeLayout) -> pd.DataFrame:
    """Return each peak's `gene` and `distance`, which are empty and NaN on a chromosome without genes.

    On a chromosome with genes that are marked as protein-coding, only those are candidates.
    """
    chromosome = layout.tss // CHROMOSOME_SPAN
    candidates = np.flatnonzero(layout.is_coding | ~np.isin(chromosome, chromosome[layout.is_coding]))
    # The TSS nearest to a peak's centre is also nearest to its edges, and breaks the tie between overlapping ones.
    # Coordinates are doubled, since a centre may lie between two bases.
    centres, sites = (
        pd.DataFrame({"chrom": pd.Categorical(doubled // (2 * CHROMOSOME_SPAN)), "start": doubled, "end": doubled + 1})
        for doubled in (layout.start + layout.end - 1, 2 * layout.tss[candidates])
    )
    closest = bioframe.closest(centres, sites, return_input=False, return_index=True, return_distance=False)
    nearest = closest.sort_values("index")["index_"].astype("Int64").to_numpy(np.int64, na_value=-1)
    has_gene, site = nearest >= 0, candidates[nearest]
    distance = np.where(has_gene, layout.compute_distances(np.arange(len(site)), site), np.nan)
    return pd.DataFrame({"gene": np.where(has_gene, layout.names[layout.gene[site]], ""), "distance": distance})


def get_muon_annotation(uns: Mapping[str, Any]) -> pd.DataFrame:
    """Return Cell Ranger's peak annotation, as muon stores it."""
    table = uns.get("atac", {}).get("peak_annotation")
    if table is None:
        raise ValueError(
            "annotation=None needs uns['atac']['peak_annotation'] from muon, which is missing. "
            "Pass a GTF file, a BED file or a table of genes."
        )
    return table


def look_up_nearest_genes(peak_names: pd.Index, annotation: pd.DataFrame) -> pd.DataFrame:
    """Like :func:`find_nearest_genes`, from muon's table of `peak`, `gene` and `distance`."""
    annotation = annotation.reset_index(drop="gene" in annotation)
    gene = annotation["gene_name" if "gene_name" in annotation else "gene"]
    gene, distance = gene.astype(object).where(gene.notna(), ""), pd.to_numeric(annotation["distance"], errors="coerce")
    table = annotation[["peak"]].assign(gene=gene, distance=distance.astype(float).where(gene != ""))
    table = table.sort_values("distance", key=np.abs, kind="stable", ignore_index=True)
    rows = get_peak_indices(peak_names, table["peak"])
    if (rows < 0).all():
        raise ValueError(
            f"The peak annotation lists other peaks ({format_names(annotation['peak'][:2])}) than the data "
            f"({format_names(peak_names[:2])}). Pass a GTF or BED file of genes as annotation."
        )
    return table[["gene", "distance"]].reindex(rows).fillna({"gene": ""}).reset_index(drop=True)
