"""Soft identities from an embedding or a pseudotime."""

from __future__ import annotations

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

from resvae._data.accessors import resolve_obs_key
from resvae._data.factors import encode_hard_factor
from resvae._data.modalities import Data, get_modalities, get_obs_column
from resvae._docs import document_parameters
from resvae._inference.selection import is_count
from resvae._messages import format_names, warn
from resvae._stats.fuzzy import (
    choose_fuzziness,
    compute_memberships,
    compute_stage_memberships,
    find_coinciding_clusters,
    fit_c_means,
    fit_distinct_c_means,
)

from ._embedding import read_embedding

# A start, an end and two in between. More stages separate the cycling cells of the developing pancreas.
_DEFAULT_STAGE_COUNT = 4


@document_parameters
def soft_labels(
    data: Data,
    groupby: str | None = None,
    *,
    n_clusters: int | None = None,
    pseudotime: str | None = None,
    use_rep: str = "X_pca",
    n_dims: int | None = None,
    fuzziness: float | None = None,
    modality: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key_added: str = "soft_labels",
) -> None:
    """Give each cell a membership of each cluster or stage, for `memberships=` of :func:`ensemble`.

    Parameters
    ----------
    data
        An AnnData or a MuData with an embedding or a pseudotime.
    groupby
        Soften the clusters of this `obs` column: their centres stay, and memberships follow the distances to them.
    n_clusters
        Or find this many clusters by fuzzy c-means, started from k-means. They are numbered from the largest.
        With `pseudotime`, the number of stages, which is 4 by default.
    pseudotime
        Or make overlapping stages of this numeric `obs` column, `"stage 1"` being the earliest. They hold equally many
        cells, and each cell is divided between the two nearest. Branches are not told apart.
    use_rep, n_dims
        The embedding in `obsm`, and how many of its dimensions to use.
    fuzziness
        The exponent of c-means, above 1. Larger is softer. By default the median cell has a membership of about 0.9
        in its nearest cluster, or more where that keeps clusters from merging.
    modality
        For a MuData: work in this modality. `None` reads and writes the MuData's own `obsm`.
    rng
        The seed of k-means.
    key_added
        Where the memberships go.

    Returns
    -------
    `obsm[key_added]`
        A DataFrame of cells by labels, whose rows sum to 1. A cell without a label in `groupby`, or with a missing
        or infinite `pseudotime`, gets zeros, and so is left out of a run.
        A `/` in a label becomes `|`, since a column with it cannot be saved.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = rv.datasets.bifurcation(300)
    >>> adata.obsm["X_pca"] = sc.pp.pca(adata.X.log1p().toarray(), n_comps=10)
    >>> rv.tl.soft_labels(adata, "cell_type")
    >>> adata.obsm["soft_labels"].shape
    (300, 7)
    >>> rv.tl.soft_labels(adata, pseudotime="pseudotime", n_clusters=3, key_added="stages")
    >>> adata.obsm["stages"].columns.tolist()
    ['stage 1', 'stage 2', 'stage 3']
    """
    groupby, pseudotime = resolve_obs_key("groupby", groupby), resolve_obs_key("pseudotime", pseudotime)
    if pseudotime is None and (groupby is None) == (n_clusters is None):
        raise ValueError(
            "Give either groupby, to soften clusters, n_clusters, to find new ones, or pseudotime, for stages. "
            f"Got groupby={groupby!r} and n_clusters={n_clusters!r}."
        )
    if pseudotime is not None and not (groupby is None and fuzziness is None):
        raise ValueError(
            "Stages follow from pseudotime and n_clusters alone. "
            f"Leave out groupby={groupby!r} and fuzziness={fuzziness!r}."
        )
    if fuzziness is not None and not 1 < fuzziness < np.inf:
        raise ValueError(f"fuzziness must be above 1, not {fuzziness!r}.")
    if key_added == use_rep or "/" in key_added:
        raise ValueError(f"key_added must be text without '/' that differs from use_rep, not {key_added!r}.")
    chosen = get_modalities(data, modality)
    container = data if modality is None else chosen[modality]
    if pseudotime is not None:
        memberships = _build_stages(
            get_obs_column(data, modality, pseudotime), _DEFAULT_STAGE_COUNT if n_clusters is None else n_clusters
        )
    else:
        points = read_embedding(data, modality, use_rep, n_dims)
        labels = _run_k_means(points, n_clusters, rng) if groupby is None else _read_clusters(data, modality, groupby)
        memberships = _soften_labels(points, labels, fuzziness, fit_centres=groupby is None)
    container.obsm[key_added] = memberships.set_axis(container.obs_names)


def _build_stages(column: pd.Series, stage_count: int) -> pd.DataFrame:
    if not is_count(stage_count) or stage_count < 2:
        raise ValueError(
            f"n_clusters, the number of stages, must be a whole number of at least 2, not {stage_count!r}."
        )
    try:
        times = column.astype("Float64").to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The column {column.name!r} is not numeric. Pass a column of labels as groupby.") from error
    cells = np.isfinite(times)
    if not cells.any() or (stages := compute_stage_memberships(times[cells], stage_count)).shape[1] < 2:
        raise ValueError(f"{column.name!r} has too few distinct finite values for stages. Pass another column.")
    if stages.shape[1] < stage_count:
        warn(f"So many cells have the same {column.name!r} that it makes only {stages.shape[1]} stages.")
    memberships = np.zeros((len(times), stages.shape[1]), np.float32)
    memberships[cells] = stages
    return pd.DataFrame(memberships).rename(columns=lambda stage: f"stage {stage + 1}")


def _soften_labels(
    points: np.ndarray, labels: pd.Categorical, fuzziness: float | None, *, fit_centres: bool
) -> pd.DataFrame:
    cells, names = labels.codes >= 0, labels.categories
    points, codes = points[cells], labels.codes[cells]
    centres = pd.DataFrame(points).groupby(codes).mean().to_numpy()
    memberships = np.zeros((len(cells), len(names)), np.float32)
    if fit_centres:
        fitted = fit_c_means(points, centres, fuzziness) if fuzziness else fit_distinct_c_means(points, centres)
        memberships[cells] = fitted[:, np.argsort(-fitted.sum(axis=0), kind="stable")]
    else:
        memberships[cells] = compute_memberships(points, centres, fuzziness or choose_fuzziness(points, centres))
    duplicates = names[find_coinciding_clusters(memberships)]
    if len(duplicates):
        warn(f"The clusters {format_names(duplicates)} coincide with others. Lower fuzziness, or use fewer clusters.")
    return pd.DataFrame(memberships, columns=names.str.replace("/", "|"))


def _read_clusters(data: Data, modality: str | None, groupby: str) -> pd.Categorical:
    labels = encode_hard_factor(groupby, get_obs_column(data, modality, groupby)).get_strongest_labels()
    if len(labels.categories) < 2:
        raise ValueError(f"groupby={groupby!r} needs at least two labels, but has {len(labels.categories)}.")
    return labels


def _run_k_means(points: np.ndarray, n_clusters: int | None, rng: int | np.random.Generator | None) -> pd.Categorical:
    if n_clusters is None or not is_count(n_clusters) or not 2 <= n_clusters <= len(points):
        raise ValueError(f"n_clusters must be a whole number from 2 to the {len(points)} cells, not {n_clusters!r}.")
    seed = np.random.default_rng(rng).integers(2**31)
    codes = KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(points)
    return pd.Categorical(codes).rename_categories(str)
