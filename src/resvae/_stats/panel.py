"""Forward selection of the few features that together tell labels apart, and a threshold for each feature."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse, special

from .linear_model import HALF_RELIABLE_CELLS, LinearModel, compute_shrinkage_weight

# The constants were tuned on halves of seven RNA data sets: benchmarks/panel.py.
_SELECTION_BIAS_PENALTY = 8  # squared standard errors, subtracted since the best of many features is overestimated
_RIDGE = 0.5  # times the shortlist's mean variance, so that a nearly constant feature does not look exact
_SHORTLIST_SIZE = 2000  # 500 do nearly as well
_MAX_PAIRS = 200  # the pairs with the largest errors; the others add little, and each costs time
_PAIR_VARIANCE_WEIGHT = 0.5  # of a pair's own variance, against the variance pooled over all labels
_THRESHOLD_COUNT = 32  # the candidates are 0 and midpoints between a feature's distinct values


@dataclass(frozen=True)
class LabeledCells:
    """Cells' log values, with their labels, samples and covariates. Every label has a cell."""

    values: sparse.csr_array
    codes: np.ndarray
    samples: np.ndarray
    """Codes. They are all 0 in a design without samples."""
    covariates: sparse.csr_array
    """Cells by the levels of the other factors, batches and covariates, whose additive effects are removed."""

    def subset_cells(self, cells: np.ndarray) -> LabeledCells:
        """Return the cells in a mask. The labels that remain are numbered consecutively."""
        codes = np.unique(self.codes[cells], return_inverse=True)[1]
        return LabeledCells(self.values[cells], codes, self.samples[cells], self.covariates[cells])

    def subset_features(self, features: np.ndarray) -> LabeledCells:
        """Return the features at these indices."""
        return replace(self, values=self.values[:, features])

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of cells of each label."""
        return np.bincount(self.codes)

    @cached_property
    def label_weights(self) -> np.ndarray:
        """Each label's weight in pooled variances and errors. Large labels count equally, and small ones less."""
        weights = compute_shrinkage_weight(self.sizes)
        return weights / weights.sum()

    @cached_property
    def blocks(self) -> np.ndarray:
        """Each cell's index among the combinations of label and sample."""
        return np.unique(self.samples * len(self.sizes) + self.codes, return_inverse=True)[1]

    @cached_property
    def cell_weights(self) -> np.ndarray:
        """Weights that sum to a label's weight over its cells. A large sample does not outweigh the others."""
        weights = 1 / (np.bincount(self.blocks) + HALF_RELIABLE_CELLS)[self.blocks]
        return weights * (self.label_weights / np.bincount(self.codes, weights))[self.codes]

    @cached_property
    def model(self) -> LinearModel:
        """The weighted regression of the cells on their labels and covariates."""
        cell_count, label_count = len(self.codes), len(self.sizes)
        indicators = sparse.csr_array((np.ones(cell_count), (np.arange(cell_count), self.codes)))
        design, labels = sparse.hstack([indicators, self.covariates], format="csr"), np.arange(label_count)[:, None]
        return LinearModel.from_design(design, np.ones(cell_count), self.cell_weights, labels, label_count)

    @cached_property
    def slopes(self) -> np.ndarray:
        """Covariates by features."""
        return self.model.slopes.astype(np.float32) @ self.values

    @cached_property
    def means(self) -> np.ndarray:
        """Labels by features, at the same covariates for all labels."""
        unadjusted = (self.model.averaging.astype(np.float32) @ self.values).toarray()
        return unadjusted + self.model.offsets.astype(np.float32) @ self.slopes

    @cached_property
    def variances(self) -> np.ndarray:
        """Labels by features: the mean squared residual."""
        averaging = self.model.averaging.astype(np.float32)
        unadjusted = self.means - self.model.offsets.astype(np.float32) @ self.slopes
        variances = (averaging @ self.values.power(2)).toarray() - unadjusted**2
        for label in range(len(self.sizes)) if self.slopes.any() else ():
            cells = self.codes == label
            centred = self.model.centered[cells]
            weighted = centred.T * self.cell_weights[cells] / self.label_weights[label]
            variances[label] += np.sum(
                self.slopes * (weighted @ centred @ self.slopes - 2 * (weighted @ self.values[cells])), axis=0
            )
        return np.maximum(variances, 0)

    def estimate_sample_variance(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a bound on each feature's variance between samples, and its factor for each pair of labels.

        The factor is the squared distance between two labels' weights over the samples. It is 0 for paired samples.
        """
        weights = self.cell_weights / self.label_weights[self.codes]
        shares = sparse.csr_array((weights, (self.codes, self.samples)))
        gram = (shares @ shares.T).toarray()
        block_shares, block_sizes = np.bincount(self.blocks, weights), np.bincount(self.blocks)
        labels = self.codes[np.unique(self.blocks, return_index=True)[1]]
        averaging = sparse.csr_array((1 / block_sizes[self.blocks], (self.blocks, np.arange(len(self.blocks)))))
        residuals = (averaging @ self.values).toarray() - self.means[labels]
        residuals -= (averaging @ self.model.centered - self.model.offsets[labels]) @ self.slopes
        block_weights = self.label_weights[labels] * block_shares
        cell_noise = np.bincount(labels, block_weights * (1 - block_shares) / block_sizes) @ self.variances
        excess = np.maximum(block_weights @ residuals**2 - cell_noise, 0)
        variance = excess / max(self.label_weights @ (1 - gram.diagonal()), 1e-3)
        # A variance from few samples may be too low by chance, so the penalty takes the same tail of Student's t.
        degrees_of_freedom = max(len(block_sizes) - len(self.sizes), 1)
        quantile = special.stdtrit(degrees_of_freedom, special.ndtr(np.sqrt(_SELECTION_BIAS_PENALTY)))
        variance *= quantile**2 / _SELECTION_BIAS_PENALTY
        return variance, gram.diagonal() + gram.diagonal()[:, None] - 2 * gram


def choose_features(cells: LabeledCells, n_features: int, n_included: int) -> np.ndarray:
    """Return feature indices in the order of choice. The first `n_included` features are always taken.

    Each step adds the feature that most lowers `sum w_a w_b / (1 + D_ab / 8)^2` over pairs of labels, where `D_ab` is
    their squared Mahalanobis distance on the panel and `w` is low for a label of few cells. A feature adds to `D_ab`
    only what the chosen features do not predict within labels, less a penalty for the standard error of its estimate.
    """
    shortlist = _build_shortlist(cells, max(_SHORTLIST_SIZE, 2 * n_features), np.arange(n_included))
    cells = cells.subset_features(shortlist)
    columns, weights = cells.values.T.tocsr(), cells.label_weights
    ridge = _RIDGE * (weights @ cells.variances).mean() + 1e-9
    pooled = weights @ cells.variances + ridge
    means, unexplained = cells.means.copy(), pooled.copy()
    first, second = np.triu_indices(len(weights), 1)
    pair_weights = (weights[first] * weights[second]).astype(np.float32)
    cell_error = (1 / cells.model.effective_cells[first] + 1 / cells.model.effective_cells[second]).astype(np.float32)
    sample_variance, imbalance = (values.astype(np.float32) for values in cells.estimate_sample_variance())
    imbalance = imbalance[first, second]
    distances, cholesky = np.zeros(len(first), np.float32), np.zeros((n_features, len(shortlist)))
    chosen: list[int] = []

    def compute_gains(pairs: np.ndarray | slice, features: slice | list[int]) -> np.ndarray:
        a, b, residual, variances = first[pairs], second[pairs], means[:, features], cells.variances[:, features]
        # A marker is noisy in its label and silent elsewhere, so the pair's own variance counts too.
        relative = ((variances[a] + variances[b]) / 2 + ridge) / pooled[features]
        noise = (unexplained[features] * (1 + _PAIR_VARIANCE_WEIGHT * (relative - 1))).astype(np.float32)
        squared_error = cell_error[pairs, None] + imbalance[pairs, None] * sample_variance[features] / noise
        return np.maximum((residual[a] - residual[b]) ** 2 / noise - _SELECTION_BIAS_PENALTY * squared_error, 0)

    for step in range(n_features):
        best = step
        if step >= n_included:
            pairs = np.argsort(-pair_weights * _compute_errors(distances), kind="stable")[:_MAX_PAIRS]
            errors = pair_weights[pairs] @ _compute_errors(distances[pairs, None] + compute_gains(pairs, slice(None)))
            errors[chosen] = np.inf
            best = int(errors.argmin())
        chosen.append(best)
        distances += compute_gains(slice(None), [best])[:, 0]
        values = columns[[best]].toarray()[0]
        covariance = columns @ ((values - cells.model.predict_means(values)) * cells.cell_weights).astype(np.float32)
        covariance[best] += ridge
        deviation = np.sqrt(unexplained[best])
        cholesky[step] = (covariance - cholesky[:step, best] @ cholesky[:step]) / deviation
        means -= np.outer(means[:, best] / deviation, cholesky[step])
        unexplained = np.maximum(unexplained - cholesky[step] ** 2, ridge)
    return shortlist[chosen]


def _compute_errors(squared_distances: np.ndarray) -> np.ndarray:
    """Return a pair's error rate, up to a constant. Real cells have a heavier tail than a normal distribution."""
    return 1 / np.square(1 + squared_distances / 8)


def _build_shortlist(cells: LabeledCells, size: int, included: np.ndarray) -> np.ndarray:
    """Return `included`, then the features that set each label furthest from the mean and from its nearest label."""
    pooled = cells.label_weights @ cells.variances
    scores = cells.means / np.sqrt(pooled + _RIDGE * pooled.mean() + 1e-9).astype(np.float32)
    scores -= scores.mean(axis=0)
    similarity = scores @ scores.T - np.square(scores).sum(axis=1) / 2
    np.fill_diagonal(similarity, -np.inf)
    rankings = np.argsort(-np.abs(np.vstack([scores, scores - scores[similarity.argmax(axis=1)]])), axis=1)
    interleaved = np.concatenate([included, rankings[:, :size].T.ravel()])
    return interleaved[np.sort(np.unique(interleaved, return_index=True)[1])][:size]


def classify_by_size(training: LabeledCells, test: LabeledCells) -> Iterator[np.ndarray]:
    """Yield the labels of `test` by a linear discriminant on the first feature, on the first two, and so on."""
    values = training.values.toarray()
    residuals = values - training.model.predict_means(values)
    covariance = (residuals.T * training.cell_weights) @ residuals
    covariance[np.diag_indices_from(covariance)] += _RIDGE * covariance.diagonal().mean() + 1e-9
    # The Cholesky factor is triangular, so its first rows whiten the first features.
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    adjusted = test.values.toarray() - (test.covariates.toarray() - training.model.others[0]) @ training.slopes
    distances = np.zeros((len(adjusted), len(training.sizes)))
    for whitened, means in zip(whitening @ adjusted.T, whitening @ training.means.T, strict=True):
        distances += np.square(whitened[:, None] - means)
        yield distances.argmin(axis=1)


def find_thresholds(cells: LabeledCells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's threshold, and features by labels: the fraction above it, and whether that is positive.

    The threshold maximizes the variance between labels of the fraction of cells above it. Otsu's (1979) method then
    splits the labels into positive and negative by these fractions.
    """
    label_count, weights = len(cells.sizes), cells.label_weights
    influence = cells.model.compute_influence(sparse.eye_array(label_count, format="csr"))
    thresholds, fractions = [], []
    for values in cells.values.T.toarray():
        levels = np.unique(np.append(values, 0))
        below = np.unique(np.append(np.arange(_THRESHOLD_COUNT) * (len(levels) - 1) // _THRESHOLD_COUNT, 0))
        candidates = np.where(below > 0, (levels[below] + levels[np.minimum(below + 1, len(levels) - 1)]) / 2, 0)
        above = np.clip(influence @ (values[:, None] > candidates).astype(float), 0, 1)
        best = np.argmax(weights @ (above - weights @ above) ** 2)
        thresholds.append(candidates[best])
        fractions.append(above[:, best])
    by_label = np.array(fractions)
    return np.array(thresholds, float), by_label, np.array([_find_upper_class(row, weights) for row in by_label])


def _find_upper_class(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Mask the values above the cut that maximizes the weighted variance between the two classes."""
    order = np.argsort(values)
    lower_weight = np.cumsum(weights[order])[:-1]
    between = np.cumsum((weights * (values - weights @ values))[order])[:-1] ** 2 / (lower_weight * (1 - lower_weight))
    return values > values[order[between.argmax()]]
