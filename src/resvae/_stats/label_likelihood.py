"""The likelihood of a cell's counts under each of a reference's profiles."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

# The constants of label transfer were set on the tuning pairs of benchmarks/predict.py.
GENE_MARKER_COUNT, PEAK_MARKER_COUNT = 50, 150  # for each profile and each criterion
TEMPERATURE = 2.5  # divides log-likelihoods, since features are not independent
_PSEUDOCOUNT = 0.1  # as a fraction of an average feature's root proportion
_PRIOR_CELL_COUNT = 3  # cells of the mean profile that are added to each profile
_MAX_COUNTS_PER_DETECTION = 4  # more counts per detected feature are amplification, as in reads without UMIs
_SCALING_ITERATIONS = 4
_PRIOR_ROOT_COUNT = 3  # keeps the scale factor of a rare feature near 1


@dataclass(frozen=True)
class LabelProfiles:
    """The moments of a cell's proportions `y`, as profiles by features. Several profiles may have the same label."""

    means: np.ndarray
    root_means: np.ndarray
    """The mean of `sqrt(y)`."""
    cell_counts: np.ndarray
    """The number of cells from which each profile was estimated."""
    label_codes: np.ndarray
    median_detected_count: float

    def subset_features(self, features: np.ndarray) -> LabelProfiles:
        """Return the profiles as proportions of the total over `features`."""
        means = self.means[:, features]
        totals = np.maximum(means.sum(axis=1, keepdims=True), 1e-30)
        return replace(self, means=means / totals, root_means=self.root_means[:, features] / np.sqrt(totals))

    def reindex(self, rows: np.ndarray, label_codes: np.ndarray) -> LabelProfiles:
        """Return the profiles in `rows`. The row -1 gives the mean profile, as if estimated from one cell."""
        means, root_means = (np.vstack([part, part.mean(axis=0)])[rows] for part in (self.means, self.root_means))
        cell_counts = np.append(self.cell_counts, 1)[rows]
        return LabelProfiles(means, root_means, cell_counts, label_codes, self.median_detected_count)


@dataclass(frozen=True)
class MultinomialModel:
    r"""A tempered multinomial likelihood of the square roots of the marker counts.

    With a cell's counts :math:`x`, the root proportions :math:`p_k` of profile :math:`k` and the temperature :math:`T`,

    .. math:: \ell_k = \frac{1}{T} \sum_g \sqrt{x_g} \log p_{kg}.

    The square root limits the influence of overdispersed, highly expressed features.
    """

    markers: np.ndarray
    """Feature indices, in an order that does not depend on the order of the features."""
    proportions: np.ndarray
    """Profiles by markers: the root proportions, with a pseudocount."""
    is_abundant: np.ndarray
    """A mask of the highly expressed markers, which change least between experiments."""

    @classmethod
    def from_profiles(cls, profiles: LabelProfiles, marker_count: int) -> MultinomialModel:
        """Select each profile's markers against the mean of the other profiles, and against the most similar one."""
        weights = (profiles.cell_counts / (profiles.cell_counts + _PRIOR_CELL_COUNT))[:, None].astype(np.float32)
        of_means, of_roots = (
            weights * rows + (1 - weights) * rows.mean(axis=0) + np.float32(_PSEUDOCOUNT / rows.shape[1])
            for rows in map(normalize_rows, (np.sqrt(profiles.means), profiles.root_means))
        )
        abundant, broad = (
            _rank_by_deviance(rows, (rows.sum(axis=0) - rows) / (len(rows) - 1), marker_count)
            for rows in (of_means, of_roots)
        )
        nearest = compute_squared_distances(np.sqrt(of_roots[:, np.unique(broad)]), profiles.label_codes).argmin(axis=1)
        specific = _rank_by_deviance(of_roots, of_roots[nearest], marker_count // 2)
        candidates = np.concatenate([abundant, broad, specific], axis=None)
        markers = candidates[np.sort(np.unique(candidates, return_index=True)[1])]
        return cls(markers, normalize_rows(of_roots[:, markers]), np.isin(markers, abundant))

    @property
    def log_weights(self) -> np.ndarray:
        """Markers by profiles: the tempered log-likelihood of one root count."""
        return np.log(self.proportions).T / TEMPERATURE

    def compute_roots(self, counts: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return cells by markers: the square roots of the counts, and those of the proportions.

        A cell's counts are scaled down to at most `_MAX_COUNTS_PER_DETECTION` per detected feature.
        """
        totals = np.maximum(counts.sum(axis=1), 1e-9)
        root_proportions = scale_rows(counts[:, self.markers], 1 / totals).sqrt()
        effective_totals = np.minimum(totals, _MAX_COUNTS_PER_DETECTION * np.diff(counts.indptr))
        return scale_rows(root_proportions, np.sqrt(effective_totals)), root_proportions

    def compute_log_likelihoods(self, counts: sparse.csr_array) -> np.ndarray:
        """Return cells by profiles, for `counts` of cells by the profiles' features."""
        return self.compute_roots(counts)[0] @ self.log_weights

    def fit_scaled_log_weights(self, root_counts: sparse.csr_array) -> np.ndarray:
        """Return `log_weights` for the abundant markers, after scaling each by its observed over its expected total.

        The scale factors absorb another technology's bias. They are estimated alternately with the cells' labels.
        """
        proportions, scale = self.proportions * self.is_abundant, np.ones(len(self.markers), np.float32)
        observed, cell_totals = root_counts.sum(axis=0), root_counts @ self.is_abundant
        for _ in range(_SCALING_ITERATIONS):
            unscaled = proportions / (proportions @ scale)[:, None]
            log_weights = np.log(np.where(self.is_abundant, unscaled * scale, 1)).T / TEMPERATURE
            expected = cell_totals @ special.softmax(root_counts @ log_weights, axis=1) @ unscaled
            scale = (observed + _PRIOR_ROOT_COUNT) / (expected + _PRIOR_ROOT_COUNT)
        return log_weights


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Return float32 rows that sum to 1."""
    return (rows / np.maximum(rows.sum(axis=1, keepdims=True), 1e-30)).astype(np.float32)


def scale_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    """Return a float32 matrix whose rows are multiplied by `factors`."""
    values = np.multiply(matrix.data, np.repeat(factors, np.diff(matrix.indptr)), dtype=np.float32)
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def compute_squared_distances(rows: np.ndarray, label_codes: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distances between rows. Those between rows of the same label are infinite."""
    rows = rows - rows.mean(axis=0)
    norms = np.square(rows).sum(axis=1)
    return np.where(
        label_codes[:, None] == label_codes, np.inf, np.maximum(norms[:, None] + norms - 2 * rows @ rows.T, 0)
    )


def _rank_by_deviance(profiles: np.ndarray, baselines: np.ndarray, count: int) -> np.ndarray:
    """Return for each profile the `count` enriched features with the largest Poisson deviance, largest first."""
    deviance = special.kl_div(profiles, baselines) * np.sign(profiles - baselines)
    return np.argsort(-deviance, axis=1, kind="stable")[:, :count]
