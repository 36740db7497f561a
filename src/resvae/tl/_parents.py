"""Reading the user's own tree of labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from resvae._data.factors import convert_labels_to_text
from resvae._messages import build_unknown_name_error, format_names, warn

_MIN_AGREEMENT = 0.8  # the fraction of a label's cells with one parent; two annotations disagree on a few cells


def read_parents_from_column(cell_labels: pd.Categorical, column: pd.Series, labels: list[str]) -> list[list[str]]:
    """Return each label's ancestors: the value that most of its cells have, if they have any."""
    counts = pd.crosstab(cell_labels, convert_labels_to_text(column))
    counts = counts[counts.index.isin(labels) & counts.any(axis=1)]
    ambiguous = counts.index[counts.max(axis=1) < _MIN_AGREEMENT * counts.sum(axis=1)]
    if counts.empty or len(ambiguous) > len(counts) / 2:
        raise ValueError(
            f"parents={column.name!r} is not a coarser grouping of the labels: most have no single value in it. "
            "Pass a column in which the cells of a label agree, or a dict."
        )
    if len(ambiguous):
        warn(f"The cells of {format_names(ambiguous)} differ in {column.name!r}. Each gets its most frequent value.")
    parent = counts.idxmax(axis=1)
    return [[parent[label]] if label in parent.index else [] for label in labels]


def read_parents_from_dict(parents: Mapping[Any, Any], labels: list[str]) -> list[list[str]]:
    """Return each label's ancestors from the root down. An entry is `parent: [children]` or `child: parent`."""
    parent_of: dict[str, str] = {}
    for name, value in parents.items():
        if isinstance(value, Mapping):
            raise ValueError(f"parents[{name!r}] is a dict. List its children, and give those entries of their own.")
        pairs = [(child, name) for child in value] if pd.api.types.is_list_like(value) else [(name, value)]
        for child, parent in ((str(child), str(parent)) for child, parent in pairs if not pd.isna(parent)):
            if parent_of.setdefault(child, parent) != parent:
                raise ValueError(
                    f"In parents, {child!r} is under {format_names([parent_of[child], parent])}. Give it one parent."
                )
    if unknown := set(parent_of).difference(labels, parent_of.values()):
        raise build_unknown_name_error("label", min(unknown), labels)

    def get_ancestors(name: str) -> list[str]:
        path = [parent_of[name]] if name in parent_of else []
        while path and (parent := parent_of.get(path[0], path[0])) != path[0]:
            if parent in path:
                raise ValueError(
                    f"In parents, {format_names(path)} are each other's ancestors. Remove one of those entries."
                )
            path.insert(0, parent)
        return path

    return list(map(get_ancestors, labels))
