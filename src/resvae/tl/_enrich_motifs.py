"""Motifs in the selected peaks, against matched peaks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from resvae._data.modalities import Data, get_modalities
from resvae._docs import document_parameters
from resvae._genomics.enrichment import build_enrichment_table, get_selected_sets, log_empty_sets
from resvae._genomics.modalities import get_level_name, read_result_of_kind
from resvae._genomics.motif_matches import find_motif_matches
from resvae._genomics.motifs import Motifs
from resvae._stats.overrepresentation import run_stratified_test
from resvae._storage.result import Direction, Result
from resvae._storage.tables import check_table_name, write_table


@document_parameters
def enrich_motifs(
    data: Data,
    motifs: Motifs | pd.DataFrame,
    *,
    genome: str | Path | None = None,
    gc: str | None = None,
    threshold: float = 1e-4,
    direction: Direction = "up",
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
    key_added: str = "enrich_motifs",
) -> None:
    """Test each label's peaks for motifs, against modelled peaks of the same GC content, accessibility and width.

    Parameters
    ----------
    data
        An object on which :func:`ensemble` has run, with features named like `chr1:100-200`.
    motifs
        A JASPAR, MEME or HOMER file, or a dict of matrices with rows A, C, G and T, to scan `genome` with.
        Or precomputed matches: a DataFrame of peaks by motifs, dense or sparse, in which a positive value is a match.
    genome
        A FASTA file, plain or compressed with bgzip. Its index is written beside it if there is none.
    gc
        For precomputed matches without a genome: the `var` column with each peak's GC content, from 0 to 1.
    threshold
        The p-value of a match. A motif that is too short to reach it matches its consensus.
    modality
        For a MuData. `None` takes the one whose features are peaks.
    {direction, within, key}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table with the columns of :func:`enrich` but `genes`. `term` is the motif, `term_size` counts the modelled
    peaks that have it, `overlap` the selected ones, and `expected` is the overlap of as many matched peaks.

    Examples
    --------
    >>> import resvae as rv, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as name:
    ...     folder = pathlib.Path(name)
    ...     mdata = rv.datasets.multiome((80, 60, 60), n_genes=200, folder=folder)
    ...     rv.tl.ensemble(mdata, "cell_type", modality="atac", n_members=3)
    ...     rv.tl.enrich_motifs(mdata, folder / "motifs.jaspar", genome=folder / "genome.fa")
    >>> rv.get.table(mdata, "enrich_motifs").groupby("group").term.first().tolist()
    ['type0', 'type1', 'type2']
    """
    check_table_name(key_added)
    modality, result = read_result_of_kind(data, key, modality, peaks=True, within=within)
    adata, (selected, _) = get_modalities(data, modality)[modality], get_selected_sets(result, direction)
    peak_names = result.features[result.detected]
    matches = find_motif_matches(adata, peak_names, motifs, genome=genome, gc=gc, threshold=threshold)
    bins = matches.assign_background_bins(_count_accessible_cells(result))
    table = build_enrichment_table(result, matches.names, run_stratified_test(selected, matches.mask, bins))
    log_empty_sets(table)
    settings = {
        "direction": direction,
        "within": get_level_name(result),
        "threshold": None if isinstance(motifs, pd.DataFrame) else float(threshold),
    }
    write_table(data, key, key_added, table, modality=modality, settings=settings)


def _count_accessible_cells(result: Result) -> np.ndarray:
    """Return the number of cells in which each modelled peak is detected."""
    factor = result.groups["factor"][0]
    rows = result.get_rows(factor=factor)
    detection_rates = result.evidence.pct_in[rows]
    if factor in result.settings.reference:
        detection_rates = detection_rates + result.evidence.pct_out[rows]  # the reference has no row
    return result.groups["n_cells"].to_numpy()[rows] @ detection_rates[:, result.detected]
