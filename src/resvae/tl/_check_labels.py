"""Finding mislabeled and mixed cells."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from resvae._data.factors import encode_one_hot
from resvae._data.matrix import choose_matrix
from resvae._data.modalities import Data, Names, get_modalities, match_cells
from resvae._docs import document_parameters
from resvae._inference.label_scores import score_label_profiles
from resvae._messages import check_choice, format_names
from resvae._stats.label_check import STATUSES, LabelCheck, LabelScores, check_cell_labels
from resvae._storage.labels import get_current_labels
from resvae._storage.result import Result
from resvae._storage.results import read_results
from resvae._storage.store import check_writable
from resvae._storage.tables import check_table_name, write_table

from ._paired_labels import group_paired_modalities


@document_parameters
def check_labels(
    data: Data, *, factor: str | None = None, modality: Names = None, key: str = "resvae", key_added: str = "label"
) -> None:
    """Say how far each cell carries the features of its label, and whether it is mislabeled or a mixture.

    Each cell is placed between the decoded profile of its label and that of every other label. Labels that overlap
    are weak evidence against each other, so a cell is doubted only if it is unusual for its label.

    Parameters
    ----------
    {data}
    factor
        Whose labels to check, if the run had several factors or `within`. The default is the first. A cell is compared
        only with labels that agree with it in the other factors.
    modality
        For a MuData: a name or several. `None` takes all that ran, and those that share cells give one answer.
    {key}
    key_added
        The prefix of what is written.

    Returns
    -------
    Writes these slots of the AnnData, of the MuData for paired modalities, or else of each modality. They are missing
    for a cell without a label.

    `obs[f"{key_added}_score"]`
        Near 1 for a typical cell of its label, and near 0 for a cell without its label's features.
    `obs[f"{key_added}_status"]`
        `"consistent"`, `"mislabeled"` or `"mixed"`. A mixed cell is a doublet, or lies between two labels.
    `obsm[f"{key_added}_memberships"]`
        A DataFrame of the labels that each cell does carry, for `memberships=`. A `/` in a label becomes `|`.
    `uns["resvae_tables"]`
        For :func:`resvae.get.table` under `key_added`: each `group` with its `n_cells`, the fractions that are
        `mislabeled` and `mixed`, and the `rival` that those cells resemble most.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((100, 100), n_genes=300, n_markers=60)
    >>> cell = (adata.obs["cell_type"] == "type0").idxmax()
    >>> adata.obs.loc[cell, "cell_type"] = "type1"
    >>> rv.tl.ensemble(adata, "cell_type", n_members=4)
    >>> rv.tl.check_labels(adata)
    >>> bool(adata.obs["label_score"][cell] < 0.5), adata.obsm["label_memberships"].loc[cell].idxmax()
    (True, 'type0')
    """
    check_table_name(key_added)
    results, modalities = read_results(data, key, modality), get_modalities(data)
    factor = next(iter(next(iter(results.values())).fit.combinations.labels)) if factor is None else factor
    for result in results.values():
        check_choice("factor", factor, result.fit.combinations.labels)
    labels = {name: get_current_labels(data, name, result, factor) for name, result in results.items()}
    groups = group_paired_modalities(data, labels)
    holders: list[Any] = [modalities[group[0]] if len(group) == 1 else data for group in groups]
    if sum(holder is data for holder in holders) > 1:
        raise ValueError(
            f"The modalities form several pairs. Pass modality= with one, such as {format_names(groups[0])}."
        )
    for holder in holders:
        check_writable(holder)
        if f"{key_added}_memberships" not in holder.obsm and (
            taken := holder.obs.columns.intersection([f"{key_added}_score", f"{key_added}_status"]).tolist()
        ):
            raise ValueError(
                f"obs has the column {format_names(taken)}, which would be replaced. Choose another key_added."
            )

    for group, holder in zip(groups, holders, strict=True):
        classes, codes, check = _check_modalities(
            data, {name: results[name] for name in group}, factor, holder.obs_names
        )
        names = pd.Index(results[group[0]].fit.combinations.labels[factor])
        names = names.append(pd.Index(classes[factor].unique()).difference(names))
        label_of_class = np.append(names.get_indexer(classes[factor]), -1)
        memberships = check.memberships @ encode_one_hot(label_of_class[:-1], len(names))
        table = _summarize_labels(names, np.where(check.statuses < 0, -1, label_of_class[codes]), check, memberships)
        location = {"modality": group[0]} if len(group) == 1 else {"shared_by": group}
        write_table(data, key, key_added, table, settings={"factor": factor}, uses_sets=False, **location)  # type: ignore[arg-type]
        holder.obs[f"{key_added}_score"] = check.scores
        holder.obs[f"{key_added}_status"] = pd.Categorical.from_codes(check.statuses, STATUSES)
        holder.obsm[f"{key_added}_memberships"] = pd.DataFrame(
            memberships, holder.obs_names, names.str.replace("/", "|")
        )


def _check_modalities(
    data: Data, results: dict[str | None, Result], factor: str, cell_names: pd.Index
) -> tuple[pd.DataFrame, np.ndarray, LabelCheck]:
    """Return the label combinations that involve `factor`, each cell's index among them, and the check."""
    tables = {name: _list_combinations(result, factor) for name, result in results.items()}
    classes = pd.concat(tables.values()).drop_duplicates(ignore_index=True)
    class_index, codes, views = pd.MultiIndex.from_frame(classes), np.full(len(cell_names), -1), []
    for name, result in results.items():
        adata, settings = get_modalities(data)[name], result.settings
        matrix = choose_matrix(adata, layer=settings.layer, use_raw=settings.use_raw or None)
        columns = matrix.features.get_indexer(result.features[result.detected])
        scored = score_label_profiles(result.fit, tables[name].index.to_numpy(), matrix, columns, result.n_threads)
        cells = match_cells(adata.obs_names, cell_names)
        own = pd.MultiIndex.from_arrays([get_current_labels(data, name, result, column) for column in classes])
        codes = np.where((codes < 0) & (cells >= 0), class_index.get_indexer(own)[cells], codes)
        scores = np.zeros((len(cells), len(classes)), np.float32)
        scores[:, class_index.get_indexer(pd.MultiIndex.from_frame(tables[name]))] = scored.scores[cells]
        views.append(LabelScores(scores, scored.detected_counts[cells] * (cells >= 0)))
    strata = classes.assign(**{factor: ""}).groupby(list(classes)).ngroup().to_numpy()
    is_rival = (strata[:, None] == strata) & ~np.eye(len(classes), dtype=bool)
    return classes, codes, check_cell_labels(views, codes, is_rival)


def _list_combinations(result: Result, factor: str) -> pd.DataFrame:
    """Return the names in the label combinations that involve `factor`, indexed by combination."""
    combinations = result.fit.combinations
    codes = pd.DataFrame(combinations.codes, columns=list(combinations.labels))
    codes = codes[codes[factor] >= 0]
    codes = codes.loc[:, (codes >= 0).all()].drop_duplicates()
    return codes.apply(lambda column: np.array(combinations.labels[column.name], object)[column])


def _summarize_labels(names: pd.Index, labels: np.ndarray, check: LabelCheck, memberships: np.ndarray) -> pd.DataFrame:
    by_label = encode_one_hot(labels, len(names)).T
    counts = (by_label @ encode_one_hot(check.statuses, len(STATUSES))).toarray()
    moved = (by_label @ (memberships * (check.statuses > 0)[:, None])) * (1 - np.eye(len(names)))
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return pd.DataFrame(
        {
            "group": names,
            "n_cells": counts.sum(axis=1).astype(int),
            **dict(zip(STATUSES[1:], fractions.T[1:], strict=True)),
            "rival": np.where(moved.any(axis=1), names[moved.argmax(axis=1)], ""),
        }
    )
