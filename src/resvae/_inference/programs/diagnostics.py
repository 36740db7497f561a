"""Whether a program is library size, another label's profile, or particular to a few samples."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from resvae._data.factors import encode_one_hot

from .features import ActivityContrast
from .matching import normalize_rows
from .residuals import LibraryResiduals

_MIN_SIGNAL_FRACTION = 0.25  # it bounds the correction for noise
_MIN_SAMPLE_Z = 3
_MAX_OWN_SHARE = 0.25  # of the active cells; a label that has more is their own, and not another
_MIN_SAMPLE_EFFECT = 0.25  # of the mean over all cells


def correlate_with_library_size(library: LibraryResiduals, usage: np.ndarray, is_in_program: np.ndarray) -> np.ndarray:
    """Return the size of each program's correlation with the log library size, within design rows.

    A strong program raises the total by itself, or lowers the other features' share of it. So it must correlate in the
    same direction with the total and with the features outside `is_in_program`, a mask of features by programs.
    """
    model, depths = library.model, library.depths[:, None]
    own = library.counts @ (is_in_program * model.size_weights[model.columns, None])
    others = np.maximum(depths - own / model.row_sizes[library.rows, None], 0.1 * depths)

    def standardize(values: np.ndarray) -> np.ndarray:
        return normalize_rows(library.projection.remove(values * (depths > 0)).T)

    with_total, with_others = (
        np.sum(standardize(usage) * standardize(np.log(sizes + 1e-30) * np.sqrt(depths)), axis=1)
        for sizes in (library.totals[:, None], others)
    )
    return np.minimum(np.abs(with_total), np.abs(with_others)) * (with_total * with_others > 0)


def compare_with_labels(
    library: LibraryResiduals, contrast: ActivityContrast, labels: sparse.csr_array, features: np.ndarray
) -> np.ndarray:
    """Return programs by labels: the cosine of a program's excess counts with those that another label would add.

    `labels` is cells by labels. Only the features with the indices in `features` are compared. The cosine is corrected
    for the sampling noise of the excess, so it is about 1 for doublets however few they are.
    """
    profiles = (labels.T @ library.counts[:, features]).toarray()
    profiles /= np.maximum(profiles.sum(axis=1, keepdims=True), 1e-30)
    shares = np.maximum(contrast.cell_weights, 0) * library.depths[:, None]
    row_shares = encode_one_hot(library.rows, len(library.model.means)).T @ shares
    baselines = row_shares.T @ library.model.means[:, features]
    excesses, errors = (contrast.active - contrast.inactive)[:, features], contrast.standard_error[:, features]
    cosines = np.empty((len(baselines), len(profiles)))
    for index, (baseline, excess, error) in enumerate(zip(baselines, excesses, errors, strict=True)):
        scale = 1 / np.sqrt(baseline + np.maximum(excess, 0) + 0.1 * baseline.mean() + 1e-9)
        expected = normalize_rows(np.maximum(profiles * baseline.sum() - baseline, 0) * scale)
        total, noise = (np.square(values * scale)[excess > 0].sum() for values in (excess, error))
        cosines[index] = expected @ (excess * scale) / np.sqrt(max(total - noise, _MIN_SIGNAL_FRACTION * total, 1e-30))
    return cosines * ((labels.T @ shares).T < _MAX_OWN_SHARE)


def count_supporting_samples(residuals: np.ndarray, loadings: np.ndarray, samples: sparse.csr_array) -> np.ndarray:
    r"""Count, for each program, the samples that have active cells. `samples` is cells by samples.

    A program's features are dealt into two halves, which give the scores :math:`a` and :math:`b`. In a sample without
    the program, :math:`\sum \max(a, 0)\, b` has no positive mean.
    """
    is_first = np.argsort(np.argsort(-loadings, axis=1), axis=1) % 2 == 0
    first, second = (residuals @ normalize_rows(loadings * half).T for half in (is_first, ~is_first))
    active = np.maximum(first, 0)
    sums = samples.T @ (active * second)
    errors = np.sqrt(samples.T @ np.square(active) * np.var(first - second, axis=0) / 2)
    floor = _MIN_SAMPLE_EFFECT * samples.sum(axis=0)[:, None] * np.mean(active * second, axis=0)
    return np.count_nonzero(sums > np.maximum(_MIN_SAMPLE_Z * errors, floor), axis=0)
