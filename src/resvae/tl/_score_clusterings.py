"""Comparing candidate clusterings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from resvae._data.design import read_design
from resvae._data.factors import Factor
from resvae._data.modalities import Data, Names, as_list, get_single_modality
from resvae._data.unmeasured_features import find_partitions
from resvae._docs import document_parameters
from resvae._ensemble.job import prepare_job
from resvae._ensemble.run import run_job
from resvae._inference.label_test import LabelTester, ModalityFit
from resvae._inference.label_tree import build_label_tree
from resvae._messages import format_names
from resvae._stats.overlap import compute_dice, count_shared_items
from resvae._stats.tree import Verdict
from resvae._storage.result import Result
from resvae._storage.store import check_writable
from resvae._storage.tables import check_table_name, write_table

from ._auxiliary_runs import AuxiliaryRuns, get_selected_indices, sample_cells
from ._embedding import read_embedding

_MAX_SILHOUETTE_CELLS = 5000  # its cost is quadratic in cells


@document_parameters
def score_clusterings(
    data: Data,
    groupby: Names = None,
    *,
    memberships: Names = None,
    sample_key: str | None = "auto",
    within: str | None = None,
    use_rep: str = "X_pca",
    n_dims: int | None = None,
    modality: str | None = None,
    max_cells: int = 20_000,
    rng: int | np.random.Generator | None = 0,
    key_added: str = "score_clusterings",
    **options: Any,
) -> None:
    """Recommend one of several clusterings, by how many of their clusters the cells support.

    One ensemble is trained for each candidate, and is not kept. A candidate gains a point for each cluster that
    :func:`hierarchy` supports, and loses one for each that it would merge. A cluster with too few cells or samples to
    tell scores nothing. Any difference that repeats across samples counts, such as one between the ends of a continuum.
    Scores of separation in an embedding and of overlap between sets are reported too; they favour few, large clusters.

    Parameters
    ----------
    data
        An AnnData or a MuData with an embedding.
    groupby, memberships
        The candidates: `obs` columns, and `obsm` keys of soft ones. In the embedding a cell has its strongest label.
    sample_key, within
        As in :func:`ensemble`. Clusters that differ only in their samples or their levels of `within` gain nothing.
    use_rep, n_dims
        The embedding in `obsm`, and how many of its dimensions to use.
    modality
        For a MuData: the modality to train on.
    max_cells
        Use a random sample of at most this many cells. The silhouette uses at most 5,000.
    {rng}
    key_added
        The name of the table.
    options
        For :func:`ensemble`, such as `layer`, `batch_key` or `n_members`.

    Returns
    -------
    `uns["resvae_tables"][key_added]`
        For :func:`resvae.get.table`, a row for each `clustering` with its `n_clusters`. Of those, `n_supported`
        are supported, `n_unsupported` would be merged, and `n_inconclusive` have too few cells or samples to tell.
        One row is `recommended`; among equals, the one with the fewest clusters, and then the best silhouette.
        High is good for `silhouette` and `calinski_harabasz`. Low is good for `davies_bouldin`, `n_empty` (clusters
        without a set), and the Dice overlap of sets: `dice` is the mean over all pairs, `dice_nonzero` over those that
        overlap, and `dice_nearest` over each cluster and its most similar one.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = rv.datasets.bifurcation(300)
    >>> adata.obsm["X_pca"] = sc.pp.pca(adata.X.log1p().toarray(), n_comps=10)
    >>> rv.tl.score_clusterings(adata, ["branch", "cell_type"], n_members=3, config=rv.Config.linear())
    >>> rv.get.table(adata, "score_clusterings")[["clustering", "n_clusters", "recommended"]]
      clustering  n_clusters  recommended
    0     branch           3        False
    1  cell_type           7         True
    """
    check_table_name(key_added)
    modality, adata = get_single_modality(data, modality)
    check_writable(adata)
    generator = np.random.default_rng(rng)
    shared: dict[str, Any] = {
        "batch_keys": as_list(options.get("batch_key")),
        "sample_key": sample_key,
        "within": within,
    }
    designs = [read_design(data, modality, [name], **shared) for name in as_list(groupby)]
    designs += [read_design(data, modality, [], memberships=name, **shared) for name in as_list(memberships)]
    if not designs:
        raise ValueError("Give the candidates as groupby (obs columns), memberships (obsm keys), or both.")
    candidates = [design.factors[0] for design in designs]
    if single := [factor.name for factor in candidates if factor.get_strongest_labels().value_counts().gt(0).sum() < 2]:
        raise ValueError(f"{format_names(single)} put all cells in one cluster, which has no score. Leave that out.")
    cells = sample_cells(np.zeros(adata.n_obs), max_cells, generator)
    points = read_embedding(data, modality, use_rep, n_dims)[cells]
    seed = int(generator.integers(2**31))
    trials, rows = AuxiliaryRuns.from_options(data, modality, cells, options, seed), []
    for design, candidate in zip(designs, candidates, strict=True):
        matrix = replace(trials.matrix, partitions=find_partitions(data, modality, [design.samples, *design.factors]))
        job = prepare_job(matrix, replace(design, cells=cells), trials.options)
        result = run_job(job, {"groupby": [candidate.name], "memberships": None, "batch_key": None, "columns": {}})
        rows.append(
            {"clustering": candidate.name}
            | _score_embedding(points, candidate, cells, seed)
            | _score_set_overlap(list(get_selected_indices(result).values()))
            | _count_verdicts(result, candidate, within)
        )
    table = pd.DataFrame(rows)
    order = np.lexsort([-table["silhouette"], table["n_clusters"], table["n_unsupported"] - table["n_supported"]])
    table["recommended"] = table.index == order[0]
    write_table(data, None, key_added, table, modality=modality, settings={"use_rep": use_rep})


def _count_verdicts(result: Result, candidate: Factor, within: str | None) -> dict[str, int]:
    """Count the clusters by their verdict. One that was too small for the run is inconclusive."""
    tree = build_label_tree(LabelTester([ModalityFit(result.fit, within)], candidate.name))
    verdicts = [node.outcome.verdict for node in tree.root.iterate_preorder() if not node.children]
    supported_count, merged_count = verdicts.count(Verdict.SUPPORTED), verdicts.count(Verdict.MERGED)
    return {
        "n_supported": supported_count,
        "n_unsupported": merged_count,
        "n_inconclusive": len(candidate.labels) - supported_count - merged_count,
    }


def _score_embedding(points: np.ndarray, candidate: Factor, cells: np.ndarray, seed: int) -> dict[str, Any]:
    codes = candidate.get_strongest_labels().codes[cells]
    points, codes = points[codes >= 0], codes[codes >= 0]
    return {
        "n_clusters": len(candidate.labels),
        "silhouette": metrics.silhouette_score(points, codes, sample_size=_MAX_SILHOUETTE_CELLS, random_state=seed),
        "calinski_harabasz": metrics.calinski_harabasz_score(points, codes),
        "davies_bouldin": metrics.davies_bouldin_score(points, codes),
    }


def _score_set_overlap(sets: list[np.ndarray]) -> dict[str, Any]:
    sizes = np.array(list(map(len, sets)))
    overlaps = compute_dice(count_shared_items(sets, sets), sizes[:, None], sizes)[~np.eye(len(sets), dtype=bool)]
    return {
        "dice": overlaps.mean(),
        "dice_nonzero": overlaps.sum() / max(np.count_nonzero(overlaps), 1),
        "dice_nearest": overlaps.reshape(len(sets), -1).max(axis=1).mean(),
        "n_empty": np.count_nonzero(sizes == 0),
    }
