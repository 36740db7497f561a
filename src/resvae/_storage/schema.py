"""The values that are stored. docs/format.md describes their layout in a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from resvae._inference.contrasts import ContrastSpec
from resvae._inference.evaluation import ContrastResults
from resvae._inference.fit import Fit
from resvae._inference.settings import RunSettings

FORMAT_VERSION = 3
TABLES = "resvae_tables"
"""The `uns` entry that holds every tool's tables."""
DEFAULT_KEY = "resvae"


@dataclass(frozen=True)
class FactorLabels:
    """All categories of a factor. A label keeps its index in `names` through any renaming."""

    names: list[str]
    column: str | None = None
    """The user's `obs` column, if the factor has one."""
    groupby: str | None = None
    """The column that scanpy reads: `column`, or a copy of it as text in the modality's `obs`."""
    cell_counts: list[float] = field(default_factory=list)
    codes_key: str | None = None
    """The `obsm` entry that holds `code_offset` plus the index of each cell's label at the time of the run."""
    code_offset: int = 0
    """Differs between runs and factors, so that concatenation cannot confuse their codes."""
    mismatch: str | None = None
    """How the cells' current labels contradict the result. It is set on reading, and is never stored."""


@dataclass(frozen=True)
class PinnedWeights:
    """Members' weights that are stored beside a fit, because today's formulas would not decode them from it."""

    values: np.ndarray
    """Members by rows by features."""


@dataclass(frozen=True)
class StoredResult:
    """What a tool found in one modality. Arrays follow the order of `members`, `tables.rows` and `features`."""

    features: pd.Index
    detected: np.ndarray
    """A mask of the features that were modelled."""
    members: pd.DataFrame
    """`member` (its index) and, for an ensemble, `seed`, `n_epochs` and `config` (JSON)."""
    history: pd.DataFrame
    """`member`, `epoch`, `loss`, `reconstruction`, `kl` and `validation` (NaN where nothing was validated)."""
    settings: RunSettings
    source: Fit | np.ndarray
    """What the tables were computed from: a fit, or weights of members by groups by features."""
    specs: list[ContrastSpec]
    """The contrasts that were evaluated on the fit."""
    tables: ContrastResults
    """For all levels of `within`."""
    identity: str
    """Distinguishes these rankings from any others, so that their dependents can be dropped with them."""
    labels: dict[str, FactorLabels] = field(default_factory=dict)
    """By factor, `within` included. Empty until the result is stored."""
    symbols: pd.Index | None = None
    """The gene symbol of each of `features`, if those are identifiers. Symbols may repeat."""
    pinned_weights: PinnedWeights | None = None


@dataclass(frozen=True)
class Dependency:
    """A result that a table was computed from. The table is stale once a field that is set here has changed."""

    key: str
    modality: str | None = None
    """`None` is the object that holds the table."""
    identity: str | None = None
    sets: str | None = None
    """A digest of the selected sets."""
    filter: str | None = None
    """A digest of the features that scanpy's filter kept."""
    table: str | None = None
    """Instead of a result: the slot of a table that must still exist."""


@dataclass(frozen=True)
class LabelSource:
    """A ranking whose labels a table uses, with their names by factor at the time when the table was written."""

    key: str
    identity: str
    names: dict[str, list[str]]


@dataclass(frozen=True)
class TableMetadata:
    """Everything about a tool's table but its rows."""

    name: str
    key: str | None
    """The result through which it is read. With `None`, any key reads it."""
    settings: dict[str, Any]
    dependencies: list[Dependency]
    label_sources: list[LabelSource]
    labels: FactorLabels | None = None
    """For a table that was computed from an `obs` column, and from no result."""
    shared_by: list[str] = field(default_factory=list)
    """For a table in a MuData's own `uns`: the modalities that it describes. The first names its labels."""


def is_result(entry: Any) -> bool:
    """Return whether a `uns` entry is a result, of any format."""
    return isinstance(entry, Mapping) and "format_version" in entry and "features" in entry


def get_table_slot(name: str, key: str | None) -> str:
    """Return a table's key in `uns[TABLES]`."""
    return name if key is None else f"{key}: {name}"
