r"""Whether each cell has its own label, another one, or a mixture of two.

A cell's score :math:`s_k` for label :math:`k` is the mean log of that label's decoded profile over the cell's square
roots of counts. Between its label :math:`k` and a rival :math:`j`, its latent value is :math:`s_k - s_j`, scaled so
that the typical cell of :math:`k` has 1 and that of :math:`j` has 0. The cells of each label give that value's spread,
so labels that overlap are weak evidence against each other. Three hypotheses are compared for every rival: the value is
near 1 (consistent), near 0 (mislabeled), or anywhere between (mixed).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

STATUSES = ("consistent", "mislabeled", "mixed")
_DEGREES_OF_FREEDOM = 6  # of Student's t, since real cells have heavier tails than a normal distribution
_MIXTURE_FRACTIONS = np.array([0.2, 0.35, 0.5, 0.65, 0.8], np.float32)
_PRIOR_RATES, _PRIOR_CELL_COUNT = np.array([0.02, 0.02]), 50  # of mislabeled and of mixed cells, before the data's own
_DOUBLET_LOG_DEPTH = 0.5  # two cells have about 1.65 times as many features as one
_MAD_TO_DEVIATION = 1.4826
_EM_ITERATIONS = 4


@dataclass(frozen=True)
class LabelScores:
    """One modality's view of the cells."""

    scores: np.ndarray
    """Cells by labels."""
    detected_counts: np.ndarray
    """The number of features in each cell. It is 0 where the cell lacks the modality."""


@dataclass(frozen=True)
class LabelCheck:
    """The posterior for each cell. A cell without a label or without counts has the status -1."""

    scores: np.ndarray
    """The expected latent value, from 0 to 1."""
    statuses: np.ndarray
    """Indices into `STATUSES`."""
    memberships: np.ndarray


class _LatentModel:
    """The median and the spread of `s_k - s_j` in the cells of each label `k`, in one modality."""

    def __init__(self, view: LabelScores, cells_by_label: Sequence[np.ndarray]) -> None:
        self.view, label_count = view, len(cells_by_label)
        self.centers, self.spreads = np.full((2, label_count, label_count), np.nan, np.float32)
        self.log_depths, self.depth_spreads = np.full((2, label_count), np.nan)
        for label, cells in enumerate(cells_by_label):
            if len(cells := cells[view.detected_counts[cells] > 0]) > 1:
                differences = view.scores[cells, label, None] - view.scores[cells]
                self.centers[label], self.spreads[label] = _estimate_location_and_scale(differences)
                depths = np.log(view.detected_counts[cells])
                self.log_depths[label], self.depth_spreads[label] = _estimate_location_and_scale(depths)

    def compute_log_ratios(self, label: int, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log likelihood ratios against the own label: for each rival, and for each fraction and rival."""
        depths = self.view.detected_counts[cells, None]
        own_center, rival_center = self.centers[label], -self.centers[:, label]
        # Half of a typical cell's variance is taken to come from counting, and to fall with its depth.
        own_variance, rival_variance = (
            np.square(spreads) * (1 + np.exp(log_depths) / np.maximum(depths, 1)).astype(np.float32) / 2
            for spreads, log_depths in [
                (self.spreads[label], self.log_depths[label]),
                (self.spreads[:, label], self.log_depths),
            ]
        )
        differences = self.view.scores[cells, label, None] - self.view.scores[cells]

        def compute_log_density(fraction: float) -> np.ndarray:
            center = rival_center + fraction * (own_center - rival_center)
            return _compute_t_log_density(
                differences - center, rival_variance + fraction * (own_variance - rival_variance)
            )

        own = compute_log_density(1)
        excess, variance = np.log(np.maximum(depths, 1)) - self.log_depths[label], self.depth_spreads[label] ** 2 + 0.01
        # A mixed cell is a doublet or, as likely, a single cell between two states.
        is_doublet = _compute_t_log_density(excess - _DOUBLET_LOG_DEPTH, variance) - _compute_t_log_density(
            excess, variance
        )
        depth_ratio = (np.logaddexp(np.nan_to_num(is_doublet), 0) - np.log(2)).astype(np.float32)
        mixed = np.stack([compute_log_density(fraction) for fraction in _MIXTURE_FRACTIONS]) - own + depth_ratio
        is_informative = (depths > 0) & (own_center > rival_center)
        return np.where(is_informative, compute_log_density(0) - own, 0), np.where(is_informative, mixed, 0)


def check_cell_labels(views: Sequence[LabelScores], labels: np.ndarray, is_rival: np.ndarray) -> LabelCheck:
    """Return the posterior for cells with the codes in `labels`. `is_rival` is labels by the labels they may really be.

    The modalities count as independent. The rates of mislabeled and of mixed cells are estimated for each label.
    """
    labels = np.where(np.any([view.detected_counts > 0 for view in views], axis=0), labels, -1)
    cells_by_label = [np.flatnonzero(labels == label) for label in range(len(is_rival))]
    models = [_LatentModel(view, cells_by_label) for view in views]
    check = LabelCheck(
        np.full(len(labels), np.nan), np.full(len(labels), -1), np.zeros(views[0].scores.shape, np.float32)
    )
    for label, cells in enumerate(cells_by_label):
        check.scores[cells], check.statuses[cells], check.memberships[cells, label] = 1, 0, 1
        if not len(cells) or not len(rivals := np.flatnonzero(is_rival[label])):
            continue
        ratios = [model.compute_log_ratios(label, cells) for model in models]
        mislabeled, mixed = (np.sum(part, axis=0)[..., rivals].astype(float) for part in zip(*ratios, strict=True))
        # A mislabeled cell must also fit its new label better than it fits the other rivals.
        fits = sum(view.scores[cells][:, rivals] * np.sqrt(view.detected_counts[cells, None]) * 4 for view in views)
        mislabeled += special.log_softmax(fits, axis=1)
        mixed -= np.log(len(_MIXTURE_FRACTIONS) * len(rivals))
        evidence = np.column_stack([special.logsumexp(mislabeled, axis=1), special.logsumexp(mixed, axis=(0, 2))])
        posterior = _estimate_posterior(evidence)
        moved = posterior[:, [1]] * special.softmax(mislabeled, axis=1)
        moved += posterior[:, [2]] * np.tensordot(1 - _MIXTURE_FRACTIONS, special.softmax(mixed, axis=(0, 2)), axes=1)
        check.scores[cells] = check.memberships[cells, label] = (1 - moved.sum(axis=1)).clip(0)
        check.memberships[np.ix_(cells, rivals)] = moved
        check.statuses[cells] = np.where(posterior[:, 0] >= 0.5, 0, 1 + posterior[:, 1:].argmax(axis=1))
    return check


def _estimate_posterior(evidence: np.ndarray) -> np.ndarray:
    """Return cells by statuses, from the log likelihood ratios of the last two and their rates as found by EM."""
    rates = _PRIOR_RATES
    for _ in range(_EM_ITERATIONS):
        posterior = special.softmax(np.pad(evidence + np.log(rates / (1 - rates.sum())), ((0, 0), (1, 0))), axis=1)
        rates = (posterior[:, 1:].sum(axis=0) + _PRIOR_CELL_COUNT * _PRIOR_RATES) / (len(evidence) + _PRIOR_CELL_COUNT)
    return posterior


def _estimate_location_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    center = np.median(values, axis=0)
    # Few cells give an uncertain spread, so it is widened.
    return center, _MAD_TO_DEVIATION * np.median(np.abs(values - center), axis=0) * (1 + 5 / len(values))


def _compute_t_log_density(residuals: np.ndarray, variance: np.ndarray) -> np.ndarray:
    variance = variance + 1e-10
    return -(np.log(variance) + (_DEGREES_OF_FREEDOM + 1) * np.log1p(residuals**2 / variance / _DEGREES_OF_FREEDOM)) / 2
