"""Splitting each label in two, to find mixed and doublet clusters."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.factors import Factor, encode_hard_factor, encode_one_hot
from resvae._data.modalities import Data, as_list, get_obs_column, get_single_modality
from resvae._messages import UnknownNameError
from resvae._stats import mixtures
from resvae._stats.overlap import compute_jaccard
from resvae._storage.labels import get_current_labels
from resvae._storage.results import check_key, get_result_modality, read_result, write_results
from resvae._storage.tables import write_table

from ._auxiliary_runs import AuxiliaryRuns, get_selected_indices, sample_cells
from ._overlap import overlap

_MIN_CELLS = 2 * mixtures.MIN_PART_SIZE
# Set on planted mixtures and doublets in two blood data sets. docs/benchmarks.md has the rates in five.
_LIMITS = {"disputed": 0.4, "n_disputed": 5, "unexplained": 0.3, "depth_ratio": 1.3}
_EMPTY_SET = np.empty(0, int)


def split_test(
    data: Data,
    groupby: str | None = None,
    *,
    modality: str | None = None,
    max_cells: int = 2000,
    rng: int | np.random.Generator | None = 0,
    key: str = "resvae",
    key_added: str = "split_test",
    **options: Any,
) -> None:
    """Split each label in two, and compare the two sets, to flag mixed clusters and clusters of doublets.

    Random halves, as in the paper, show how well a set repeats. They cannot show a mixture, since both halves are
    the same mixture. So each label is also split where its cells differ most, and is *mixed* if those parts dispute
    much of their sets. It is a *doublet* if it is a blend of two other labels, and deeper than they are.

    Parameters
    ----------
    data
        An AnnData or a MuData.
    groupby
        An `obs` column of labels. By default, the labels, matrix and batches of the result under `key`.
    modality
        For a MuData: the modality to train on.
    max_cells
        Use at most this many random cells of each label.
    rng
        The seed.
    key
        The result that `groupby=None` refers to.
    key_added
        Where the results go.
    options
        For :func:`ensemble`, such as `layer` or `n_members`. The default `config` is the linear estimator, since
        the labels under test are to be taken as given. Pass a condition or batch that cuts across the labels
        as `batch_key`, or the labels count as mixtures of its levels.

    Returns
    -------
    Writes these slots of the AnnData or modality:

    `uns["resvae_tables"][key_added]`
        For :func:`resvae.get.table`, a row for each `group`, with its `n_cells` and its `verdict`: `"uniform"`,
        `"mixed"`, `"doublet"`, or `"too small"` below 10 cells. `flagged` is true for the middle two.
        `jaccard` compares the random halves, and `jaccard_parts` the parts that differ most. `n_disputed` and
        `disputed` are the number and share of the parts' features that are twice as high as in the other part.
        `parent_1` and `parent_2` make the nearest blend, `unexplained` is the squared distance to it over that to
        the nearest label, and `depth_ratio` is the label's depth over the parents'.
    `obs[key_added]`, `obs[f"{key_added}_parts"]`
        Each cell's random half and its part, as `"B 1"` and `"B 2"`.
    `uns[key_added]`
        The ensemble of the random halves with its :func:`overlap`, for any getter or plot with `key=key_added`.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((80, 80, 80, 80), n_genes=400)
    >>> adata.obs["cluster"] = adata.obs["cell_type"].astype(str).replace("type1", "type0")
    >>> rv.tl.split_test(adata, "cluster", n_members=3)
    >>> rv.get.table(adata, "split_test")["verdict"].tolist()
    ['mixed', 'uniform', 'uniform']
    """
    check_key(data, key_added)
    if groupby is None:
        modality, groupby, options = _inherit_options(data, key, modality, options)
    modality = get_single_modality(data, modality)[0]
    columns = [key_added, f"{key_added}_parts"]
    if key_added == key or {groupby, *as_list(options.get("batch_key"))} & set(columns):
        raise ValueError(f"key_added={key_added!r} would overwrite an input. Choose another.")
    labels, generator = (
        encode_hard_factor(groupby, get_obs_column(data, modality, groupby)).get_strongest_labels(),
        np.random.default_rng(rng),
    )
    names, n_cells = labels.categories, labels.value_counts().to_numpy()
    tested = np.flatnonzero(n_cells >= _MIN_CELLS)
    if len(tested) < 2:
        raise ValueError(f"{groupby!r} needs at least two labels with {_MIN_CELLS} or more cells to split.")
    codes = pd.Index(tested).get_indexer(labels.codes)
    cells = sample_cells(codes, max_cells, generator)
    runs, codes = (
        AuxiliaryRuns.from_options(data, modality, cells, options, int(generator.integers(2**31))),
        codes[cells],
    )
    counts, half_names = runs.read_counts(), [f"{name} {half}" for name in names[tested] for half in (1, 2)]
    halves, parts = _split_labels(counts, runs.get_batch_codes(), codes, half_names, generator)
    factors = [
        _expand_to_all_cells(column, split, cells) for column, split in zip(columns, (halves, parts), strict=True)
    ]
    halves_result, parts_result = map(runs.fit_ensemble, factors)

    proportions = mixtures.compute_proportions(counts)
    table = pd.DataFrame({"jaccard": _compute_jaccard_indices(get_selected_indices(halves_result), halves)})
    table["jaccard_parts"] = _compute_jaccard_indices(get_selected_indices(parts_result), parts)
    table = table.join(
        [
            _count_discordant_features(proportions, get_selected_indices(parts_result), parts),
            _fit_doublets(counts, proportions, halves, names[tested]),
        ]
    )
    table = table.set_axis(tested).reindex(range(len(names)))
    mixed = (table["disputed"] >= _LIMITS["disputed"]) & (table["n_disputed"] >= _LIMITS["n_disputed"])
    doublet = (table["unexplained"] <= _LIMITS["unexplained"]) & (table["depth_ratio"] >= _LIMITS["depth_ratio"])
    verdict = np.select([n_cells < _MIN_CELLS, mixed, doublet], ["too small", "mixed", "doublet"], "uniform")
    first = pd.DataFrame({"group": names, "n_cells": n_cells, "verdict": verdict, "flagged": mixed | doublet})

    splits = {factor.name: factor.get_strongest_labels() for factor in factors}
    write_results(data, key_added, {modality: halves_result}, obs={modality: splits})
    overlap(data, modality=modality, key=key_added)
    write_table(
        data, None, key_added, first.join(table), modality=modality, settings={"groupby": groupby, "limits": _LIMITS}
    )


def _expand_to_all_cells(name: str, split: pd.Categorical, cells: np.ndarray) -> Factor:
    codes = np.full(len(cells), -1)
    codes[cells] = split.codes
    return Factor(name, split.categories, encode_one_hot(codes, len(split.categories)))


def _inherit_options(
    data: Data, key: str, modality: str | None, options: dict[str, Any]
) -> tuple[str | None, str, dict]:
    try:
        modality = get_result_modality(data, key, modality)
    except UnknownNameError as error:
        raise UnknownNameError(f"{error} Or name the labels with groupby=.") from None
    result = read_result(data, key, modality)
    settings = result.settings
    if len(settings.columns) > 1:
        raise ValueError("The result has several factors. Name one with groupby=, and another with batch_key=.")
    get_current_labels(data, modality, result, next(iter(settings.columns)))
    inherited = ["batch_key"] if {"layer", "use_raw"} & set(options) else ["batch_key", "layer", "use_raw"]
    return (
        modality,
        next(iter(settings.columns.values())),
        {name: getattr(settings, name) for name in inherited} | options,
    )


def _split_labels(
    counts: sparse.csr_array, batches: np.ndarray, codes: np.ndarray, names: list[str], generator: np.random.Generator
) -> list[pd.Categorical]:
    halves, parts = 2 * codes, 2 * codes
    for label in range(len(names) // 2):
        cells = generator.permutation(np.flatnonzero(codes == label))
        # Dealing in turn gives both halves the same proportion of each batch.
        halves[cells[np.argsort(batches[cells], kind="stable")][1::2]] += 1
        parts[cells] += mixtures.split_along_first_component(counts[cells], batches[cells])
    return [pd.Categorical.from_codes(split, names) for split in (halves, parts)]


def _pair_sets(sets: dict[str, np.ndarray], split: pd.Categorical) -> list[tuple[np.ndarray, np.ndarray]]:
    in_order = [sets.get(name, _EMPTY_SET) for name in split.categories]
    return list(zip(in_order[::2], in_order[1::2], strict=True))


def _compute_jaccard_indices(sets: dict[str, np.ndarray], split: pd.Categorical) -> np.ndarray:
    return compute_jaccard(
        *np.transpose([(len(np.intersect1d(a, b)), len(a), len(b)) for a, b in _pair_sets(sets, split)])
    )


def _count_discordant_features(
    proportions: sparse.csr_array, sets: dict[str, np.ndarray], parts: pd.Categorical
) -> pd.DataFrame:
    rows = []
    for label, (first, second) in enumerate(_pair_sets(sets, parts)):
        either = np.union1d(first, second)
        one, other = (proportions[parts.codes == 2 * label + part][:, either] for part in (0, 1))
        disputed = mixtures.find_enriched_features(one, other) & np.isin(either, first)
        disputed |= mixtures.find_enriched_features(other, one) & np.isin(either, second)
        rows.append({"n_disputed": disputed.sum(), "disputed": disputed.sum() / max(len(either), 1)})
    return pd.DataFrame(rows)


def _fit_doublets(
    counts: sparse.csr_array, proportions: sparse.csr_array, halves: pd.Categorical, names: pd.Index
) -> pd.DataFrame:
    means = np.stack([proportions[halves.codes == half].mean(axis=0) for half in range(2 * len(names))])
    library_size = pd.Series(counts.sum(axis=1)).groupby(halves.codes // 2).median().to_numpy()
    fits = mixtures.fit_two_label_mixtures(np.stack([means[::2], means[1::2]]))
    rows = [
        (
            names[a],
            names[b],
            residual,
            library_size[label] / max(part * library_size[a] + (1 - part) * library_size[b], 1),
        )
        if residual >= 0
        else (None, None, residual, residual)
        for label, (a, b, part, residual) in enumerate(fits)
    ]
    return pd.DataFrame(rows, columns=["parent_1", "parent_2", "unexplained", "depth_ratio"])
