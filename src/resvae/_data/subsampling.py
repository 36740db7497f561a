"""Which cells or samples each member of an ensemble holds out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from resvae._stats.linear_model import compute_shrinkage_weight

from .covariate_patterns import CovariatePatterns, enumerate_within_groups
from .factors import combine_codes, encode_one_hot
from .members import Member
from .preparation import PreparedData
from .replicates import compute_between_fraction


@dataclass(frozen=True)
class SubsamplingUnits:
    """The units that are held out whole: samples if the design has any, and otherwise pseudobulks."""

    unit_of_pseudobulk: np.ndarray
    stratum_of_unit: np.ndarray
    """The same fraction of each stratum is held out."""

    def get_held_out(self, member: Member) -> np.ndarray:
        """Mask the units that a member does not train on.

        Successive members hold out successive folds. With two folds, these are the complementary pairs of Shah and
        Samworth (2013).
        """
        if not member.config.holdout:
            return np.zeros(len(self.stratum_of_unit), bool)
        strata, fold_count = self.stratum_of_unit, round(1 / member.config.holdout)
        cycle, fold = divmod(member.index, fold_count)
        rng, sizes = np.random.default_rng([member.ensemble_seed, 2, cycle]), np.bincount(strata)
        indices = enumerate_within_groups(strata, rng) + rng.integers(fold_count, size=len(sizes))[strata]
        return (indices % fold_count == fold) & (sizes[strata] > 1)


def define_subsampling_units(data: PreparedData) -> SubsamplingUnits:
    """Stratify pseudobulks by covariate pattern, or samples by each factor that varies mainly between them."""
    patterns, combinations, pattern_of_pseudobulk = data.patterns, data.combinations, data.counts.pattern_of_pseudobulk
    if patterns.sample is None:
        return SubsamplingUnits(np.arange(len(pattern_of_pseudobulk)), pattern_of_pseudobulk)
    sample_count = patterns.sample.max() + 1
    samples, nested = encode_one_hot(patterns.sample, sample_count), [np.zeros(sample_count, int)]
    for factor, labels in combinations.labels.items():
        memberships = patterns.memberships[:, : len(combinations)] @ encode_one_hot(
            combinations.get_codes(factor), len(labels)
        )
        if compute_between_fraction(samples, memberships, patterns.n_cells) > 0.5:
            nested.append(np.ravel((samples.T @ memberships.multiply(patterns.n_cells[:, None])).argmax(axis=1)))
    return SubsamplingUnits(patterns.sample[pattern_of_pseudobulk], combine_codes(nested))


def compute_pattern_weights(patterns: CovariatePatterns, cell_weights: np.ndarray) -> np.ndarray:
    """Return each pattern's weight in a label's mean. A sample of 5,000 cells is still one replicate."""
    return cell_weights if patterns.sample is None else compute_shrinkage_weight(patterns.n_cells)
