"""Matching the members' dimensions, and measuring which are found again in other cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

_MIN_REPLICATE_COSINE = 0.5
_MIN_CLUSTER_COSINE = 0.4  # also between the variants of one program in several labels
_MIN_POLE_FRACTION = 0.25  # of a dimension's squared loadings
_USAGE_RIDGE = 0.1


@dataclass(frozen=True)
class MatchedPrograms:
    """Candidate programs. Loadings are non-negative and have unit norm."""

    member_loadings: np.ndarray
    """Members by programs by features. A member that lacks a program has its most similar dimension."""
    loadings: np.ndarray
    """Programs by features: the mean over the members that have the program."""
    confidence: np.ndarray
    """The fraction of the pairs of members, with disjoint cells, in which both found the program."""


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Scale the last axis to unit norm. Zeros stay zeros."""
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-30)


def split_poles(loadings: np.ndarray, noise_level: float) -> np.ndarray:
    """Return the positive and the negative part of each soft-thresholded dimension. A minor part is zero.

    K identities span only K - 1 dimensions, so that one of them is the negative part of another's.
    """
    units = normalize_rows(loadings - loadings.clip(-noise_level, noise_level))
    poles = np.maximum(np.concatenate([units, -units], axis=-2), 0)
    return normalize_rows(poles) * (np.square(poles).sum(axis=-1, keepdims=True) >= _MIN_POLE_FRACTION)


def match_programs(loadings: np.ndarray, noise_level: float, min_confidence: float, min_count: int) -> MatchedPrograms:
    """Cluster the poles of members by dimensions by features. Members `2i` and `2i + 1` have disjoint cells.

    Return the clusters that reach `min_confidence`, or the best `min_count` if those are more, best first.
    """
    poles = split_poles(loadings, noise_level)
    members, dims = np.nonzero(poles.any(axis=-1))
    present, clusters = poles[members, dims], np.arange(len(members))
    if len(present) > 1:
        tree = hierarchy.linkage(squareform((1 - present @ present.T).clip(0), checks=False), "average")
        clusters = hierarchy.fcluster(tree, 1 - _MIN_CLUSTER_COSINE, "distance") - 1
    matched = np.zeros((len(loadings), clusters.max(initial=-1) + 1, loadings.shape[-1]), np.float32)
    for member, cluster, pole in zip(members, clusters, present, strict=True):
        matched[member, cluster] += pole
    matched = normalize_rows(matched)
    cosines = np.einsum("mpf,mpf->mp", matched[::2], matched[1::2])
    confidence = (cosines >= _MIN_REPLICATE_COSINE).mean(axis=0)
    kept = np.lexsort([-cosines.mean(axis=0), -confidence])[: max(np.sum(confidence >= min_confidence), min_count)]
    matched = matched[:, kept]
    consensus = normalize_rows(matched.sum(axis=0))
    nearest = np.take_along_axis(poles, (poles @ consensus.T).argmax(axis=1)[..., None], axis=1)
    return MatchedPrograms(np.where(matched.any(axis=-1, keepdims=True), matched, nearest), consensus, confidence[kept])


def compute_usage_weights(loadings: np.ndarray) -> np.ndarray:
    """Return features by programs: the ridge regression of a cell's residuals on programs by features."""
    gram = loadings @ loadings.T + _USAGE_RIDGE * np.eye(len(loadings), dtype=np.float32)
    return np.linalg.solve(gram, loadings).T
