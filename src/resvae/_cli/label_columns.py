"""Parsing the text of a label file's columns as labels, numbers or memberships."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd

from resvae._messages import format_names

_SORTED_DIGITS = 12  # more than any cluster's number has
_ROUNDING_PERCENT = 2  # what a row of percentages may gain or lose by rounding
_DECIMAL = r"[.,%]|[eE]-"
_THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:,\d{3})+"
# Seurat's, Signac's and scanpy's measures of a cell, which can lie between 0 and 1 as memberships do.
_CELL_MEASURE = re.compile(
    r"^(nCount_|nFeature_|percent[._]|pct_|seurat_clusters$|(S|G2M)[._]score$)|_snn_res\.|doublet[._]?score", re.I
)


def parse_labels(column: pd.Series) -> pd.Categorical:
    """Return a column's labels in natural order, refusing spellings that differ only in case."""
    names = pd.Series(column.dropna().unique(), dtype=object)
    alike = names[names.str.casefold().duplicated(keep=False)]
    # Only a table that resvae wrote has categorical columns, and its spelling is exact.
    if len(alike) and not isinstance(column.dtype, pd.CategoricalDtype):
        raise ValueError(
            f"The labels {format_names(sorted(alike, key=str.casefold))} differ only in case. Spell each one way."
        )
    order = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(_SORTED_DIGITS), name))
    return pd.Categorical(column.astype(object), order)


def parse_batches(column: pd.Series) -> pd.Categorical | pd.Series:
    """Return decimal numbers as floats, and anything else, integers included, as labels."""
    text, numbers = column.dropna().astype(str), _parse_numbers(column)
    is_number = numbers[column.notna()].notna()
    is_decimal = is_number & text.str.contains(_DECIMAL)
    if not is_decimal.any() or is_number.mean() < 1 / 2:
        return parse_labels(column)
    return parse_measurements(column)


def parse_measurements(column: pd.Series) -> pd.Series:
    """Return a column as floats, refusing text and ambiguous commas."""
    text, numbers = column.dropna().astype(str), _parse_numbers(column)
    if len(invalid := text[numbers[column.notna()].isna()]):
        raise ValueError(
            f"The column {column.name!r} must hold numbers, but also has {invalid.iloc[0]!r}. "
            "Write plain numbers, and NA where one is missing."
        )
    decimals = text[text.str.contains(_DECIMAL)]
    if len(decimals) and decimals.str.fullmatch(_THOUSANDS).all():
        raise ValueError(
            f"In the column {column.name!r}, the comma of {decimals.iloc[0]!r} may mark decimals or "
            "thousands. Write the numbers with a decimal point and no other mark."
        )
    return numbers


def parse_metadata(column: pd.Series) -> pd.Categorical | pd.Series:
    """Return a column that no option names: as numbers if it holds plain ones, and otherwise as it is."""
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    return numbers if numbers.count() == column.count() else pd.Categorical(column)


def parse_memberships(path: Path, table: pd.DataFrame, *, declared: bool = False) -> pd.DataFrame:
    """Return the table as numbers, which must look like memberships unless the user `declared` them to be."""
    hint = f"{path} has the columns {format_names(table.columns)}. Choose the labels with --groupby."
    numbers = table.apply(_parse_numbers)
    is_text = numbers.isna() & table.notna()
    if is_text.any(axis=None):
        name = is_text.any().idxmax()
        raise ValueError(f"{hint} They are no memberships, as {name!r} holds {table[name][is_text[name]].iloc[0]!r}.")
    if not declared and not _look_like_memberships(numbers.dropna(how="all")):
        raise ValueError(
            f"{hint} They look like measurements or cluster numbers. If they are memberships, add --memberships NAME."
        )
    incomplete = table.isna().any(axis=1) & table.notna().any(axis=1)
    if incomplete.any():
        raise ValueError(f"{path} lacks some memberships of {incomplete.idxmax()!r}. Write 0 for no membership.")
    return numbers.fillna(0)


def _look_like_memberships(numbers: pd.DataFrame) -> bool:
    """Return whether all are proportions, or percentages that add up to 100 in the typical cell."""
    if numbers.min(axis=None) < 0 or any(map(_CELL_MEASURE.search, numbers.columns)):
        return False
    totals = numbers.sum(axis=1)
    return bool(numbers.max(axis=None).round(3) <= 1 or abs(totals[totals > 0] - 100).median() <= _ROUNDING_PERCENT)


def _parse_numbers(column: pd.Series) -> pd.Series:
    """Read decimal points, decimal commas and percentages. What is no number is missing."""
    text = column.astype(object).fillna("").astype(str)
    numbers = pd.to_numeric(text.str.rstrip("% ").str.replace(",", "."), errors="coerce").astype(float)
    return numbers.mask(text.str.endswith("%"), numbers / 100).where(np.isfinite(numbers))
