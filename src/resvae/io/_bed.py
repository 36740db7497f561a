"""Selected peaks as BED."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TextIO

import pandas as pd
from anndata.utils import make_index_unique

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._genomics.modalities import read_result_of_kind
from resvae._genomics.peaks import parse_peaks
from resvae._storage.result import Direction, get_direction_index

from ._files import check_suffix, replace_atomically

_MAX_SCORE = 1000  # BED's


@document_parameters
def write_bed(
    data: Data,
    path: str | Path,
    *,
    background: str | Path | None = None,
    group: Any = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    direction: Direction = "up",
    key: str = "resvae",
) -> None:
    """Write the selected peaks of all labels as one BED6 file, sorted by position.

    The coordinates are those in the peaks' names. Each line has a unique name, as HOMER needs: the label, with `_`
    for white space, and the peak's rank, as in `B_cell_12`. The score is `confidence` times 1000.

    Parameters
    ----------
    {data}
    path
        The file. A name that ends in `.gz` is compressed.
    background
        A second file, for all modelled peaks. It is the background to give HOMER or GREAT.
    {group, factor, within, modality, direction, key}
    """
    for target in [path] if background is None else [path, background]:
        if not isinstance(target, str | Path):
            raise TypeError(f"path and background are the names of files, such as 'peaks.bed', not {target!r}.")
        check_suffix(target, ".bed")
    if background is not None and Path(background).expanduser().resolve() == Path(path).expanduser().resolve():
        raise ValueError("The background would replace the selected peaks. Give it a file of its own.")
    _, result = read_result_of_kind(data, key, modality, peaks=True, within=within)
    peaks, rows, direction_index = (
        parse_peaks(result.features),
        result.get_rows(group, factor),
        get_direction_index(direction),
    )
    labels = make_index_unique(
        pd.Index(["_".join(name.split()) for name in result.get_group_names(rows)], dtype=object)
    )
    label, peak = result.selection.selected[direction_index, rows].nonzero()
    ranks = result.consensus.rank[direction_index, rows[label], peak]
    confidence = result.selection.votes[direction_index, rows[label], peak] / len(result.members)
    names = [f"{name}_{rank}" for name, rank in zip(labels[label], ranks, strict=True)]
    with replace_atomically(path) as file:
        _write_intervals(file, peaks.iloc[peak].assign(name=names, score=(_MAX_SCORE * confidence).round().astype(int)))
        if background is not None:
            with replace_atomically(background) as background_file:
                _write_intervals(background_file, peaks.assign(name=result.features, score=0)[result.detected])


def _write_intervals(file: TextIO, table: pd.DataFrame) -> None:
    for fields in table.sort_values(["chrom", "start", "end"]).itertuples(index=False):
        print(*fields, ".", sep="\t", file=file)
