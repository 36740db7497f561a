"""Finding, reading and writing the results in an AnnData or a MuData."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from mudata import MuData

from resvae._data.factors import convert_labels_to_text
from resvae._data.modalities import Data, Names, get_modalities
from resvae._inference.fit import Fit
from resvae._messages import UnknownNameError, build_unknown_name_error, format_names

from .labels import find_obs_column, get_codes_key, get_text_categories, record_labels
from .layout import get_result_key, pack_result
from .result import Result
from .scanpy_view import build_view
from .schema import FORMAT_VERSION, TABLES, FactorLabels, is_result
from .store import Store, build_incomplete_error, check_writable
from .tables import drop_stale_tables

_LISTING_KEYS = {"format_version", "modalities"}
# Any part of a result may be all that `anndata.concat` leaves of it.
_RANKING_KEYS = {"format_version", "names", "manifest", "view_of", "fit", "fit_of", "evidence", "symbols"}


def check_key(data: Data, key: str) -> None:
    """Raise if a result cannot be written under `key`, or would overwrite something of the user's."""
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"key_added must be text without '/', not {key!r}.")
    for container in [data, *get_modalities(data).values()]:
        if key == TABLES or not _is_ranking(container.uns.get(key, {})):
            raise ValueError(f"uns[{key!r}] holds something that is not a ranking. Choose another key_added.")
    for adata in get_modalities(data).values():
        check_writable(adata)


def _is_ranking(entry: Any) -> bool:
    return isinstance(entry, Mapping) and (not entry or not _RANKING_KEYS.isdisjoint(entry))


def write_results(
    data: Data,
    key: str,
    results: Mapping[str | None, Result],
    *,
    fit_of: str | None = None,
    obs: Mapping[str | None, Mapping[str, Any]] | None = None,
) -> None:
    """Store one result for each modality, and drop what depended on the results that they replace.

    `fit_of` names the result whose fit these were computed from, so that it is not stored twice.
    `obs` gives by modality the columns to write with the result, such as labels that a tool made.
    """
    for modality, result in results.items():
        store = Store(data, modality)
        store.refresh_views()
        store.obs |= (obs or {}).get(modality, {})
        _add_result(store, key, result, fit_of)
        store.commit()
    drop_stale_tables(data)
    if isinstance(data, MuData):
        _update_modality_listings(data, key)


def _add_result(store: Store, key: str, result: Result, fit_of: str | None) -> None:
    is_reselection = key in store.results and str(store.results[key]["identity"]) == result.identity
    source_key = key if is_reselection else store.get_result_key(fit_of)
    owner_key = source_key and store.get_owner_key(source_key)
    if owner_key == key and not is_reselection:
        raise ValueError(f"key_added={key!r} would overwrite the fit that it is read from. Choose another.")
    if not is_reselection:
        derived = [name for name, entry in store.results.items() if str(entry.get("fit_of", "")) == key]
        for name in [*derived, *(view for replaced in [key, *derived] for view in store.list_view_keys(replaced))]:
            store.delete(name)
    if not result.labels:
        result = replace(result, labels=_record_labels(store, key, result))

    fit_owner = None if owner_key in (None, key) else (str(owner_key), str(store.results[str(owner_key)]["identity"]))
    factors, within = list(result.groups["factor"].unique()), result.settings.within
    store.set_result(key, pack_result(result, fit_owner), build_view(result, factors[0]) if factors else {})
    further_factors = factors if len(factors) > 1 else []
    for factor in further_factors + ([] if within is None or fit_owner else [within]):
        name = _get_factor_key(key, factor)
        # An entry of the user's, or another result, keeps its key.
        existing = store.adata.uns.get(name, {})
        if _is_ranking(existing) and (not existing or "view_of" in existing) and (view := build_view(result, factor)):
            store.views[name] = view | {"view_of": key, "view_identity": result.identity}


def _record_labels(store: Store, key: str, result: Result) -> dict[str, FactorLabels]:
    """Return a new result's labels by factor, and add their codes and their copies for scanpy to the store."""
    adata, within = store.adata, result.settings.within
    names = {str(factor): groups.tolist() for factor, groups in result.groups.groupby("factor", sort=False)["group"]}
    names |= result.source.combinations.labels if isinstance(result.source, Fit) else {}
    recorded, codes = {factor: FactorLabels(factor_names) for factor, factor_names in names.items()}, []
    for factor, column in (result.settings.columns | ({} if within is None else {within: within})).items():
        groupby = column
        if column in store.obs:
            values = pd.Series(store.obs[column], adata.obs_names)
        elif (values := find_obs_column(store.data, store.modality, column)) is None:
            recorded[factor] = FactorLabels(names[factor], column, column, [0] * len(names[factor]))
            continue
        else:
            if column not in adata.obs and column.removeprefix(f"{store.modality}:") in adata.obs:
                column = groupby = column.removeprefix(f"{store.modality}:")
            is_text = get_text_categories(values) or pd.api.types.infer_dtype(values) == "string"
            # scanpy looks only in the modality, takes numbers for a measurement, and compares labels with text.
            if factor != within and not (is_text and groupby in adata.obs):
                groupby = _get_factor_key(key, factor)
                store.obs[groupby] = convert_labels_to_text(values)
        labels, factor_codes = record_labels(values, column, groupby, get_codes_key(key), result.identity + factor)
        # A soft label may be no cell's strongest.
        absent = [name for name in names.get(factor, []) if name not in labels.names]
        recorded[factor] = replace(
            labels, names=labels.names + absent, cell_counts=labels.cell_counts + [0] * len(absent)
        )
        codes.append(factor_codes)
    if codes:
        store.obsm[get_codes_key(key)] = np.column_stack(codes)
    return recorded


def _get_factor_key(key: str, factor: str) -> str:
    return f"{key}_{factor}".replace("/", "_")


def _update_modality_listings(data: MuData, key: str) -> None:
    """Record in the MuData which modalities hold each result."""
    listed = [name for name, entry in data.uns.items() if _is_ranking(entry) and {*entry} == _LISTING_KEYS]
    uns = {name: entry for name, entry in data.uns.items() if name not in listed}
    for name in [*listed, key]:
        if modalities := [modality for modality, adata in data.mod.items() if is_result(adata.uns.get(name))]:
            uns[name] = {"format_version": FORMAT_VERSION, "modalities": np.array(modalities, dtype=object)}
    # A view shares its dict with its parent.
    data.uns = uns


def _list_result_modalities(data: Data, key: str, modality: Names) -> list[str | None]:
    chosen = get_modalities(data, modality)
    modalities = [name for name, adata in chosen.items() if get_result_key(adata.uns, key)]
    if not modalities or (modality is not None and len(modalities) < len(chosen)):
        entries = [adata.uns.get(key) for name, adata in chosen.items() if name not in modalities]
        if any(isinstance(entry, Mapping) and "format_version" in entry for entry in entries):
            raise build_incomplete_error(key)
        known = [name for adata in chosen.values() for name, entry in adata.uns.items() if is_result(entry)]
        error = build_unknown_name_error("result under the key", key, known)
        location = "" if modality is None else f" on {format_names(set(chosen) - set(modalities))}"
        raise UnknownNameError(f"{error} Run rv.tl.ensemble{location} first.")
    return modalities


def read_results(data: Data, key: str, modality: Names = None, within: Any = None) -> dict[str | None, Result]:
    """Return the results of the chosen modalities, or of all that have one. An AnnData's is named `None`."""
    modalities = _list_result_modalities(data, key, modality)
    return {name: Store(data, name).read_result(key).select_level(within) for name in modalities}


def get_result_modality(data: Data, key: str, modality: str | None = None) -> str | None:
    """Return the one modality that a call is about, or raise if that is ambiguous."""
    modalities = _list_result_modalities(data, key, modality)
    if len(modalities) > 1:
        raise ValueError(f"There are results for {format_names(modalities)}. Choose one with modality=.")
    return modalities[0]


def read_result(data: Data, key: str, modality: str | None = None, within: Any = None) -> Result:
    """Return the result of the one modality that a call is about."""
    name = get_result_modality(data, key, modality)
    return read_results(data, key, name, within)[name]
