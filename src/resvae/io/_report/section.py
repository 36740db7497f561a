"""The part of a result that one section of the page describes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from resvae._data.factors import convert_labels_to_text
from resvae._data.modalities import Data, get_obs_column
from resvae._inference.contrasts import ContrastSpec
from resvae._messages import UnknownNameError
from resvae._storage.result import Direction, Result
from resvae._storage.tables import list_table_names, read_table

from . import wording

PROGRAM_TABLE = "programs"


@dataclass(frozen=True)
class Section:
    """One factor of one result in one modality."""

    data: Data
    key: str
    modality: str | None
    result: Result
    factor: str
    anchor: str
    qualifier: str
    """Distinguishes its labels from those of other sections. It is empty if there is only one section."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords that select this section in a getter or a plot."""
        return {"factor": self.factor, "modality": self.modality, "key": self.key}

    @cached_property
    def rows(self) -> np.ndarray:
        """The indices of the factor's groups in the result."""
        return self.result.get_rows(factor=self.factor)

    @cached_property
    def specs(self) -> list[ContrastSpec]:
        """The contrasts of the factor."""
        return wording.get_factor_specs(self.result, self.factor)

    @cached_property
    def stored_tables(self) -> dict[str, pd.DataFrame]:
        """The tools' tables for the result, by name."""
        names = list_table_names(self.data, self.key, self.modality)
        return {name: read_table(self.data, self.key, name, self.modality) for name in names}

    @property
    def has_programs(self) -> bool:
        """Whether the groups are those of `rv.tl.find_programs`."""
        return not self.result.has_fit and "active_fraction" in self.stored_tables.get(PROGRAM_TABLE, ())

    @cached_property
    def cell_labels(self) -> pd.Series | None:
        """Each cell's label, if the factor has an `obs` column."""
        if (column := self.result.settings.columns.get(self.factor)) is None:
            return None
        try:
            return pd.Series(convert_labels_to_text(get_obs_column(self.data, self.modality, column)))
        except UnknownNameError:
            return None

    @property
    def omitted_labels(self) -> list[str]:
        """The labels that are in no contrast, each with its number of cells."""
        compared = {label for spec in self.specs for labels in spec.groups.values() for label in labels}
        sizes = {} if self.cell_labels is None else self.cell_labels.value_counts(sort=False)
        return [
            f"{label} ({wording.format_count(size, 'cell')})"
            for label, size in sizes.items()
            if size and label not in compared
        ]

    @property
    def directions(self) -> list[Direction]:
        """The directions to list. A control has no set, so only `"down"` lists what is higher in it."""
        return ["up"] if self.specs[0].reference is None else ["up", "down"]

    @property
    def shows_rivals(self) -> bool:
        """Whether the best markers are compared with their rivals, and not with a reference."""
        has_rivals = any(spec.reference is None and len(spec.groups) > 2 for spec in self.specs)
        return has_rivals and self.result.evidence.rival is not None

    @cached_property
    def levels(self) -> list[str]:
        """The levels of `within` that have a response. A result that scanpy filtered has only the shared one."""
        rows = self.result.tables.rows
        indices = set(rows["level"][rows["factor"] == self.factor]) if self.result.kept is None else set()
        return [level for index, level in enumerate(self.result.levels) if index in indices]

    def format_label(self, group: str, level: str | None = None, change: str = "") -> str:
        """Return a name for a group's table that is unique on the page."""
        name = group if level is None else f"{group} in {level}"
        details = ", ".join(filter(None, [change, self.qualifier]))
        return f"{name} ({details})" if details else name

    def format_anchor(self, level_index: int, row: int) -> str:
        """Return the HTML id of the group in this `row` of a level's result."""
        return f"{self.anchor}-{level_index + 1}-{row}"
