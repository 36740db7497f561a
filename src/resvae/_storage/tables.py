"""The tools' tables. Each records the results that it depends on, and is dropped when one of them changes."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from mudata import MuData

from resvae._data.modalities import Data, Names, as_list, get_modalities, get_single_modality
from resvae._messages import UnknownNameError, build_unknown_name_error, format_names

from .labels import find_obs_column, get_codes_key, record_labels
from .layout import get_result_key
from .manifest import add_manifest
from .packing import pack, unpack
from .renaming import SOURCE_COLUMNS, Renames, build_label_renames, has_changes, rename_table
from .scanpy_view import compute_filter_digest
from .schema import DEFAULT_KEY, FORMAT_VERSION, TABLES, Dependency, LabelSource, TableMetadata, get_table_slot
from .store import Store, check_format, extract_current

logger = logging.getLogger("resvae")


def check_table_name(name: str) -> None:
    """Raise if a table cannot be saved under this name."""
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"key_added must be text without '/', not {name!r}.")


def write_table(
    data: Data,
    key: str | None,
    name: str,
    table: pd.DataFrame,
    *,
    modality: str | None = None,
    settings: Mapping[str, Any] | None = None,
    source_keys: Iterable[str] | None = None,
    uses_sets: bool = True,
    linked_modality: Names = None,
    shared_by: Sequence[str] = (),
) -> None:
    """Store a tool's tidy table. Columns and settings that hold labels follow renames; `renaming` lists their names.

    Parameters
    ----------
    key
        The result through which the table is read, or `None`.
    source_keys
        The keys of the results that it was computed from. The default is `key`.
    uses_sets
        Whether a new selection makes it stale.
    linked_modality
        Further modalities on whose result under `key` it depends.
    shared_by
        Instead of `modality`: the modalities of a table that is stored once, in the MuData's own `uns`.
    """
    if shared_by:
        modality, linked_modality = shared_by[0], shared_by[1:]
    candidates = [each for each, adata in get_modalities(data, modality).items() if get_result_key(adata.uns, key)]
    modality = get_single_modality(data, candidates[0] if len(candidates) == 1 else modality)[0]
    store, settings = Store(data, modality), dict(settings or {})
    store.refresh_views()
    compared = [source for column in SOURCE_COLUMNS.values() if column in table for source in table[column].unique()]
    keys = [*(as_list(key) if source_keys is None else source_keys), *compared]
    keys = [source for source in dict.fromkeys(keys) if source in store.adata.uns]
    sources = [(store, source) for source in keys] + [(Store(data, other), key) for other in as_list(linked_modality)]
    dependencies = [
        replace(
            _describe_result(source_store, result_key, uses_sets=uses_sets),
            modality=None if source_store is store and not shared_by else source_store.modality,
        )
        for source_store, source in sources
        if (result_key := source_store.get_result_key(source))
    ]
    labels, groupby = None, settings.get("groupby")
    if not keys and (values := find_obs_column(data, modality, groupby)) is not None:
        codes_key = get_codes_key(f"{TABLES}_{name}")
        labels, codes = record_labels(values, str(groupby), str(groupby), codes_key, uuid.uuid4().hex)
        store.obsm[codes_key] = codes[:, None]
    label_sources = [_get_label_source(store, source) for source in keys]
    metadata = TableMetadata(name, key, settings, dependencies, label_sources, labels, list(shared_by))
    entry = {"format_version": FORMAT_VERSION, "metadata": pack(metadata), "table": pack(table)}

    # The new table replaces those that the same call of `rv.get.table` would return.
    other_keys = [DEFAULT_KEY, *keys] if key is None else [None] if key == DEFAULT_KEY else []
    slots = {get_table_slot(name, other) for other in [key, *other_keys]}
    store.tables = {slot: stored for slot, stored in store.tables.items() if slot not in slots}
    if not shared_by:
        store.tables[get_table_slot(name, key)] = entry
    store.commit()
    for other in shared_by[1:]:
        _drop_modality_tables(Store(data, other), slots)
    _update_shared_tables(data, slots, {get_table_slot(name, key): entry} if shared_by else {})


def drop_table(data: Data, key: str, name: str, modality: str | None = None) -> None:
    """Drop a table, if there is one, so that replacing its result does not report it as lost."""
    _drop_modality_tables(Store(data, modality), {get_table_slot(name, key)})
    _update_shared_tables(data, {get_table_slot(name, key)}, {})


def drop_stale_tables(data: Data) -> None:
    """Drop the tables whose results were replaced or selected again."""
    while stale := [table for table in _Catalog(data).list_tables() if table.is_stale]:
        names = format_names(dict.fromkeys(table.metadata.name for table in stale))
        logger.warning(
            "These tables depended on the previous result and are dropped; run their tools again: %s.", names
        )
        for modality in get_modalities(data):
            slots = {table.slot for table in stale if table.modality == modality and not table.metadata.shared_by}
            _drop_modality_tables(Store(data, modality), slots)
        _update_shared_tables(data, {table.slot for table in stale if table.metadata.shared_by}, {})


def list_table_names(data: Data, key: str, modality: str | None = None) -> list[str]:
    """List the tables of a result, and those that belong to none."""
    return list(dict.fromkeys(name for _, name in _Catalog(data).find_tables(key, modality)))


def list_table_modalities(data: Data, key: str, name: str, modality: str | None = None) -> list[str | None]:
    """List the modalities that have a table, or raise if none does."""
    return [table.modality for table in _Catalog(data).get_tables(key, name, modality)]


def read_table(data: Data, key: str, name: str, modality: str | None = None) -> pd.DataFrame:
    """Return a stored table, with the tool's settings in `attrs`. Several modalities must hold the same one."""
    catalog = _Catalog(data)
    tables = catalog.get_tables(key, name, modality)
    first, *others = map(catalog.read, {id(table.entry): table for table in tables}.values())
    if not all(first.equals(other) for other in others):
        modalities = format_names(table.modality for table in tables)
        raise ValueError(f"There are tables {name!r} for {modalities}. Choose one with modality=.")
    return first


@dataclass(frozen=True)
class _StoredTable:
    modality: str | None
    slot: str
    entry: Mapping[str, Any]
    metadata: TableMetadata
    is_stale: bool


class _Catalog:
    """The tables of all modalities. A table in the MuData's own `uns` is listed under each that shares it."""

    def __init__(self, data: Data) -> None:
        self.data, self.get_store = data, cache(lambda modality: Store(data, modality))
        self.describe_result = cache(_describe_result)
        self.shared = extract_current(data.uns.get(TABLES, {})) if isinstance(data, MuData) else {}

    def list_tables(self, modality: str | None = None) -> list[_StoredTable]:
        tables = []
        for each in get_modalities(self.data, modality):
            for slot, entry in [*self.shared.items(), *self.get_store(each).tables.items()]:
                metadata = unpack(TableMetadata, entry["metadata"])
                if not metadata.shared_by or each in metadata.shared_by:
                    is_stale = any(self._has_changed(item, each, metadata) for item in metadata.dependencies)
                    tables.append(_StoredTable(each, slot, entry, metadata, is_stale))
        return tables

    def find_tables(self, key: str, modality: str | None) -> dict[tuple[str | None, str], _StoredTable]:
        """Return by modality and name the tables that `key` reads. Its own precede those that have no key."""
        tables = [table for table in self.list_tables(modality) if not table.is_stale]
        found = {(table.modality, table.metadata.name): table for table in tables if table.metadata.key is None}
        return found | {(table.modality, table.metadata.name): table for table in tables if table.metadata.key == key}

    def get_tables(self, key: str, name: str, modality: str | None) -> list[_StoredTable]:
        found = self.find_tables(key, modality)
        if tables := [table for table in found.values() if table.metadata.name == name]:
            return tables
        for adata in get_modalities(self.data, modality).values():
            for slot in (name, get_table_slot(name, key)):
                check_format(adata.uns.get(TABLES, {}).get(slot, {}), "table")
        error = build_unknown_name_error("table", name, [name for _, name in found])
        raise UnknownNameError(f"{error} Run the tool that makes it first, on the result under the key {key!r}.")

    def read(self, stored: _StoredTable) -> pd.DataFrame:
        """Return the table under its labels' current names."""
        metadata, table = stored.metadata, unpack(pd.DataFrame, stored.entry["table"])
        table.attrs = metadata.settings
        store = self.get_store(next((m for m in metadata.shared_by if m in get_modalities(self.data)), stored.modality))
        by_source: dict[str, Renames] = {}
        for source in metadata.label_sources:
            if (current := _get_label_source(store, source.key)).identity == source.identity:
                by_source[source.key] = build_label_renames(source.names, current.names)
        if metadata.labels is not None and not by_source:
            names = store.resolve_factor_labels(metadata.labels).names
            by_source[""] = build_label_renames({"": metadata.labels.names}, {"": names})
        if not any(map(has_changes, by_source.values())):
            return table
        result_key = store.get_result_key(next(iter(by_source)))
        return rename_table(table, by_source, result_key and store.get_settings(result_key).within)

    def _has_changed(self, dependency: Dependency, modality: str | None, metadata: TableMetadata) -> bool:
        if dependency.modality is not None and dependency.modality not in getattr(self.data, "mod", {}):
            return False  # the table's modality was taken out of its MuData
        store = self.get_store(dependency.modality or modality)
        if dependency.table is not None:
            return dependency.table not in store.tables
        if dependency.key not in store.results:
            return dependency.key == metadata.key  # deleting a result takes only the tables that are read through it
        current = self.describe_result(store, dependency.key, uses_sets=dependency.sets is not None)
        return replace(current, modality=dependency.modality) != dependency


def _describe_result(store: Store, key: str, *, uses_sets: bool) -> Dependency:
    entry = store.results[key]
    sets = str(entry["sets"]) if uses_sets else None
    return Dependency(key, identity=str(entry["identity"]), sets=sets, filter=compute_filter_digest(store.views[key]))


def _get_label_source(store: Store, key: str) -> LabelSource:
    """Return the current names of a result's groups, or of those of another tool's ranking."""
    if (result_key := store.get_result_key(key)) and store.get_owner_key(result_key):
        return LabelSource(key, str(store.results[result_key]["identity"]), store.get_group_names(result_key))
    entry = store.adata.uns.get(key)
    records = entry.get("names") if isinstance(entry, Mapping) else None
    if isinstance(records, np.ndarray) and records.dtype.names:
        return LabelSource(key, str(records[:1].tolist()), {"": list(records.dtype.names)})
    return LabelSource(key, "", {})


def _drop_modality_tables(store: Store, slots: set[str]) -> None:
    if not slots.isdisjoint(store.tables):
        store.tables = {slot: entry for slot, entry in store.tables.items() if slot not in slots}
        store.commit()


def _update_shared_tables(data: Data, dropped: set[str], added: Mapping[str, Any]) -> None:
    if isinstance(data, MuData) and (added or not dropped.isdisjoint(data.uns.get(TABLES, {}))):
        tables = {slot: entry for slot, entry in data.uns.get(TABLES, {}).items() if slot not in dropped}
        tables |= {slot: add_manifest(entry) for slot, entry in added.items()}
        # A view shares its dict with its parent.
        data.uns = {name: entry for name, entry in data.uns.items() if name != TABLES} | (
            {TABLES: tables} if tables else {}
        )
