"""Which sets a plot of overlaps shows."""

from __future__ import annotations

from typing import Any

import pandas as pd

from resvae._data.modalities import Data
from resvae._messages import format_names
from resvae._storage.result import Direction
from resvae.get._table import table

from ._common import get_palette
from ._top_features import GroupSelection


def filter_by_labels(stored: pd.DataFrame, column: str, requested_groups: GroupSelection) -> pd.DataFrame:
    """Keep a table's rows about the chosen labels, whether or not it names them with their factor."""
    groups = requested_groups.result.groups.iloc[requested_groups.rows]
    kept = stored[stored[column].isin([*groups["group"], *(groups["factor"] + ":" + groups["group"])])]
    if kept.empty:
        raise ValueError(
            f"The table has nothing on {format_names(requested_groups.names)}. Run its tool for their factor."
        )
    return kept


def read_named_sets(
    data: Data,
    groups: Any,
    overlap: str | None,
    factor: str | None,
    within: Any,
    modality: str | None,
    direction: Direction,
    key: str,
) -> tuple[GroupSelection, dict[str, set[str]], list[Any]]:
    """Return the labels, their sets and their colours. With a stored overlap, the sets are those in each source."""
    if overlap is None:
        requested_groups = GroupSelection.from_result(data, groups, factor, modality, key, within)
        ranked = (requested_groups.result.get_ranking(row, direction, selected=True) for row in requested_groups.rows)
        sets = {
            name: set(requested_groups.result.features[best])
            for name, best in zip(requested_groups.names, ranked, strict=True)
        }
        return requested_groups, sets, [tuple(color) for color in requested_groups.colors]
    requested_groups, pairs = GroupSelection.from_table(
        data, overlap, ["group_a"], groups, factor, modality, key, within
    )
    pairs = filter_by_labels(pairs, "group_a", requested_groups)
    features = table(data, f"{overlap}_features", modality=requested_groups.modality, key=key)
    features = features[features["partner"].isin(pairs["group_a"])]
    # An empty set has no rows among the features, but is still drawn.
    same_name_pairs = pairs[pairs["group_a"] == pairs["group_b"]]
    sets = {f"{key}: {name}": set() for name in pairs["group_a"]}
    sets |= {f"{row.source_b}: {row.group_b}": set() for row in same_name_pairs.itertuples()}
    for (source, name), listed in features.groupby(["source", "group"], sort=False)["feature"]:
        sets[f"{source}: {name}"] = set(listed)
    return requested_groups, sets, get_palette(len(sets))
