"""Converting a result to and from its entry in `uns`. docs/format.md describes the layout."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from resvae._data.label_combinations import LabelCombinations
from resvae._inference.contrasts import ContrastSpec
from resvae._inference.evaluation import ContrastResults, FeatureStatistics
from resvae._inference.fit import Fit
from resvae._inference.rank_aggregation import Consensus
from resvae._inference.selection import Selection
from resvae._inference.settings import RunSettings

from .packing import pack, unpack, unpack_lazily
from .renaming import Renames, build_group_renames, build_label_renames, rename_spec, rename_tables
from .result import Result, parse_member_configs
from .scanpy_view import get_filtered_names
from .schema import FORMAT_VERSION, FactorLabels, PinnedWeights, is_result

_TABLE_PARTS = {"consensus": Consensus, "evidence": FeatureStatistics, "selection": Selection}
_PLAIN_FIELDS = ("features", "symbols", "detected", "members", "history", "settings", "specs")


def get_result_key(uns: Mapping[str, Any], key: Any) -> str | None:
    """Return the key of the result that `key` reads: itself, or the result of which it is a filtered view."""
    entry = uns.get(key)
    if isinstance(entry, Mapping) and "view_of" in entry and get_filtered_names(entry) is not None:
        key = str(entry["view_of"])
    return key if is_result(uns.get(key)) else None


def pack_result(result: Result, fit_owner: tuple[str, str] | None) -> dict[str, Any]:
    """Return the entry for `uns`. With the key and identity of a `fit_owner`, the fit and the labels stay there."""
    entry = {
        "format_version": FORMAT_VERSION,
        "identity": result.identity,
        "sets": compute_digest(result.tables.selection.selected),
        "label_names": pack({factor: labels.names for factor, labels in result.labels.items()}),
        **{name: pack(value) for name in _PLAIN_FIELDS if (value := getattr(result, name)) is not None},
        **pack(result.tables),
        **({} if result.pinned_weights is None else {"pinned_weights": pack(result.pinned_weights)}),
    }
    if fit_owner is not None:
        return entry | {"fit_of": fit_owner[0], "fit_identity": fit_owner[1]}
    entry["labels"] = pack_labels(result.labels)
    if isinstance(result.source, Fit):
        return entry | {"fit": {name: part for name, part in pack(result.source).items() if name != "configs"}}
    return entry | {"member_weights": result.source}


def unpack_result(entry: Mapping[str, Any], owner: Mapping[str, Any], labels: dict[str, FactorLabels]) -> Result:
    """Return a result under the names in `labels`. `owner` is the entry that holds its fit, which may be `entry`."""
    label_renames, group_renames = get_renames(entry, labels)
    settings, members = unpack(RunSettings, entry["settings"]), unpack(pd.DataFrame, entry["members"])
    if "member_weights" in owner:
        source = unpack(np.ndarray, owner["member_weights"])
    else:
        combinations, renames = unpack(LabelCombinations, owner["fit"]["combinations"]), get_renames(owner, labels)[0]
        names = {factor: [renames[factor][name] for name in old] for factor, old in combinations.labels.items()}
        configs = parse_member_configs(members)
        source = unpack_lazily(Fit, owner["fit"], combinations=replace(combinations, labels=names), configs=configs)
    parts = {name: unpack_lazily(kind, entry[name]) for name, kind in _TABLE_PARTS.items()}
    return unpack(
        Result,
        {name: entry[name] for name in _PLAIN_FIELDS if name in entry},
        members=members,
        settings=replace(
            settings,
            reference={factor: group_renames[factor][name] for factor, name in settings.reference.items()},
            columns={factor: labels[factor].column for factor in settings.columns},
        ),
        source=source,
        specs=[rename_spec(spec, label_renames, group_renames) for spec in unpack_specs(entry)],
        tables=rename_tables(unpack(ContrastResults, entry, **parts), group_renames),
        identity=str(entry["identity"]),
        labels=labels,
        pinned_weights=unpack_lazily(PinnedWeights, entry["pinned_weights"]) if "pinned_weights" in entry else None,
    )


def compute_digest(mask: np.ndarray) -> str:
    """Return a hash of a boolean array."""
    return hashlib.sha1(np.packbits(mask).tobytes(), usedforsecurity=False).hexdigest()


def pack_labels(labels: Mapping[str, FactorLabels]) -> str:
    """Return the labels by factor as JSON."""
    return pack({factor: replace(factor_labels, mismatch=None) for factor, factor_labels in labels.items()})


def unpack_specs(entry: Mapping[str, Any]) -> list[ContrastSpec]:
    """Return an entry's contrasts, under the names that it was written with."""
    return unpack(list[ContrastSpec], entry["specs"])


def get_renames(entry: Mapping[str, Any], labels: Mapping[str, FactorLabels]) -> tuple[Renames, Renames]:
    """Map the names that an entry was written with to the current ones: of its labels, and of its groups too."""
    current = {factor: factor_labels.names for factor, factor_labels in labels.items()}
    renames = build_label_renames(unpack(dict, entry["label_names"]), current)
    return renames, build_group_renames(unpack_specs(entry), renames)
