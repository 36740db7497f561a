"""Tn5 insertions around a motif's sites."""

from __future__ import annotations

from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd

from resvae._data.modalities import Data, get_modalities, get_obs_column
from resvae._docs import document_parameters
from resvae._genomics.fragments import count_insertions, estimate_sequence_bias, open_fragments
from resvae._genomics.intervals import Intervals, read_intervals
from resvae._genomics.modalities import read_result_of_kind
from resvae._genomics.motifs import Motifs, read_motifs, resolve_motif_name
from resvae._genomics.peaks import parse_peaks
from resvae._genomics.sequences import check_threshold, find_motif_sites
from resvae._stats.overrepresentation import compute_fold_enrichment
from resvae._storage.labels import get_current_labels
from resvae._storage.result import Result
from resvae._storage.tables import check_table_name, write_table

# In bases. Less leaves no flanks beside a motif, and more takes memory for positions that no footprint reaches.
_MIN_FLANK, _MAX_FLANK = 10, 5000


@document_parameters
def footprint(
    data: Data,
    fragments: str | Path,
    *,
    motif: str | None = None,
    motifs: Motifs | None = None,
    genome: str | Path | None = None,
    sites: Intervals | None = None,
    flank: int = 100,
    threshold: float = 1e-4,
    barcodes: str | None = None,
    modality: str | None = None,
    key: str = "resvae",
    key_added: str = "footprint",
) -> None:
    """Count each label's Tn5 insertions around a motif's sites. A bound factor leaves a dip.

    Parameters
    ----------
    data
        An object on which :func:`ensemble` has run. With soft labels, a cell counts for its strongest.
    fragments
        A tabix-indexed fragments file. A fragment's first and last bases are its insertions, so the file must already
        be shifted for Tn5, as Cell Ranger's is.
    motif
        The name or identifier of one of `motifs`. With `sites`, it only names the plot.
    motifs, genome, threshold
        As in :func:`enrich_motifs`. The sites are the motif's matches in all modelled peaks.
    sites
        Sites to use instead of `motifs`: a BED file, or a table with `chrom`, `start`, `end` and optionally `strand`.
    flank
        The bases on each side of a site's centre.
    barcodes
        The `obs` column with the cells' names in the fragments file, if those are not `obs_names`.
    modality
        For a MuData. `None` takes the one whose features are peaks.
    {key}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table for :func:`resvae.get.table` and :func:`resvae.pl.footprint`: `factor`, `group`, `position` (along
    the motif's strand), `insertions`, `enrichment` (over the label's mean in the outer half of the flanks) and, with
    a genome, `expected` (the enrichment from Tn5's preference for sequences alone).

    Examples
    --------
    >>> import resvae as rv, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     mdata = rv.datasets.multiome((80, 60), n_genes=60, folder=folder)
    ...     rv.tl.ensemble(mdata, "cell_type", modality="atac", n_members=3)
    ...     files = {"motifs": folder / "motifs.jaspar", "genome": folder / "genome.fa"}
    ...     rv.tl.footprint(mdata, folder / "fragments.tsv.gz", motif="type0", **files)
    >>> rv.get.table(mdata, "footprint").query("-5 <= position <= 5").groupby("group").enrichment.mean().idxmin()
    'type0'
    """
    check_table_name(key_added)
    check_threshold(threshold)
    if not isinstance(flank, Integral) or not _MIN_FLANK <= flank <= _MAX_FLANK:
        raise ValueError(f"flank must be a number of bases from {_MIN_FLANK} to {_MAX_FLANK}, not {flank!r}.")
    modality, result = read_result_of_kind(data, key, modality, peaks=True)
    cells, cell_classes, classes_of_group = _classify_cells(data, modality, result, barcodes)
    with open_fragments(fragments) as file:
        if sites is not None and motifs is None:
            intervals = read_intervals(sites)
        elif sites is None and motifs is not None and genome is not None:
            matrices = read_motifs(motifs)
            motif = resolve_motif_name(matrices, motif)
            intervals = find_motif_sites(
                matrices[motif], genome, parse_peaks(result.features[result.detected]), threshold
            )
            if intervals.empty:
                raise ValueError(f"The motif {motif!r} matches no peak. Raise threshold, or check the genome.")
        else:
            raise ValueError("Pass either sites=, or motifs= with genome= to scan the peaks for them.")
        # A palindrome matches both strands, and peaks may overlap.
        intervals = intervals.drop_duplicates(["chrom", "start", "end"]).sort_values(["chrom", "start"])
        by_class, by_site = count_insertions(file, intervals, cells, cell_classes, flank)

    positions, counts = np.arange(-flank, flank + 1), classes_of_group @ by_class
    is_outer = np.abs(positions) > flank / 2
    profiles = {
        "insertions": counts,
        "enrichment": compute_fold_enrichment(counts, counts[:, is_outer].mean(axis=1, keepdims=True)),
    }
    if genome is not None:
        bias = estimate_sequence_bias(genome, intervals, by_site, is_outer)
        profiles["expected"] = np.broadcast_to(compute_fold_enrichment(bias, bias[is_outer].mean()), counts.shape)
    table = result.groups[["factor", "group"]].merge(pd.DataFrame({"position": positions}), how="cross")
    table = table.assign(**{name: values.ravel() for name, values in profiles.items()})
    settings = {
        "motif": motif,
        "n_sites": len(intervals),
        "width": int((intervals["end"] - intervals["start"]).median()),
    }
    write_table(data, key, key_added, table, modality=modality, settings=settings, uses_sets=False)


def _classify_cells(
    data: Data, modality: str | None, result: Result, barcodes: str | None
) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return the barcodes, each one's class (its combination of labels), and a mask of groups by classes."""
    names = (
        get_modalities(data, modality)[modality].obs_names
        if barcodes is None
        else get_obs_column(data, modality, barcodes)
    )
    cells = pd.Index(names).astype(str)
    if not cells.is_unique:
        raise ValueError(
            f"Barcodes such as {cells[cells.duplicated()][0]!r} repeat, so fragments cannot be assigned to cells. "
            "Take one sample's cells with its file, or give each sample's barcodes a suffix in both."
        )
    rows = []
    for factor, groups in result.groups.groupby("factor", sort=False):
        labels = get_current_labels(data, modality, result, str(factor))
        rows.append(np.r_[groups.index, -1][pd.Index(groups["group"]).get_indexer(np.asarray(labels, object))])
    combinations, cell_classes = np.unique(rows, axis=1, return_inverse=True)
    return cells, cell_classes.ravel(), (combinations == np.arange(len(result.groups))[:, None, None]).any(axis=1)
