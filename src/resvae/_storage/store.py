"""One modality's results and tables, in the current format and under the labels' current names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from resvae._data.factors import convert_labels_to_text
from resvae._data.modalities import Data, get_modalities
from resvae._inference.contrasts import SHARED
from resvae._inference.settings import RunSettings

from .compression import compress_result
from .labels import find_obs_column, resolve_labels
from .layout import get_renames, get_result_key, pack_labels, unpack_result, unpack_specs
from .manifest import add_manifest, extract_listed
from .migration import migrate_entries
from .packing import unpack
from .result import Result
from .scanpy_view import TRACKER, VIEW_KEYS, apply_filter, rename_view
from .schema import FORMAT_VERSION, TABLES, FactorLabels, is_result


class Store:
    """A snapshot of a modality's entries. Only :meth:`commit` changes the object.

    Attributes
    ----------
    results
        By key, the complete results, without scanpy's view.
    views
        By key, the entries in scanpy's layout, those of `results` included.
    tables
        By slot, the complete tables.
    """

    def __init__(self, data: Data, modality: str | None) -> None:
        self.data, self.modality, self.adata = data, modality, get_modalities(data, modality)[modality]
        uns = self.adata.uns
        migrated = migrate_entries(self.adata)
        self.results = extract_current({key: entry for key, entry in uns.items() if is_result(entry)})
        self.results |= migrated.results
        self.tables = extract_current(uns.get(TABLES, {})) | migrated.tables
        self.views = {
            key: {name: entry[name] for name in VIEW_KEYS if name in entry} | migrated.view_updates.get(key, {})
            for key, entry in uns.items()
            if key in self.results or (isinstance(entry, Mapping) and "view_of" in entry)
        }
        self.obs: dict[str, Any] = {}
        self.obsm: dict[str, Any] = migrated.obsm
        self._unsaved = set(migrated.results)
        self._initial_keys = set(self.views)
        self._labels: dict[str, dict[str, FactorLabels]] = {}

    def get_result_key(self, key: Any) -> str | None:
        """Return the key of the complete result that `key` reads, if there is one."""
        result_key = get_result_key(self.views | self.results, key)
        if result_key is None:
            return None
        identity = str(self.results[result_key]["identity"])
        return result_key if str(self.views[key].get("view_identity", identity)) == identity else None

    def get_owner_key(self, key: str) -> str | None:
        """Return the key of the result that holds a result's fit and labels, or `None` if it has been replaced."""
        entry = self.results[key]
        if "fit_of" not in entry:
            return key
        owner = self.results.get(str(entry["fit_of"]))
        return str(entry["fit_of"]) if owner and str(owner["identity"]) == str(entry["fit_identity"]) else None

    def list_view_keys(self, key: str) -> list[str]:
        """List the further entries that show a result to scanpy, and their filtered copies."""
        return [name for name, view in self.views.items() if str(view.get("view_of", "")) == key]

    def get_settings(self, key: str) -> RunSettings:
        """Return a result's settings as they were stored."""
        return unpack(RunSettings, self.results[key]["settings"])

    def read_result(self, key: str) -> Result:
        """Return the result that `key` reads."""
        if (result_key := self.get_result_key(key)) is None:
            check_format(self.adata.uns[key], "result")
            raise build_incomplete_error(key)
        entry = self.results[result_key]
        if (owner_key := self.get_owner_key(result_key)) is None:
            raise ValueError(
                f"uns[{key!r}] depends on the fit in uns[{str(entry['fit_of'])!r}], which is gone. "
                "Run rv.tl.ensemble again."
            )
        result = unpack_result(entry, self.results[owner_key], self.resolve_labels(owner_key))
        return apply_filter(result, self.views[key])

    def resolve_labels(self, owner_key: str) -> dict[str, FactorLabels]:
        """Return by factor the labels of a result that holds its own fit, under their current names."""
        if owner_key not in self._labels:
            self._labels[owner_key] = {
                factor: self.resolve_factor_labels(labels, self._get_tracked_names(owner_key, labels))
                for factor, labels in unpack(dict[str, FactorLabels], self.results[owner_key]["labels"]).items()
            }
        return self._labels[owner_key]

    def resolve_factor_labels(self, labels: FactorLabels, tracked: list[str] | None = None) -> FactorLabels:
        """Return one factor's labels under their current names."""
        obsm = self.obsm if labels.codes_key in self.obsm else self.adata.obsm
        return resolve_labels(self.data, self.modality, obsm, labels, tracked)

    def get_group_names(self, key: str) -> dict[str, list[str]]:
        """Return by factor the current names of a result's labels and then of its merged groups, in a fixed order."""
        entry = self.results[key]
        label_renames, group_renames = get_renames(entry, self.resolve_labels(self.get_owner_key(key) or key))
        names = {factor: list(renames.values()) for factor, renames in label_renames.items()}
        groups = [(spec.factor, name, labels) for spec in unpack_specs(entry) for name, labels in spec.groups.items()]
        for factor, name in dict.fromkeys((factor, name) for factor, name, labels in groups if labels != [name]):
            names[factor].append(group_renames[factor][name])
        return names

    def set_result(self, key: str, entry: dict[str, Any], view: dict[str, Any]) -> None:
        """Add or replace a result."""
        self.results[key], self.views[key] = entry, view
        self._unsaved.add(key)
        self._labels.pop(key, None)

    def delete(self, key: str) -> None:
        """Delete a result or a view."""
        self.results.pop(key, None)
        self.views.pop(key, None)

    def refresh_views(self) -> None:
        """Give scanpy's views, and the `obs` columns that were copied for them, the labels' current names."""
        for key, entry in self.results.items():
            try:
                labels = {} if (owner_key := self.get_owner_key(key)) is None else self.resolve_labels(owner_key)
            except ValueError:  # ambiguous labels keep their names, and reading them raises
                continue
            if owner_key == key and (packed := pack_labels(labels)) != entry["labels"]:
                self.results[key] = entry | {"labels": packed}
                self._unsaved.add(key)
                for factor_labels in labels.values():
                    self._refresh_copied_column(factor_labels)
            if labels:
                self._rename_views(key, labels)

    def commit(self) -> None:
        """Write the entries to the object. A view becomes a copy, as in scanpy's tools."""
        adata = self.adata
        check_writable(adata)
        uns = {key: entry for key, entry in adata.uns.items() if key in self.views or key not in self._initial_keys}
        for key, view in self.views.items():
            if key in self._unsaved and key in self.results:
                uns[key] = add_manifest(compress_result(self.results[key])) | view
            else:
                uns[key] = {**uns.get(key, {}), **view} if key in self.results else view
        # Tables of a later format are not ours to drop.
        tables = {slot: entry for slot, entry in uns.pop(TABLES, {}).items() if is_later_format(entry)}
        tables |= {slot: add_manifest(entry) for slot, entry in self.tables.items()}
        uns |= {TABLES: tables} if tables else {}
        if adata.is_view:
            adata.uns = uns
        else:
            adata.uns.clear()
            adata.uns.update(uns)
        for column, values in self.obs.items():
            adata.obs[column] = values
        for key, codes in self.obsm.items():
            adata.obsm[key] = codes

    def _list_factor_view_keys(self, key: str, labels: FactorLabels) -> list[str]:
        keys = [key, *self.list_view_keys(key)]
        return [name for name in keys if self.views[name].get("params", {}).get("groupby") == labels.groupby]

    def _get_tracked_names(self, key: str, labels: FactorLabels) -> list[str] | None:
        trackers = [self.views[name].get(TRACKER) for name in self._list_factor_view_keys(key, labels)]
        names = [list(tracker.dtype.names) for tracker in trackers if tracker is not None]
        return names[0] if names and len(names[0]) == len(labels.names) else None

    def _refresh_copied_column(self, labels: FactorLabels) -> None:
        is_copy = labels.groupby != labels.column and labels.groupby in self.adata.obs and labels.mismatch is None
        if is_copy and (values := find_obs_column(self.data, self.modality, labels.column)) is not None:
            self.obs[str(labels.groupby)] = convert_labels_to_text(values)

    def _rename_views(self, key: str, labels: Mapping[str, FactorLabels]) -> None:
        renames, rows = get_renames(self.results[key], labels)[1], unpack(pd.DataFrame, self.results[key]["rows"])
        references = self.get_settings(key).reference
        for factor, factor_labels in labels.items():
            groups = np.asarray(rows["group"][(rows["level"] == SHARED) & (rows["factor"] == factor)])
            reference = renames[factor].get(references.get(factor, ""), "rest")
            for name in self._list_factor_view_keys(key, factor_labels):
                group_names = [renames[factor].get(group, group) for group in groups]
                self.views[name] = rename_view(self.views[name], factor_labels.names, group_names, reference)


def extract_current(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the complete entries of the current format, each with only the leaves that its manifest lists."""
    extracted = {key: extract_listed(entry) for key, entry in entries.items()}
    return {key: entry for key, entry in extracted.items() if entry and entry["format_version"] == FORMAT_VERSION}


def is_later_format(entry: Mapping[str, Any]) -> bool:
    """Return whether a later release wrote this entry."""
    return int(entry.get("format_version", 0)) > FORMAT_VERSION


def check_format(entry: Mapping[str, Any], description: str) -> None:
    """Raise if a later release wrote this entry."""
    if is_later_format(entry):
        raise ValueError(f"This {description} has format {entry['format_version']}. Upgrade resvae to read it.")


def build_incomplete_error(key: str) -> ValueError:
    """Build the error for an entry that has lost parts."""
    return ValueError(
        f"uns[{key!r}] is not one complete result. anndata.concat(uns_merge=...) leaves such an entry when the objects "
        "hold different results. Run rv.tl.ensemble again."
    )


def check_writable(adata: AnnData) -> None:
    """Raise for a view of a backed file, in which anndata can store nothing."""
    if adata.is_view and adata.isbacked:
        raise ValueError(
            "A subset of a backed file cannot hold results. Load it with subset.to_memory(), or leave it on disk with "
            "subset.copy('subset.h5ad'). Or use the whole file, with a missing label for the cells to leave out."
        )
