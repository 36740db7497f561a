"""One statistic as a matrix of contrasts by features."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import check_choice
from resvae._storage.result import Result
from resvae._storage.results import read_result

from ._columns import define_columns
from ._features import list_rows

_NOT_STATISTICS = ("rival", "replicates", "n_samples", "n_samples_reference", "rejection_reason")


@document_parameters
def statistics(
    data: Data,
    column: str = "stat",
    *,
    group: Any = None,
    factor: str | None = None,
    within: Any = None,
    by_level: bool = False,
    use_symbols: bool = True,
    modality: str | None = None,
    key: str = "resvae",
) -> pd.DataFrame:
    """Return one column of :func:`features` as contrasts by features, which is the input that decoupler takes.

    Parameters
    ----------
    {data}
    column
        A numeric column. The default `"stat"` is a signed z-score, so repression counts as much as induction.
        A column that depends on the direction, such as `confidence`, is given for the direction of the `weight`.
    {group, factor, within}
    by_level
        After a run with `within`: return a row for each level and group, named `level:group`.
    use_symbols
        If the features are identifiers with known gene symbols, name the columns by symbol. Of the features that share
        a symbol, the one that is detected in most cells is kept.
    {modality, key}

    Returns
    -------
    A row for each group and a column for each feature, selected or not.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type", n_members=5)
    >>> rv.get.statistics(adata, "log2fc").loc["Mk"].idxmax()
    'Fli1'
    """
    result = read_result(data, key, modality, within)
    has_symbols = use_symbols and result.symbols is not None
    feature = _choose_feature_per_symbol(result) if has_symbols else np.arange(len(result.features))
    names, values = [], []
    for level, level_result, rows in list_rows(result, group, factor, by_level=by_level):
        direction = (level_result.consensus.weight[np.ix_(rows, feature)] < 0).view(np.uint8)
        columns = define_columns(level_result, rows[:, None], feature, direction)
        check_choice("statistic", column, [name for name in columns if name not in _NOT_STATISTICS])
        values.append(columns[column]().astype(float))
        names += [name if level is None else f"{level}:{name}" for name in level_result.get_group_names(rows)]
    return pd.DataFrame(np.vstack(values), names, (result.display_names if has_symbols else result.features)[feature])


def _choose_feature_per_symbol(result: Result) -> np.ndarray:
    evidence = result.tables.evidence
    order = np.argsort(-(evidence.pct_in.sum(axis=0) + evidence.pct_out.sum(axis=0)), kind="stable")
    return np.sort(order[~result.display_names[order].duplicated()])
