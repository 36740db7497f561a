"""From prepared data to the dataset that a VAE trains on: a sample of cells, and the informative features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.matrix import CellCounts, Matrix
from resvae._data.pairing import PairedCells
from resvae._data.training_dataset import TrainingDataset

from .linear_fit import LinearEstimator

_VARIABLE_FRACTION = 1 / 3  # of the informative features are chosen for free dimensions, if those are trained


def rank_features_in_turn(profiles: np.ndarray, ratios: np.ndarray, pseudocount: float, count: int) -> np.ndarray:
    r"""Return distinct features in the order in which the label combinations choose their best `count`, taking turns.

    A combination ranks features by :math:`|r - \bar r| / \sqrt{\max(p, \bar p) + F}`, where :math:`p` and :math:`r`
    are its means of the proportions and of their roots, and a bar is the mean over combinations.
    """
    means = np.exp(profiles)
    roots = np.sqrt(np.maximum(means - np.float32(pseudocount), 0) * ratios)
    losses = -np.abs(roots - roots.mean(axis=0)) / np.sqrt(np.maximum(means, means.mean(axis=0)))
    best = np.argpartition(losses, min(count, losses.shape[1] - 1), axis=1)[:, :count]
    best = np.take_along_axis(best, np.argsort(np.take_along_axis(losses, best, axis=1), axis=1), axis=1)
    # Within a turn, the combinations with the clearest features come first.
    turns = np.take_along_axis(best, np.argsort(np.take_along_axis(losses, best, axis=1), axis=0), axis=0)
    return pd.unique(turns.T.ravel())


def select_informative_features(
    estimator: LinearEstimator, count: int, pseudocount: float, *, with_variable: bool
) -> np.ndarray:
    """Return the ascending indices of the `count` detected features that best tell the label combinations apart.

    `with_variable` leaves a part of the choice to the ratio of a feature's variance within labels to its mean.
    """
    sums = estimator.data.counts.sums
    candidates = [rank_features_in_turn(*estimator.fit_all_cells(pseudocount), pseudocount, count)]
    if with_variable:
        pattern_means = sums.compute_means()
        expected = estimator.data.patterns.n_cells @ (pattern_means + pseudocount)
        dispersion = sums.compute_residual_squares(pattern_means).sum(axis=0) / expected
        candidates.insert(0, np.argsort(-dispersion)[: int(count * _VARIABLE_FRACTION)])
    return np.sort(pd.unique(np.concatenate(candidates))[:count])


@dataclass(frozen=True)
class CellSample:
    """One modality's counts of the sampled cells that it has."""

    rows: np.ndarray
    """Their rows in the dataset."""
    cells: np.ndarray
    """Their indices among the modality's usable cells."""
    values: CellCounts
    """Over the detected features."""

    @classmethod
    def read(cls, matrix: Matrix, estimator: LinearEstimator, cell_of_row: np.ndarray, n_threads: int) -> CellSample:
        """Read the usable cells in `cell_of_row`, where -1 marks a row that the modality lacks."""
        data, rows = estimator.data, np.flatnonzero(cell_of_row >= 0)
        rows = rows[np.argsort(cell_of_row[rows])]
        is_read = np.zeros(matrix.n_cells, bool)
        is_read[np.flatnonzero(data.design.cells)[cell_of_row[rows]]] = True
        values = matrix.read_counts(is_read, libraries=data.counts.libraries, n_threads=n_threads)
        if not (detected := data.counts.detected).all():
            codes = values.library_of_feature[detected]
            values = replace(values, counts=values.counts[:, detected], library_of_feature=codes)
        return cls(rows, cell_of_row[rows], values)


def build_training_dataset(
    estimators: Sequence[LinearEstimator],
    paired: PairedCells,
    samples: Sequence[CellSample],
    decoded_features: Sequence[np.ndarray] | None,
    input_features: np.ndarray | None = None,
) -> TrainingDataset:
    """Join the modalities' samples. `decoded_features=None` keeps all features of one modality, as a sparse matrix."""
    cell_count = len(paired.design_row)
    features = [np.arange(samples[0].values.counts.shape[1])] if decoded_features is None else decoded_features
    counts: list[np.ndarray | sparse.csr_array] = []
    sizes: list[np.ndarray] = []
    libraries = []
    precision_weights, sample_weights = np.empty((2, cell_count))
    for sample, columns in zip(samples, features, strict=True):
        values = sample.values
        libraries.append(values.library_of_feature[columns] + sum(part.shape[1] for part in sizes))
        sizes.append(_scatter_rows(values.library_sizes, sample.rows, cell_count))
        if decoded_features is not None:
            counts.append(_scatter_rows(values.counts[:, columns].toarray(), sample.rows, cell_count))
    for estimator, sample in reversed(list(zip(estimators, samples, strict=True))):
        precision_weights[sample.rows] = sample.values.weights
        sample_weights[sample.rows] = estimator.relative_weights[estimator.data.pattern_of_cell[sample.cells]]
    medians = [estimator.data.counts.median_detected_count for estimator in estimators]
    library_of_feature = np.concatenate(libraries)
    return TrainingDataset(
        counts=np.hstack(counts) if counts else samples[0].values.counts,  # type: ignore[arg-type]
        library_sizes=np.hstack(sizes),
        library_of_feature=library_of_feature,
        input_features=np.arange(len(library_of_feature)) if input_features is None else input_features,
        memberships=paired.memberships.astype(np.float32),
        label_count=paired.label_count,
        design_row=paired.design_row,
        precision_weights=precision_weights,
        sample_weights=sample_weights,
        median_detected_counts=np.repeat(medians, list(map(len, features))),
    )


def _scatter_rows(values: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    scattered = np.zeros((row_count, values.shape[1]), np.float32)
    scattered[rows] = values
    return scattered
