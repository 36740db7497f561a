"""Each cell's score under the decoded profile of each label combination."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import sparse

from resvae._data.matrix import Matrix
from resvae._stats.label_check import LabelScores

from .fit import Fit
from .training_cells import rank_features_in_turn

_MIN_FEATURE_COUNT, _FEATURES_PER_LABEL = 2000, 10


def score_label_profiles(
    fit: Fit, combinations: np.ndarray, matrix: Matrix, columns: np.ndarray, n_threads: int
) -> LabelScores:
    """Score every cell of the matrix in one pass, on the features that best tell these combinations apart.

    `columns` has the matrix's column of each detected feature, or -1.
    """
    baseline, ratios = fit.decoders.baseline, fit.decoders.sqrt_moment_ratio
    if baseline is None or ratios is None:
        raise ValueError("The members of this result decode no profiles. Run rv.tl.ensemble with the default config.")
    present = np.flatnonzero(columns >= 0)
    profiles, ratios = (values[np.ix_(combinations, present)] for values in (baseline, ratios))
    count = max(_MIN_FEATURE_COUNT, _FEATURES_PER_LABEL * len(combinations))
    features = rank_features_in_turn(profiles, ratios, fit.baseline_pseudocount, count)[:count]
    # A small label's mean is noisy, most of all where it is 0, so it is shrunk by a few cells of the average label.
    means, sizes = np.exp(profiles[:, features]), fit.n_cells[combinations, None]
    log_profiles = np.log((sizes * means + means.mean(axis=0)) / (sizes + 1), dtype=np.float32)
    summarise = partial(
        _score_block, columns[present[features]], np.ascontiguousarray((log_profiles - log_profiles.mean(axis=0)).T)
    )
    parts = matrix.reduce_blocks(summarise, lambda total, part: (total or []) + part, n_threads=n_threads)
    return LabelScores(*map(np.concatenate, zip(*parts, strict=True)))


def _score_block(
    columns: np.ndarray, log_profiles: np.ndarray, start: int, block: sparse.csr_array
) -> list[tuple[np.ndarray, np.ndarray]]:
    roots = block[:, columns].sqrt()
    totals = roots.sum(axis=1)
    return [(roots @ log_profiles / np.maximum(totals, 1e-30)[:, None], np.diff(block.indptr) * (totals > 0))]
