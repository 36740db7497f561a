"""The page's tables. They are stored as compressed JSON, and the browser lays out only the rows that it shows."""

from __future__ import annotations

import base64
import gzip
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from resvae._storage.result import Result

from .columns import COLUMNS, Column

_TOTAL_ROWS, _MIN_ROWS = 100_000, 1000  # a row adds about 30 bytes, so the page stays small enough to mail
# These are never truncated, or a search would report a low-ranked marker as unselected.
_SEARCHED_COLUMNS = ("feature", "identifier", "gene", "rank")
_MIN_PVALUE = 1e-300  # a spreadsheet reads much smaller numbers as 0
_DECIMALS = {"count": 0, "number": 2, "percent": 3, "p": 3}
_COMPRESSION_LEVEL = 4

type EncodedTable = dict[str, np.ndarray]


def encode_table(table: pd.DataFrame) -> EncodedTable:
    """Return the columns that the page explains, ready for JSON. A feature is named by its `symbol`, if it has one."""
    if {"feature", "symbol"} <= set(table):
        table = table.assign(identifier=table["feature"], feature=table["symbol"].fillna(table["feature"]))
    return {name: encode_column(table[name], column.kind) for name, column in COLUMNS.items() if name in table}


def encode_column(column: pd.Series, kind: str) -> np.ndarray:
    """Encode p-values as their log10, missing numbers as `None`, and infinite ones as text."""
    if kind == "text":
        return column.astype("string").fillna("").to_numpy(object)
    numbers = column.to_numpy(dtype=float, na_value=np.nan)
    if kind == "p":
        numbers = np.log10(np.maximum(numbers, _MIN_PVALUE))
    is_finite, decimals = np.isfinite(numbers), _DECIMALS.get(kind, 0)
    values = np.where(is_finite, numbers, 0).round(decimals).astype(float if decimals else int)
    if not is_finite.all():
        values = values.astype(object)
        values[np.isnan(numbers)] = None
        values[numbers == np.inf], values[numbers == -np.inf] = "Infinity", "-Infinity"
    return values


def take_rows(table: EncodedTable, rows: np.ndarray, omitted_columns: tuple[str, ...] = ()) -> EncodedTable:
    """Return these rows of the other columns."""
    return {name: values[rows] for name, values in table.items() if name not in omitted_columns}


@dataclass
class PageData:
    """Collects what the page's scripts show and search."""

    tables: list[dict[str, Any]] = field(default_factory=list)
    feature_lists: list[dict[str, Any]] = field(default_factory=list)

    def add_table(self, name: str, anchor: str, table: EncodedTable, *, is_set: bool = False) -> int:
        """Add a table, and return its index. `is_set` marks the selected features of a label."""
        length = len(next(iter(table.values())))
        self.tables.append({"name": name, "anchor": anchor, "isSet": is_set, "length": length, "values": table})
        return len(self.tables) - 1

    def add_features(self, measured: pd.Index, result: Result, rejections: list[dict[str, Any]]) -> None:
        """Add the features of one modality, so that a search can say why one is in no set."""
        order = np.argsort(~result.detected, kind="stable")
        masked = measured.difference(result.features, sort=False).tolist()
        self.feature_lists.append(
            {
                # The detected features come first, then the undetected ones, and then those outside the result.
                "names": result.display_names[order].tolist() + masked,
                "identifiers": None if result.symbols is None else result.features[order].tolist() + masked,
                "detectedCount": int(result.detected.sum()),
                "modelledCount": len(order),
                "rejections": rejections,
            }
        )

    def get_used_columns(self) -> dict[str, Column]:
        """Return the columns that any table has."""
        parts = [*self.tables, *(part for features in self.feature_lists for part in features["rejections"])]
        names = {name for part in parts for name in part["values"]}
        return {name: column for name, column in COLUMNS.items() if name in names}

    def serialize(self) -> str:
        """Return JSON, compressed and in base64. No text of the user's can be read as markup in it."""
        long_table_count = sum(table["length"] > _MIN_ROWS for table in self.tables)
        max_rows = max(_TOTAL_ROWS // max(long_table_count, 1), _MIN_ROWS)
        content = {
            "columns": {name: vars(column) for name, column in COLUMNS.items()},
            "minPValue": _MIN_PVALUE,
            "tables": [_truncate_table(table, max_rows) for table in self.tables],
            "featureLists": self.feature_lists,
        }
        text = json.dumps(content, separators=(",", ":"), allow_nan=False, default=np.ndarray.tolist)
        return base64.b64encode(gzip.compress(text.encode(), _COMPRESSION_LEVEL, mtime=0)).decode()


def _truncate_table(table: dict[str, Any], max_rows: int) -> dict[str, Any]:
    values = {
        name: column if name in _SEARCHED_COLUMNS else column[:max_rows] for name, column in table["values"].items()
    }
    return table | {"listed": min(table["length"], max_rows), "values": values}
