"""A factor's rankings in the layout of `sc.tl.rank_genes_groups`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
import pandas as pd

from resvae._stats.p_values import compute_pvalues

from .result import Result

logger = logging.getLogger("resvae")

TRACKER = "categories"
"""A record with a field for every category, since `rename_categories` renames no other record."""
_RANKING_KEYS = ("names", "scores", "logfoldchanges", "pvals", "pvals_adj")
VIEW_KEYS = ("params", TRACKER, *_RANKING_KEYS, "view_of", "view_identity")

# scanpy's values_to_plot needs whole rankings. This is 36,000 genes by 33 labels, at 70 bytes each.
_MAX_WHOLE_SIZE = 1_200_000
_ROWS_PER_END = 500  # far more than any of scanpy's plots shows
# Every group lists the others' top features too, which scanpy needs in order to plot their fold changes.
_SHARED_ROWS_PER_END, _MIN_SHARED_ROWS_PER_GROUP = 1000, 10
_HDF5_HEADER_BYTES, _BYTES_PER_FIELD = 62_000, 80  # a header holds 64 kB, and a field takes this besides its name


def build_view(result: Result, factor: str) -> dict[str, Any]:
    """Return scanpy's entries for a factor. Those of `within` have no rankings, and only track renames."""
    settings, labels = result.settings, result.labels[factor]
    params: dict[str, Any] = {"groupby": labels.groupby or ""}
    tracker = {TRACKER: build_tracker(labels.names)} if _fits_hdf5_header(labels.names) else {}
    if factor == settings.within:
        return {"params": params, **tracker} if tracker else {}
    rankings = _build_rankings(result, factor)
    params |= {
        "reference": settings.reference.get(factor, "rest"),
        "method": "resvae",
        "use_raw": settings.use_raw,
        "layer": settings.layer,
        "corr_method": "benjamini-hochberg",
    }
    return {"params": params, **tracker, **rankings} if rankings else {}


def build_tracker(names: Iterable[str]) -> np.ndarray:
    """Return a record with these fields."""
    return np.zeros(1, [(name, np.uint8) for name in names])


def _fits_hdf5_header(labels: list[str]) -> bool:
    byte_count = sum(len(label.encode()) + _BYTES_PER_FIELD for label in labels)
    return "" not in labels and len(set(labels)) == len(labels) and byte_count <= _HDF5_HEADER_BYTES


def _build_rankings(result: Result, factor: str) -> dict[str, np.recarray]:
    """Keep both ends of each ranking, because scanpy reads the last rows as the depleted features."""
    rows = result.get_rows(factor=factor)
    labels = result.groups["group"].iloc[rows].tolist()
    if not _fits_hdf5_header(labels):
        logger.warning("The labels of %r do not fit scanpy's layout; read them with rv.get.features.", factor)
        return {}
    ranks, feature_count = result.consensus.rank[:, rows], len(result.features)
    nearest_end = ranks.min(axis=0)
    is_shared = (nearest_end <= max(_SHARED_ROWS_PER_END // len(rows), _MIN_SHARED_ROWS_PER_GROUP)).any(axis=0)
    row_count = feature_count
    if nearest_end.size > _MAX_WHOLE_SIZE:
        row_count = min(2 * _ROWS_PER_END + int(is_shared.sum()), feature_count)
    features = np.argpartition(np.where(is_shared, 0, nearest_end), row_count - 1, axis=1)[:, :row_count]
    sign = np.sign(result.consensus.weight[rows[:, None], features]).astype(int)
    up, down = (np.take_along_axis(rank, features, axis=1) for rank in ranks)
    sort_key = np.where(sign < 0, 4 * feature_count - down, up + feature_count * (sign == 0))
    features = np.take_along_axis(features, np.argsort(sort_key, axis=1), axis=1)

    evidence, index = result.evidence, (rows[:, None], features)
    columns = (
        result.features.to_numpy(dtype=object)[features],
        result.consensus.weight[index],
        evidence.log2fc[index],
        compute_pvalues(evidence.log10_pval[index]),
        compute_pvalues(evidence.log10_pval_adj[index]),
    )
    return {
        name: np.rec.fromarrays(list(values), dtype=[(label, values.dtype) for label in labels])
        for name, values in zip(_RANKING_KEYS, columns, strict=True)
    }


def rename_view(view: Mapping[str, Any], labels: list[str], groups: list[str], reference: str) -> dict[str, Any]:
    """Return a view with these names for the categories, the ranked groups and the reference."""
    renamed = dict(view)
    for key in view.keys() & {TRACKER, *_RANKING_KEYS}:
        records, names = view[key], labels if key == TRACKER else groups
        if len(records.dtype) == len(names) and list(records.dtype.names) != names and _fits_hdf5_header(names):
            # Setting `dtype.names` would rename the array's copies too.
            renamed[key] = np.asarray(records).astype([(name, records.dtype[i]) for i, name in enumerate(names)])
    if "reference" in view["params"]:
        renamed["params"] = {**view["params"], "reference": reference}
    return renamed


def apply_filter(result: Result, view: Mapping[str, Any]) -> Result:
    """Return the result with only the features that remain in a view of one of its factors."""
    if (remaining := get_filtered_names(view)) is None:
        return result
    factor = next(name for name, labels in result.labels.items() if labels.groupby == view["params"]["groupby"])
    kept = np.ones((len(result.groups), len(result.features)), bool)
    kept[result.get_rows(factor=factor)] = [result.features.isin(names) for names in remaining]
    return replace(result, kept=kept)


def get_filtered_names(view: Mapping[str, Any]) -> list[np.ndarray] | None:
    """Return each group's remaining features, if `sc.tl.filter_rank_genes_groups` has blanked any."""
    if "names" not in view:
        return None
    records = np.asarray(view["names"])
    columns = [records[label] for label in records.dtype.names]
    gaps = [pd.isna(names) for names in columns]
    return [names[~gap] for names, gap in zip(columns, gaps, strict=True)] if np.any(gaps) else None


def compute_filter_digest(view: Mapping[str, Any]) -> str | None:
    """Return a hash of the features that remain in a filtered view."""
    remaining = get_filtered_names(view)
    return None if remaining is None else joblib.hash([" ".join(names) for names in remaining])
