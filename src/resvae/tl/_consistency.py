"""How well the members agree."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.result import Result
from resvae._storage.results import read_result
from resvae._storage.tables import check_table_name, write_table

_MIN_TOP_COUNT = 10  # features, for a label whose set is smaller
# Shuffled labels stay below the first; real types of 100 cells pass both.
_MIN_AGREEMENT, _MIN_CONFIDENCE = 0.6, 0.3
# In robust standard deviations, and as gaps that no converged member showed on four data sets.
_MAX_DEVIATIONS, _MIN_OVERALL_GAP, _MIN_LABEL_GAP = 4, 0.15, 0.4


@document_parameters
def consistency(
    data: Data,
    *,
    within: str | None = None,
    modality: str | None = None,
    key: str = "resvae",
    key_added: str = "consistency",
) -> None:
    """Measure how well each member agrees with the consensus on each label, and flag those that stand out.

    Each member saw another half of the cells or samples, so their disagreement mirrors sampling noise.

    Parameters
    ----------
    data
        An object on which :func:`ensemble` has run, with three or more members.
    {within, modality, key}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table for :func:`resvae.get.table`, with a row for each `factor`, `group` and `member`:

    `agreement`
        The proportion of the consensus's top features that are in the member's top. The top is as long as the set,
        and at least 10.
    `correlation`
        Pearson's, of the member's weights with the median weights.
    `n_selected`, `confidence`, `unstable`
        Of the label: its set's size and mean confidence, and whether that is below 0.3 or the median agreement
        is below 0.6.
    `outlying`
        Of the member: whether it falls far below the others, over all labels or in one.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((100, 100), n_genes=200)
    >>> rv.tl.ensemble(adata, "cell_type", config=rv.Config.linear())
    >>> rv.tl.consistency(adata)
    >>> bool(rv.get.table(adata, "consistency")["outlying"].any())
    False
    """
    check_table_name(key_added)
    result = read_result(data, key, modality, within)
    if len(result.members) < 3:
        raise ValueError(f"Consistency needs three or more members, but the run had n_members={len(result.members)}.")
    write_table(data, key, key_added, build_consistency_table(result), modality=modality, settings={"within": within})


def build_consistency_table(result: Result) -> pd.DataFrame:
    """Return the table that :func:`consistency` describes."""
    n_members, group_count = len(result.members), len(result.groups)
    agreement, correlation = np.empty((2, group_count, n_members))
    selected = result.selection.selected[0]
    n_selected = selected.sum(axis=1)
    for row in range(group_count):
        weights = result.get_member_weights([row], result.detected)[:, 0]
        top_count = max(n_selected[row], min(_MIN_TOP_COUNT, weights.shape[1] // 4), 1)
        top_features = np.argpartition(-weights, top_count - 1, axis=1)[:, :top_count]
        agreement[row] = (result.consensus.rank[0, row, result.detected][top_features] <= top_count).mean(axis=1)
        correlation[row] = _standardize_rows(weights) @ _standardize_rows(result.consensus.weight[row, result.detected])
    votes = (result.selection.votes[0] * selected).sum(axis=1)
    confidence = np.where(n_selected > 0, votes / np.maximum(n_selected * n_members, 1), np.nan)
    labels = result.groups[["factor", "group"]].assign(
        n_selected=n_selected,
        confidence=confidence,
        unstable=(np.median(agreement, axis=1) < _MIN_AGREEMENT) | (confidence < _MIN_CONFIDENCE),
    )
    outlying = _find_low_outliers(np.stack([agreement.mean(axis=0), correlation.mean(axis=0)]), _MIN_OVERALL_GAP)
    members = result.members[["member"]].assign(outlying=outlying | _find_low_outliers(correlation, _MIN_LABEL_GAP))
    table = labels.merge(members, how="cross").assign(agreement=agreement.ravel(), correlation=correlation.ravel())
    first = ["factor", "group", "member", "agreement", "correlation"]
    return table[[*first, *table.columns.drop(first)]]


def _standardize_rows(weights: np.ndarray) -> np.ndarray:
    centred = weights - weights.mean(axis=-1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-30)


def _find_low_outliers(values: np.ndarray, min_gap: float) -> np.ndarray:
    """Mask the members that lie far below the median in any row. The gap must also reach `min_gap`."""
    gap = np.maximum(_MAX_DEVIATIONS * stats.median_abs_deviation(values, axis=1, scale="normal"), min_gap)
    return (values < (np.median(values, axis=1) - gap)[:, None]).any(axis=0)
