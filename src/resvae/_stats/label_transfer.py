"""Classifying a query's cells by a reference's profiles, in one or several modalities.

Each cell's score is the sum of a multinomial log-likelihood and a linear discriminant. The discriminant takes its
covariance from the query, so that a program such as a response to interferon, or the noise of a weak modality, stops
counting as evidence.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from .label_likelihood import TEMPERATURE, LabelProfiles, MultinomialModel
from .linear_model import compute_shrinkage_weight

_COMPONENT_COUNT, _LEADING_COUNT, _POWER_ITERATIONS = 64, 16, 3
_MAX_UNREDUCED_FEATURES, _MIN_UNREDUCED_DENSITY = 256, 0.75  # an antibody panel enters the discriminant whole
_VARIANCE_FLOOR = 0.3  # of the median marker's variance, added before the markers are standardised
_ITERATIONS = 5
_ONE_DETECTION = 0.1  # about the root proportion of a single count; keeps the scale factor of a rare feature near 1
_COVARIANCE_SHRINKAGE = 0.2  # toward the diagonal
# The prior variance of a profile's own displacement, relative to the shift that all profiles share: in the span of the
# profiles, and in any direction.
_VARIANCE_IN_SPAN, _VARIANCE_ISOTROPIC = 0.5, 0.3
_VARIANCE_POWER, _MIN_RELATIVE_VARIANCE = 0.7, 0.05  # shrink the ratios between the profiles' variances toward 1
_HALF_RELIABLE_CELLS = 10  # the size of a profile whose variances count half
_DEGREES_OF_FREEDOM = 50
_HALF_SHIFT = 0.05  # the relative shift at which the query counts as half in another domain
_MULTINOMIAL_WEIGHT = 0.3  # beside a discriminant at full weight
# The discriminant's weight rises from 0 to 1 over these ranges. It would split a query of one type in two.
_DIVERSITY_RANGE, _CELL_COUNT_RANGE = (0.15, 0.4), (50, 200)
_PRIOR_ITERATIONS = 8
_MIN_PRIOR = 0.01  # added to each profile's estimated proportion, so that a rare one can still be predicted
_CALIBRATION_TEMPERATURE = 1.15
_TAIL_POWER = 2.3  # the error rate falls as this power of the log odds, since doublets and outliers remain


@dataclass(frozen=True)
class EncodedCells:
    """What the classifier reads of one modality. A cell without counts in it has zeros."""

    log_likelihoods: np.ndarray
    """Cells by profiles."""
    embedding: np.ndarray
    """Cells by principal components."""
    has_counts: np.ndarray

    @property
    def leading_components(self) -> np.ndarray:
        """The part of the embedding in which cells are clustered. Unreduced features have no order, so all count."""
        return self.embedding[:, :_LEADING_COUNT] if self.embedding.shape[1] == _COMPONENT_COUNT else self.embedding

    def subset_cells(self, cells: np.ndarray | slice) -> EncodedCells:
        """Return these rows."""
        return EncodedCells(self.log_likelihoods[cells], self.embedding[cells], self.has_counts[cells])


@dataclass(frozen=True)
class Encoder:
    """The linear maps from one modality's root counts to `EncodedCells`, fitted on a sample of the query."""

    model: MultinomialModel
    scaled_log_weights: np.ndarray
    components: np.ndarray
    """Markers by principal components of the standardised root proportions."""
    profiles: LabelProfiles

    @classmethod
    def fit(cls, profiles: LabelProfiles, counts: sparse.csr_array, marker_count: int) -> Encoder:
        """Select the markers, and fit their scale factors and principal components to `counts`."""
        model = MultinomialModel.from_profiles(profiles, marker_count)
        root_counts, root_proportions = model.compute_roots(counts)
        components = _compute_components(root_proportions[np.diff(counts.indptr) > 0])
        return cls(model, model.fit_scaled_log_weights(root_counts), components, profiles)

    def compute_relative_variances(self) -> np.ndarray:
        """Return profiles by components: each profile's variance in the reference, relative to the mean one."""
        profiles, markers = self.profiles, self.model.markers
        variances = np.maximum(profiles.means[:, markers] - profiles.root_means[:, markers] ** 2, 1e-8)
        variances = variances @ self.components**2
        variances += _MIN_RELATIVE_VARIANCE * variances.mean(axis=0)
        powers = _VARIANCE_POWER * compute_shrinkage_weight(profiles.cell_counts, _HALF_RELIABLE_CELLS)
        return (variances / variances.mean(axis=0)) ** powers[:, None]

    def encode(self, counts: sparse.csr_array) -> EncodedCells:
        """Encode counts of cells by the profiles' features."""
        # Scaling removes another technology's bias, but in a query of one type also that type's markers. Both count.
        log_weights = (self.scaled_log_weights + self.model.log_weights) / 2
        root_counts, root_proportions = self.model.compute_roots(counts)
        return EncodedCells(root_counts @ log_weights, root_proportions @ self.components, np.diff(counts.indptr) > 0)


def _compute_variances(values: sparse.csr_array) -> np.ndarray:
    return np.maximum(values.power(2).mean(axis=0) - values.mean(axis=0) ** 2, 0)


def _compute_components(values: sparse.csr_array) -> np.ndarray:
    """Return the loadings of a randomised PCA (Halko et al. 2011) that does not depend on the order of the rows."""
    variances = _compute_variances(values)
    scale = (1 / np.sqrt(variances + _VARIANCE_FLOOR * np.median(variances) + 1e-10)).astype(np.float32)
    if len(scale) <= _MAX_UNREDUCED_FEATURES and values.nnz >= _MIN_UNREDUCED_DENSITY * np.prod(values.shape):
        return np.diag(scale)
    basis = np.random.default_rng(0).standard_normal((len(scale), _COMPONENT_COUNT), np.float32)
    for _ in range(_POWER_ITERATIONS):
        scores = values @ (basis * scale[:, None])
        basis = np.linalg.svd(values.T @ (scores - scores.mean(axis=0)) * scale[:, None], full_matrices=False)[0]
    return basis * scale[:, None]


class _ModalitySample:
    """One modality's training cells, and the M-step for its profiles' means."""

    def __init__(self, encoder: Encoder, counts: sparse.csr_array) -> None:
        self.encoder, self.cells = encoder, encoder.encode(counts)
        root_counts, proportions = encoder.model.compute_roots(counts)
        self.scaled_log_likelihoods = root_counts @ encoder.scaled_log_weights
        proportions = proportions[self.cells.has_counts]
        self.cell_count, self.marker_totals = proportions.shape[0], proportions.sum(axis=0)
        self.total_variance = max(float(_compute_variances(proportions).sum()), 1e-10) if self.cell_count else 1.0

    def estimate_means(self, responsibilities: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the profiles' means in the embedding, and the squared shift of the query relative to its variance."""
        responsibilities = responsibilities * self.cells.has_counts[:, None] + 1e-12
        sizes, cell_count = responsibilities.sum(axis=0)[:, None], max(self.cell_count, 1)
        profiles = self.encoder.profiles.root_means[:, self.encoder.model.markers]
        profiles = profiles * (self.marker_totals.sum() / max((sizes.T @ profiles).sum(), 1e-30))
        correction = profiles * ((self.marker_totals + _ONE_DETECTION) / (sizes.T @ profiles + _ONE_DETECTION) - 1)
        sampling_error = 1 / cell_count + np.sum((sizes[:, 0] / cell_count) ** 2 / self.encoder.profiles.cell_counts)
        shift = max(float(np.sum((sizes.T @ correction / cell_count) ** 2) / self.total_variance - sampling_error), 0)
        means = (profiles + correction * shift / (shift + _HALF_SHIFT)) @ self.encoder.components
        sums, basis = responsibilities.T @ self.cells.embedding, np.linalg.qr(means.T)[0]
        variance = _VARIANCE_IN_SPAN * shift
        means += (sums - sizes * means) @ basis @ basis.T * (variance / (sizes * variance + 1))
        variance = _VARIANCE_ISOTROPIC * shift
        return means + (sums - sizes * means) * (variance / (sizes * variance + 1)), shift

    def compute_diversity(self, responsibilities: np.ndarray) -> float:
        """Return the variance of the cells' expected profiles, relative to that of the reference's profiles."""
        responsibilities, profiles = responsibilities[self.cells.has_counts], self.encoder.model.proportions
        if not self.cell_count:
            return 0.0
        deviations, profiles = responsibilities - responsibilities.mean(axis=0), profiles - profiles.mean(axis=0)
        variance = np.sum((deviations.T @ deviations) * (profiles @ profiles.T)) / self.cell_count
        return float(variance / max(profiles.var(axis=0).sum(), 1e-30))


@dataclass(frozen=True)
class Classifier:
    r"""A reference that is adapted to one query.

    The modalities' embeddings are whitened together by their covariance within profiles. In modality :math:`m`, with
    :math:`d_m` whitened dimensions :math:`z`, profile :math:`k` has a Student's t log-likelihood

    .. math:: t_{mk} = -\frac{\nu + d_m}{2} \log\Big(1 + \frac{1}{\nu} \sum_j \frac{(z_j - \mu_{kj})^2}{s_{kj}}\Big)
              - \frac{1}{2} \sum_j \log s_{kj}

    and a multinomial one, :math:`\ell_{mk}`. A cell's score is

    .. math:: \frac{a}{T} \sum_m w_m t_{mk} + b \frac{\sum_m w_m^4 \ell_{mk}}{\sum_m w_m^4} + \log \pi_k,

    over the modalities that it has. The multinomials are averaged, since they ignore that modalities are correlated.
    The means :math:`\mu`, the covariance and the weights :math:`w` are fitted to the query by expectation-maximisation.
    """

    means: np.ndarray
    covariance: np.ndarray
    relative_variances: np.ndarray
    modality_weights: np.ndarray
    discriminant_weight: float
    log_priors: np.ndarray

    @classmethod
    def fit(cls, encoders: Sequence[Encoder], counts: Sequence[sparse.csr_array]) -> Classifier:
        """Fit to a sample of the query. `counts` has the same rows in each modality, and some may be empty."""
        samples = [_ModalitySample(*pair) for pair in zip(encoders, counts, strict=True)]
        cells = [sample.cells for sample in samples]
        variances = np.hstack([encoder.compute_relative_variances() for encoder in encoders])
        responsibilities = special.softmax(sum(sample.scaled_log_likelihoods for sample in samples), axis=1)
        diversity = max(sample.compute_diversity(responsibilities) for sample in samples)
        weight = float(
            np.interp(diversity, _DIVERSITY_RANGE, (0, 1)) * np.interp(len(responsibilities), _CELL_COUNT_RANGE, (0, 1))
        )
        modality_weights, log_priors = np.ones(len(cells)), np.zeros(responsibilities.shape[1])
        for _ in range(_ITERATIONS if weight else 1):
            means, shifts = zip(*(sample.estimate_means(responsibilities) for sample in samples), strict=True)
            covariance = _estimate_covariance(cells, means, responsibilities)
            classifier = cls(np.hstack(means), covariance, variances, modality_weights, weight, log_priors)
            discriminant = classifier._compute_discriminant(cells)
            modality_weights = _estimate_modality_weights(cells, special.softmax(discriminant, axis=1))
            # Self-training drifts from the reference's labels, so the multinomial anchors an unshifted query.
            anchor = _MULTINOMIAL_WEIGHT * TEMPERATURE * _HALF_SHIFT / (shifts[modality_weights.argmax()] + _HALF_SHIFT)
            responsibilities = special.softmax(discriminant + anchor * classifier._compute_multinomial(cells), axis=1)

        classifier = replace(classifier, modality_weights=modality_weights)
        scores = classifier.compute_scores(cells)
        for _ in range(_PRIOR_ITERATIONS):  # the fewer types the query has, the more their proportions say about a cell
            log_priors = (1 - weight) * np.log(special.softmax(scores + log_priors, axis=1).mean(axis=0) + _MIN_PRIOR)
        return replace(classifier, log_priors=log_priors)

    def compute_scores(self, cells: Sequence[EncodedCells]) -> np.ndarray:
        """Return cells by profiles: uncalibrated log probabilities, up to a constant for each cell."""
        weight = self.discriminant_weight
        multinomial = (1 - weight + weight * _MULTINOMIAL_WEIGHT) * self._compute_multinomial(cells)
        return weight / TEMPERATURE * self._compute_discriminant(cells) + multinomial + self.log_priors

    def compute_modality_shares(self, cells: Sequence[EncodedCells]) -> np.ndarray:
        """Return modalities by cells: weights that sum to 1 for each cell with counts, and favour its best modality."""
        weights = self._compute_cell_weights(cells) ** 4
        return weights / np.maximum(weights.sum(axis=0), 1)

    def _compute_cell_weights(self, cells: Sequence[EncodedCells]) -> np.ndarray:
        """Return modalities by cells: the weights, relative to the best modality that each cell has."""
        weights = np.array([modality.has_counts for modality in cells]) * self.modality_weights[:, None]
        return weights / np.maximum(weights.max(axis=0), 1e-30)

    def _compute_multinomial(self, cells: Sequence[EncodedCells]) -> np.ndarray:
        log_likelihoods = [modality.log_likelihoods for modality in cells]
        return np.einsum("mc,mck->ck", self.compute_modality_shares(cells), log_likelihoods)

    def _compute_discriminant(self, cells: Sequence[EncodedCells]) -> np.ndarray:
        embedding, weights = np.hstack([modality.embedding for modality in cells]), self._compute_cell_weights(cells)
        modality_of_column = np.repeat(np.arange(len(cells)), [modality.embedding.shape[1] for modality in cells])
        patterns, scores = (1 << np.arange(len(cells))) @ (weights > 0), np.zeros(cells[0].log_likelihoods.shape)
        for pattern in np.unique(patterns[patterns > 0]):
            rows, columns = patterns == pattern, (pattern >> modality_of_column) & 1 > 0
            whitening = _compute_whitening(self.covariance[np.ix_(columns, columns)])
            parts = [embedding[rows][:, columns] @ whitening, self.means[:, columns] @ whitening]
            parts.append(self.relative_variances[:, columns])
            for modality in np.unique(modality_of_column[columns]):
                values, means, variances = (part[:, modality_of_column[columns] == modality] for part in parts)
                scores[rows] += weights[modality, rows, None] * _compute_t_log_likelihoods(values, means, variances)
        return scores


def _estimate_covariance(
    cells: Sequence[EncodedCells], means: Sequence[np.ndarray], responsibilities: np.ndarray
) -> np.ndarray:
    """Return the covariance of the residuals. That between two modalities is attenuated if they share few cells."""
    residuals = np.hstack(
        [
            (modality.embedding - responsibilities @ modality_means)
            * (modality.has_counts / np.sqrt(max(modality.has_counts.sum(), 1)))[:, None]
            for modality, modality_means in zip(cells, means, strict=True)
        ]
    )
    covariance, (cell_count, dimension_count) = residuals.T @ residuals, residuals.shape
    shrinkage = 1 - (1 - _COVARIANCE_SHRINKAGE) * cell_count / (cell_count + dimension_count)
    return (1 - shrinkage) * covariance + np.diag(shrinkage * covariance.diagonal() + 1e-3)


def _compute_t_log_likelihoods(values: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return cells by profiles, for multivariate t distributions with diagonal scale matrices."""
    distances = (
        values**2 @ (1 / variances).T - 2 * values @ (means / variances).T + np.sum(means**2 / variances, axis=1)
    )
    tails = (_DEGREES_OF_FREEDOM + values.shape[1]) * np.log1p(np.maximum(distances, 0) / _DEGREES_OF_FREEDOM)
    return -(tails + np.log(variances).sum(axis=1)) / 2


def _compute_whitening(covariance: np.ndarray) -> np.ndarray:
    """Return the whitening matrix that keeps each dimension closest to its original (ZCA-cor; Kessy et al. 2018)."""
    deviations = np.sqrt(covariance.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    return (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T / deviations[:, None]


def _estimate_modality_weights(cells: Sequence[EncodedCells], responsibilities: np.ndarray) -> np.ndarray:
    """Return for each modality the square root of the odds that its own best profile agrees with `responsibilities`."""
    agreements = [
        responsibilities[np.arange(len(responsibilities)), modality.log_likelihoods.argmax(axis=1)][modality.has_counts]
        for modality in cells
    ]
    weights = np.sqrt([(agreement.sum() + 1) / ((1 - agreement).sum() + 1) for agreement in agreements])
    return weights / weights.max()


def calibrate_scores(scores: np.ndarray, label_codes: np.ndarray) -> np.ndarray:
    r"""Return cells by labels: probabilities, summed over each label's profiles.

    The best label's log odds :math:`d` become :math:`a \log(1 + d / a)`, with `_TAIL_POWER` as :math:`a`.
    """
    probabilities = special.softmax(scores / _CALIBRATION_TEMPERATURE, axis=1)
    log_probabilities = np.log(probabilities @ (label_codes[:, None] == np.arange(label_codes.max() + 1)) + 1e-300)
    best = np.arange(len(scores)), log_probabilities.argmax(axis=1)
    top, log_probabilities[best] = log_probabilities[best], -np.inf
    rest = special.logsumexp(log_probabilities, axis=1)
    log_probabilities[best] = np.minimum(top, rest + _TAIL_POWER * np.log1p(np.maximum(top - rest, 0) / _TAIL_POWER))
    return special.softmax(log_probabilities, axis=1)
