"""Each label's sets, as the page lists them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from resvae import get
from resvae._inference.contrasts import ContrastSpec
from resvae._storage.result import Direction, Result

from . import wording
from .section import Section
from .tables import EncodedTable, PageData, encode_table, take_rows

_BEST_MARKER_COUNT, _MAX_LISTED_NAMES = 5, 12


def describe_labels(section: Section, level: str | None, page: PageData) -> list[dict[str, Any]]:
    """Describe each label in one level of `within`, or in all together, and add its tables to the page."""
    result = section.result.select_level(level)
    spec_by_group = {group: spec for spec in reversed(section.specs) for group in spec.groups}
    tables = {}
    for direction in section.directions:
        table = get.features(section.data, within=level, direction=direction, **section.arguments)
        encoded = encode_table(table.drop(columns=["group", "replicates"], errors="ignore"))
        tables[direction] = encoded, table.groupby("group", observed=True).indices
    labels, groups = [], result.groups.loc[result.get_rows(factor=section.factor)]
    for row, group, cell_count in zip(groups.index, groups["group"], groups["n_cells"], strict=True):
        spec, anchor = spec_by_group[group], section.format_anchor(result.level, row)
        sets, empty_directions = [], []
        for direction, (encoded, indices) in tables.items():
            if group not in indices:
                empty_directions.append(direction)
                continue
            has_rivals = direction == "up" and len(spec.groups) > 2
            features = take_rows(encoded, indices[group], () if has_rivals else ("rival", "log2fc_rival"))
            change = _name_change(section, direction)
            index = page.add_table(section.format_label(group, level, change), anchor, features, is_set=True)
            sets.append(_summarize_set(features, spec) | {"change": change, "table": index})
        explanation = wording.explain_empty_sets(result, row, empty_directions, spec) if empty_directions else ""
        labels.append(
            {
                "name": group if level is None else f"{group} in {level}",
                "row": row,
                "anchor": anchor,
                "facts": _list_facts(section, result, row, group, cell_count, spec),
                "sets": sets,
                "explanation": explanation,
            }
        )
    return labels


def _name_change(section: Section, direction: Direction) -> str:
    return wording.CHANGES[direction] if len(section.directions) > 1 else ""


def _list_facts(
    section: Section, result: Result, row: int, group: str, cell_count: float, spec: ContrastSpec
) -> list[str]:
    facts = [
        "" if np.isnan(cell_count) else wording.format_count(cell_count, "cell"),
        wording.describe_samples(result, row),
    ]
    if spec.groups[group] != [group]:
        facts.append(f"made of {wording.format_list(spec.groups[group])}")
    if spec.factor == result.settings.trend_key:
        facts.append("fold changes per unit")
    elif len(section.specs) > 1 or spec.reference is not None:
        facts.append(f"against {wording.format_list(wording.list_reference_groups(spec, group))}")
    return list(filter(None, facts))


def _summarize_set(table: EncodedTable, spec: ContrastSpec) -> dict[str, Any]:
    names, has_rivals = table["feature"], "rival" in table and spec.reference is None
    folds = table["log2fc_rival" if has_rivals else "log2fc"][:_BEST_MARKER_COUNT].astype(float)
    best = [
        {
            "feature": names[index],
            "gene": table["gene"][index] if "gene" in table else "",
            "contrast": wording.describe_rival(fold, table["rival"][index])
            if has_rivals
            else wording.describe_fold_change(fold),
            "warning": wording.describe_low_confidence(table["confidence"][index]),
        }
        for index, fold in enumerate(folds)
    ]
    specific = names[table["specific"] == 1] if "specific" in table else []
    return {"best": best, "size": len(names), "specific": wording.format_list(specific)}


def compare_levels(section: Section, page: PageData) -> list[dict[str, Any]]:
    """List, for each label and direction, the features that all levels select and those that only one selects."""
    if len(section.levels) < 2:
        return []
    rows = section.result.tables.rows
    comparisons: list[dict[str, Any]] = []
    level_counts = rows["group"][(rows["factor"] == section.factor) & (rows["level"] >= 0)].value_counts()
    for direction in section.directions:
        arguments: dict[str, Any] = {"direction": direction, **section.arguments}
        shared_sets = get.feature_sets(section.data, **arguments)
        for group, selected in get.features(section.data, by_level=True, **arguments).groupby("group", sort=False):
            table = _count_levels(selected).assign(is_shared=lambda table: table["feature"].isin(shared_sets[group]))  # noqa: B023
            name, encoded = (
                section.format_label(str(group), None, _name_change(section, direction)),
                encode_table(table),
            )
            counts, levels = encoded["n_levels_selected"], encoded["levels"]
            masks = {f"In all {wording.format_count(level_counts[group], 'level')}": counts == level_counts[group]}
            masks |= {
                f"Only in {level}": mask
                for level in section.levels
                if (mask := (counts == 1) & (levels == level)).any()
            }
            masks["In any level"] = counts > 0
            anchor = f"{section.anchor}-overlap{len(comparisons) + 1}"
            lists = [
                {
                    "title": title,
                    "size": int(mask.sum()),
                    "names": wording.format_list(encoded["feature"][mask], _MAX_LISTED_NAMES),
                    "table": page.add_table(f"{title}: {name}", anchor, take_rows(encoded, mask)),
                }
                for title, mask in masks.items()
            ]
            comparisons.append({"name": name, "anchor": anchor, "lists": lists})
    return comparisons


def _count_levels(selected: pd.DataFrame) -> pd.DataFrame:
    """Reduce the rows of levels and features to one for each feature, sorted by its number of levels and its rank."""
    levels = defaultdict(list)
    for feature, level in zip(selected["feature"].tolist(), selected["level"].tolist(), strict=True):
        levels[feature].append(level)
    table = selected.sort_values("log2fc", key=np.abs, ascending=False).drop_duplicates("feature")
    table = table.assign(
        log2fc_largest=table["log2fc"],
        n_levels_selected=[len(levels[feature]) for feature in table["feature"]],
        levels=[", ".join(levels[feature]) for feature in table["feature"]],
        mean_rank=selected.groupby("feature")["rank"].transform("mean"),
    ).sort_values(["n_levels_selected", "mean_rank"], ascending=[False, True])
    return table.filter(["feature", "symbol", "gene", "n_levels_selected", "levels", "log2fc_largest"])


def summarize_stability(section: Section) -> pd.DataFrame:
    """Return how far the members agree on each label's set, from their stored votes."""
    result, rows = section.result, section.rows
    selected, sizes = result.selection.selected[0, rows], result.selection.member_cutoffs[0][:, rows]
    n_selected = pd.Series(selected.sum(axis=1), rows)
    return result.groups.loc[rows].assign(
        replicates=result.replicates,
        n_selected=n_selected,
        mean_confidence=result.selection.votes[0, rows].sum(axis=1, where=selected) / n_selected / len(result.members),
        min_member_set_size=sizes.min(axis=0),
        max_member_set_size=sizes.max(axis=0),
    )
