"""Feature sets as GMT."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import format_names
from resvae._storage.result import Direction
from resvae._storage.results import read_result

from ._files import check_suffix, replace_atomically

logger = logging.getLogger("resvae")


@document_parameters
def write_gmt(
    data: Data,
    path: str | Path,
    *,
    group: Any = None,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    direction: Direction = "up",
    symbols: bool = True,
    key: str = "resvae",
) -> None:
    """Write each label's set as a line of a GMT file, best first. Empty sets are omitted, as GSEA rejects them.

    A line's description gives the direction, the level of `within`, and what the test took as replicates.

    Parameters
    ----------
    {data}
    path
        The file. A name that ends in `.gz` is compressed.
    {group, factor, within, modality, direction}
    symbols
        If the features are identifiers with gene symbols, write the symbols. `False` writes the identifiers.
    {key}
    """
    check_suffix(path, ".gmt")
    result = read_result(data, key, modality, within)
    rows = result.get_rows(group, factor)
    names = result.display_names if symbols else result.features
    sets = {
        label: names[result.get_ranking(row, direction, selected=True)].unique().tolist()
        for label, row in zip(result.get_group_names(rows), rows, strict=True)
    }
    if empty := [name for name, features in sets.items() if not features]:
        logger.warning("These labels have empty sets and are not written: %s.", format_names(empty))
    source = f"resvae {direction}" if within is None else f"resvae {direction} within {within}"
    with replace_atomically(path) as file:
        for (name, features), replicates in zip(sets.items(), result.replicates[rows], strict=True):
            if features:
                fields = name, f"{source} (replicates: {replicates})", *features
                file.write("\t".join(" ".join(str(field).split()) for field in fields) + "\n")
