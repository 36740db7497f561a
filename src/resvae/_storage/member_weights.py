"""Building a result that has its members' weights but no fit."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from resvae._config import Config
from resvae._data.members import HISTORY_COLUMNS
from resvae._inference.contrasts import SHARED
from resvae._inference.evaluation import NO_REPLICATES, ContrastResults, FeatureStatistics, reselect_from_weights
from resvae._inference.rank_aggregation import Aggregator, Consensus
from resvae._inference.selection import Selection
from resvae._inference.settings import RunSettings

from .packing import pack
from .result import Result


def build_result_from_weights(
    weights: np.ndarray,
    features: pd.Index,
    groups: Sequence[str],
    *,
    factor: str,
    settings: RunSettings,
    cell_counts: Any = np.nan,
    detected: np.ndarray | None = None,
    symbols: pd.Index | None = None,
    configs: Sequence[Config] | None = None,
    history: pd.DataFrame | None = None,
    evidence: FeatureStatistics | None = None,
    selection: Selection | None = None,
) -> Result:
    """Aggregate the members' weights into rankings, and select each group's features.

    Parameters
    ----------
    weights
        Members by groups by features.
    factor
        The name of the groups' factor. `settings.columns[factor]`, if set, is an `obs` column of these groups.
    settings
        Its `aggregation` ranks the features, and its `criteria` select them.
    detected
        A mask of the features that were modelled. The others get the last ranks.
    configs
        One for each member. `cutoff="auto"` reads the weights as log fold changes if `weights_are_log_folds`.
    evidence
        Groups by features. Without it all statistics are NaN, and `fdr` does not apply.
    selection
        Replaces the selection by `settings.criteria`.
    """
    weights = np.asarray(weights, np.float32)
    member_count, shape = len(weights), (len(groups), len(features))
    if weights.shape[1:] != shape:
        raise ValueError(f"weights must have the shape (members, {shape[0]}, {shape[1]}), not {weights.shape}.")
    detected = np.ones(len(features), bool) if detected is None else detected
    configs = [Config()] * member_count if configs is None else list(configs)
    if evidence is None:
        evidence = FeatureStatistics(*[np.full(shape, np.nan, np.float32)] * 5)
    if np.isnan(evidence.log10_pval).all():
        settings = replace(settings, criteria=replace(settings.criteria, fdr=None))
    if history is None:
        history = pd.DataFrame(columns=["member", "epoch", *HISTORY_COLUMNS], dtype=float)
    rows = pd.DataFrame({"factor": factor, "group": list(groups), "n_cells": cell_counts, "level": SHARED})
    tables = ContrastResults(
        rows.assign(replicates=NO_REPLICATES),
        np.array(groups, dtype=object),
        _aggregate_weights(weights, detected, settings.aggregation),
        evidence,
        selection,  # type: ignore[arg-type]
    )
    if selection is None:
        tables = reselect_from_weights(tables, weights, detected, configs, settings.criteria)
    epoch_counts = np.bincount(history["member"].to_numpy(int), minlength=member_count)
    members = pd.DataFrame({"member": range(member_count), "n_epochs": epoch_counts, "config": map(pack, configs)})
    settings = replace(settings, n_members=member_count)
    return Result(
        features, detected, members, history, settings, weights, [], tables, uuid.uuid4().hex, symbols=symbols
    )


def _aggregate_weights(weights: np.ndarray, detected: np.ndarray, aggregation: str) -> Consensus:
    shape, detected_count = weights.shape[1:], int(detected.sum())
    last_ranks = np.cumsum(~detected) + detected_count
    consensus = Consensus(
        np.zeros(shape, np.float32), np.full((2, *shape), last_ranks, np.int32), np.zeros((2, *shape), np.float32)
    )
    aggregator = Aggregator(len(weights), detected_count, aggregation)
    for row in range(shape[0]):
        for name, values in vars(aggregator.aggregate_weights(weights[:, row][:, detected])).items():
            getattr(consensus, name)[..., row, detected] = values
    return consensus
