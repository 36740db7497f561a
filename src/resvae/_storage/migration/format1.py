"""Converting format 1, which release 0.1 wrote, to format 2."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import joblib
import numpy as np
import pandas as pd

from resvae._storage.layout import compute_digest
from resvae._storage.packing import pack, unpack
from resvae._storage.scanpy_view import compute_filter_digest
from resvae._storage.schema import DEFAULT_KEY, TABLES, get_table_slot, is_result

from .evaluation import NO_REPLICATES, SHARED

_ADDED_SETTINGS: dict[str, Any] = {"within": None, "sample_key": None, "reference": {}, "n_jobs": None}


def convert_format_1(uns: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the results of format 1 by key and their tables by slot, in format 2. No array is copied."""
    results, tables = {}, {}
    for key, entry in uns.items():
        if is_result(entry) and int(entry["format_version"]) == 1:
            with suppress(KeyError):  # incomplete, as anndata.concat may leave it
                results[key] = _convert_result(entry)
    for slot, table in uns.get(TABLES, {}).items():
        with suppress(KeyError):
            if int(table["format_version"]) == 1:
                tables[slot] = _convert_keyless_table(table, slot, results)
    for key, result in results.items():
        for name, table in uns[key].get("tables", {}).items():
            # A table without a result hid another of its name. It keeps the name, and the hidden one gets another.
            name = f"{name}_{key}" if key == DEFAULT_KEY and name in tables else name
            slot = get_table_slot(name, key)
            # A linked table is in both modalities, and its copy in the other records what it depends on there.
            copies = [{"modality": str(table["twin"]), "key": key, "table": slot}] if table.get("twin") else []
            with suppress(KeyError):
                tables[slot] = _convert_table(table, name, key, {key: result}, bool(table["uses_sets"]), copies)
    return results, tables


def _convert_result(entry: Mapping[str, Any]) -> dict[str, Any]:
    settings = _ADDED_SETTINGS | json.loads(str(entry["settings"]))
    groups = unpack(pd.DataFrame, entry["groups"]).assign(level=SHARED, replicates=NO_REPLICATES)
    names = {str(factor): labels.tolist() for factor, labels in groups.groupby("factor", sort=False)["group"]}
    columns = settings["columns"]
    return {name: value for name, value in entry.items() if name != "tables"} | {
        "format_version": 2,
        "identity": joblib.hash([np.asarray(entry["history"]["loss"]).tolist(), str(entry["settings"])]),
        "sets": compute_digest(np.asarray(entry["selection"]["selected"])),
        "settings": json.dumps(settings),
        "questions": "[]",
        "written_with": json.dumps(names),
        "labels": {
            str(index): {
                "factor": factor,
                "column": columns[factor],
                "groupby": columns[factor],
                "names": names[factor],
            }
            for index, factor in enumerate(names)
        },
        "groups": pack(groups),
        "rivals": np.array(groups["group"], dtype=object),
        "member_weights": entry["member_weights"],
    }


def _convert_keyless_table(table: Mapping[str, Any], name: str, results: Mapping[str, Any]) -> dict[str, Any]:
    """Infer from its settings what a table that belonged to no result was computed from."""
    settings = json.loads(str(table["settings"]))
    sources = {key: results[key] for key in settings.get("keys", [settings.get("key")]) if key in results}
    converted = _convert_table(table, name, None, sources, "key" in settings, [])
    if "groupby" in settings:
        # The split test depends on no result, but a result on the same column knows its labels' names.
        on_column = {
            k: entry for k, entry in results.items() if settings["groupby"] in json.loads(entry["written_with"])
        }
        converted["written_with"] = _list_label_sources(on_column)
    return converted


def _convert_table(
    table: Mapping[str, Any], name: str, key: str | None, sources: Mapping[str, Any], uses_sets: bool, copies: list[Any]
) -> dict[str, Any]:
    dependencies = [
        {
            "key": source,
            "identity": entry["identity"],
            "sets": entry["sets"] if uses_sets else None,
            "filter": compute_filter_digest(entry),
        }
        for source, entry in sources.items()
    ]
    return {
        "name": name,
        "key": key or "",
        "table": table["table"],
        "settings": table["settings"],
        "rests_on": json.dumps(dependencies + copies),
        "written_with": _list_label_sources(sources),
    }


def _list_label_sources(sources: Mapping[str, Any]) -> str:
    return json.dumps([[key, entry["identity"], json.loads(entry["written_with"])] for key, entry in sources.items()])
