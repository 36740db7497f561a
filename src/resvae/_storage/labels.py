"""Matching a result's labels with the cells' current labels.

A run stores each cell's label index in `obsm`. The indices stay with their cells through subsetting, reordering,
renumbering and concatenation, so comparing them with the `obs` column shows how the labels were renamed.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from resvae._data.design import MIN_CELLS
from resvae._data.factors import convert_labels_to_text
from resvae._data.modalities import Data, get_obs_column
from resvae._messages import format_names

from .schema import FactorLabels, StoredResult

Transitions = dict[tuple[int, str], int]
"""Cell counts by label index at the time of the run and by current label."""

_CODE_BITS = 20  # with a 32-bit offset, a code is exact in float64, to which an outer join converts it


def record_labels(
    values: pd.Series, column: str, groupby: str, codes_key: str, identity: str
) -> tuple[FactorLabels, np.ndarray]:
    """Return the labels of a column, and each cell's code. `identity` distinguishes the run and the factor."""
    labels = convert_labels_to_text(values)
    names = get_text_categories(values) or labels.categories.tolist()
    indices, offset = labels.set_categories(names).codes.astype(np.int64), compute_code_offset(identity)
    cell_counts: list[Any] = np.bincount(indices[indices >= 0], minlength=len(names)).tolist()
    return FactorLabels(names, column, groupby, cell_counts, codes_key, offset), indices + offset


def compute_code_offset(identity: str) -> int:
    """Return the code of a factor's first label."""
    return zlib.crc32(identity.encode()) << _CODE_BITS


def get_codes_key(key: str) -> str:
    """Return the `obsm` key for the label codes of a result or a table."""
    return f"{key}_label_codes"


def resolve_labels(
    data: Data, modality: str | None, obsm: Mapping[str, Any], labels: FactorLabels, tracked: list[str] | None = None
) -> FactorLabels:
    """Return the labels under their current names, or raise if a name may now belong to another label.

    `tracked` are the field names that `rename_categories` maintains in scanpy's view. They are only a fallback: anndata
    skips them unless they equal the categories, and renames them in all copies of the object, which share one dtype.
    """
    indices = _decode_indices(obsm.get(labels.codes_key or ""), labels)
    candidates = [
        _resolve_column(replace(labels, column=column), values, indices, tracked or labels.names)
        for column in dict.fromkeys([labels.column, labels.groupby])
        if (values := find_obs_column(data, modality, column)) is not None
    ]
    if not candidates:
        return replace(labels, names=tracked or labels.names)
    # The copy for scanpy counts if it alone was renamed.
    return next((resolved for resolved in candidates if resolved.names != labels.names), candidates[0])


def _decode_indices(codes: Any, labels: FactorLabels) -> Any:
    """Return each cell's label index at the time of the run, or -1."""
    if codes is None or not len(codes):
        return -1
    indices = np.asarray(codes, np.float64).reshape(len(codes), -1) - labels.code_offset
    return np.where((indices >= 0) & (indices < len(labels.names)), indices, -1).max(axis=1, initial=-1).astype(int)


def _count_transitions(indices: Any, current: pd.Categorical) -> Transitions:
    names = current.categories.tolist()
    pairs = (indices * len(names) + current.codes.astype(np.int64))[(indices >= 0) & (current.codes >= 0)]
    distinct, counts = (array.tolist() for array in np.unique(pairs, return_counts=True))
    return {(pair // len(names), names[pair % len(names)]): count for pair, count in zip(distinct, counts, strict=True)}


def _resolve_column(labels: FactorLabels, values: pd.Series, indices: Any, tracked: list[str]) -> FactorLabels:
    current = convert_labels_to_text(values)
    transitions = _count_transitions(indices, current)

    def count_unchanged(names: list[str]) -> int:
        return sum(count for (index, name), count in transitions.items() if names[index] == name)

    if transitions:
        names, observed = max([tracked, labels.names], key=count_unchanged), dict(transitions.keys())
        if len(transitions) == len(observed) == len(set(observed.values())):
            names = _complete_names(observed, labels.names, names)
    else:
        names = _resolve_without_codes(labels, values, tracked)
    labels = replace(labels, names=names)
    if moved := [(names[index], name) for index, name in transitions if names[index] != name]:
        _check_names_not_reassigned(labels, transitions)
        return replace(labels, mismatch="cells of {!r} are now in {!r}".format(*moved[0]))
    cell_counts = np.bincount(current.codes[current.codes >= 0], minlength=len(current.categories))
    unknown = set(current.categories[cell_counts >= MIN_CELLS]) - set(names)  # rarer labels are never ranked
    return replace(labels, mismatch=f"it does not know {format_names(sorted(unknown))}" if unknown else None)


def _complete_names(observed: dict[int, str], recorded: list[str], fallback: list[str]) -> list[str]:
    """Name the labels that no longer have cells, and mark those whose name may now mean another label."""
    is_renamed = any(recorded[index] != name for index, name in observed.items())
    names, taken = [], set(observed.values())
    for index, name in enumerate(fallback):
        if index not in observed:
            # A swap among absent labels may have been made in this object, or in a copy of it.
            if not is_renamed and name != recorded[index] and name in recorded:
                name = f"{recorded[index]} (former)"
            while name in taken:
                name = f"{name} (former)"
            taken.add(name)
        names.append(observed.get(index, name))
    return names


def _check_names_not_reassigned(labels: FactorLabels, transitions: Transitions) -> None:
    """Raise if a name has lost at least half of its cells, and at least half of its cells come from one other label."""
    before, after = Counter[str](), Counter[str]()
    for (index, name), count in transitions.items():
        before[labels.names[index]] += count
        after[name] += count
    index_of = {name: index for index, name in enumerate(labels.names)}
    for (index, name), count in transitions.items():
        is_from_other_label = index_of.get(name, index) != index and 2 * count >= after[name]
        if is_from_other_label and 2 * transitions.get((index_of[name], name), 0) <= before[name]:
            raise _build_ambiguity_error(labels, f"{name!r} now names cells of {labels.names[index]!r}")


def _resolve_without_codes(labels: FactorLabels, values: pd.Series, tracked: list[str]) -> list[str]:
    """Infer the names from the order of the categories and from the cell counts."""
    categories = get_text_categories(values)
    if categories is None or categories == tracked:
        return tracked
    if categories == labels.names:
        return labels.names
    names = max([tracked, labels.names], key=lambda names: len(set(names) & set(categories)))
    if len(categories) == len(names) and any(
        new != old and new in names for old, new in zip(names, categories, strict=True)
    ):
        counts = values.value_counts(normalize=True)
        expected = np.array(labels.cell_counts) / max(sum(labels.cell_counts), 1)
        if_reordered, if_renamed = (
            np.abs(counts.reindex(order, fill_value=0).to_numpy() - expected).sum() for order in (names, categories)
        )
        if if_reordered >= if_renamed:
            raise _build_ambiguity_error(labels, "its categories were either reordered or swapped")
    return names


def _build_ambiguity_error(labels: FactorLabels, change: str) -> ValueError:
    return ValueError(
        f"The labels in obs[{labels.column!r}] have changed since this result was made: {change}. Run rv.tl.ensemble "
        "again, or restore the column. To read the result under its own names, move the new labels to another column."
    )


def get_text_categories(values: pd.Series) -> list[str] | None:
    """Return the categories of a categorical column of text, unused ones included."""
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.categories.inferred_type == "string":
        return values.cat.categories.tolist()
    return None


def find_obs_column(data: Data, modality: str | None, name: str | None) -> pd.Series | None:
    """Return a column of labels for a modality's cells, or `None` if it is gone or cannot be matched to them."""
    if name is None:
        return None
    try:
        values = get_obs_column(data, modality, name)
        if pd.api.types.is_float_dtype(values):
            convert_labels_to_text(values)
    except ValueError:
        return None
    return values


def get_current_labels(data: Data, modality: str | None, result: StoredResult, factor: str) -> pd.Categorical:
    """Return each cell's label in a factor or in `within`, or raise if these are no longer the result's labels."""
    labels = result.labels[factor]
    if labels.column is None:
        raise ValueError(f"The groups of {factor!r} are not labels of cells, so no obs column holds them.")
    if labels.mismatch is not None:
        raise ValueError(
            f"The labels in obs[{labels.column!r}] have changed since this result was made: {labels.mismatch}. Run "
            "rv.tl.ensemble again, or restore the column."
        )
    return convert_labels_to_text(get_obs_column(data, modality, labels.column))
