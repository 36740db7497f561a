"""A single model's effect sizes, for the contrasts that an ensemble evaluates by default."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from torch import Tensor

from resvae._data.covariate_patterns import CovariatePatterns
from resvae._data.label_combinations import LabelCombinations
from resvae._inference.contrasts import build_contrast_matrix, build_default_specs
from resvae._inference.effect_sizes import EffectSizeEstimator
from resvae._inference.fit import DecodedProfiles, build_linear_model

from ._module import ResVAEModule
from ._stored import DataSummary


def contrast_labels(module: ResVAEModule, summary: DataSummary, decoded: list[Tensor]) -> np.ndarray:
    """Return the compared labels by detected features: each label against the others of its factor.

    `decoded` has each compared factor's profiles. Factors add up in the decoder, so each is compared on its own.
    """
    config, weights = module.config, []
    for (name, labels), sizes, profiles in zip(summary.labels.items(), summary.label_sizes, decoded, strict=False):
        if config.is_log_linear_count_model:
            profiles = profiles.logaddexp(module.pseudocount[0].log())
        cell_counts = np.array(sizes)
        combinations = LabelCombinations({name: labels}, np.arange(len(labels))[:, None], len(labels))
        patterns = CovariatePatterns(sparse.eye_array(len(labels), format="csr"), cell_counts, None)
        regression = build_linear_model(patterns, combinations, cell_counts)
        (spec,) = build_default_specs(combinations, None, None)
        contrast = build_contrast_matrix(spec, combinations, cell_counts, regression, None)
        values = DecodedProfiles(profiles[None].cpu().numpy())
        estimator = EffectSizeEstimator(values, [config], summary.median_detected_count, contrast)
        weights += [estimator.estimate_effects(group).weights[0] for group in range(len(labels))]
    return np.array(weights)
