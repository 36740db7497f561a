"""Applying the labels' current names to values that were stored under earlier ones."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from resvae._inference.contrasts import ContrastSpec
from resvae._inference.evaluation import ContrastResults

Renames = Mapping[str, Mapping[str, str]]
"""By factor, the current name for each earlier one."""

_SEPARATOR = " + "  # between the labels in the name of a merged group
# The columns and settings of a table that hold labels, and those that hold levels of `within`.
_LABEL_FIELDS = {"group", "groups", "group_a", "group_b", "label", "partner", "rival", "reference"}
_LABEL_FIELDS |= {"node", "nearest", "parent", "parents", "parent_1", "parent_2", "positive"}
_LABEL_LIST_FIELDS = {"positive"}
_LEVEL_FIELDS = {"within", "level"}
# In a table that compares rankings, these columns name the ranking whose labels another column holds.
SOURCE_COLUMNS = {"group": "source", "group_b": "source_b"}


def build_label_renames(earlier: Mapping[str, list[str]], current: Mapping[str, list[str]]) -> Renames:
    """Pair each factor's names by index."""
    return {factor: dict(zip(names, current[factor], strict=True)) for factor, names in earlier.items()}


def has_changes(renames: Renames) -> bool:
    """Return whether any name differs."""
    return any(old != new for names in renames.values() for old, new in names.items())


def build_group_renames(specs: Iterable[ContrastSpec], label_renames: Renames) -> Renames:
    """Extend the labels' renames to the contrasts' groups. A group follows its labels if it is named after them."""
    renames = {factor: dict(names) for factor, names in label_renames.items()}
    derived_names, custom_names = set(), set()
    for spec in specs:
        names = renames.setdefault(spec.factor, {})
        for name, labels in spec.groups.items():
            if name == _SEPARATOR.join(labels):
                names[name] = _SEPARATOR.join(_rename_labels(labels, label_renames.get(spec.factor, {})))
                derived_names.add((spec.factor, names[name]))
            else:
                names[name] = name
                custom_names.add((spec.factor, name))
    if has_changes(label_renames):
        for factor, name in derived_names & custom_names:
            renames[factor][name] = f"{name} (merged)"
    return renames


def rename_spec(spec: ContrastSpec, label_renames: Renames, group_renames: Renames) -> ContrastSpec:
    """Return the same contrast under the current names."""
    label_names, group_names = label_renames.get(spec.factor, {}), group_renames[spec.factor]
    return replace(
        spec,
        groups={group_names[name]: _rename_labels(labels, label_names) for name, labels in spec.groups.items()},
        reference=None if spec.reference is None else group_names[spec.reference],
    )


def _rename_labels(labels: Iterable[str], names: Mapping[str, str]) -> list[str]:
    return [names.get(label, label) for label in labels]


def rename_tables(tables: ContrastResults, group_renames: Renames) -> ContrastResults:
    """Return a result's tables under the current names."""
    if not has_changes(group_renames):
        return tables
    rows, evidence = tables.rows, tables.evidence
    groups = [group_renames[factor].get(name, name) for factor, name in zip(rows["factor"], rows["group"], strict=True)]
    # Two factors may have had a name in common, so the rivals are renamed for each factor separately.
    factor_codes, factors = pd.factorize(rows["factor"])
    rivals = np.array(
        [name for factor in factors for name in _rename_labels(tables.rivals, group_renames[factor])], object
    )
    if len(factors) > 1 and evidence.rival is not None:
        codes, rivals = pd.factorize(rivals)
        codes = np.column_stack([codes.reshape(len(factors), -1), np.full(len(factors), -1)])
        evidence = replace(evidence, rival=codes.astype(evidence.rival.dtype)[factor_codes[:, None], evidence.rival])
    return replace(tables, rows=rows.assign(group=groups), rivals=rivals, evidence=evidence)


def rename_table(table: pd.DataFrame, by_source: Mapping[str, Renames], within: str | None) -> pd.DataFrame:
    """Return a tool's table and its `attrs` under the current names. By default, labels are the first source's."""
    first = next(iter(by_source.values()))
    compared = {factor: names for factor, names in first.items() if factor != within}
    levels, settings = first.get(within, {}) if within else {}, table.attrs
    factor, renamed = settings.get("factor", settings.get("groupby")), table.copy()
    for column in table.columns.intersection(list(_LEVEL_FIELDS)):
        renamed[column] = _rename_column(table[column], levels)
    for column in table.columns.intersection(list(_LABEL_FIELDS)):
        if "factor" in table:
            parts = [_rename_column(part, first.get(str(name), {})) for name, part in table.groupby("factor")[column]]
        elif SOURCE_COLUMNS.get(column) in table:
            parts = [
                _rename_column(part, _flatten_renames(by_source.get(str(name), {}), factor, part))
                for name, part in table.groupby(SOURCE_COLUMNS[column])[column]
            ]
        else:
            parts = [_rename_column(table[column], _flatten_renames(compared, factor, table[column]))]
        if parts:
            renamed[column] = pd.concat(parts)
    labels = _flatten_renames(compared, factor, ())
    renamed.attrs = {
        name: _rename_setting(value, labels if name in _LABEL_FIELDS else levels if name in _LEVEL_FIELDS else {})
        for name, value in settings.items()
    }
    return renamed


def _flatten_renames(renames: Renames, factor: str | None, listed: Iterable[str]) -> dict[str, str]:
    """Return the renames for labels that are listed without their factors. Those that clash are `factor:label`."""
    if factor is not None and factor in renames:
        return dict(renames[factor])
    factor_counts = Counter(new for names in renames.values() for new in names.values())
    qualified = {
        f"{name}:{old}": f"{name}:{new}" if factor_counts[new] > 1 else new
        for name, names in renames.items()
        for old, new in names.items()
    }
    # A name that two factors share is unqualified only in a list of one factor's labels: the best-matching factor's.
    distinct = set(listed)
    by_match = sorted(renames.values(), key=lambda names: len(distinct.symmetric_difference(names)))
    return qualified | {old: new for names in reversed(by_match) for old, new in names.items()}


def _rename_column(values: pd.Series, names: Mapping[str, str]) -> pd.Series:
    if values.name not in _LABEL_LIST_FIELDS or not pd.api.types.is_string_dtype(values) or not names:
        return values.map({value: names.get(value, value) for value in values.unique()})
    # The longest name matches first, since a label may itself contain the separator.
    separator, options = re.escape(_SEPARATOR), "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(f"(?:^|(?<={separator}))(?:{options})(?={separator}|$)")
    return values.map(lambda value: pattern.sub(lambda match: names[match[0]], value))


def _rename_setting(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(name, name): _rename_setting(item, names) for name, item in value.items()}
    if isinstance(value, list):
        return [_rename_setting(item, names) for item in value]
    return names.get(value, value)
