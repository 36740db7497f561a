"""Choosing labels in a stored table."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .result import Result


def filter_by_groups(table: pd.DataFrame, result: Result, rows: np.ndarray) -> pd.DataFrame:
    """Return the rows of these groups, in their order, with each group's `group_index` among `rows`."""
    groups = result.groups.loc[rows, ["factor", "group"]].assign(group_index=np.arange(len(rows)))
    return table.merge(groups).sort_values("group_index", kind="stable", ignore_index=True)


def get_row_count_per_group(requested: Any, option: str, group_count: int, max_count: int) -> int:
    """Return how many rows of each group a plot shows: as requested, or so that about 30 are shown in all."""
    if requested is not None and requested < 1:
        raise ValueError(f"{option} must be at least 1, not {requested!r}.")
    return int(np.clip(30 // max(group_count, 1), 1, max_count) if requested is None else requested)
