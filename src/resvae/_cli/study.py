"""Converting the options that describe the data and the study to arguments of a tool."""

from __future__ import annotations

import logging
from argparse import Namespace
from typing import Any

import pandas as pd

from resvae._data.modalities import Data, as_list, get_modalities
from resvae._messages import build_unknown_name_error, format_names

from .annotated import sanitize_name
from .label_columns import parse_batches, parse_labels, parse_measurements, parse_memberships, parse_metadata
from .label_file import read_label_table

logger = logging.getLogger("resvae")

_COLUMN_ARGUMENTS = ("groupby", "batch_key", "within", "sample_key", "trend_key")
_UNCHANGED_ARGUMENTS = ("modality", "layer", "use_raw", "mask_var", "gene_symbols", "n_jobs", "accelerator")
_SAMPLE_WORDS = ("auto", "none")  # values of --sample-key that name no column


def build_arguments(data: Data, options: Namespace) -> dict[str, Any]:
    """Return the arguments for the options that were given. A label file's columns are put into `data`."""
    arguments = {name: value for name in (*_COLUMN_ARGUMENTS, "memberships") if (value := getattr(options, name, None))}
    sample_word = arguments.get("sample_key", "").lower()
    if sample_word in _SAMPLE_WORDS:
        del arguments["sample_key"]
    if options.labels:
        arguments = _apply_label_file(data, options, arguments)
    if sample_word == "none":
        arguments["sample_key"] = None
    if getattr(options, "reference", None):
        factors = [*arguments.get("groupby", []), *as_list(arguments.get("memberships"))]
        arguments["reference"] = _parse_references(options.reference, factors)
    return arguments | {name: getattr(options, name) for name in _UNCHANGED_ARGUMENTS} | {"rng": options.seed}


def _parse_references(given: list[str], factors: list[str]) -> str | dict[str, str]:
    """Split FACTOR=LABEL only after a factor's name, since a label such as `dose=0` may hold the sign too."""
    by_factor: dict[str, str] = {}
    for text in given:
        named = [
            (factor, text[len(factor) + 1 :])
            for factor in factors
            if f"{factor}=" in (text[: len(factor) + 1], sanitize_name(text)[: len(factor) + 1])
        ]
        if not named and len(given) == 1:
            return text
        if not named or named[0][0] in by_factor:
            raise ValueError(
                f"--reference {text}: give one reference for each factor, as FACTOR=LABEL. "
                f"The factors are {format_names(factors)}."
            )
        by_factor.update(named[:1])
    return by_factor


def _apply_label_file(data: Data, options: Namespace, arguments: dict[str, Any]) -> dict[str, Any]:
    """Put the file's columns into the object, and return the arguments with the names that they have there."""
    expected_columns = [name for argument in _COLUMN_ARGUMENTS for name in as_list(arguments.get(argument))]
    missing_columns = [name for name in expected_columns if not _has_column(data, name)]
    has_factor = not arguments.keys().isdisjoint({"groupby", "memberships", "trend_key"})
    default_name = [*(missing_columns if has_factor else []), *arguments.get("groupby", []), "label"][0]
    table = read_label_table(options.labels, data.obs_names, expected_columns, default_name)
    for name in missing_columns:
        if name not in table:
            raise build_unknown_name_error("column", name, [*table.columns, *data.obs.columns])

    named = [name for name in table if name in expected_columns]
    others, memberships = table.drop(columns=named), arguments.get("memberships")
    holders = list(get_modalities(data).values())
    declared = bool(memberships) and not any(
        str(memberships).split(":")[-1] in holder.obsm for holder in (data, *holders)
    )
    others_are_a_factor = declared or not (has_factor and named)
    if others_are_a_factor and others.shape[1] == 1:
        named.append(others.columns[0])
        arguments = arguments | {"groupby": [*arguments.get("groupby", []), named[-1]]}
    elif others_are_a_factor and others.shape[1] > 1:
        if memberships and not declared:
            raise ValueError("Give memberships either with --labels or with --memberships.")
        values = parse_memberships(options.labels, others, declared=declared)
        logger.warning("The columns %s of %s are read as memberships.", format_names(values.columns), options.labels)
        arguments = arguments | {"memberships": sanitize_name(memberships or "memberships")}
        for holder in holders:
            holder.obsm[arguments["memberships"]] = values.loc[holder.obs_names]
    else:
        # The samples may be among them, where sample_key="auto" must find them.
        for name in others:
            if not _has_column(data, sanitize_name(name)):
                _add_obs_column(data, name, parse_metadata(table[name]))
    for name in named:
        parse = parse_batches if name in arguments.get("batch_key", []) else parse_labels
        _add_obs_column(data, name, (parse_measurements if name == arguments.get("trend_key") else parse)(table[name]))

    def get_stored_names(names: str | list[str]) -> str | list[str]:
        stored_names = [sanitize_name(name) if name in named else name for name in as_list(names)]
        return stored_names[0] if isinstance(names, str) else stored_names

    return arguments | {
        argument: get_stored_names(arguments[argument]) for argument in _COLUMN_ARGUMENTS if argument in arguments
    }


def _has_column(data: Data, name: str) -> bool:
    return name in data.obs or any(
        name.removeprefix(f"{modality}:") in adata.obs for modality, adata in get_modalities(data).items()
    )


def _add_obs_column(data: Data, name: str, values: pd.Categorical | pd.Series) -> None:
    column = pd.Series(values, data.obs_names)
    for adata in get_modalities(data).values():
        adata.obs[sanitize_name(name)] = column.loc[adata.obs_names]
