"""The features that members train on, and the linear factors from which they start."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import linalg

from .residuals import LibraryResiduals

_KRYLOV_DEPTH = 6
_ROTATION_ITERATIONS = 30
MIN_DETECTED_CELLS = 10
_TIER_BOUNDS = (1000, 4000)  # in ranks of the detection rate
_FEATURES_PER_TIER, _TIER_RANK = 1000, 24


def find_principal_axes(
    multiply_gram: Callable[[np.ndarray], np.ndarray], size: int, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a Gram matrix's leading eigenvalues, and its eigenvectors as columns.

    Block Krylov iteration (Musco and Musco 2015) resolves eigenvalues just above the noise, which the power iterations
    of a randomized SVD do not.
    """
    if size <= 2 * rank * _KRYLOV_DEPTH:
        basis = np.eye(size, dtype=np.float32)
        products = [multiply_gram(basis)]
    else:
        basis, products = np.empty((size, 0), np.float32), []
        block = multiply_gram(rng.standard_normal((size, rank), np.float32))
        for _ in range(_KRYLOV_DEPTH):
            for _ in range(2):  # one pass loses orthogonality in single precision
                block = linalg.qr(block - basis @ (basis.T @ block), mode="economic", check_finite=False)[0]
            basis, block = np.hstack([basis, block]), multiply_gram(block)
            products.append(block)
    eigenvalues, vectors = np.linalg.eigh(basis.T @ np.hstack(products))
    return np.maximum(eigenvalues[::-1][:rank], 0), basis @ vectors[:, ::-1][:, :rank]


def rotate_varimax(values: np.ndarray) -> np.ndarray:
    """Rotate the columns so that their squares have the largest variance (Kaiser 1958)."""
    rotated = values
    for _ in range(_ROTATION_ITERATIONS):
        squares = np.square(rotated)
        left, _, right = np.linalg.svd(values.T @ (rotated * (squares - squares.mean(axis=0))))
        rotated = values @ (left @ right)
    return rotated


def select_covarying_features(library: LibraryResiduals, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the features that load most on a component of their tier of detection rates.

    A feature's own variance misses the genes of a rare program, and says nothing about a binary peak. Without tiers,
    the variation of abundant genes would fill all components.
    """
    detected_counts = np.bincount(library.counts.indices, minlength=library.counts.shape[1])
    order = np.argsort(-detected_counts, kind="stable")[: np.count_nonzero(detected_counts >= MIN_DETECTED_CELLS)]
    return np.sort(np.concatenate([_select_in_tier(library, tier, rng) for tier in np.split(order, _TIER_BOUNDS)]))


def _select_in_tier(library: LibraryResiduals, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if len(features) <= _FEATURES_PER_TIER:
        return features
    values, remove = library.standardized[:, features], library.projection.remove
    eigenvalues, axes = find_principal_axes(
        lambda block: values.T @ remove(values @ block), len(features), _TIER_RANK, rng
    )
    # Varimax on the cells' scores isolates the components that few cells have.
    scores = rotate_varimax(remove(values @ axes) / np.sqrt(eigenvalues + 1e-30))
    return features[np.argsort(-np.abs(values.T @ scores).max(axis=1), kind="stable")[:_FEATURES_PER_TIER]]


def compute_start(residuals: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Return `rank` dimensions by features: principal loadings after varimax, with positive skew."""
    cell_count, feature_count = residuals.shape
    eigenvalues, axes = find_principal_axes(lambda block: residuals.T @ (residuals @ block), feature_count, rank, rng)
    loadings = rotate_varimax(axes * np.sqrt(eigenvalues / cell_count)).T
    return np.where(np.sum(loadings**3, axis=1, keepdims=True) < 0, -loadings, loadings)
