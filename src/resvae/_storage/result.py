"""A stored result as the getters, tools and plots read it: for one level of `within`, with lookups by name."""

from __future__ import annotations

import json
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from resvae._config import Config
from resvae._data.modalities import as_list
from resvae._inference.contrasts import SHARED, ContrastSpec
from resvae._inference.effect_sizes import EffectSizeEstimator
from resvae._inference.evaluation import (
    ContrastResults,
    FeatureStatistics,
    build_contrast_matrices,
    build_effect_size_estimators,
    evaluate_contrasts,
    reselect_from_weights,
)
from resvae._inference.fit import Fit
from resvae._inference.rank_aggregation import Consensus
from resvae._inference.selection import Selection, SelectionCriteria
from resvae._inference.settings import RunSettings
from resvae._messages import build_unknown_name_error, check_choice, format_names
from resvae._threads import get_thread_count, map_in_threads

from .schema import StoredResult

Direction = Literal["up", "down"]


def get_direction_index(direction: str) -> int:
    """Return a direction's index on the leading axis of ranks, scores and selections."""
    check_choice("direction", direction, ("up", "down"))
    return int(direction == "down")


def parse_member_configs(members: pd.DataFrame) -> list[Config]:
    """Return the configurations in a table of members."""
    distinct = {text: Config(**json.loads(text)) for text in members["config"].unique()}
    return [distinct[text] for text in members["config"]]


@dataclass(frozen=True)
class Result(StoredResult):
    """A view of a stored result. Methods that compute return a new value."""

    level: int = SHARED
    """The level of `within` that `groups`, `consensus`, `evidence` and `selection` describe."""
    kept: np.ndarray | None = None
    """In a result that scanpy filtered: the shared groups by features, a mask of those that remain."""

    @classmethod
    def from_fit(
        cls,
        features: pd.Index,
        detected: np.ndarray,
        members: pd.DataFrame,
        history: pd.DataFrame,
        fit: Fit,
        specs: list[ContrastSpec],
        rule: SelectionCriteria,
        settings: RunSettings,
    ) -> Result:
        """Evaluate the contrasts on a fit."""
        settings = replace(settings, criteria=rule)
        tables = evaluate_contrasts(fit, detected, specs, rule, settings, get_thread_count(settings.n_jobs))
        return cls(features, detected, members, history, settings, fit, specs, tables, uuid.uuid4().hex)

    @property
    def display_names(self) -> pd.Index:
        """What a reader sees for each feature, and what gene sets and annotations are matched with."""
        return self.features if self.symbols is None else self.symbols

    @property
    def has_fit(self) -> bool:
        """Whether other contrasts can be evaluated, and cells scored."""
        return isinstance(self.source, Fit)

    @property
    def fit(self) -> Fit:
        """The decoded profiles and the sufficient statistics."""
        if not isinstance(self.source, Fit):
            raise ValueError(
                "This result holds its members' weights but no fit, which this function needs. "
                "Run rv.tl.ensemble again, or pass the key of such a run."
            )
        return self.source

    @property
    def rule(self) -> SelectionCriteria:
        """The criteria that selected the sets."""
        return self.settings.criteria

    @property
    def n_threads(self) -> int:
        """As many as the run was allowed."""
        return get_thread_count(self.settings.n_jobs)

    @property
    def configs(self) -> list[Config]:
        """Each member's configuration."""
        return parse_member_configs(self.members)

    @property
    def levels(self) -> list[str]:
        """The levels of `within`, if the run had any."""
        return [] if self.settings.within is None else self.fit.combinations.labels[self.settings.within]

    def select_level(self, level: Any) -> Result:
        """Return the result for one level of `within`. `None` gives the response that the levels share."""
        if level is None:
            return self if self.level == SHARED else replace(self, level=SHARED)
        if not self.levels:
            raise ValueError(f"within={level!r} was given, but this run has no levels. Pass within= to rv.tl.ensemble.")
        if self.kept is not None:
            raise ValueError("scanpy filtered only the shared response. Read a level from the unfiltered result.")
        check_choice(f"level of {self.settings.within!r}", str(level), self.levels)
        result = replace(self, level=self.levels.index(str(level)))
        if result.groups.empty:
            raise ValueError(f"The level {level!r} lacks the labels to compare, so it has no response of its own.")
        return result

    @cached_property
    def _level_tables(self) -> ContrastResults:
        return self.tables if self.settings.within is None else self.tables.select_level(self.level)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """`factor`, `group` and `n_cells`."""
        return self._level_tables.rows[["factor", "group", "n_cells"]]

    @property
    def replicates(self) -> pd.Series:
        """For each group, a description of the units that the test took as independent."""
        return self._level_tables.rows["replicates"]

    @property
    def consensus(self) -> Consensus:
        """Weights, ranks and RRA scores."""
        return self._level_tables.consensus

    @property
    def evidence(self) -> FeatureStatistics:
        """The statistics of the cells or samples."""
        return self._level_tables.evidence

    @cached_property
    def selection(self) -> Selection:
        """The sets, and the members' votes."""
        selection = self._level_tables.selection
        return selection if self.kept is None else replace(selection, selected=selection.selected & self.kept)

    @cached_property
    def specific(self) -> np.ndarray | None:
        """Groups by features, in a level of `within`: whether the response is significantly stronger than elsewhere."""
        if self.level == SHARED or self.evidence.log10_pval_specific is None:
            return None
        is_stronger = self.evidence.log10_pval_specific <= np.log10(self.rule.fdr or SelectionCriteria().fdr or 1)
        return is_stronger & self.selection.selected.any(axis=0)

    def get_rows(self, group: Any = None, factor: str | None = None) -> np.ndarray:
        """Return the row indices of one group, of several, or of all. A name that two factors share needs `factor`."""
        groups = self.groups
        if factor is not None:
            check_choice("factor", factor, groups["factor"].unique())
            groups = groups[groups["factor"] == factor]
        if group is None:
            return groups.index.to_numpy()
        rows = []
        for name in map(str, as_list(group)):
            matches = groups[groups["group"] == name]
            if matches.empty:
                raise build_unknown_name_error("group", name, groups["group"])
            if len(matches) > 1:
                raise ValueError(f"{name!r} is a label of {format_names(matches['factor'])}. Choose one with factor=.")
            rows.append(matches.index[0])
        return np.array(rows, dtype=int)

    def get_group_names(self, rows: np.ndarray) -> list[str]:
        """Return the names of these groups. Labels that two factors share are written `factor:label`."""
        groups = self.groups.iloc[rows]
        pairs = list(zip(groups["factor"].tolist(), groups["group"].tolist(), strict=True))
        factor_counts = Counter(group for _, group in set(pairs))
        return [f"{factor}:{group}" if factor_counts[group] > 1 else group for factor, group in pairs]

    def get_ranking(self, row: int, direction: Direction = "up", *, selected: bool = False) -> np.ndarray:
        """Return the indices of a group's features, best first."""
        direction_index = get_direction_index(direction)
        order = np.empty(len(self.features), int)
        order[self.consensus.rank[direction_index, row] - 1] = np.arange(len(self.features))
        if selected:
            return order[self.selection.selected[direction_index, row, order]]
        return order if self.kept is None else order[self.kept[row, order]]

    @cached_property
    def _estimators(self) -> list[tuple[EffectSizeEstimator, int]]:
        specs, within = [spec for spec in self.specs if spec.level == self.level], self.settings.within
        contrasts = build_contrast_matrices(self.fit, specs, within)
        estimators = build_effect_size_estimators(self.fit, contrasts, within, self.n_threads)
        return [(estimator, group) for estimator in estimators for group in estimator.contrast.reported_groups]

    def get_member_weights(self, rows: Any, features: Any = slice(None)) -> np.ndarray:
        """Return a new array of members by these groups by features. With a fit, it is decoded from that."""
        if not isinstance(self.source, Fit):
            return self.source[:, rows][..., features]
        if self.pinned_weights is not None:
            level_rows = np.flatnonzero(self.tables.rows["level"] == self.level)
            return self.pinned_weights.values[:, level_rows[rows]][..., features]
        estimators, member_count = self._estimators, len(self.members)
        weights = np.empty((member_count, len(rows), len(self.features[features])), np.float32)

        def fill_row(index: int) -> None:
            estimator, group = estimators[rows[index]]
            padded = np.zeros((member_count, len(self.features)), np.float32)
            padded[:, slice(None) if self.detected.all() else self.detected] = estimator.estimate_effects(group).weights
            weights[:, index] = padded[:, features]

        list(map_in_threads(fill_row, range(len(rows)), self.n_threads))
        return weights

    def evaluate_contrasts(self, specs: list[ContrastSpec]) -> Result:
        """Return the result of other contrasts on the same fit."""
        references = {spec.factor: spec.reference for spec in specs if spec.reference is not None}
        settings = replace(self.settings, reference=references)
        tables = evaluate_contrasts(self.fit, self.detected, specs, self.rule, settings, self.n_threads)
        unfiltered = replace(self, identity=uuid.uuid4().hex, level=SHARED, kept=None, pinned_weights=None)
        return replace(unfiltered, settings=settings, specs=specs, tables=tables)

    def reselect_features(self, rule: SelectionCriteria) -> Result:
        """Return the result with another selection. `fdr` does not apply to a result without p-values."""
        if self.kept is not None:
            raise ValueError("scanpy has filtered this result. Select under the original key, and filter again.")
        if np.isnan(self.tables.evidence.log10_pval).all():
            rule = replace(rule, fdr=None)
        if rule == self.rule:
            return self
        settings = replace(self.settings, criteria=rule)
        if isinstance(self.source, Fit):
            tables = evaluate_contrasts(self.source, self.detected, self.specs, rule, settings, self.n_threads)
        else:
            tables = reselect_from_weights(self.tables, self.source, self.detected, self.configs, rule)
        return replace(self, tables=tables, settings=settings, pinned_weights=None)
