"""Labels for the cells of another data set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from mudata import MuData

from resvae._data.modalities import Data, get_obs_column
from resvae._data.unmeasured_features import find_partitions
from resvae._docs import document_parameters
from resvae._genomics.peaks import has_peak_names
from resvae._inference.prediction import QueryModality, decode_profiles, transfer_labels
from resvae._messages import check_choice, format_names, warn
from resvae._stats.label_likelihood import GENE_MARKER_COUNT, PEAK_MARKER_COUNT, LabelProfiles
from resvae._storage.result import Result
from resvae._storage.tables import check_table_name, write_table

from ._query import LayerOption, Query, RawOption, Source, open_queries


@document_parameters
def predict(
    query: Data,
    reference: Source,
    *,
    groupby: str | None = None,
    factor: str | None = None,
    modality: str | None = None,
    layer: LayerOption = None,
    use_raw: RawOption = None,
    exclude_unmeasured: bool = True,
    key: str = "resvae",
    key_added: str = "predicted",
) -> None:
    """Give each cell one of a reference's labels, or none if the reference does not explain it.

    The cells are compared with the profiles that the reference's ensemble decoded, allowing for what shifts the whole
    query, such as another technology. A cell is unknown if it and the cells like it differ from their best label as
    another type would. A cell's label therefore depends on the other cells, so pass a whole sample where you can.

    Parameters
    ----------
    query
        The cells to label: an AnnData or a MuData, in memory, backed or lazy. Genes are matched by name or symbol, and
        peaks by overlap. Some may be missing.
    reference
        An object on which :func:`ensemble` has run, or its h5ad, h5mu or zarr file. Its matrix is not read.
    groupby
        An `obs` column of the query's clusters, each of which then gets one label too.
    factor
        Whose labels to give, if the run had several factors or `within`. The default is the first.
    modality
        Use only this modality of whichever object is a MuData. By default, two MuData objects use all modalities with
        the same name, weighted by how reliable each is in the query. A cell may lack some of them.
    layer, use_raw
        The query's matrix, as in :func:`ensemble`. Each may be a dict by modality.
    exclude_unmeasured
        Ignore the features that are zero in the whole query or in a whole batch of it, as after an outer join.
    key
        The `key_added` of the reference's run.
    key_added
        Where the labels go.

    Returns
    -------
    Writes these slots of the query. For a MuData, they go into its own `obs` and `obsm` unless `modality` is given, and
    into the modality if only one was used.

    `obs[key_added]`
        The label. It is missing for an unknown or empty cell.
    `obs[f"{key_added}_confidence"]`
        The probability that the label is right, and 0 without one.
    `obsm[key_added]`
        A DataFrame of each label's probability, for `memberships=`. An unknown cell has zeros. A `/` in a label
        becomes `|`, since a column with it cannot be saved.
    `obs[f"{key_added}_cluster"]`
        With `groupby`: the most probable label of the cell's cluster. It is missing if most of the cluster is unknown.
    `uns["resvae_tables"][key_added]`
        With `groupby`, for :func:`resvae.get.table`: each `group` with its `n_cells`, `label`, `confidence` (the
        expected fraction of its cells with that label), `second_label`, `second_confidence` and `unknown_fraction`.
        The labels of an unknown cluster are empty.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((60, 60), n_genes=200)
    >>> reference, query = adata[::2].copy(), adata[1::2].copy()
    >>> rv.tl.ensemble(reference, "cell_type", n_members=3, config=rv.Config.linear())
    >>> rv.tl.predict(query, reference, groupby="cell_type")
    >>> rv.get.table(query, "predicted")[["group", "label"]]
       group  label
    0  type0  type0
    1  type1  type1
    """
    check_table_name(key_added)
    queries = open_queries(query, reference, key, modality, layer, use_raw)
    single_modality = queries[0].modality if len(queries) == 1 else None
    targets = [query] if modality is None or not isinstance(query, MuData) else []
    targets += [] if single_modality is None else [queries[0].adata]
    for target in targets:
        if (key_added in target.obs and key_added not in target.obsm) or key_added in getattr(target, "mod", ()):
            raise ValueError(
                f"key_added={key_added!r} names an entry that predict did not write. Choose another key_added."
            )
    clusters = None if groupby is None else _read_clusters(query, queries, targets[0], groupby)

    labels, profiles = _align_profiles([opened.result for opened in queries], factor)
    modalities = [
        library
        for opened, own_profiles in zip(queries, profiles, strict=True)
        for library in _split_libraries(query, opened, own_profiles, targets[0], exclude_unmeasured=exclude_unmeasured)
    ]
    probabilities = transfer_labels(modalities, targets[0].n_obs)

    confidence = probabilities.max(axis=1).clip(max=1)
    if np.mean(confidence == 0) > 0.5:
        warn("Most cells are unknown. The reference may lack their types, or the query the genes that mark them.")
    codes = np.where(confidence > 0, probabilities.argmax(axis=1), -1)
    columns = {key_added: pd.Categorical.from_codes(codes, labels), f"{key_added}_confidence": confidence}
    if clusters is not None:
        table = _label_clusters(probabilities, labels, clusters)
        columns[f"{key_added}_cluster"] = table["label"].array.take(clusters.codes, allow_fill=True)
        shared_by = [opened.modality for opened in queries if opened.modality and single_modality is None]
        write_table(
            query, None, key_added, table, modality=single_modality, settings={"groupby": groupby}, shared_by=shared_by
        )
    for target in targets:
        rows = _find_cell_indices(target, targets[0])
        for name, values in columns.items():
            target.obs[name] = values[rows]
        target.obsm[key_added] = pd.DataFrame(probabilities[rows], target.obs_names, labels.str.replace("/", "|"))


def _find_cell_indices(part: Data, whole: Data) -> np.ndarray:
    """Return the index of each cell of a modality among the cells of its MuData."""
    if part.obs_names.equals(whole.obs_names):
        return np.arange(whole.n_obs)
    if not whole.obs_names.is_unique:
        raise ValueError("The modalities cannot be paired, since obs_names repeat. Call obs_names_make_unique() first.")
    if ((indices := whole.obs_names.get_indexer(part.obs_names)) < 0).any():
        raise ValueError("A modality has cells that the MuData's obs_names lack. Call update() on the MuData first.")
    return indices


def _read_clusters(data: Data, queries: Sequence[Query], target: Data, groupby: str) -> pd.Categorical:
    """Return the column `groupby` for the cells of `target`."""
    if target is data and groupby in data.obs:
        return pd.Categorical(get_obs_column(data, None, groupby)).remove_unused_categories()
    clusters = pd.Series(index=range(target.n_obs), dtype=object)
    for opened in queries:
        values = get_obs_column(data, opened.modality, groupby)
        clusters = clusters.fillna(values.astype(object).set_axis(_find_cell_indices(opened.adata, target)))
    return pd.Categorical(clusters)


def _align_profiles(results: Sequence[Result], factor: str | None) -> tuple[pd.Index, list[LabelProfiles]]:
    """Return the labels of `factor`, and each result's profiles for the same label combinations."""
    factor = next(iter(results[0].fit.combinations.labels)) if factor is None else factor
    keys, profiles = [], []
    for result in results:
        combinations = result.fit.combinations
        check_choice("factor", factor, combinations.labels)
        names = [
            np.array([*combinations.labels[name], ""])[combinations.get_codes(name)]
            for name in [factor, *sorted(set(combinations.labels) - {factor})]
        ]
        keys.append([row for row in zip(*names, strict=True) if row[0]])
        profiles.append(decode_profiles(result.fit, factor, _get_smallest_pvalues(result, factor)))
    labels = pd.Index([label for result in results for label in result.fit.combinations.labels[factor]]).unique()
    if len(labels) < 2:
        raise ValueError(f"factor={factor!r} has only one label, so there is nothing to predict.")
    if len(set(keys[0]).intersection(*keys)) < 2:
        raise ValueError(
            f"The reference's modalities have different labels or factors ({format_names(labels, most=6)}). "
            "Run rv.tl.ensemble on all of them at once, or choose one with modality=."
        )
    all_keys = list(dict.fromkeys(key for own_keys in keys for key in own_keys))
    label_codes = labels.get_indexer([key[0] for key in all_keys])
    for index, own_keys in enumerate(keys):
        rows = dict(zip(own_keys, range(len(own_keys)), strict=True))
        profiles[index] = profiles[index].reindex(np.array([rows.get(key, -1) for key in all_keys]), label_codes)
    return labels, profiles


def _get_smallest_pvalues(result: Result, factor: str) -> np.ndarray | None:
    """Return each detected feature's smallest adjusted p-value for `factor`, if samples were tested."""
    rows = (result.tables.rows["factor"] == factor).to_numpy()
    if result.fit.groups.sample is None or not rows.any():
        return None
    return 10 ** np.nan_to_num(result.tables.evidence.log10_pval_adj[rows][:, result.detected]).min(axis=0)


def _split_libraries(
    data: Data, opened: Query, profiles: LabelProfiles, target: Data, *, exclude_unmeasured: bool
) -> Iterator[QueryModality]:
    """Yield a modality for each feature type of the matrix, such as its genes and its antibodies."""
    matrix, cell_indices = opened.matrix, _find_cell_indices(opened.adata, target)
    libraries = np.zeros(len(opened.columns)) if matrix.libraries is None else matrix.libraries[opened.columns]
    partitions = find_partitions(data, opened.modality, []) if exclude_unmeasured else None
    for library in np.unique(libraries):
        part = opened.subset_features(libraries == library)
        has_peaks = has_peak_names(matrix.features[part.columns[:PEAK_MARKER_COUNT]])
        yield QueryModality(
            profiles.subset_features(part.shared),
            PEAK_MARKER_COUNT if has_peaks else GENE_MARKER_COUNT,
            part.iterate_count_blocks,
            cell_indices,
            matrix.values_per_cell,
            partitions,
        )


def _label_clusters(probabilities: np.ndarray, labels: pd.Index, clusters: pd.Categorical) -> pd.DataFrame:
    """Return each cluster's two labels with the largest mean probability."""
    by_cluster = pd.DataFrame(probabilities).groupby(clusters, observed=False)
    means = by_cluster.mean().to_numpy(float)
    unknown_fraction = (1 - means.sum(axis=1)).clip(0, 1).round(4)
    table = pd.DataFrame({"group": clusters.categories.astype(str), "n_cells": by_cluster.size().to_numpy()})
    for prefix, codes in zip(("", "second_"), np.argsort(-means, axis=1, kind="stable").T, strict=False):
        table[f"{prefix}label"] = pd.Categorical.from_codes(np.where(unknown_fraction > 0.5, -1, codes), labels)
        table[f"{prefix}confidence"] = means[np.arange(len(means)), codes] * (unknown_fraction <= 0.5)
    return table.assign(unknown_fraction=unknown_fraction)
