"""Reading what a panel is chosen from: the labels, the design, and the candidate features of each modality."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.design import read_design
from resvae._data.matrix import Matrix
from resvae._data.modalities import Data, as_list, get_modalities, get_modality_option
from resvae._inference.contrasts import SHARED
from resvae._messages import build_unknown_name_error, check_choice, format_names, warn
from resvae._storage.labels import get_current_labels
from resvae._storage.result import Result

_LIBRARY_SIZE = 10_000  # scanpy's and Seurat's convention


def read_groups(data: Data, modality: str | None, result: Result, factor: str) -> pd.Categorical:
    """Return each cell's group in the result's contrast, or its label if the result has several contrasts."""
    check_choice("factor", factor, result.labels)
    labels = get_current_labels(data, modality, result, factor)
    specs = [spec for spec in result.specs if (spec.factor, spec.level) == (factor, SHARED)]
    if len(specs) != 1:
        return labels
    group_of = {label: group for group, members in specs[0].groups.items() for label in members}
    return pd.Categorical(pd.Series(labels, dtype=object).map(group_of), list(specs[0].groups))


def read_nuisance(
    data: Data, modality: str | None, result: Result, factor: str
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """Return a mask of the cells with a complete design, each cell's sample, and its columns of the other factors."""
    settings = result.settings
    design = read_design(
        data,
        modality,
        [settings.columns.get(name, name) for name in settings.groupby],
        memberships=settings.memberships,
        batch_keys=settings.batch_key or (),
        sample_key=settings.sample_key,
        within=settings.within,
        trend_key=settings.trend_key,
    )
    others = [other for other in design.factors if other.name not in (factor, settings.columns.get(factor))]
    samples = np.zeros(len(design.cells), int) if design.samples is None else design.samples.codes
    columns = [sparse.csr_array((len(samples), 0)), *(other.memberships for other in others)]
    is_complete = np.all([samples >= 0, *(other.labelled for other in others)], axis=0)
    return is_complete, samples, sparse.hstack(columns, format="csr")


def list_features(
    data: Data,
    matrices: Mapping[str | None, Matrix],
    results: Mapping[str | None, Result],
    include: Any,
    candidates: Any,
) -> tuple[pd.DataFrame, int]:
    """Return the `modality`, `column`, `feature` and `symbol` of the features to choose from, and the number included.

    Included features come first. Candidates follow in the matrices' order, so that their own order has no effect.
    """
    tables = [
        pd.DataFrame({"modality": name, "column": range(len(matrix.features)), "feature": matrix.features}).assign(
            symbol=matrix.features if matrix.symbols is None else matrix.symbols,
            is_ranked=matrix.features.isin(results[name].features[results[name].detected]),
        )
        for name, matrix in matrices.items()
    ]
    features = pd.concat(tables, ignore_index=True)
    # A feature answers to its identifier and its symbol, each also with the prefix `modality:`.
    aliases = [features["feature"], features["symbol"]]
    aliases += [features["modality"] + ":" + alias for alias in aliases if None not in matrices]
    lookup = pd.concat(aliases).rename("name").reset_index().drop_duplicates().set_index("name")["index"]

    included = []
    for name in _list_names(data, matrices, include):
        if name not in lookup.index:
            raise build_unknown_name_error("feature to include", name, features["symbol"])
        if len(matches := features.loc[lookup[[name]]]) > 1:
            choices = matches["feature"] if None in matrices else matches["modality"] + ":" + matches["feature"]
            raise ValueError(f"include={name!r} matches several features. Name one of {format_names(choices)}.")
        included.append(matches.index[0])
    is_candidate = features["is_ranked"].to_numpy(copy=True)
    if candidates is not None:
        names = _list_names(data, matrices, candidates)
        missing = names.difference(lookup.index, sort=False)
        if len(missing) == len(names):
            raise ValueError(
                f"No candidate is a feature of the data: {format_names(names[:3]) or 'none'} against "
                f"{format_names(features['feature'][:3])}. Give a list of var_names, or a mask."
            )
        if len(missing):
            warn(f"{len(missing)} candidates are not in the data and are left out: {format_names(missing, 5)}.")
        is_unrestricted = features["modality"].map(
            lambda name: isinstance(candidates, Mapping) and name not in candidates
        )
        is_candidate = features.index.isin(lookup[lookup.index.isin(names)]) | (is_candidate & is_unrestricted)
    order = pd.Index([*included, *features.index[is_candidate]]).unique()
    return features.loc[order].reset_index(drop=True), len(set(included))


def _list_names(data: Data, matrices: Mapping[str | None, Matrix], option: Any) -> pd.Index:
    """Return the distinct names in a list, a mask, or a dict of those by modality."""
    if isinstance(option, Mapping):
        names = [
            f"{modality}:{name}"
            for modality, matrix in matrices.items()
            for name in _list_names(data, {modality: matrix}, get_modality_option(data, modality, option))
        ]
        return pd.Index(names, dtype=str)
    values = pd.Index(as_list(option))
    if pd.api.types.is_bool_dtype(values):
        var_names = data.var_names if len(matrices) > 1 else get_modalities(data)[next(iter(matrices))].var_names
        if len(values) != len(var_names):
            raise ValueError(f"A mask of features needs {len(var_names)} booleans, and this one has {len(values)}.")
        values = var_names[values.to_numpy(bool)]
    return values.astype(str).unique()


def read_log_values(matrix: Matrix, rows: np.ndarray, columns: np.ndarray, n_threads: int) -> sparse.csr_array:
    """Return `rows` by `columns`: log1p of the counts per 10,000 of the cell's library of that feature type."""
    is_read = np.zeros(matrix.n_cells, bool)
    is_read[rows] = True
    cells = matrix.read_counts(is_read, n_threads=n_threads)
    values = sparse.csr_array(cells.counts[:, columns], dtype=np.float32)
    row_of_value = np.repeat(np.arange(values.shape[0]), np.diff(values.indptr))
    sizes = cells.library_sizes[row_of_value, cells.library_of_feature[columns][values.indices]]
    values.data = np.log1p(values.data * (_LIBRARY_SIZE / np.maximum(sizes, 1e-9))).astype(np.float32)
    return values[(np.cumsum(is_read) - 1)[rows]]
