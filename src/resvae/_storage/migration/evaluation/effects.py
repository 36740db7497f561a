"""Release 0.2.0's fold changes and weights of the members."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from .contrasts import Contrast, StoredFit, Stratum

_DEVIATIONS = (0.002 * np.sinh(0.076 * (np.arange(256) - 127))).astype(np.float32)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median over the first axis."""
    ascending = np.sort(values.T, axis=1)
    return (ascending[:, len(values) // 2] + ascending[:, (len(values) - 1) // 2]) / 2


class _GroupValues:
    """The values of a stratum's groups and of their references, from a function of a label combination."""

    def __init__(self, stratum: Stratum, load: Callable[[int], np.ndarray]) -> None:
        self.stratum, self.load = stratum, load
        groups, shrinkage = np.flatnonzero(stratum.shrinkage), stratum.shrinkage.astype(np.float32)
        batches = np.split(groups, range(16, len(groups), 16))  # the order of a float32 sum decides near ties
        self.total: Any = sum(
            sum(self.get_value(group) * shrinkage[group] for group in batch.tolist()) for batch in batches
        )

    def get_value(self, group: int) -> Any:
        weights = self.stratum.weights[group].astype(np.float32)
        return sum(self.load(index) * weights[index] for index in np.flatnonzero(weights).tolist())

    def get_value_and_reference(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        value, stratum = self.get_value(group), self.stratum
        return value, (self.total - value * np.float32(stratum.shrinkage[group])) / np.float32(
            stratum.reference_sum[group]
        )

    @cached_property
    def mean_and_deviation(self) -> tuple[np.ndarray, np.ndarray]:
        present = np.flatnonzero(self.stratum.cell_counts).tolist()
        mean: Any = sum(map(self.get_value, present)) / len(present)
        variance = sum(np.square(self.get_value(group) - mean) for group in present) / len(present)
        return mean, np.maximum(np.sqrt(variance), 1e-30)


class EffectEstimator:
    """Members by features, for one group of a contrast at a time."""

    def __init__(self, fit: StoredFit, contrast: Contrast) -> None:
        self.fit, self.contrast, self.baseline = fit, contrast, fit.decoders.get("baseline")
        kinds = np.array([config["contrast"] for config in fit.configs])
        self.kinds = np.where(fit.is_log_fold | (kinds == "zscore"), kinds, "center")
        used = {
            index: contrast.strata[index] for index in np.flatnonzero(contrast.stratum_weights.any(axis=1)).tolist()
        }
        self.profiles = {
            index: {kind: _GroupValues(stratum, partial(self._load_profiles, kind)) for kind in set(self.kinds)}
            for index, stratum in used.items()
        }
        self.moments = {
            index: _GroupValues(used[index], self._load_moments) for index in used if "evenness" in fit.decoders
        }
        has_ambient = contrast.all_levels is not None and self.baseline is not None
        self.ambient = contrast.all_levels @ np.exp(self.baseline) if has_ambient else None

    def estimate_effects(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the members' log fold changes and weights."""
        indices = np.flatnonzero(self.contrast.stratum_weights[:, group]).tolist()

        def combine_strata(compute: Callable[[int, int], np.ndarray]) -> np.ndarray:
            values = np.array([compute(index, group) for index in indices])
            mean = np.mean(values, axis=0)
            if len(values) == 1 or self.contrast.sizes[:, group].max() < 10:
                return mean
            values.sort(axis=0)
            quartile = np.maximum(values[len(values) // 4], 0) + np.minimum(values[-1 - len(values) // 4], 0)
            return np.where(quartile == 0, 1e-3 * mean, quartile)

        folds = combine_strata(self._compute_folds)
        if not self.moments:
            return folds, folds
        median = compute_median(folds)
        size, separation = np.abs(median), np.maximum(combine_strata(self._compute_separation) * np.sign(median), 1e-3)
        scale = separation * (1 + 0.25 * separation / np.maximum(size, 0.1)) / (size + 0.1)
        return folds, (np.abs(folds) + np.float32(0.1)) * scale * folds

    def _load_profiles(self, kind: str, combination: int) -> np.ndarray:
        values = self.fit.decoders["values"][self.kinds == kind, combination]
        if values.dtype == np.uint8:
            values = _DEVIATIONS.take(values) + self.baseline[combination]
        return np.exp(values) if kind == "fold" else values

    def _load_moments(self, combination: int) -> np.ndarray:
        mean_square = np.maximum(np.exp(self.baseline[combination]) - np.float32(self.fit.pseudocount), 0)
        squared_mean = mean_square * self.fit.decoders["evenness"][combination]
        return np.stack([np.sqrt(squared_mean), mean_square, squared_mean])

    def _compute_folds(self, index: int, group: int) -> np.ndarray:
        fit, stratum = self.fit, self.contrast.strata[index]
        folds = np.empty(fit.decoders["values"].shape[::2], np.float32)
        for kind, profiles in self.profiles[index].items():
            (value, reference), members = profiles.get_value_and_reference(group), self.kinds == kind
            if kind == "zscore":
                mean, deviation = profiles.mean_and_deviation
                folds[members] = (value - (mean if stratum.control is None else reference)) / deviation
            elif kind == "center":
                folds[members] = value - reference
            else:
                if self.ambient is not None:
                    others = stratum.shrinkage * (np.arange(len(stratum.shrinkage)) != group)
                    shift = self.ambient[group] - others / stratum.reference_sum[group] @ self.ambient
                    shift, limit = 0.05 * shift.astype(np.float32), (value - reference) * np.float32(1 - 1e-3)
                    value -= np.maximum(np.minimum(shift, limit), 0)
                    reference += np.minimum(np.maximum(shift, limit), 0)
                prior = (np.array(fit.pseudocounts) * [c["prior_cells"] for c in fit.configs]).astype(np.float32)
                prior = prior[members, None] / np.float32(stratum.compared_counts[group])
                folds[members] = np.log(np.maximum((value + prior) / (np.maximum(reference, 1e-15) + prior), 1e-15))
        return folds

    def _compute_separation(self, index: int, group: int) -> np.ndarray:
        cell_count = np.float32(self.contrast.strata[index].compared_counts[group])
        (mean, square, _), (mean_out, square_out, squared_means) = self.moments[index].get_value_and_reference(group)
        is_higher, variance_in, variance_out = mean > mean_out, square - mean**2, square_out - squared_means
        variance = np.where(is_higher, 0.5 * variance_in + variance_out, variance_in + 0.5 * variance_out)
        variance += 3 * (squared_means - mean_out**2)
        variance = np.maximum(variance, 0) + np.float32(self.fit.pseudocount * 200 / cell_count)
        ratio = np.square(np.maximum(mean, mean_out)) / np.maximum(np.where(is_higher, square, square_out), 1e-20)
        return (mean - mean_out) / np.sqrt(variance) * (cell_count * ratio) ** 2 / ((cell_count * ratio) ** 2 + 9)
