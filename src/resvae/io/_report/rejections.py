"""The statistics of the features that a label does not select, which the page's search shows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from resvae._inference.contrasts import SHARED
from resvae._inference.selection import REJECTION_REASONS

from .section import Section
from .tables import encode_table
from .wording import REJECTION_TEXTS

_MAX_GROUPS_PER_FEATURE = 12
_SELECTED, _NOT_HIGHER = -1, len(REJECTION_TEXTS)


def collect_rejections(section: Section, max_row_count: int) -> dict[str, Any]:
    """Return `depth` consecutive rows for each detected feature: the rejecting groups in which its weight is largest.

    `depth` is at least 1, and otherwise keeps the table within `max_row_count`. `group` and `reason` are indices, and
    `reason` is -1 in the rows that are left over if most groups select the feature.
    """
    result, tables = section.result, section.result.tables
    groups = tables.rows.assign(row=tables.rows.groupby("level").cumcount())
    groups = groups[(groups["factor"] == section.factor) & ((groups["level"] == SHARED) | bool(section.levels))]
    features, has_both_directions = np.flatnonzero(result.detected), len(section.directions) == 2
    block = np.ix_(groups.index, features)
    is_selected = tables.selection.selected[: len(section.directions)].any(axis=0)[block]
    if result.kept is not None:
        is_selected &= result.kept[block]
    scores = tables.consensus.weight[block]
    scores = -np.abs(scores) if has_both_directions else -scores
    scores[is_selected] = np.inf
    depth = int(np.clip(max_row_count // len(features), 1, min(len(groups), _MAX_GROUPS_PER_FEATURE)))
    closest = np.argpartition(scores, depth - 1, axis=0)[:depth]
    order = np.argsort(np.take_along_axis(scores, closest, axis=0), axis=0)
    group = np.take_along_axis(closest, order, axis=0).T.ravel()
    column = np.repeat(np.arange(len(features)), depth)
    index, evidence = (groups.index.to_numpy()[group], features[column]), tables.evidence

    names = ["log2fc", "pct_in", "pct_out"] + ["log2fc_decoded"] * (evidence.log2fc_decoded is not None)
    table = pd.DataFrame({name: getattr(evidence, name)[index] for name in names})
    table["pval_adj"] = 10 ** evidence.log10_pval_adj[index].astype(float)
    if tables.selection.rejection is None:
        reasons = (table["pval_adj"].to_numpy() > (result.rule.fdr or 1)) * REJECTION_REASONS.index("not significant")
    else:
        reasons = tables.selection.rejection[index].astype(int)
    if not has_both_directions:
        reasons[tables.consensus.weight[index] < 0] = _NOT_HIGHER
    reasons[is_selected[group, column]] = _SELECTED
    levels = [*result.levels, None]  # `SHARED` is the last index
    return {
        "depth": depth,
        "groups": [
            {"group": section.format_label(name, levels[level]), "anchor": section.format_anchor(level, row)}
            for name, level, row in zip(groups["group"], groups["level"], groups["row"], strict=True)
        ],
        "reasons": [*REJECTION_TEXTS, "it is not higher than in the other labels"],
        "values": encode_table(table) | {"group": group, "reason": reasons},
    }
