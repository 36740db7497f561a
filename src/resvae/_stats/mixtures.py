"""Signs that a cluster holds two kinds of cells, or cells that are two."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special
from sklearn.utils.extmath import randomized_svd

from .multiple_testing import adjust_log10_pvalues

MIN_PART_SIZE = 5  # cells, and the proportion below: a smaller part is a few outliers
_MIN_PART_FRACTION = 0.1
_COMMON_FEATURES, _VARIABLE_FEATURES = 10_000, 2000  # the first bounds memory; the second is Seurat's default
_DISPERSION, _MAX_RESIDUAL = 0.1, 3  # a usual dispersion within a cell type, and the usual limit of an outlier
_MIN_FOLD, _FDR = 2, 0.05  # the conventional thresholds
_MIN_PARENT_FRACTION = 0.1  # of a blend; with less it is just the other parent


def split_along_first_component(counts: sparse.csr_array, batches: np.ndarray) -> np.ndarray:
    """Mask the smaller of two parts that differ most along the first principal component within batches."""
    n_cells, library_size = counts.shape[0], counts.sum(axis=1)
    common = np.argsort(-(counts > 0).sum(axis=0), kind="stable")[:_COMMON_FEATURES]
    residuals = counts[:, common].toarray()
    # Pearson residuals, so that library size is not the main axis; clipped, so that one cell is not.
    for batch in np.unique(batches):
        cells = batches == batch
        expected = np.outer(library_size[cells], residuals[cells].sum(axis=0) / max(library_size[cells].sum(), 1))
        residuals[cells] = (residuals[cells] - expected) / np.sqrt(expected + _DISPERSION * expected**2 + 1e-12)
    variable = np.argsort(-residuals.clip(-10, 10).var(axis=0), kind="stable")[:_VARIABLE_FEATURES]
    residuals = residuals[:, variable].clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    axis = randomized_svd(residuals - residuals.mean(axis=0), 1, random_state=0)[0][:, 0]
    order, min_size = np.argsort(axis), max(MIN_PART_SIZE, int(_MIN_PART_FRACTION * n_cells))
    sizes = np.arange(min_size, n_cells - min_size + 1)
    between = np.cumsum(axis[order] - axis.mean())[sizes - 1] ** 2 / (sizes * (n_cells - sizes))
    size = sizes[between.argmax()]
    return np.isin(np.arange(n_cells), order[:size] if size <= n_cells / 2 else order[size:])


def compute_proportions(counts: sparse.csr_array) -> sparse.csr_array:
    """Divide each cell by its library size."""
    return sparse.diags_array(1 / np.maximum(counts.sum(axis=1, dtype=float), 1e-30)) @ counts


def find_enriched_features(part: sparse.csr_array, rest: sparse.csr_array) -> np.ndarray:
    """Mask the features whose proportion is twice as high in `part`, by Welch's test. Chance alone gives none."""
    sizes = np.array([[part.shape[0]], [rest.shape[0]]])
    means = np.stack([part.mean(axis=0), rest.mean(axis=0)])
    squares = np.stack([(part * part).mean(axis=0), (rest * rest).mean(axis=0)])
    errors = np.maximum(squares - means**2, 1e-60) / np.maximum(sizes - 1, 1)
    degrees_of_freedom = errors.sum(axis=0) ** 2 / (errors**2 / np.maximum(sizes - 1, 1)).sum(axis=0)
    pvals = special.stdtr(degrees_of_freedom, (means[1] - means[0]) / np.sqrt(errors.sum(axis=0)))
    return (adjust_log10_pvalues(np.log10(pvals + 1e-300)) <= np.log10(_FDR)) & (means[0] >= _MIN_FOLD * means[1])


def fit_two_label_mixtures(halves: np.ndarray) -> list[tuple[int, int, float, float]]:
    """Fit each label's mean proportions as a blend of two other labels'. `halves` is 2 by labels by features.

    Returns the two labels, the first's part in the blend, and the squared distance to the blend over that to the
    nearest single label, at most 1. Products of independent halves estimate distances without the sampling noise.
    """
    n_labels, fits = halves.shape[1], []
    typical = halves.mean(axis=(0, 1))
    scale = 1 / (typical + typical.mean())
    gram = (halves[0] * scale) @ halves[1].T
    gram = (gram + gram.T) / 2
    distance = np.maximum(np.diag(gram)[:, None] + np.diag(gram) - 2 * gram, 1e-30)
    for label, to_label in enumerate(distance):
        part = np.clip((distance + to_label - to_label[:, None]) / (2 * distance), 0, 1)
        residual = part * to_label[:, None] + (1 - part) * to_label - part * (1 - part) * distance
        others = np.arange(n_labels) != label
        usable = np.outer(others, others) & (part >= 0.5) & (part <= 1 - _MIN_PARENT_FRACTION)
        np.fill_diagonal(usable, False)
        first, second = np.unravel_index(np.where(usable, residual, np.inf).argmin(), residual.shape)
        nearest = to_label[others].min()
        unexplained = np.clip(residual[first, second], 1e-30, nearest) / nearest if usable.any() else np.nan
        fits.append((int(first), int(second), float(part[first, second]), float(unexplained)))
    return fits
