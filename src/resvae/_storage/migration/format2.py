"""Converting format 2, which release 0.2 wrote, to the current format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from resvae._storage.labels import compute_code_offset, get_codes_key
from resvae._storage.packing import pack, unpack
from resvae._storage.scanpy_view import TRACKER, build_tracker
from resvae._storage.schema import TABLES, FactorLabels, is_result

from .config import migrate_config
from .evaluation import SHARED, compute_member_weights, evaluate_format_2
from .format1 import convert_format_1

_TABLE_PARTS = ("consensus", "evidence", "selection")
_SUMS = ("weight", "squared_weight", "weighted_sum", "squared_sum", "cross_sum", "n_detected")


@dataclass(frozen=True)
class Migrated:
    """An object's entries of earlier formats, in format 3 but for their manifests."""

    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    view_updates: dict[str, dict[str, Any]] = field(default_factory=dict)
    obsm: dict[str, np.ndarray] = field(default_factory=dict)
    """The label codes, which earlier formats did not store."""


def migrate_entries(adata: AnnData) -> Migrated:
    """Convert the entries of formats 1 and 2, without changing the object. Incomplete entries are left out."""
    uns, migrated = adata.uns, Migrated()
    results, tables = convert_format_1(uns)
    for key, entry in uns.items():
        # A view of format 1 has a field for each label, so `rename_categories` has kept its names current.
        if isinstance(entry, Mapping) and "names" in entry and str(entry.get("view_of", key)) in results:
            migrated.view_updates[key] = {TRACKER: build_tracker(entry["names"].dtype.names)}
    results |= {key: entry for key, entry in uns.items() if is_result(entry) and int(entry["format_version"]) == 2}
    tables |= {slot: entry for slot, entry in uns.get(TABLES, {}).items() if entry.get("format_version") == 2}
    for key in results:
        with suppress(KeyError):
            migrated.results[key] = _convert_result(results, key, adata.obs_names, migrated.obsm)
    for slot, entry in tables.items():
        with suppress(KeyError):
            migrated.tables[slot] = _convert_table(entry, adata.obs_names, migrated.obsm)
    return migrated


def _convert_result(results: Mapping[str, Any], key: str, cells: pd.Index, obsm: dict[str, Any]) -> dict[str, Any]:
    entry = results[key]
    settings, members = json.loads(str(entry["settings"])), unpack(pd.DataFrame, entry["members"])
    settings["criteria"] = {name: settings.pop(name) for name in ("cutoff", "bins", "fdr")}
    members["config"] = [json.dumps(migrate_config(json.loads(text))) for text in members["config"]]
    specs = [{"groups": spec.pop("sides"), **spec} for spec in json.loads(str(entry["questions"]))]
    converted = {name: entry[name] for name in ("identity", "sets", "features", "detected", "history", "rivals")} | {
        "format_version": 3,
        "settings": json.dumps(settings),
        "specs": json.dumps(specs),
        "members": pack(members),
        "rows": entry["groups"],
        "label_names": entry["written_with"],
    }
    # anndata.concat may have added entries of another result, so what belongs to this one is derived from its content.
    is_derived = "fit_of" in entry and "labels" not in entry
    if is_derived:
        converted |= {name: entry[name] for name in ("fit_of", "fit_identity")}
    elif specs:
        converted["fit"] = _convert_fit(entry["fit"], has_samples=settings["sample_key"] is not None)
    else:
        converted["member_weights"] = entry["member_weights"]
    owner = results[str(entry["fit_of"])] if is_derived else entry
    if is_derived and str(owner["identity"]) != str(entry["fit_identity"]):
        raise KeyError("fit_identity")
    if specs:
        # Release 0.2 decoded the members' weights from the fit by other formulas.
        converted["pinned_weights"] = _DeferredArrays(lambda: {"values": compute_member_weights(entry, owner)})
    shape = len(entry["groups"]["group"]), len(entry["features"])
    if "consensus" in entry and entry["consensus"]["weight"].shape == shape:
        is_present = {"sample_agreement": settings["sample_key"], "log10_pval_specific": settings["within"]}
        is_present |= dict.fromkeys(["rival", "log2fc_rival"], bool(specs))
        converted |= {
            part: {name: values for name, values in entry[part].items() if is_present.get(name, True)}
            for part in _TABLE_PARTS
        }
    else:
        # Release 0.2 did not store large tables, and computed them from the fit on reading.
        evaluate = cache(lambda: evaluate_format_2(entry, owner))
        converted |= {part: _DeferredArrays(lambda part=part: evaluate()[part]) for part in _TABLE_PARTS}
    if not is_derived:
        converted["labels"] = _convert_result_labels(entry, key, cells, obsm)
    return converted


def _convert_fit(fit: Mapping[str, Any], *, has_samples: bool) -> dict[str, Any]:
    return {
        "combinations": {"labels": fit["labels"], "codes": fit["populations"], "n_exclusive": str(fit["n_exclusive"])},
        "groups": {name: fit["groups"][name] for name in ["memberships", "n_cells"] + ["sample"] * has_samples},
        "sums": {name: fit["sums"][name] for name in _SUMS},
        "decoders": {name.replace("evenness", "sqrt_moment_ratio"): array for name, array in fit["decoders"].items()},
        "median_detected_count": str(fit["typical_detected"]),
    }


def _convert_result_labels(entry: Mapping[str, Any], key: str, cells: pd.Index, obsm: dict[str, Any]) -> str:
    rows = unpack(pd.DataFrame, entry["groups"])
    cell_counts = rows[rows["level"] == SHARED].set_index(["factor", "group"])["n_cells"]
    labels = {}
    for index, (factor, names) in enumerate(json.loads(str(entry["written_with"])).items()):
        counts = [float(cell_counts.get((factor, name), 0)) for name in names]
        stored, identity = entry["labels"][str(index)], str(entry["identity"]) + factor
        labels[factor] = _convert_labels(stored, counts, get_codes_key(key), identity, cells, obsm)
    return pack(labels)


def _convert_labels(
    stored: Mapping[str, Any], counts: list[float], codes_key: str, identity: str, cells: pd.Index, obsm: dict[str, Any]
) -> FactorLabels:
    """Convert the names of up to 5,000 cells, which format 2 stored with their labels, to label codes in `obsm`."""
    offset = compute_code_offset(identity)
    if "witnesses" in stored:
        sampled = pd.Series(np.asarray(stored["codes"]), np.asarray(stored["witnesses"], dtype=object))
        # Running numbers may have been assigned anew after subsetting, in which case they identify no cell.
        if not _is_running_number(cells) or sampled.index.isin(cells).all():
            codes = sampled.reindex(cells, fill_value=-1).to_numpy(np.int64) + offset
            obsm[codes_key] = np.column_stack([*obsm.get(codes_key, np.empty((0, 0))).T, codes])
    names = list(map(str, np.asarray(stored["names"])))
    return FactorLabels(names, str(stored["column"]), str(stored["groupby"]), counts, codes_key, offset)


def _is_running_number(cells: pd.Index) -> bool:
    numbers = pd.to_numeric(cells[:1000].str.extract(r"(\d+)\D*$")[0])
    return bool(numbers.notna().all() and numbers.is_unique and (numbers.max() <= len(cells)))


def _convert_table(entry: Mapping[str, Any], cells: pd.Index, obsm: dict[str, Any]) -> dict[str, Any]:
    name, labels = str(entry["name"]), None
    if "labels" in entry:
        counts, codes_key = [0.0] * len(entry["labels"]["names"]), get_codes_key(f"{TABLES}_{name}")
        labels = _convert_labels(entry["labels"], counts, codes_key, name, cells, obsm)
    sources = json.loads(str(entry["written_with"]))
    metadata = {
        "name": name,
        "key": str(entry["key"]) or None,
        "settings": json.loads(str(entry["settings"])),
        "dependencies": json.loads(str(entry["rests_on"])),
        "label_sources": [{"key": key, "identity": identity, "names": names} for key, identity, names in sources],
        "labels": labels,
    }
    columns = {column: entry["table"][column] for column in ["_order", *np.asarray(entry["table"]["_order"])]}
    return {"format_version": 3, "metadata": pack(metadata), "table": columns}


class _DeferredArrays(Mapping[str, np.ndarray]):
    """Arrays that are computed only if one of them is read."""

    def __init__(self, compute: Callable[..., dict[str, np.ndarray]]) -> None:
        self.compute = cache(compute)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.compute()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.compute())

    def __len__(self) -> int:
        return len(self.compute())
