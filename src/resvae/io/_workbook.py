"""Tables as the sheets of an Excel workbook."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import pandas as pd
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from ._files import open_partial_path

# Excel's limits.
_MAX_ROWS, _MAX_TEXT_LENGTH, _MAX_TITLE_LENGTH = 1_048_576, 32_767, 31
_NOT_IN_TITLE = re.compile(r"[\[\]:*?/\\\x00-\x1f\U0000fffe-\U0010ffff]")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_MIN_WIDTH, _MAX_WIDTH, _WIDTH_SAMPLE_ROWS = 10, 120, 100  # widths are in characters


def write_workbook(path: str | Path, sheets: Sequence[tuple[str, pd.DataFrame]]) -> None:
    """Write named tables. pandas' own writer would store text that begins with `=` as a formula."""
    for name, table in sheets:
        texts = (text for _, column in table.select_dtypes(exclude=["number", "bool"]).items() for text in column)
        if len(table) >= _MAX_ROWS or any(len(str(text)) > _MAX_TEXT_LENGTH for text in texts):
            raise ValueError(
                f"The table of {name!r} does not fit a sheet, which holds {_MAX_ROWS:,} rows and {_MAX_TEXT_LENGTH:,} "
                "characters in a cell. Write it as .tsv."
            )
    with open_partial_path(path) as partial:
        workbook = Workbook(write_only=True)
        for title, (_, table) in zip(generate_sheet_titles(name for name, _ in sheets), sheets, strict=True):
            sheet = workbook.create_sheet(title)
            sheet.freeze_panes = "A2"
            for index, (column, values) in enumerate(table.items(), 1):
                sample: Any = [] if pd.api.types.is_numeric_dtype(values) else values.head(_WIDTH_SAMPLE_ROWS).dropna()
                width = max(len(str(text)) for text in [column, *sample])
                sheet.column_dimensions[get_column_letter(index)].width = min(max(width + 2, _MIN_WIDTH), _MAX_WIDTH)
            for row in chain([table.columns], table.itertuples(index=False, name=None)):
                sheet.append([_build_cell(sheet, value) for value in row])
        workbook.save(partial)


def generate_sheet_titles(names: Iterable[str]) -> Iterator[str]:
    """Yield titles that Excel accepts: short, free of its reserved characters, and distinct in any letter case."""
    taken = {"history"}  # reserved by Excel
    for name in names:
        plain = _NOT_IN_TITLE.sub("_", name)
        endings = chain([""], (f" ({number})" for number in count(2)))
        titles = ((plain[: _MAX_TITLE_LENGTH - len(ending)].strip("' ") or "_") + ending for ending in endings)
        title = next(title for title in titles if title.casefold() not in taken)
        taken.add(title.casefold())
        yield title


def _build_cell(sheet: Any, value: Any) -> Any:
    if not isinstance(value, str):
        if pd.isna(value):
            return None
        # Excel has no infinite numbers. pandas and R read this text as one.
        if not math.isinf(value):
            return value
        value = "Inf" if value > 0 else "-Inf"
    cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(" ", value))
    # The format keeps a name from turning into a date when its cell is edited.
    cell.data_type, cell.number_format = "s", "@"
    return cell
