"""Which groups and features a plot shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from resvae._data.modalities import Data, as_list
from resvae._genomics.gene_names import get_name_variants
from resvae._genomics.modalities import get_peak_genes, get_table_level, get_table_modality
from resvae._inference.selection import is_count
from resvae._messages import build_unknown_name_error, format_names
from resvae._storage.result import Direction, Result, get_direction_index
from resvae._storage.results import get_result_modality, read_result
from resvae._storage.tables import read_table

from ._blocks import Blocks
from ._common import append_gene_names, finish_plot, get_group_colors, set_level_title
from ._notes import annotate_missing_groups, draw_empty_axes

Features = Sequence[str] | Mapping[str, Sequence[str]] | None
_TOTAL_FEATURE_COUNT = 48  # they fit the width of a page
_MAX_BLOCK_SIZE = 20  # more would crowd a page
_NO_FEATURES = "`features` is empty. Name at least one."
NEUTRAL_COLOR = (0.4, 0.4, 0.4, 1.0)  # the colour of a block that is no label's


@dataclass(frozen=True)
class GroupSelection:
    """Some groups of a result."""

    data: Data
    key: str
    modality: str | None
    result: Result
    rows: np.ndarray

    @classmethod
    def from_result(
        cls, data: Data, groups: Any, factor: str | None, modality: str | None, key: str, within: Any = None
    ) -> GroupSelection:
        """Resolve the arguments that every plot of a result takes."""
        modality = get_result_modality(data, key, modality)
        result = read_result(data, key, modality, within)
        if not len(rows := pd.unique(result.get_rows(groups, factor))):
            raise ValueError("`groups` is empty. Name some labels, or pass None to draw all.")
        return cls(data, key, modality, result, rows)

    @classmethod
    def from_table(
        cls,
        data: Data,
        name: str,
        columns: list[str],
        groups: Any,
        factor: str | None,
        modality: str | None,
        key: str,
        within: Any = None,
    ) -> tuple[GroupSelection, pd.DataFrame]:
        """Return a tool's table that has these columns, after the groups in its modality and its level."""
        modality = get_table_modality(data, key, name, modality)
        table = read_table(data, key, name, modality)
        if missing := [column for column in columns if column not in table]:
            raise ValueError(f"The table {name!r} is not one that this plot draws: it lacks {format_names(missing)}.")
        return cls.from_result(data, groups, factor, modality, key, get_table_level(table, name, within)), table

    @cached_property
    def names(self) -> list[str]:
        """The names of the groups."""
        return self.result.get_group_names(self.rows)

    @cached_property
    def colors(self) -> np.ndarray:
        """An RGBA row for each group."""
        return get_group_colors(self.data, self.modality, self.result)[self.rows]

    def has_set(self, direction: Direction = "up") -> np.ndarray:
        """Mask the groups for which any feature is selected."""
        return self.result.selection.selected[get_direction_index(direction), self.rows].any(axis=1)

    def note_empty_sets(self, ax: Axes, direction: Direction = "up") -> None:
        """Say below the axes for which groups nothing is selected."""
        annotate_missing_groups(ax, list(compress(self.names, ~self.has_set(direction))), len(self.rows))

    def list_missing_groups(self, lines: pd.DataFrame) -> list[str]:
        """Name the groups whose `group_index` is on none of these lines."""
        return list(compress(self.names, ~np.isin(range(len(self.rows)), lines["group_index"])))

    def blocks(
        self,
        n_features: int | None,
        features: Features,
        direction: Direction,
        *,
        selected: bool,
        distinct: bool = False,
    ) -> Blocks:
        """Return the named features, or each group's best. With `distinct`, no two groups show the same feature."""
        if features is None:
            n_features = get_block_size(n_features, max(int(np.sum(self.has_set(direction) | (not selected))), 1))
            rankings = [self.result.get_ranking(row, direction, selected=selected) for row in self.rows]
            best = [ranking[:n_features] for ranking in rankings]
            if distinct:
                weights = [
                    np.abs(self.result.consensus.weight[row, ranking])
                    for row, ranking in zip(self.rows, rankings, strict=True)
                ]
                best = assign_distinct_features(rankings, weights, n_features)
            # A group whose features are all in other blocks has a set, so it must not be listed as empty.
            kept = [index for index, ranking in enumerate(rankings) if len(best[index]) or not len(ranking)]
            return self.build_blocks({self.names[index]: best[index] for index in kept}, self.colors[kept])
        if not isinstance(features, Mapping):
            positions = self.get_feature_indices(features)
            return Blocks(positions, self.feature_names(positions), {}, self.colors[:0])
        by_block = {str(name): self.get_feature_indices(names) for name, names in features.items() if len(names)}
        if not by_block:
            raise ValueError(_NO_FEATURES)
        by_group = dict(zip(self.names, self.colors, strict=True))
        return self.build_blocks(by_block, np.array([by_group.get(name, NEUTRAL_COLOR) for name in by_block]))

    def build_blocks(self, by_block: Mapping[str, np.ndarray], colors: np.ndarray) -> Blocks:
        """Lay out the features at these positions."""
        positions = np.concatenate(list(by_block.values()))
        sizes = {name: len(block) for name, block in by_block.items()}
        return Blocks(positions, self.feature_names(positions), sizes, colors)

    def get_feature_indices(self, features: Any) -> np.ndarray:
        """Return the indices of one feature or several, by identifier or symbol. A repeated symbol is its first."""
        if not (names := as_list(features)):
            raise ValueError(_NO_FEATURES)
        variants = get_name_variants(self.result.features, self.result.symbols)
        known = variants[0].append(variants[1:])
        is_first = ~known.duplicated()
        indices = known[is_first].get_indexer(names)
        if (indices < 0).any():
            raise build_unknown_name_error("feature", names[indices.argmin()], known[is_first])
        return np.flatnonzero(is_first)[indices] % len(self.result.features)

    def feature_names(self, positions: np.ndarray) -> list[str]:
        """Name these features by their symbols, and annotated peaks with their nearest gene."""
        genes = get_peak_genes(self.data, self.key, self.modality, self.result)
        return append_gene_names(self.result.display_names[positions], genes)

    def get_member_weights(self, features: np.ndarray) -> np.ndarray:
        """Return members by groups by these features."""
        return self.result.get_member_weights(self.rows, features)

    def finish_plot(self, ax: Axes, show: bool | None) -> Axes:
        """Name the level, and show the figure."""
        set_level_title(ax, self.result)
        return finish_plot(ax, show)

    def draw_empty_plot(self, ax: Axes | None, show: bool | None) -> Axes:
        """Draw only the statement that all these sets are empty."""
        return self.finish_plot(draw_empty_axes(ax, self.names), show)


def assign_distinct_features(rankings: list[np.ndarray], weights: list[np.ndarray], size: int) -> list[np.ndarray]:
    """Return up to `size` features of each ranking. A feature goes to its best rank, and then to its largest weight."""
    depth = size * len(rankings)  # the other blocks cannot take more than this from a ranking
    candidates = sorted(
        (rank, -weight, block, feature)
        for block, (ranking, block_weights) in enumerate(zip(rankings, weights, strict=True))
        for rank, (feature, weight) in enumerate(
            zip(ranking[:depth].tolist(), block_weights[:depth].tolist(), strict=True)
        )
    )
    blocks: list[list[int]] = [[] for _ in rankings]
    assigned = set()
    for _, _, block, feature in candidates:
        if feature not in assigned and len(blocks[block]) < size:
            blocks[block].append(feature)
            assigned.add(feature)
    return [np.array(block, int) for block in blocks]


def get_block_size(n_features: int | None, n_blocks: int) -> int:
    """Return how many features each block has at most."""
    if n_features is None:
        return min(max(_TOTAL_FEATURE_COUNT // n_blocks, 1), _MAX_BLOCK_SIZE)
    if not is_count(n_features):
        raise ValueError(f"n_features must be a whole number of at least 1, not {n_features!r}.")
    return n_features
