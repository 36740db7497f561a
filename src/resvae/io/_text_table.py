"""Tables as TSV or CSV, in which text stays text."""

from __future__ import annotations

import re
from pathlib import Path

import pandas as pd

from ._files import replace_atomically

# A spreadsheet would run these as formulas. A plain number, such as the label -1, is harmless. Leading
# apostrophes are matched too, so that the escape can be reversed.
_FORMULA = r"'*(?:(?![+-]?[0-9.]*\Z)\s*[=+@-]|\t)"


def write_text_table(table: pd.DataFrame, path: str | Path) -> None:
    """Write commas if the name ends in `.csv` or `.csv.gz`, and tabs otherwise."""
    text = {
        title: _escape_formulas(column) for title, column in table.items() if not pd.api.types.is_numeric_dtype(column)
    }
    table = table.assign(**text).set_axis(_escape_formulas(table.columns.to_series()).tolist(), axis="columns")
    separator = "," if Path(path).name.lower().removesuffix(".gz").endswith(".csv") else "\t"
    with replace_atomically(path) as file:
        table.to_csv(file, sep=separator, index=False, lineterminator="\n")


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that :func:`write_text_table` puts before a formula."""
    return text[1:] if text.startswith("'") and re.match(_FORMULA, text) else text


def _escape_formulas(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column)
    # Python's own engine, since Arrow's has no look-ahead. A bare carriage return would start a row unquoted.
    text = pd.Series(distinct, dtype=object).str.replace("\r", " ")
    safe = text.mask(text.str.match(_FORMULA).astype(bool), "'" + text)
    return pd.Series(safe.array.take(codes, allow_fill=True), column.index)
