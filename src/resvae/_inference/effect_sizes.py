"""Each member's fold changes and weights for a contrast, from its decoded profiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numba
import numpy as np

from resvae._config import Config
from resvae._stats.order_statistics import compute_median, compute_order_statistics
from resvae._threads import map_in_threads

from .contrasts import ContrastMatrix, Stratum
from .fit import DecodedProfiles, compute_pseudocount

# These were tuned on the matrices of benchmarks/scorecard.py. docs/benchmarks.md has the effect of removing each.
_BETWEEN_LABEL_WEIGHT = 3  # of the variance between the reference's labels, so that a strong rival lowers the weight
_HIGHER_SIDE_WEIGHT = 0.5  # of the variance on the side that has more of the feature
_VARIANCE_PRIOR_CELLS = 200  # a contrast of this many cells adds the pseudocount to the variance
_OUTLIER_CELLS = 3  # a feature in this many cells, as debris is, keeps half of its weight
_DIFFERENCE_WEIGHT = 0.25  # credits a feature that is slightly higher in nearly all cells
_SMALL_LOG_FOLD = 0.1  # below it that credit falls to zero, so that the weight is continuous
_TIE_BREAK = 1e-3  # scales an effect that is rejected, so that the sign and order of such effects are kept
EXEMPT_STRATUM_FRACTION = 0.25  # of the strata may lack an effect that counts as consistent
_MIN_AMBIENT_SHARE = 0.5  # a difference is attributed to ambient RNA if that explains most of it
_GROUPS_PER_TASK = 16  # fixed, so that sums do not depend on the number of threads


@dataclass(frozen=True)
class EffectSizes:
    """The decoded effects of one group."""

    weights: np.ndarray
    """Members by features: the scores that are ranked."""
    log_folds: np.ndarray
    """Members by features: the natural log fold changes that selection thresholds, if the members have any."""
    median_log_fold: np.ndarray
    pooled_log_fold: np.ndarray | None = None
    """With several strata: the mean over members and strata, whereas `log_folds` is the strata's lower quartile."""
    is_ambient: np.ndarray | None = None
    """A mask of the features whose difference is mostly ambient RNA."""


class EffectSizeEstimator:
    r"""Evaluate a contrast on the members' decoded profiles, one group at a time.

    Let :math:`p` and :math:`q` be a member's profiles of the group and its reference, which include the pseudocount
    :math:`F`, and :math:`n` the effective number of compared cells. The log fold change is

    .. math:: f = \log \frac{p + F n_0 / n}{q + F n_0 / n},

    with :math:`n_0` = `Config.prior_cells`. The weight combines :math:`f` with the standardized mean difference of
    the cells. If `is_response`, selection uses the same ratio of :math:`p - F` and :math:`q - F`, because a response
    counts at any level of expression. `ambient` is the result of :func:`estimate_ambient_profiles`.
    """

    def __init__(
        self,
        profiles: DecodedProfiles,
        configs: list[Config],
        median_detected_count: float,
        contrast: ContrastMatrix,
        *,
        is_response: bool = False,
        ambient: np.ndarray | None = None,
        n_threads: int = 1,
    ) -> None:
        self.profiles, self.contrast, self.is_response = profiles, contrast, is_response
        kinds = np.array([_get_contrast_kind(config) for config in configs])
        self.members = {kind: np.flatnonzero(kinds == kind) for kind in dict.fromkeys(kinds.tolist())}
        self.pseudocounts = np.array([compute_pseudocount(c, median_detected_count) for c in configs], np.float32)
        self.prior_cells = np.array([config.prior_cells for config in configs], np.float32)
        self.baseline_pseudocount = self.pseudocounts[np.argmax([c.weights_are_log_folds for c in configs])]

        def average_by_stratum(load: Callable[[int], np.ndarray]) -> dict[int, GroupMeans]:
            used = np.flatnonzero(contrast.stratum_weights.any(axis=1)).tolist()
            return {index: GroupMeans(contrast.strata[index], load, n_threads) for index in used}

        self.means = {kind: average_by_stratum(partial(self._load_profiles, kind)) for kind in self.members}
        self.moments = None if profiles.sqrt_moment_ratio is None else average_by_stratum(self._load_moments)
        self.ambient = None if ambient is None else average_by_stratum(partial(self._load_ambient, ambient))

    def estimate_effects(self, group: int) -> EffectSizes:
        """Return the effects of the group with this index. Strata are combined by :func:`combine_consistently`."""
        strata = np.flatnonzero(self.contrast.stratum_weights[:, group]).tolist()
        combine = combine_by_mean if self.contrast.has_only_small_strata(group) else combine_consistently
        ranked, thresholded = zip(*(self._compute_log_folds(index, group) for index in strata), strict=True)
        pooled = None if len(strata) == 1 else np.mean([folds.mean(axis=0) for folds in thresholded], axis=0)
        is_ambient = None
        if self.ambient is not None:
            masks = np.array([_find_ambient_differences(self.ambient[index], group) for index in strata])
            is_ambient = masks.sum(axis=0) > int(EXEMPT_STRATUM_FRACTION * len(strata))
            scales = np.where(masks, np.float32(_TIE_BREAK), np.float32(1))
            ranked, thresholded = (tuple(map(np.multiply, folds, scales)) for folds in (ranked, thresholded))

        folds = combine(ranked)
        median = compute_median(folds)
        weights = folds
        if self.moments is not None:
            differences = [self._compute_standardized_difference(self.moments[index], group) for index in strata]
            weights = compute_weights(folds, median, combine(differences))
        if self.is_response:
            folds = combine(thresholded)
            median = compute_median(folds)
        return EffectSizes(weights, folds, median, pooled, is_ambient)

    def _load_profiles(self, kind: str, combination: int) -> np.ndarray:
        values = self.profiles.get_profiles(combination, self.members[kind] if len(self.members) > 1 else slice(None))
        return np.exp(values, out=values) if kind == "fold" else values

    def _load_baseline(self, combination: int) -> np.ndarray:
        assert self.profiles.baseline is not None
        return np.maximum(np.exp(self.profiles.baseline[combination]) - self.baseline_pseudocount, 0)

    def _load_moments(self, combination: int) -> np.ndarray:
        """Return the mean of a cell's root proportions, their mean square, and the square of their mean."""
        assert self.profiles.sqrt_moment_ratio is not None
        mean_square = self._load_baseline(combination)
        squared_mean = mean_square * self.profiles.sqrt_moment_ratio[combination]
        return np.stack([np.sqrt(squared_mean), mean_square, squared_mean])

    def _load_ambient(self, ambient: np.ndarray, combination: int) -> np.ndarray:
        return np.stack([ambient[combination], self._load_baseline(combination)])

    def _compute_log_folds(self, stratum: int, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return members by features in one stratum: the log fold changes for ranking, and those for selection."""
        parts = []
        for kind, members in self.members.items():
            means = self.means[kind][stratum]
            value, reference = means.compute_with_reference(group)
            if kind == "fold":
                pseudocount = self.pseudocounts[members]
                prior = pseudocount * self.prior_cells[members] / np.float32(means.stratum.compared_cells[group])
                folds = compute_log_ratio(value, reference, 0 * pseudocount, prior)
                parts.append(
                    (folds, compute_log_ratio(value, reference, pseudocount, prior) if self.is_response else folds)
                )
            elif kind == "zscore":
                mean, deviation = means.mean_and_deviation
                parts.append(((value - (mean if means.stratum.control is None else reference)) / deviation,) * 2)
            else:
                parts.append((value - reference,) * 2)
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(list(self.members.values())))
        ranked, thresholded = (np.vstack(by_kind)[order] for by_kind in zip(*parts, strict=True))
        return ranked, thresholded

    def _compute_standardized_difference(self, moments: GroupMeans, group: int) -> np.ndarray:
        cell_count = float(moments.stratum.compared_cells[group])
        return compute_standardized_difference(
            *moments.compute_with_reference(group), cell_count, self.baseline_pseudocount
        )


def _get_contrast_kind(config: Config) -> str:
    return config.contrast if config.weights_are_log_folds or config.contrast == "zscore" else "center"


def compute_log_ratio(value: np.ndarray, reference: np.ndarray, offset: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return `log((max(value - offset, 0) + prior) / (max(reference - offset, 0) + prior))`, with constants by row."""
    ratio = _compute_ratio(value, reference, offset, np.maximum(prior, np.float32(1e-15)))
    return np.log(ratio, out=ratio)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _compute_ratio(value: np.ndarray, reference: np.ndarray, offset: np.ndarray, prior: np.ndarray) -> np.ndarray:
    ratio = np.empty_like(value)
    for row in range(len(value)):
        minimum, shift = prior[row], prior[row] - offset[row]
        for column in range(value.shape[1]):
            numerator, denominator = value[row, column] + shift, reference[row, column] + shift
            ratio[row, column] = max(numerator, minimum) / max(denominator, minimum)
    return ratio


def compute_standardized_difference(
    moments: np.ndarray, reference_moments: np.ndarray, cell_count: float, pseudocount: float
) -> np.ndarray:
    r"""Return a form of Cohen's d of the root proportions, from the moments of a group and of its reference.

    .. math:: d = \frac{r - r_\text{reference}}{\sqrt{v_\text{higher} / 2 + v_\text{lower} + 3 b + 200 F / n}}
        \cdot \frac{k^2}{k^2 + 3^2}

    Here :math:`r` and :math:`v` are the mean and variance of :math:`\sqrt y`, :math:`b` is the variance of :math:`r`
    between the reference's labels, and :math:`k = n r^2 / \bar y` the higher side's effective number of cells.
    """
    (mean, square, _), (mean_out, square_out, squared_means) = moments, reference_moments
    is_higher, within_in, within_out = mean > mean_out, square - mean**2, square_out - squared_means
    variance = within_in + within_out - (1 - _HIGHER_SIDE_WEIGHT) * np.where(is_higher, within_in, within_out)
    variance += _BETWEEN_LABEL_WEIGHT * (squared_means - mean_out**2)
    variance = np.maximum(variance, 0) + np.float32(pseudocount * _VARIANCE_PRIOR_CELLS / cell_count + 1e-30)
    count = cell_count * np.square(np.maximum(mean, mean_out)) / (np.where(is_higher, square, square_out).clip(1e-20))
    return (mean - mean_out) / np.sqrt(variance) * count**2 / (count**2 + _OUTLIER_CELLS**2)


def compute_weights(log_folds: np.ndarray, median: np.ndarray, standardized_difference: np.ndarray) -> np.ndarray:
    r"""Return members by features: :math:`(f \pm |d| / 4) |d|`, with the sign of the `median` log fold change.

    If the standardized difference :math:`d` has the other sign, the weight is nearly zero.
    """
    difference = np.maximum(standardized_difference * np.sign(median), _TIE_BREAK)
    weights = log_folds + _DIFFERENCE_WEIGHT * difference * np.clip(median / _SMALL_LOG_FOLD, -1, 1)
    weights *= difference
    return weights


def _find_ambient_differences(means: GroupMeans, group: int) -> np.ndarray:
    value, reference = means.compute_with_reference(group)
    ambient, total = value - reference
    return ambient * np.sign(total) > _MIN_AMBIENT_SHARE * np.abs(total)


class GroupMeans:
    """Means of `load(combination)` in the groups of a stratum. One stored sum gives each reference in constant time."""

    def __init__(self, stratum: Stratum, load: Callable[[int], np.ndarray], n_threads: int) -> None:
        self.stratum, self.load = stratum, load

        def sum_weighted(groups: np.ndarray) -> Any:
            return sum(self.compute_mean(group) * np.float32(stratum.shrinkage_weight[group]) for group in groups)

        groups = np.flatnonzero(stratum.shrinkage_weight)
        tasks = np.split(groups, range(_GROUPS_PER_TASK, len(groups), _GROUPS_PER_TASK))
        self.total: Any = sum(map_in_threads(sum_weighted, tasks, min(n_threads, len(tasks))))

    def compute_mean(self, group: int) -> np.ndarray:
        """Return the weighted mean over the group's label combinations."""
        rows = self.stratum.sides
        entries = slice(rows.indptr[group], rows.indptr[group + 1])
        combinations, weights = rows.indices[entries], rows.data[entries].astype(np.float32)
        if len(combinations) == 1:
            return self.load(combinations[0])
        return np.asarray(sum(map(np.multiply, map(self.load, combinations), weights)))

    def compute_with_reference(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the means of a group and of its reference."""
        value = self.compute_mean(group)
        has_control = self.stratum.control is not None  # The total is then the control's mean.
        return value, self.total if has_control else self.stratum.compute_reference(self.total, value, group)

    @cached_property
    def mean_and_deviation(self) -> tuple[np.ndarray, np.ndarray]:
        """Over the groups, with equal weights as in Ten et al. 2023."""
        groups = np.flatnonzero(self.stratum.n_cells).tolist()
        mean: Any = sum(map(self.compute_mean, groups)) / len(groups)
        variance = sum(np.square(self.compute_mean(group) - mean) for group in groups) / len(groups)
        return mean, np.maximum(np.sqrt(variance), 1e-30)


def combine_by_mean(by_stratum: Any) -> np.ndarray:
    """Return the mean of the strata's effects, for strata that are too small to be evaluated separately."""
    return by_stratum[0] if len(by_stratum) == 1 else np.mean(by_stratum, axis=0)


def combine_consistently(by_stratum: Any) -> np.ndarray:
    """Return the effect that at least three quarters of the strata reach, in the direction on which those agree."""
    if len(by_stratum) == 1:
        return by_stratum[0]
    values, exempt_count = np.stack(by_stratum), int(EXEMPT_STRATUM_FRACTION * len(by_stratum))
    lower, upper = compute_order_statistics(
        values.reshape(len(values), -1), [exempt_count, len(values) - 1 - exempt_count]
    )
    effect = (lower * (lower > 0) + upper * (upper < 0)).reshape(values.shape[1:])
    return np.where(effect == 0, _TIE_BREAK * values.mean(axis=0), effect)
