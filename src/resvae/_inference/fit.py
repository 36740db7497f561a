"""What was learnt. Any comparison can be made from it, without the matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from resvae._config import Config
from resvae._data.covariate_patterns import CovariatePatterns
from resvae._data.label_combinations import LabelCombinations
from resvae._data.subsampling import compute_pattern_weights
from resvae._data.sufficient_statistics import SufficientStatistics
from resvae._stats.linear_model import HALF_RELIABLE_CELLS, LinearModel
from resvae._threads import map_in_threads

from .free_encoder import FreeEncoder

# A byte holds a member's deviation from the centre on the scale of asinh: within 0.0001 or 4%, up to 16 natural logs.
_FINEST, _STEP, _ZERO = 0.002, 0.076, 127
_DEVIATIONS = (_FINEST * np.sinh(_STEP * (np.arange(256) - _ZERO))).astype(np.float32)
_USUAL_DETECTED = 700  # features in a blood cell from a droplet
_MAX_SHALLOWNESS = 8  # the sparsest peaks; fewer features than that are a panel, whose cells are not shallow
_PACKED_FROM_BYTES = 16_000_000  # smaller decoders keep full precision


def compute_pseudocount(config: Config, median_detected_count: Any) -> Any:
    """Return the proportion that is added to a profile. It is `config.floor` for cells with 700 detected features."""
    return config.floor / cell_information(median_detected_count)


def cell_information(median_detected_count: float) -> float:
    """Scale the floor to a cell with this many detected features. It is 1 at 700, and never near 0."""
    return (median_detected_count + 300) / 1000


@dataclass(frozen=True)
class DecodedProfiles:
    """What each member decodes for each population: a log profile, or the product of a deep decoder's weights."""

    values: np.ndarray
    """Members by populations by detected features. Bytes are deviations from `baseline`."""
    baseline: np.ndarray | None = None
    """In the fast design: the log profiles of the model that was trained on all cells."""
    sqrt_moment_ratio: np.ndarray | None = None
    """Its decoded spread: a proportion's squared mean root over its mean. It is 1 if all cells have the same."""

    @classmethod
    def from_members(
        cls,
        compute_profiles: Callable[[int], np.ndarray],
        member_count: int,
        all_cell_fit: tuple[np.ndarray, np.ndarray] | None,
        *,
        near_baseline: bool,
        n_threads: int,
    ) -> DecodedProfiles:
        """Collect each member's profiles. Large ones take a byte a value, if they are all near the baseline."""
        baseline, ratio = all_cell_fit or (None, None)
        if baseline is None or not near_baseline or member_count * baseline.nbytes < _PACKED_FROM_BYTES:
            return cls(
                np.stack(list(map_in_threads(compute_profiles, range(member_count), n_threads))), baseline, ratio
            )
        values = np.empty((member_count, *baseline.shape), np.uint8)

        def quantize(member: int) -> None:
            for row, (profile, center) in enumerate(zip(compute_profiles(member), baseline, strict=True)):
                values[member, row] = (np.arcsinh((profile - center) / _FINEST) / _STEP + (_ZERO + 0.5)).clip(0, 255)

        list(map_in_threads(quantize, range(member_count), n_threads))
        return cls(values, baseline, ratio)

    def get_profiles(self, population: int, members: Any = slice(None)) -> np.ndarray:
        """Return members by features, as a new array."""
        values = self.values[members, population]
        if values.dtype != np.uint8 or self.baseline is None:
            return np.array(values)
        return _DEVIATIONS.take(values, mode="wrap") + self.baseline[population]


@dataclass(frozen=True)
class Fit:
    """The members' decoders, and the sums of the cells that they were trained on. Features are the detected ones."""

    combinations: LabelCombinations
    groups: CovariatePatterns
    sums: SufficientStatistics
    decoders: DecodedProfiles
    configs: list[Config]
    median_detected_count: float
    free_encoder: FreeEncoder | None = None
    """If the modality was trained jointly with others: its part of the encoder of the free dimensions."""

    @cached_property
    def model(self) -> LinearModel:
        """The regression that adjusts the populations' means for batches and covariates."""
        return build_linear_model(self.groups, self.combinations, self.sums.weight)

    @cached_property
    def n_cells(self) -> np.ndarray:
        """The cells in each population."""
        return (self.groups.n_cells @ self.groups.memberships)[: len(self.combinations)]

    @property
    def half_reliable_cells(self) -> float:
        """The size of a label that counts half in a reference. Shallow cells are noisier, so it takes more of them."""
        return HALF_RELIABLE_CELLS * float(np.clip(_USUAL_DETECTED / self.median_detected_count, 1, _MAX_SHALLOWNESS))

    def floor(self, config: Config) -> float:
        """Return the pseudo-count, as a proportion, that a member's decoded profiles hold."""
        return config.floor / cell_information(self.median_detected_count)

    @cached_property
    def baseline_pseudocount(self) -> float:
        """The pseudo-count of the first member of the fast design, or of the default one."""
        return self.floor(next((config for config in self.configs if config.weights_are_log_folds), Config()))

    def subtract_pseudocount(self, decoded: np.ndarray) -> np.ndarray:
        """Return the proportions behind the baseline's decoded means, which include its pseudo-count."""
        return np.maximum(decoded - np.float32(self.baseline_pseudocount), 0)


def build_linear_model(
    groups: CovariatePatterns, combinations: LabelCombinations, cell_weights: np.ndarray
) -> LinearModel:
    """Return the regression on groups whose cells have these summed weights."""
    weights = compute_pattern_weights(groups, cell_weights)
    return LinearModel.from_design(
        groups.memberships, groups.n_cells, weights, combinations.codes, combinations.n_exclusive
    )
