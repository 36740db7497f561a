"""Detecting cells of a type that the reference lacks, from how well their best profile explains them.

A single cell has too few counts to tell a missing type from its relative. Cells with the same best profile are
therefore clustered, and each cluster's mean is compared with the profile.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special
from scipy.cluster import vq

from .label_likelihood import LabelProfiles, compute_squared_distances, scale_rows
from .linear_model import compute_shrinkage_weight

# Residuals
_MAX_CLUSTERS_PER_PROFILE = 12
_ABUNDANT_FEATURE_COUNT = 1000  # of the reference and of the query, compared besides the markers
_PSEUDOCOUNT = 0.15  # as a proportion, times the number of features that a cell detects
_COUNTS_PER_DETECTION = 1.5  # gives the sampling error of the reference's profiles
_MAX_LOG_RATIO = 1.5  # of a feature, in the estimate of a cluster's size factor

# Unrelated types
_MIN_MARKER_LOG_FOLD = 0.4
_UNRELATED_BELOW = 0.44
_SLOPE_RANGE, _SLOPE_MARGIN = (-1, 1.5), 0.33
_LEVEL_GAP = 0.4  # between the mean marker levels of known and of unrelated types
_LEVEL_DEVIATION = 0.15  # of the marker level between clusters, however many markers there are
_FEATURE_DEVIATION = 0.7  # of a feature's log expression between studies
_PRIOR_ITERATIONS, _PRIOR_RANGE = 10, (0.02, 0.98)

# Related types
_MAX_CONTROL_COUNT = 200  # clusters on which the others' residuals are regressed
_RIDGE, _HALF_RELIABLE_CELLS = 0.025, 20
_TOLERANCE = 0.15  # a log fold change that is no evidence, beyond two standard errors
_MIN_MISFIT = 0.3  # added before the logarithm
_MIN_BEST_FIT_CELLS = 10  # a smaller cluster fits well by its large standard errors
_COEFFICIENTS = (-1.2, 0.75, 1.5, -0.5, 1.5, 3.0)  # of the predictors in `compute_related_log_odds`
_SHARPNESS = 2.5  # multiplies the log odds, which calibrates the confidence of known cells


@dataclass(frozen=True)
class ClusterResiduals:
    """The log proportions of the query's clusters, minus those of their best profiles."""

    residuals: np.ndarray
    """Clusters by features."""
    errors: np.ndarray
    """Their standard errors."""
    log_profiles: np.ndarray
    """Profiles by features."""
    label_codes: np.ndarray
    profile_of_cluster: np.ndarray
    cell_counts: np.ndarray

    @classmethod
    def from_counts(
        cls,
        profiles: LabelProfiles,
        markers: np.ndarray,
        counts: sparse.csr_array,
        cluster_of_cell: np.ndarray,
        profile_of_cluster: np.ndarray,
    ) -> ClusterResiduals:
        """Compare the markers, and the features that are abundant in the reference or in the query."""
        sizes, totals = np.bincount(cluster_of_cell), counts.sum(axis=1)
        entries = (1 / sizes[cluster_of_cell]).astype(np.float32), (cluster_of_cell, np.arange(len(totals)))
        averaging, proportions = sparse.csr_array(entries), scale_rows(counts, 1 / totals)
        means = averaging @ proportions
        highest = profiles.means.max(axis=0), scale_rows(means, compute_shrinkage_weight(sizes)).max(axis=0).toarray()
        abundant = (np.argsort(-values, kind="stable")[:_ABUNDANT_FEATURE_COUNT] for values in highest)
        features = np.unique(np.concatenate([markers, *abundant]))

        pseudocount = np.float32(_PSEUDOCOUNT * len(totals) / counts.nnz)
        means, references = means[:, features].toarray(), profiles.means[:, features]
        expected = references[profile_of_cluster]
        variances = (averaging @ proportions[:, features].power(2)).toarray() - means**2
        midpoints = (means + expected) / 2
        variances = np.maximum(variances, midpoints * (averaging @ (1 / totals))[:, None]) / sizes[:, None]
        reference_counts = _COUNTS_PER_DETECTION * profiles.median_detected_count * profiles.cell_counts
        variances += expected / reference_counts[profile_of_cluster, None]
        errors = (np.sqrt(variances) / (midpoints + pseudocount)).astype(np.float32)

        # A few dominant features, such as a hormone, change all other proportions.
        weights = np.square(1 - 5 * pseudocount / (np.minimum(means, expected) + 5 * pseudocount)) + 1e-9
        log_ratios = np.log((means + pseudocount) / (expected + pseudocount)).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        means /= np.exp(np.average(log_ratios, axis=1, weights=weights, keepdims=True))
        log_profiles = np.log(references + pseudocount)
        residuals = np.log(means + pseudocount) - log_profiles[profile_of_cluster]
        return cls(residuals, errors, log_profiles, profiles.label_codes, profile_of_cluster, sizes)

    def compute_marker_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return how much of its profile's markers each cluster has, and the variance of that level.

        The level is 1 as in the profile, and 0 as in the reference's lowest profile of each marker. A marker above its
        expected value does not make up for one below it.
        """
        contrasts = (self.log_profiles - self.log_profiles.min(axis=0))[self.profile_of_cluster]
        weights = np.square(np.maximum(contrasts - _MIN_MARKER_LOG_FOLD, 0))
        expected = np.maximum(np.sum(weights * contrasts, axis=1), 1e-9)
        levels = 1 + np.sum(weights * np.minimum(self.residuals + self.errors / 2, 0), axis=1) / expected
        variances = np.sum(weights**2 * (_FEATURE_DEVIATION**2 + self.errors**2), axis=1) / expected**2
        return levels, np.where(weights.any(axis=1), variances, np.inf)

    def compute_misfits(self) -> np.ndarray:
        """Return each cluster's sum of squared residuals, beyond noise and beyond what clusters of other labels share.

        A technology or a stimulus changes several labels alike, so a ridge regression on their residuals removes it.
        """
        labels = self.label_codes[self.profile_of_cluster]
        controls = np.argsort(-self.cell_counts, kind="stable")[:_MAX_CONTROL_COUNT]
        products = (self.residuals[controls] @ self.residuals.T).astype(float)
        reliabilities = compute_shrinkage_weight(self.cell_counts[controls], _HALF_RELIABLE_CELLS)
        gram = products[:, controls] + np.diag(_RIDGE * products[:, controls].diagonal() / reliabilities + 1e-6)
        coefficients = np.zeros(products.shape, np.float32)
        for label in np.unique(labels):
            others, own = labels[controls] != label, labels == label
            block = np.ix_(others, own)
            coefficients[block] = np.linalg.solve(gram[np.ix_(others, others)], products[block])
        adjusted = self.residuals - coefficients.T @ self.residuals[controls]
        # The adjustment may explain a residual but not create one, as a novel cluster among the controls would.
        sizes = np.abs(adjusted.clip(np.minimum(self.residuals, 0), np.maximum(self.residuals, 0)))
        return np.square(np.maximum(sizes - 2 * self.errors - _TOLERANCE, 0)).sum(axis=1)

    def compute_slopes(self) -> np.ndarray:
        """Regress each cluster's deviation from the mean profile on that of its own profile. A perfect fit gives 1.

        Features are weighted by their variance between the profiles.
        """
        contrasts = (self.log_profiles - self.log_profiles.mean(axis=0))[self.profile_of_cluster]
        weights = self.log_profiles.var(axis=0)
        return (1 + (contrasts * self.residuals) @ weights / (contrasts**2 @ weights + 1e-9)).clip(*_SLOPE_RANGE)

    def compute_unrelated_log_odds(self) -> np.ndarray:
        """Return the log odds that a cluster is unrelated to its profile, as one from another tissue is.

        The prior is estimated from all clusters, so that those with weak evidence follow the rest of the query.
        """
        levels, variances = self.compute_marker_levels()
        levels = np.minimum(levels, self.compute_slopes() + _SLOPE_MARGIN)
        log_ratios = _LEVEL_GAP * (_UNRELATED_BELOW - levels) / (_LEVEL_DEVIATION**2 + variances)
        prior = 0.5
        for _ in range(_PRIOR_ITERATIONS):
            probabilities = special.expit(log_ratios + special.logit(prior))
            prior = np.average(probabilities * np.isfinite(variances), weights=self.cell_counts).clip(*_PRIOR_RANGE)
        return log_ratios + special.logit(prior)

    def compute_related_log_odds(self) -> np.ndarray:
        """Return the log odds that a cluster is another type of its profile's family.

        Its misfit is compared with the query's typical misfit, with the best fit to the same profile, and with the
        distance between that profile and the nearest other label.
        """
        misfits, profiles = np.log(self.compute_misfits() + _MIN_MISFIT), self.profile_of_cluster
        typical = np.median(np.repeat(misfits, self.cell_counts))
        best = np.full(len(self.log_profiles), np.inf)
        np.minimum.at(best, profiles, np.where(self.cell_counts >= _MIN_BEST_FIT_CELLS, misfits, np.inf))
        distances = compute_squared_distances(self.log_profiles, self.label_codes).min(axis=1)
        predictors = (
            1,
            misfits - typical,
            np.maximum(misfits - best[profiles], 0),
            misfits <= best[profiles],
            misfits - np.log1p(distances[profiles]),
            1 - self.compute_slopes(),
        )
        return np.column_stack(np.broadcast_arrays(*predictors)) @ _COEFFICIENTS


@dataclass(frozen=True)
class NoveltyModel:
    """Clusters of a sample of the query, each with the log odds that the reference lacks its type."""

    centroids: np.ndarray
    profile_of_cluster: np.ndarray
    log_odds: np.ndarray
    default_log_odds: float
    """For a cell whose best profile is that of no sampled cell."""

    @classmethod
    def fit(
        cls,
        profiles: LabelProfiles,
        markers: np.ndarray,
        counts: sparse.csr_array,
        embedding: np.ndarray,
        best_profiles: np.ndarray,
    ) -> NoveltyModel:
        """Fit to cells that all have counts."""
        centroids, profile_of_cluster = _cluster_within_profiles(embedding, best_profiles)
        used, clusters = np.unique(
            _find_nearest(embedding, best_profiles, centroids, profile_of_cluster), return_inverse=True
        )
        residuals = ClusterResiduals.from_counts(profiles, markers, counts, clusters, profile_of_cluster[used])
        log_odds = _SHARPNESS * np.maximum(residuals.compute_unrelated_log_odds(), residuals.compute_related_log_odds())
        return cls(centroids[used], profile_of_cluster[used], log_odds, float(np.median(log_odds[clusters])))

    def compute_log_odds(self, embedding: np.ndarray, best_profiles: np.ndarray) -> np.ndarray:
        """Return for each cell the log odds of the nearest cluster with its best profile."""
        clusters = _find_nearest(embedding, best_profiles, self.centroids, self.profile_of_cluster)
        return np.where(
            self.profile_of_cluster[clusters] == best_profiles, self.log_odds[clusters], self.default_log_odds
        )


def _cluster_within_profiles(embedding: np.ndarray, best_profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the k-means centroids of each profile's cells, and each centroid's profile."""
    profiles, centroids = np.unique(best_profiles), []
    for profile in profiles:
        cells = embedding[best_profiles == profile].astype(float)
        cells = np.unique(cells, axis=0)  # sorted, so that the order of the cells has no effect
        count = int(np.clip(np.sqrt(len(cells) / 4), 1, _MAX_CLUSTERS_PER_PROFILE))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster is dropped later
            centroids.append(vq.kmeans2(cells, count, minit="++", rng=0)[0])
    return np.vstack(centroids).astype(np.float32), np.repeat(profiles, [len(part) for part in centroids])


def _find_nearest(
    embedding: np.ndarray, best_profiles: np.ndarray, centroids: np.ndarray, profile_of_cluster: np.ndarray
) -> np.ndarray:
    distances = np.square(centroids).sum(axis=1) - 2 * embedding @ centroids.T
    return np.where(best_profiles[:, None] == profile_of_cluster, distances, np.inf).argmin(axis=1)
