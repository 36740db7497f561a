"""The columns of the feature table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from resvae._inference.contrasts import SHARED
from resvae._inference.evaluation import build_selection_rule
from resvae._inference.fit import Fit
from resvae._inference.selection import REJECTION_REASONS, SelectionRule
from resvae._stats.p_values import compute_pvalues, compute_signed_z
from resvae._storage.result import Result

COLUMN_DESCRIPTIONS = {
    "modality": "The modality of the MuData that has the feature.",
    "within": "The level, such as a cell type, in which the comparison was made.",
    "level": "The level, such as a cell type, in which the comparison was made.",
    "factor": "The column of labels.",
    "group": "The label that is compared with the other labels, or with the control.",
    "direction": "up if the group has more of the feature, and down if it has less.",
    "feature": "The gene or peak.",
    "symbol": "The gene symbol of the identifier in feature.",
    "gene": "The gene nearest to the peak.",
    "distance": "The distance from the peak to that gene's start site, in base pairs.",
    "rank": "The position in the group's ranking for this direction. 1 is the best.",
    "selected": "Whether the feature meets all criteria for the group's set.",
    "weight": "The decoded log fold change, times how well the feature separates the cells. The members' median.",
    "rra_score": "How well the members agree on a high rank. It is not a p-value.",
    "confidence": "The fraction of the members that select the feature, each from its own part of the data.",
    "log2fc": "The log2 fold change of the group over its reference, measured in the cells as they are labelled.",
    "log2fc_se": "The standard error of log2fc.",
    "log2fc_decoded": "The members' median decoded log2 fold change, which the selection thresholds.",
    "pct_in": "The fraction of the group's cells that have the feature, from 0 to 1.",
    "pct_out": "The same fraction among the other cells, or among the control's.",
    "stat": "The test statistic as a z-score, with the sign of log2fc.",
    "pval": "The two-sided p-value.",
    "pval_adj": "The p-value after Benjamini-Hochberg adjustment within the group and direction.",
    "rival": "The other label that has the most of the feature.",
    "log2fc_rival": "The log2 fold change over the rival. It is negative if the rival has more.",
    "replicates": "What the test took as independent: the cells, or paired or unpaired samples.",
    "n_samples": "The number of samples of the group in the test. It is 0 if cells were tested.",
    "n_samples_reference": "The number of samples of its reference in the test.",
    "sample_agreement": "The fraction of the samples in which the feature changes in the same direction.",
    "specific": "Whether the response is strongest in this level, and significantly stronger than in the others.",
    "n_levels_selected": "The number of levels, such as cell types, that select the feature in this direction.",
    "rejection_reason": "The first criterion that the feature fails. It is empty for a selected feature.",
}


def define_columns(
    result: Result, row: np.ndarray, feature: np.ndarray, direction: np.ndarray
) -> dict[str, Callable[[], Any]]:
    """Return a function for each column from `rank` on, except those whose values the result lacks.

    The values are at these indices of groups, features and directions (0 is up, 1 is down).
    """
    consensus, evidence, selection = result.consensus, result.evidence, result.selection
    rows = result.tables.select_level(result.level).rows

    def take(values: np.ndarray) -> np.ndarray:
        return values[row, feature] if values.ndim == 2 else values[direction, row, feature]

    def define(values: np.ndarray | None, convert: Callable[[np.ndarray], Any] = np.asarray) -> Any:
        return None if values is None else lambda: convert(take(values))

    def define_by_row(name: str) -> Any:
        return (lambda: rows[name].array.take(row)) if name in rows and evidence.rival is not None else None

    def name_reasons(codes: np.ndarray) -> Any:
        is_opposite = np.where(direction, -1, 1) * take(consensus.weight) < 0
        codes = np.where(is_opposite, REJECTION_REASONS.index("opposite direction"), codes)
        return pd.Index([None, *REJECTION_REASONS[1:]], dtype="str").array.take(codes)

    columns = {
        "rank": define(consensus.rank, lambda ranks: ranks.astype(int)),
        "selected": define(selection.selected),
        "weight": define(consensus.weight),
        "rra_score": define(consensus.rra_score),
        "confidence": define(selection.votes, lambda votes: votes / len(result.members)),
        **{name: define(getattr(evidence, name)) for name in ("log2fc", "log2fc_se", "log2fc_decoded")},
        "pct_in": define(evidence.pct_in),
        "pct_out": define(evidence.pct_out),
        "stat": define(evidence.log10_pval, lambda values: compute_signed_z(values, take(evidence.log2fc))),
        "pval": define(evidence.log10_pval, compute_pvalues),
        "pval_adj": define(evidence.log10_pval_adj, compute_pvalues),
        # An undetected feature has the index -1.
        "rival": define(evidence.rival, pd.Index([*result.tables.rivals, ""]).array.take),
        "log2fc_rival": define(evidence.log2fc_rival),
        **{name: define_by_row(name) for name in ("replicates", "n_samples", "n_samples_reference")},
        "sample_agreement": define(evidence.sample_agreement, np.nan_to_num),
        "specific": define(result.specific, lambda is_specific: is_specific & take(selection.selected)),
        "n_levels_selected": (lambda: take(count_selected_levels(result)).astype(int)) if result.levels else None,
        "rejection_reason": define(selection.rejection, name_reasons),
    }
    return {name: compute for name, compute in columns.items() if compute is not None}


def count_selected_levels(result: Result) -> np.ndarray:
    """Return directions by groups by features: the number of levels of `within` in which a feature is selected."""
    rows, selected = result.tables.rows, result.tables.selection.selected
    groups = pd.MultiIndex.from_frame(result.groups[["factor", "group"]])
    targets = groups.get_indexer(pd.MultiIndex.from_frame(rows[["factor", "group"]]))
    counts = np.zeros((2, len(groups), len(result.features)), np.min_scalar_type(len(result.levels)))
    for row in np.flatnonzero((rows["level"] != SHARED) & (targets >= 0)):
        counts[:, targets[row]] += selected[:, row]
    return counts


def describe_selection_rule(result: Result, factor: str) -> list[str]:
    """Return the criteria that the run applied to `factor`, as phrases that complete "A selected feature ..."."""
    feature_count = int(result.detected.sum())
    if not isinstance(result.source, Fit):
        return SelectionRule(result.rule, feature_count, has_log_folds=False).describe_criteria()
    parts = result.rule, result.settings, result.configs, result.fit.combinations
    return build_selection_rule(*parts, feature_count, factor, result.level).describe_criteria()
