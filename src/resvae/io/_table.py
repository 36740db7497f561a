"""Tables as TSV, CSV or a workbook."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import pandas as pd

from resvae import get
from resvae._data.modalities import Data, Names
from resvae._docs import document_parameters
from resvae._genomics.modalities import get_table_level, get_table_modality
from resvae._storage.label_tables import filter_by_groups
from resvae._storage.results import read_result, read_results
from resvae.get._columns import COLUMN_DESCRIPTIONS

from ._files import check_suffix
from ._text_table import write_text_table


@document_parameters
def write_table(
    data: Data,
    path: str | Path,
    *,
    name: str | None = None,
    group: Any = None,
    factor: str | None = None,
    within: Any = None,
    by_level: bool = False,
    modality: Names = None,
    selected: bool = True,
    direction: Literal["up", "down", "both"] = "up",
    key: str = "resvae",
) -> None:
    """Write the ranked features, or a table that a tool stored.

    In a text file, text that a spreadsheet would run as a formula gets a leading apostrophe.

    Parameters
    ----------
    {data}
    path
        `.xlsx` gives a workbook with a sheet for each label, and a last sheet that explains the columns. `.csv` gives
        commas, `.tsv` or `.txt` gives tabs, and a further `.gz` compresses these. Use `.xlsx` for a spreadsheet
        program, which would read a gene such as SEPT7 in a text file as a date.
    name
        A stored table, as in :func:`resvae.get.table`. `None` writes :func:`resvae.get.features`.
    {group, factor}
    within
        After a run with `within`: the level whose response to write, which a column `within` then names.
        A stored table is written for the level that it was made for.
    {key}
    modality
        For a MuData: a name or, for the ranked features, several. `None` takes all that ran.
    by_level, selected, direction
        As in :func:`resvae.get.features`. They do not apply to a stored table.
    """
    suffix = check_suffix(path, ".xlsx", ".csv")
    if suffix == ".xlsx" and Path(path).suffix.lower() == ".gz":
        raise ValueError(f"path={str(path)!r} names a workbook, which is compressed already. End its name in .xlsx.")
    if name is None:
        table = get.features(
            data,
            group,
            factor=factor,
            within=within,
            by_level=by_level,
            modality=modality,
            selected=selected,
            direction=direction,
            key=key,
        )
    elif by_level or not selected or direction != "up" or not isinstance(modality, str | None):
        raise ValueError(
            f"The stored table name={name!r} is written as it is. Omit by_level, selected and direction, "
            "and name one modality."
        )
    else:
        modality = get_table_modality(data, key, name, modality)
        table = get.table(data, name, modality=modality, key=key)
        if within is not None and "within" not in table.attrs:
            raise ValueError(f"The table {name!r} has no levels, so within must be None, not {within!r}.")
        within = get_table_level(table, name, within)
        if group is not None or factor is not None:
            if not {"factor", "group"} <= set(table):
                raise ValueError(f"The table {name!r} has no labels, so group and factor must be None.")
            result = read_result(data, key, modality, within)
            table = filter_by_groups(table, result, result.get_rows(group, factor)).drop(columns="group_index")
    if within is not None:
        table.insert(0, "within", str(within))
    if suffix == ".xlsx":
        # Only this format needs openpyxl, which is slow to import.
        from ._workbook import write_workbook

        # A label whose set is empty has no rows, but gets its sheet.
        results = read_results(data, key, modality, within).values() if name is None else []
        labels = [result.groups.iloc[result.get_rows(group, factor)] for result in results] or [table]
        sheets = _split_by_label(table, pd.concat(labels)) or [(name or key, table)]
        if name is None:
            meanings = [COLUMN_DESCRIPTIONS.get(column, "") for column in table]
            sheets.append(("About the columns", pd.DataFrame({"column": table.columns, "meaning": meanings})))
        write_workbook(path, sheets)
        return
    write_text_table(table, path)


def _split_by_label(table: pd.DataFrame, labels: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Split a table by its `factor` and `group`, if it has them. A label that two factors have is named after both."""
    if not {"factor", "group"} <= set(table):
        return []
    labels = labels[["factor", "group"]].drop_duplicates()
    names = labels["group"].mask(labels["group"].duplicated(keep=False), labels["factor"] + " " + labels["group"])
    rows = table.groupby(["factor", "group"], observed=True).indices
    keys = labels.itertuples(index=False, name=None)
    return [(name, table.iloc[rows.get(label, [])]) for name, label in zip(names, keys, strict=True)]
