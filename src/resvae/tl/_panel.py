"""A small panel of features that tells the labels apart."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import StratifiedGroupKFold

from resvae._data.covariate_patterns import enumerate_within_groups, factorize_rows
from resvae._data.factors import combine_codes
from resvae._data.matrix import choose_matrix
from resvae._data.modalities import Data, Names, get_modalities, match_cells
from resvae._docs import document_parameters
from resvae._inference.selection import is_count
from resvae._messages import format_names, warn
from resvae._stats.panel import LabeledCells, choose_features, classify_by_size, find_thresholds
from resvae._storage.result import Result
from resvae._storage.results import read_results
from resvae._storage.store import check_writable
from resvae._storage.tables import check_table_name, write_table

from ._paired_labels import group_paired_modalities
from ._panel_inputs import list_features, read_groups, read_log_values, read_nuisance

_FOLD_COUNT = 4
_MIN_LABEL_CELLS = 5  # fewer cannot be both trained on and tested
_MIN_TRAINING_CELLS = 3
# Each label gives an equal share of this many cells, but at least the second number. More hardly change a mean.
_SAMPLED_CELLS, _MIN_SAMPLED_PER_LABEL = 10_000, 100


@document_parameters
def panel(
    data: Data,
    n_features: int,
    *,
    candidates: Any = None,
    include: Any = None,
    factor: str | None = None,
    modality: Names = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "resvae",
    key_added: str = "panel",
) -> None:
    """Choose the few features that together tell the labels apart, as for probes or antibodies.

    Each next feature is the one that best separates the labels that are still confused, given the earlier ones. So a
    second gene that says the same is passed over, and the first rows of a panel are a smaller panel. The effects of the
    run's batches, `within` and other factors are removed first. Labels of fewer than 5 cells take no part.

    The scores are cross-validated: each quarter of the samples, or of the cells if the run had no samples, is labelled
    by a linear discriminant on a panel that the others chose. The stored panel is chosen from all. This reads the
    matrix that the ensemble read.

    Parameters
    ----------
    {data}
    n_features
        The size of the panel, with `include`.
    candidates
        The features to choose from, as names, symbols or a mask of `var`. The default is all that the ensemble ranked.
        For a MuData it may be a dict by modality, in which a missing modality is not restricted.
    include
        Features that must be on the panel. They come first, and need not be candidates. Write `"adt:CD4"` for a name
        that two modalities have.
    factor
        Whose labels to tell apart, if the run had several factors or `within`. The default is the first.
    modality
        For a MuData: a name or several. `None` takes all that ran. One panel is chosen from the features of all of
        them, on the cells that they share.
    {rng}
    key
        The `key_added` of the run. That of :func:`compare` gives a panel for the groups that it compared.
    key_added
        The name of the table.

    Returns
    -------
    Writes three tables for :func:`resvae.get.table`:

    `key_added`
        Each `feature` in the order of choice, with its `symbol` and `modality` where those apply, and the `group` in
        which it is highest. A cell has the feature if its log1p of counts per 10,000 is above `threshold`, and
        `positive` lists the labels in which many cells do. For the panel up to that row: its `size`, its macro `f1`,
        and the `lowest_f1` of any label.
    `f"{key_added}_labels"`
        For the whole panel: each `group`, its `n_cells` that were tested, and its `precision`, `recall` and `f1`.
        These are missing for a label that is too small, or that no other sample has.
    `f"{key_added}_gates"`
        For each `feature` and `group`: the `threshold`, the `fraction` of cells above it, and `is_positive`.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((60, 60), n_genes=200)
    >>> rv.tl.ensemble(adata, "cell_type", n_members=3, config=rv.Config.linear())
    >>> rv.tl.panel(adata, 6)
    >>> bool(rv.get.table(adata, "panel_labels")["recall"].min() > 0.8)
    True
    """
    check_table_name(key_added)
    if not is_count(n_features):
        raise ValueError(f"n_features must be a whole number of at least 1, not {n_features!r}.")
    results, matrices = read_results(data, key, modality), {}
    for name, result in results.items():
        check_writable(adata := get_modalities(data)[name])
        matrices[name] = choose_matrix(
            adata,
            layer=result.settings.layer,
            use_raw=result.settings.use_raw or None,
            gene_symbols=result.settings.gene_symbols or "auto",
        )
    first, result = next(iter(results.items()))
    factor = str(result.groups["factor"].iloc[0]) if factor is None else factor
    labels, rows = _read_shared_labels(data, results, factor)
    features, included_count = list_features(data, matrices, results, include, candidates)
    if not included_count <= n_features <= len(features):
        raise ValueError(
            f"n_features={n_features} must be between the {included_count} features to include and the "
            f"{len(features):,} to choose from."
        )

    is_complete, samples, covariates = read_nuisance(data, first, result, factor)
    labels[~is_complete] = np.nan
    groups, labels = labels.categories, _drop_small_labels(labels, factor)
    ranks = enumerate_within_groups(labels.codes.astype(int) + 1, np.random.default_rng(rng))
    sampled = (labels.codes >= 0) & (ranks < max(_SAMPLED_CELLS // len(labels.categories), _MIN_SAMPLED_PER_LABEL))
    parts = {name: features[[own == name for own in features["modality"]]] for name in results}
    values = [
        read_log_values(matrices[name], rows[name][sampled], part["column"].to_numpy(), result.n_threads)
        for name, part in parts.items()
    ]
    order = np.argsort(np.concatenate([part.index for part in parts.values()]))
    codes = labels.codes[sampled].astype(int)
    cells = LabeledCells(sparse.hstack(values, format="csr")[:, order], codes, samples[sampled], covariates[sampled])
    has_samples = result.settings.sample_key is not None
    folds = _assign_sample_folds(cells) if has_samples else ranks[sampled] % _FOLD_COUNT
    predicted = _cross_validate(cells, folds, n_features, included_count)
    scores = _score_labels(cells, predicted, labels.value_counts().to_numpy())
    if len(untested := labels.categories[np.isnan(scores[-1, -1])]):
        warn(
            f"{format_names(untested)} get no score, because too few of their cells are in a second level of "
            f"{result.settings.sample_key!r}. The panel may not recognise them in another sample."
        )

    chosen = choose_features(cells, n_features, included_count)
    has_symbols = any(matrix.symbols is not None for matrix in matrices.values())
    names = features.loc[chosen, ["feature", *["symbol"] * has_symbols, *["modality"] * (len(results) > 1)]]
    by_feature, gates = _describe_features(cells.subset_features(chosen), names, labels.categories, scores[:, -1])
    by_label = pd.DataFrame(scores[-1].T, labels.categories, ["precision", "recall", "f1"]).reindex(groups)
    tested_counts = pd.Series(np.bincount(codes, predicted[-1] >= 0).astype(int), labels.categories)
    by_label.insert(0, "n_cells", tested_counts.reindex(groups, fill_value=0))
    by_label = by_label.reset_index(names="group")
    by_label.insert(0, "factor", factor)

    settings = {"factor": factor, "n_included": included_count, "held_out": result.settings.sample_key}
    location: dict[str, Any] = {"shared_by": list(results)} if len(results) > 1 else {"modality": first}
    for suffix, table in (("", by_feature), ("_labels", by_label), ("_gates", gates)):
        write_table(data, key, key_added + suffix, table, settings=settings, uses_sets=False, **location)


def _read_shared_labels(
    data: Data, results: dict[str | None, Result], factor: str
) -> tuple[pd.Categorical, dict[str | None, np.ndarray]]:
    """Return the labels of the first modality's cells that all modalities have, and their rows in each modality."""
    labels = {name: read_groups(data, name, result, factor) for name, result in results.items()}
    if len(group_paired_modalities(data, labels)) > 1:
        raise ValueError(
            f"{format_names(results)} do not share their cells and labels, so no cell has all features of a joint "
            "panel. Choose one with modality=."
        )
    modalities, first = get_modalities(data), next(iter(results))
    rows = {name: match_cells(modalities[name].obs_names, modalities[first].obs_names) for name in results}
    shared = labels[first].copy()
    shared[np.min(list(rows.values()), axis=0) < 0] = np.nan
    return shared, rows


def _drop_small_labels(labels: pd.Categorical, factor: str) -> pd.Categorical:
    small = labels.categories[labels.value_counts().to_numpy() < _MIN_LABEL_CELLS]
    if len(labels.categories) - len(small) < 2:
        raise ValueError(f"A panel needs two labels of {factor!r} with {_MIN_LABEL_CELLS} or more cells each.")
    if len(small):
        warn(f"{format_names(small)} have fewer than {_MIN_LABEL_CELLS} cells, and take no part in the panel.")
    return labels.remove_categories(small)


def _assign_sample_folds(cells: LabeledCells) -> np.ndarray:
    """Return each cell's fold. A sample is in one fold, and each label is spread evenly over the folds."""
    folds = np.zeros(len(cells.codes), int)
    if (fold_count := min(_FOLD_COUNT, len(np.unique(cells.samples)))) > 1:
        for fold, (_, test) in enumerate(StratifiedGroupKFold(fold_count).split(folds, cells.codes, cells.samples)):
            folds[test] = fold
    return folds


def _cross_validate(cells: LabeledCells, folds: np.ndarray, n_features: int, included_count: int) -> np.ndarray:
    """Return panel sizes by cells: the predicted label, or -1 for a cell whose label the other folds lack."""
    predicted = np.full((n_features, len(folds)), -1)
    for fold in np.unique(folds):
        is_known = np.bincount(cells.codes, folds != fold) >= _MIN_TRAINING_CELLS
        is_test, is_training = (is_known[cells.codes] & mask for mask in (folds == fold, folds != fold))
        if is_known.sum() > 1 and is_test.any():
            training = cells.subset_cells(is_training)
            chosen = choose_features(training, n_features, included_count)
            test = cells.subset_features(chosen).subset_cells(is_test)
            predicted[:, is_test] = np.flatnonzero(is_known)[
                list(classify_by_size(training.subset_features(chosen), test))
            ]
    return predicted


def _score_labels(cells: LabeledCells, predicted: np.ndarray, label_sizes: np.ndarray) -> np.ndarray:
    """Return panel sizes by precision, recall and F1 by labels. A label with too few tested cells gets NaN.

    Cells are weighted so that each label has its size among all cells, and about the same composition of batches and
    other factors as the other labels. Recognising a batch then earns nothing.
    """
    label_count, is_tested = len(label_sizes), predicted[0] >= 0
    codes, strata = cells.codes[is_tested], factorize_rows(cells.covariates[is_tested])
    tested_counts, blocks = np.bincount(cells.codes, is_tested), combine_codes([codes, strata])
    expected = tested_counts[codes] * np.bincount(strata)[strata] / max(len(codes), 1)
    weights = (expected + _MIN_LABEL_CELLS) / (np.bincount(blocks)[blocks] + _MIN_LABEL_CELLS)
    is_scored = tested_counts >= _MIN_LABEL_CELLS
    weights *= np.where(is_scored, label_sizes, tested_counts)[codes] / np.bincount(codes, weights)[codes]
    scores = []
    for calls in predicted[:, is_tested]:
        correct, called = (np.bincount(calls, weights * mask, label_count) for mask in (calls == codes, 1))
        scores.append(correct / np.array([np.maximum(called, 1), label_sizes, (label_sizes + called) / 2]))
    return np.where(is_scored, scores, np.nan)


def _describe_features(
    cells: LabeledCells, names: pd.DataFrame, labels: pd.Index, f1: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table with a row for each feature, and one with a row for each feature and label."""
    thresholds, fractions, is_positive = find_thresholds(cells)
    names, f1_by_label = names.reset_index(drop=True), pd.DataFrame(f1)
    by_feature = names.assign(
        group=labels[cells.means.argmax(axis=0)],
        size=np.arange(len(names)) + 1,
        f1=f1_by_label.mean(axis=1),
        lowest_f1=f1_by_label.min(axis=1),
        positive=[" + ".join(labels[mask]) for mask in is_positive],
        threshold=thresholds,
    )
    gates = names.assign(threshold=thresholds).merge(pd.DataFrame({"group": labels}), how="cross")
    return by_feature, gates.assign(fraction=fractions.ravel(), is_positive=is_positive.ravel())
