"""Finding modalities, and the per-cell annotation that belongs to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from resvae._messages import build_unknown_name_error, check_choice, format_names

Data = AnnData | MuData
Names = str | Sequence[str] | None


def as_list(names: Any) -> list[Any]:
    """Convert `None`, one name or several to a list."""
    if names is None:
        return []
    return list(names) if pd.api.types.is_list_like(names) else [names]


def get_modalities(data: Data, modality: Names = None) -> dict[str | None, AnnData]:
    """Return the chosen modalities by name. An AnnData is one modality, named `None`."""
    if isinstance(data, MuData):
        names = list(data.mod) if modality is None else as_list(modality)
        if not names:
            raise ValueError(f"modality={modality!r} names no modality.")
        for name in names:
            check_choice("modality", name, data.mod)
        return {name: cast("AnnData", data.mod[name]) for name in names}
    if not isinstance(data, AnnData):
        raise TypeError(f"Expected an AnnData or a MuData, not {type(data).__name__}.")
    if modality is not None:
        raise ValueError(f"modality={modality!r} needs a MuData, but this is an AnnData.")
    return {None: data}


def get_single_modality(data: Data, modality: str | None) -> tuple[str | None, AnnData]:
    """Return the only chosen modality, and its name."""
    chosen = get_modalities(data, modality)
    if len(chosen) > 1:
        raise ValueError(f"This works on one modality at a time. Choose among {format_names(chosen)} with modality=.")
    return next(iter(chosen.items()))


def get_modality_option(data: Data, modality: str | None, option: Any, *, default: Any = None) -> Any:
    """Return a modality's value from an option that may be a dict by modality."""
    if not isinstance(option, Mapping):
        return option
    if not isinstance(data, MuData):
        raise TypeError("Options can be dicts by modality only for a MuData.")
    for name in option:
        check_choice("modality", name, data.mod)
    return option.get(modality, default)


def get_obs_column(data: Data, modality: str | None, name: str) -> pd.Series:
    """Return a column for a modality's cells, in their order. Cells that it does not cover are missing."""
    column, source = _locate_entry(data, modality, "obs", name)
    # A lazily read table returns xarray columns.
    values = column if isinstance(column, pd.Series) else source.obs[[column.name]].to_memory()[column.name]
    return _align_cells(values, source, data, modality)


def get_obsm_table(data: Data, modality: str | None, name: str) -> pd.DataFrame:
    """Return an `obsm` entry for a modality's cells, in their order, with text as column names."""
    values, source = _locate_entry(data, modality, "obsm", name)
    values = values.to_memory() if hasattr(values, "to_memory") else values
    # CellRank's fate probabilities are an array with `names`.
    columns = values.columns if isinstance(values, pd.DataFrame) else getattr(values, "names", None)
    array = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
    table = pd.DataFrame(array, columns=columns).rename(columns=str)
    return _align_cells(table, source, data, modality, fill=0)


def match_cells(source: pd.Index, target: pd.Index) -> np.ndarray:
    """Return the index in `source` of each cell of `target`, or -1. Names that repeat match only in the same order."""
    if source.equals(target):
        return np.arange(len(target))
    return source.get_indexer(target) if source.is_unique else np.full(len(target), -1)


def _locate_entry(data: Data, modality: str | None, slot: Literal["obs", "obsm"], name: str) -> tuple[Any, Data]:
    """Look in the modality, then in the MuData, then under `modality:name`, then in the other modalities."""
    own_holder = data if modality is None else get_modalities(data)[modality]
    others = {} if modality is None else get_modalities(data)
    locations: dict[str, tuple[Data, Any]]
    locations = {f"{prefix}:{key}": (mod, key) for prefix, mod in others.items() for key in getattr(mod, slot).keys()}  # noqa: SIM118
    shared = {key: (data, key) for key in getattr(data, slot).keys()}  # noqa: SIM118
    locations = shared | locations | {key: (own_holder, key) for key in getattr(own_holder, slot).keys()}  # noqa: SIM118
    prefixed_names = [f"{prefix}:{name}" for prefix in others if f"{prefix}:{name}" in locations]
    if name not in locations and len(prefixed_names) != 1:
        raise build_unknown_name_error(f"{slot} {'column' if slot == 'obs' else 'entry'}", name, locations)
    source, key = locations[name if name in locations else prefixed_names[0]]
    return getattr(source, slot)[key], source


def _align_cells(values: Any, source: Data, data: Data, modality: str | None, fill: Any = np.nan) -> Any:
    cells = (data if modality is None else get_modalities(data)[modality]).obs_names
    values = values.set_axis(source.obs_names)
    if source.obs_names.equals(cells):
        return values
    if not source.obs_names.is_unique:
        raise ValueError("Labels cannot be matched to cells whose names repeat. Call obs_names_make_unique() first.")
    return values.reindex(cells, fill_value=fill)
