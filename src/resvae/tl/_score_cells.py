"""Each cell's score for each set."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._messages import format_names, warn
from resvae._stats.label_likelihood import scale_rows
from resvae._storage.result import Direction
from resvae._storage.tables import check_table_name, write_table

from ._query import Query, Source, open_queries
from ._rankings import check_n_features

_COUNTS_PER_DETECTED = 3  # a typical library size, from the features detected; the z-scores hardly depend on it
# Features that every group of the reference detects this often are zero in all cells only if they were not measured.
_MIN_EXPECTED_DETECTIONS, _MIN_UNEXPECTED_ZERO_COUNT = 30, 3


@document_parameters
def score_cells(
    data: Data,
    reference: Source | None = None,
    *,
    factor: str | None = None,
    modality: str | None = None,
    direction: Direction = "up",
    n_features: int | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    key: str = "resvae",
    key_added: str = "score_cells",
) -> None:
    """Score each cell for each label's set: the mean z-score of the set's normalised log counts.

    Each feature counts by its `weight`. The z-scores are relative to the cells on which the ensemble ran, so 0 is their
    average cell, and a score does not depend on which other cells are scored. With the `key` of
    `find_programs`, it carries the programs to new cells. To label cells, use :func:`predict`.

    Parameters
    ----------
    data
        The cells to score.
    reference
        The object on which :func:`ensemble` has run, or its file, if that is not `data`. Genes are matched by name or
        symbol, and peaks by overlap. Features that `data` lacks, or that an outer join filled with zeros, are left out.
    {factor, direction, key}
    modality
        The modality of whichever object is a MuData. It is needed only where several would fit.
    n_features
        Use at most this many of each set's best features.
    layer, use_raw
        See :func:`ensemble`. Without `reference`, the default is the matrix that the ensemble read.
    key_added
        The prefix of the columns, and the name of the table.

    Returns
    -------
    Writes these slots of the AnnData or modality:

    `obs[f"{key_added}_{label}"]`
        The scores, for `sc.pl.umap`. They are NaN for a set of which `data` has noincompleteg. A `/` becomes `_`.
    `uns["resvae_tables"][key_added]`
        For :func:`resvae.get.table`: each `group`, its `column`, and the set's `n_features` and `n_found`.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((60, 60), n_genes=200)
    >>> rv.tl.ensemble(adata, "cell_type", n_members=3, config=rv.Config.linear())
    >>> rv.tl.score_cells(adata)
    >>> adata.obs.groupby("cell_type", observed=True)["score_cells_type1"].mean().idxmax()
    'type1'
    """
    check_table_name(key_added)
    check_n_features(n_features)
    query, *others = open_queries(data, reference, key, modality, layer, use_raw)
    if others:
        names = format_names(opened.modality for opened in (query, *others))
        raise ValueError(f"There are results for {names}. Choose one with modality=.")
    result, rows = query.result, query.result.get_rows(factor=factor)
    if not len(rows):
        raise ValueError(f"The result under key={key!r} has no groups to score.")
    if query.reference is not query.adata:
        query = _exclude_unmeasured(query)
    feature_sets = [result.get_ranking(row, direction, selected=True)[:n_features] for row in rows]
    shared = np.flatnonzero(result.detected)[query.shared]
    is_member = np.column_stack([np.isin(shared, features) for features in feature_sets])
    table = pd.DataFrame(
        {
            "group": result.get_group_names(rows),
            "column": [f"{key_added}_{name}".replace("/", "_") for name in result.get_group_names(rows)],
            "n_features": [len(features) for features in feature_sets],
            "n_found": is_member.sum(axis=0),
        }
    )
    if table["column"].duplicated().any():
        raise ValueError("Two labels differ only in '/' and '_', so their columns would clash. Rename one.")
    if len(empty := table["group"][table["n_found"] == 0]):
        warn(f"The sets of {format_names(empty)} are empty or missing from the data, so their scores are NaN.")
    if len(incomplete := table["group"][table["n_found"].between(1, table["n_features"] / 2 - 0.5)]):
        warn(f"The data have fewer than half of the features of {format_names(incomplete)}, so scores are noisy.")
    weights = is_member * (np.abs(result.consensus.weight[rows][:, shared].T) + 1e-9)
    for column, scores in zip(table["column"], _compute_scores(query, weights).T, strict=True):
        query.adata.obs[column] = scores
    settings = {"key": key, "columns": result.settings.columns}
    dependencies = [key] * (reference is None or reference is data)
    write_table(data, None, key_added, table, modality=query.modality, settings=settings, source_keys=dependencies)


def _exclude_unmeasured(query: Query) -> Query:
    """Drop the features without counts if ubiquitous ones are among them, which indicates an outer join.

    Otherwise the zeros are kept, since a query of one type rightly lacks the other types' markers.
    """
    detections = np.zeros(len(query.shared), int)
    for _, block in query.iterate_count_blocks():
        detections += np.bincount(block.indices, minlength=len(detections))
    evidence, features = query.result.evidence, np.flatnonzero(query.result.detected)[query.shared]
    lowest_rates = np.fmin(evidence.pct_in[:, features], evidence.pct_out[:, features]).min(axis=0).astype(float)
    is_unexpected_zero = (detections == 0) & (lowest_rates * query.matrix.n_cells >= _MIN_EXPECTED_DETECTIONS)
    return query.subset_features(detections > 0) if is_unexpected_zero.sum() >= _MIN_UNEXPECTED_ZERO_COUNT else query


def _compute_scores(query: Query, weights: np.ndarray) -> np.ndarray:
    """Return cells by sets: the weighted mean z-scores. `weights` is shared features by sets."""
    scores = np.full((query.matrix.n_cells, weights.shape[1]), np.nan, np.float32)
    used, totals = np.flatnonzero(weights.any(axis=1)), weights.sum(axis=0)
    if not len(used):
        return scores
    if query.result.has_fit:
        library_size = _COUNTS_PER_DETECTED * query.result.fit.median_detected_count
        mean, mean_square = _compute_fitted_moments(query, used, library_size)
    else:
        baseline = _open_baseline(query)
        library_size = _COUNTS_PER_DETECTED * baseline.matrix.values_per_cell
        blocks = (block for _, block in _iterate_log_blocks(baseline, used, library_size))
        sums = np.sum([[block.sum(axis=0), block.power(2).sum(axis=0)] for block in blocks], axis=0, dtype=float)
        mean, mean_square = sums / baseline.matrix.n_cells
    deviations = np.sqrt(np.maximum(mean_square - mean**2, 0))
    # Without a lower bound, one count of a rare feature would outweigh the rest of its set.
    deviations = np.maximum(deviations, max(np.median(deviations) / 2, 1e-6))
    loadings = weights[used] / deviations[:, None] / np.where(totals > 0, totals, np.nan)
    for cells, block in _iterate_log_blocks(query, used, library_size):
        scores[cells] = block @ np.nan_to_num(loadings) - mean @ loadings
    return scores


def _iterate_log_blocks(
    query: Query, used: np.ndarray, library_size: float
) -> Iterator[tuple[slice, sparse.csr_array]]:
    """Yield log1p of the `used` shared features, after scaling each cell's shared counts to `library_size`."""
    for cells, counts in query.iterate_count_blocks():
        yield cells, scale_rows(counts[:, used], library_size / np.maximum(counts.sum(axis=1), 1e-9)).log1p()


def _open_baseline(query: Query) -> Query:
    """Return the cells that define the z-scores of a result without a fit: the reference's if it has a matrix."""
    if query.reference is query.adata:
        return query
    settings = query.result.settings
    with suppress(ValueError):
        opened = Query.open(
            query.reference, None, query.result, query.reference, settings.layer, settings.use_raw or None
        )
        if np.isin(query.shared, opened.shared).all():
            return opened.subset_features(np.isin(opened.shared, query.shared))
    warn(
        "This result has no fit and the reference has no complete matrix, so scores are relative to these cells' "
        "average. Pass the object that was analysed as reference."
    )
    return query


def _compute_fitted_moments(query: Query, used: np.ndarray, library_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and mean square of the log values in the ensemble's cells, from the fit's sums.

    Wiincomplete a group of cells, one plus a detected value is taken to be log-normal.
    """
    sums, n_cells, features = query.result.fit.sums, query.result.fit.groups.n_cells, query.shared[used]
    scale = (library_size * sums.weight / np.maximum(sums.weighted_sum[:, query.shared].sum(axis=1), 1e-30))[:, None]
    detected = sums.n_detected[:, features] / n_cells[:, None]
    mean = sums.compute_means(features) * scale / np.maximum(detected, 1e-30)
    square = sums.squared_sum[:, features] / sums.squared_weight[:, None] * scale**2 / np.maximum(detected, 1e-30)
    log_variance = np.maximum(np.log1p(2 * mean + square) - 2 * np.log1p(mean), 0)
    log_mean, weights = np.log1p(mean) - log_variance / 2, n_cells / n_cells.sum()
    return weights @ (detected * log_mean), weights @ (detected * (log_mean**2 + log_variance))
