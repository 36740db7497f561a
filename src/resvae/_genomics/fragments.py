"""Tn5 insertions around sites, from a fragments file, and those that the sequence alone would give."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from resvae._messages import format_names, import_extra

from .peaks import find_chromosomes
from .sequences import UNKNOWN, read_sequences
from .text import check_file_exists

_KMER_LENGTH = 6  # Tn5's preference is modelled by the hexamer around a cut
_PRIOR_INSERTIONS = 3  # a hexamer's rate stays near the mean until about this many are expected in it


def open_fragments(path: str | Path) -> Any:
    """Open a fragments file, as a context manager."""
    path = check_file_exists(path)
    index = next((file for suffix in ("tbi", "csi") if (file := Path(f"{path}.{suffix}")).is_file()), None)
    try:
        return import_extra("pysam", "genome").TabixFile(str(path), index=index and str(index), encoding="utf-8")
    except OSError as error:
        raise ValueError(
            f"{path.name} must be sorted, compressed with bgzip and indexed. "
            "Put its .tbi file beside it, or make one with `tabix -p bed`."
        ) from error


def get_site_centres(sites: pd.DataFrame) -> pd.Series:
    """Return each site's position 0: the base at half its width, counted along its strand."""
    half = (sites["end"] - sites["start"]) // 2
    return (sites["start"] + half).mask(sites["strand"] < 0, sites["end"] - 1 - half)


def count_insertions(
    fragments: Any, sites: pd.DataFrame, cells: pd.Index, cell_classes: np.ndarray, flank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Count the first and last bases of the cells' fragments, from `-flank` to `flank` along each site's strand.

    Returns the counts for each code in `cell_classes`, and for each site.
    """
    chroms = find_chromosomes(sites["chrom"], fragments.contigs, "the fragments", "sites")
    class_of_barcode, width = dict(zip(cells, cell_classes.tolist(), strict=True)), 2 * flank + 1
    by_class, by_site = np.zeros((cell_classes.max() + 1, width), np.int64), np.zeros((len(sites), width), np.int32)
    unknown_barcode = None
    for site, (chrom, centre, strand) in enumerate(zip(chroms, get_site_centres(sites), sites["strand"], strict=True)):
        ends = []
        for line in fragments.fetch(chrom, max(centre - flank, 0), centre + flank + 1) if pd.notna(chrom) else ():
            fields = line.split(None, 4)
            if len(fields) < 4:
                raise ValueError(f"A fragment is {line!r}. It needs a chromosome, a start, an end and a barcode.")
            if fields[3] in class_of_barcode:
                ends.append((int(fields[1]), int(fields[2]) - 1, class_of_barcode[fields[3]]))
            else:
                unknown_barcode = fields[3]
        table = np.array(ends, np.int64).reshape(-1, 3)
        position = (table[:, :2] - centre) * (-1 if strand < 0 else 1) + flank
        fragment, side = ((position >= 0) & (position < width)).nonzero()
        np.add.at(by_class, (table[fragment, 2], position[fragment, side]), 1)
        by_site[site] = np.bincount(position[fragment, side], minlength=width)
    if not by_site.any():
        raise ValueError(
            f"No fragment near the sites is from these cells. The file has barcodes such as {unknown_barcode!r}, "
            f"and the cells are {format_names(cells[:2])}. Pass barcodes=, an obs column with the file's barcodes."
            if unknown_barcode
            else "No fragment ends near the sites. Are the sites and the fragments of one assembly?"
        )
    return by_class, by_site


def estimate_sequence_bias(
    genome: str | Path, sites: pd.DataFrame, by_site: np.ndarray, is_outer: np.ndarray
) -> np.ndarray:
    """Return the profile that Tn5's preference for hexamers would give, as learnt at the `is_outer` positions."""
    width, centre = by_site.shape[1], get_site_centres(sites)
    points = pd.DataFrame({"chrom": sites["chrom"], "start": centre, "end": centre + 1})
    bases = np.array(read_sequences(genome, points, "sites", flank=width // 2 + _KMER_LENGTH // 2))
    reverse = sites["strand"].to_numpy() < 0
    bases[reverse] = np.array([3, 2, 1, 0, UNKNOWN], np.uint8)[bases[reverse, ::-1]]
    kmers = np.zeros(by_site.shape, np.int32)
    for shift in range(_KMER_LENGTH):
        kmers = kmers * (UNKNOWN + 1) + bases[:, shift : shift + width]
    baseline = np.broadcast_to(by_site[:, is_outer].mean(axis=1, keepdims=True), by_site.shape)
    observed, expected = (
        np.bincount(kmers[:, is_outer].ravel(), counts[:, is_outer].ravel(), (UNKNOWN + 1) ** _KMER_LENGTH)
        for counts in (by_site, baseline)
    )
    return (baseline * ((observed + _PRIOR_INSERTIONS) / (expected + _PRIOR_INSERTIONS))[kmers]).sum(axis=0)
