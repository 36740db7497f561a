"""The selection rule: one list of criteria, from which sets, votes, rejection reasons and its description follow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numba
import numpy as np
from scipy import special

from resvae._stats import cutoffs

from .effect_sizes import EXEMPT_STRATUM_FRACTION, EffectSizes
from .rank_aggregation import Consensus

type Cutoff = Literal["auto", "binned", "elbow"] | int | None

MIN_FEATURES_TO_CUT = 50  # a smaller matrix is a curated panel, without a bulk of uninformative features
MIN_LOG_FOLD = 0.4  # 1.5-fold, a common threshold of biological interest
MIN_LOG_FOLD_OVER_CONTROL = 0.25  # Seurat's classic threshold; cells that escape a perturbation dilute its effect

REJECTION_REASONS = (
    "",
    "not detected",
    "opposite direction",
    "too few replicates",
    "too few counts",
    "not significant",
    "ambient RNA",
    "small fold change",
    "not consistent across levels",
    "below rank cutoff",
    "below min_log2fc",
    "below min_pct",
    "not selected in any level",
)
"""Results store indices into this tuple, so new reasons are appended."""

_SIGNS = np.array([[1], [-1]], np.float32)
_TINY, _INFINITY = np.finfo(np.float32).tiny, np.float32(np.inf)


@dataclass(frozen=True)
class Selection:
    """All arrays but `rejection` have a leading axis for up and down."""

    selected: np.ndarray
    """Groups by features."""
    votes: np.ndarray
    """Groups by features: the number of members that select the feature."""
    member_cutoffs: np.ndarray
    """Members by groups: the number of features that each member selects."""
    cutoffs: np.ndarray
    """For each group: the rank cutoff if the rule has one, and otherwise the median of `member_cutoffs`."""
    rejection: np.ndarray | None = None
    """Groups by features: the first failed criterion in the direction of the weight, in `REJECTION_REASONS`."""


@dataclass(frozen=True)
class SelectionCriteria:
    """The validated arguments of :func:`resvae.tl.select`."""

    cutoff: Cutoff = "auto"
    bins: int = 5
    fdr: float | None = 0.05
    min_log2fc: float | None = None
    min_pct: float | None = None

    def __post_init__(self) -> None:
        if not (self.cutoff in ("auto", "binned", "elbow", None) or is_count(self.cutoff)):
            raise ValueError(f"cutoff must be 'auto', 'binned', 'elbow', a count or None, not {self.cutoff!r}.")
        if not (is_count(self.bins) and self.bins >= 2):
            raise ValueError(f"bins must be a whole number of at least 2, not {self.bins!r}.")
        if not _is_none_or_between(self.fdr, _TINY, 1):
            raise ValueError(f"fdr must be above 0 and at most 1, or None, not {self.fdr!r}.")
        if not _is_none_or_between(self.min_log2fc, 0, np.finfo(np.float32).max):
            raise ValueError(f"min_log2fc must be at least 0, for both directions, or None, not {self.min_log2fc!r}.")
        if not _is_none_or_between(self.min_pct, 0, 1):
            raise ValueError(f"min_pct must be a fraction from 0 to 1, or None, not {self.min_pct!r}.")


def is_count(value: object) -> bool:
    """Return whether `value` is an integer of at least 1."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _is_none_or_between(value: object, low: Any, high: Any) -> bool:
    return value is None or (isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high)


@dataclass(frozen=True)
class Candidates:
    """What the criteria read about one group, by feature."""

    effects: EffectSizes
    consensus: Consensus
    log2fc: np.ndarray
    pct_in: np.ndarray
    pct_out: np.ndarray
    log10_pval_adj: np.ndarray
    z: np.ndarray
    is_tested: np.ndarray
    has_replicates: bool = True
    is_selected_in_level: np.ndarray | bool = True
    """For a shared response: directions by features."""


class Outcome(NamedTuple):
    """The result of one criterion for one group."""

    is_passed: Any
    """It broadcasts to directions by features."""
    threshold: Any = None
    """The signed effect that a member needs, which broadcasts alike. With `None`, `is_passed` holds for all members."""
    member_cutoffs: tuple[np.ndarray, np.ndarray] | None = None
    """Directions by members: the number of top ranks that each member keeps, and its signed effect at that rank."""


@dataclass(frozen=True)
class Criterion:
    """One condition that a selected feature meets."""

    reason: str
    """The `rejection_reason` of a feature that fails it."""
    description: str | None
    """It completes "A selected feature ...", and is `None` if another criterion implies this one."""
    evaluate: Callable[[Candidates], Outcome]


@dataclass(frozen=True)
class SelectionRule:
    """The criteria for the groups of one contrast.

    Each member applies them to the effects in its own subsample, so the fraction of votes is the selection probability
    of stability selection (Meinshausen and Bühlmann 2010; Shah and Samworth 2013).
    """

    options: SelectionCriteria
    feature_count: int
    has_log_folds: bool
    """Whether all members decode log fold changes. Otherwise `cutoff="auto"` is the binned rule."""
    holdout: float = 0.5
    has_control: bool = False
    stratifying_factors: tuple[str, ...] = ()
    """The other factors, in whose levels an effect must be consistent."""
    within: str | None = None
    is_shared: bool = False
    """Whether the groups are responses that the levels of `within` share."""

    @cached_property
    def criteria(self) -> list[Criterion]:
        """In the order in which failures are reported."""
        return list(self._list_criteria())

    @property
    def is_uncut(self) -> bool:
        """Whether an effect of any size suffices."""
        cutoff = self.options.cutoff
        return cutoff is None or (isinstance(cutoff, str) and self.feature_count < MIN_FEATURES_TO_CUT)

    @property
    def uses_log_folds(self) -> bool:
        """Whether the size of an effect is its decoded fold change, and not its rank."""
        return self.has_log_folds and (self.is_uncut or self.options.cutoff == "auto")

    @property
    def min_log_fold(self) -> float:
        """The threshold of the decoded natural log fold change, which a smaller `min_log2fc` lowers. It may be 0."""
        if self.is_uncut or not self.uses_log_folds:
            return 0
        default = MIN_LOG_FOLD_OVER_CONTROL if self.has_control else MIN_LOG_FOLD
        return default if self.options.min_log2fc is None else min(default, self.options.min_log2fc * math.log(2))

    def describe_criteria(self) -> list[str]:
        """Return one phrase for each criterion, which completes "A selected feature ..."."""
        return [criterion.description for criterion in self.criteria if criterion.description]

    def _list_criteria(self) -> Iterator[Criterion]:
        options, fold = self.options, math.exp(self.min_log_fold)
        yield Criterion("not detected", None, _check_detected)
        yield Criterion("opposite direction", None, self._check_direction)
        if options.fdr is not None:
            yield Criterion("too few replicates", None, lambda candidates: Outcome(candidates.has_replicates))
            yield Criterion("too few counts", None, lambda candidates: Outcome(candidates.is_tested))
            yield Criterion("not significant", f"has an adjusted p-value of at most {options.fdr:g}", self._check_test)
        if self.within is not None:
            yield Criterion("ambient RNA", "differs by more than ambient RNA explains", _check_ambient)
        if self.min_log_fold:
            yield Criterion(
                "small fold change", f"has a decoded fold change of at least {fold:.3g}", self._check_pooled_fold
            )
            if self.stratifying_factors:
                levels = f"{1 - EXEMPT_STRATUM_FRACTION:.0%} of the levels of {' and '.join(self.stratifying_factors)}"
                yield Criterion(
                    "not consistent across levels", f"reaches that fold change in at least {levels}", self._check_fold
                )
        elif not self.is_uncut and not self.uses_log_folds:
            ranks = f"the top {options.cutoff:,}" if is_count(options.cutoff) else "the members' median cutoff"
            yield Criterion("below rank cutoff", f"ranks within {ranks}", self._check_rank)
        if options.min_log2fc:
            yield Criterion(
                "below min_log2fc",
                f"has a log2 fold change of at least {options.min_log2fc:g} in size",
                self._check_log2fc,
            )
        if options.min_pct:
            cells = f"{100 * options.min_pct:g}% of the cells on the side that has more of it"
            yield Criterion("below min_pct", f"is detected in at least {cells}", self._check_pct)
        if self.is_shared:
            yield Criterion(
                "not selected in any level",
                f"is selected in at least one level of {self.within}",
                lambda candidates: Outcome(candidates.is_selected_in_level),
            )

    def select_features(self, candidates: Candidates) -> Selection:
        """Apply the criteria to one group, and to each member's effects."""
        values = self._get_member_effects(candidates)[0]
        selected, is_eligible = np.ones((2, 2, self.feature_count), bool)
        passed_count, thresholds = np.zeros(selected.shape, np.uint8), np.full(selected.shape, _TINY)
        rank_cutoffs, member_thresholds = None, np.zeros((2, len(values)), np.float32)
        for outcome in (criterion.evaluate(candidates) for criterion in self.criteria):
            selected &= outcome.is_passed
            passed_count += selected
            if outcome.threshold is None:
                is_eligible &= outcome.is_passed
            else:
                np.maximum(thresholds, outcome.threshold, out=thresholds)
            rank_cutoffs, member_thresholds = outcome.member_cutoffs or (rank_cutoffs, member_thresholds)
        codes = np.array([*(REJECTION_REASONS.index(criterion.reason) for criterion in self.criteria), 0], np.uint8)
        # The direction of the weight passes more criteria than the other one.
        rejection: Any = codes.take(np.maximum(*passed_count))

        votes, counts = _count_votes(values, np.where(is_eligible, thresholds, _INFINITY), member_thresholds)
        group_cutoffs = cutoffs.compute_median_count(counts if rank_cutoffs is None else rank_cutoffs, axis=1)
        return Selection(selected, votes.astype(np.min_scalar_type(len(values))), counts, group_cutoffs, rejection)

    def _get_member_effects(self, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """Return the members' effects, to which the thresholds refer, and their median."""
        effects = candidates.effects
        if self.uses_log_folds:
            return np.require(effects.log_folds, np.float32, ["C", "W"]), effects.median_log_fold
        return np.require(effects.weights, np.float32, ["C", "W"]), candidates.consensus.weight

    def _find_significant(self, candidates: Candidates) -> np.ndarray:
        return (candidates.log10_pval_adj <= np.log10(self.options.fdr or 1)) & _mask_directions(candidates.z)

    def _check_direction(self, candidates: Candidates) -> Outcome:
        is_passed = _mask_directions(candidates.consensus.weight)
        if self.options.fdr is not None:
            is_passed &= ~self._find_significant(candidates)[::-1]
        return Outcome(is_passed, _TINY)

    def _check_test(self, candidates: Candidates) -> Outcome:
        is_significant = self._find_significant(candidates)
        # Benjamini and Hochberg's threshold, as a z-score.
        rate = (self.options.fdr or 1) / max(int(np.count_nonzero(candidates.is_tested)), 1)
        critical_z = -special.ndtri(rate * np.maximum(np.count_nonzero(is_significant, axis=1), 1) / 2)
        excess = _SIGNS * candidates.z * candidates.is_tested - critical_z.astype(np.float32)[:, None]
        # Rounding must not set the sign of `excess` against the adjusted p-value.
        excess = np.copysign(excess, is_significant - np.float32(0.5))
        thresholds = compute_evidence_thresholds(*self._get_member_effects(candidates), excess, self.holdout)
        return Outcome(is_significant, thresholds)

    def _check_fold(self, candidates: Candidates) -> Outcome:
        threshold = np.float32(self.min_log_fold)
        return Outcome(_SIGNS * candidates.effects.median_log_fold >= threshold, threshold)

    def _check_pooled_fold(self, candidates: Candidates) -> Outcome:
        """Pass the features that are large on average over the strata too, which `_check_fold` then reports."""
        (is_passed, threshold, _), pooled = self._check_fold(candidates), candidates.effects.pooled_log_fold
        return Outcome(is_passed if pooled is None else is_passed | (_SIGNS * pooled >= threshold), threshold)

    def _check_rank(self, candidates: Candidates) -> Outcome:
        cutoff, ascending = self.options.cutoff, np.sort(candidates.effects.weights, axis=1)
        if cutoff == "elbow":
            counts = cutoffs.compute_elbow_cutoffs(ascending)
        elif cutoff is None or isinstance(cutoff, str):
            counts = cutoffs.compute_binned_cutoffs(ascending, self.options.bins)
        else:
            counts = np.full((2, len(ascending)), min(cutoff, self.feature_count))
        last_kept = np.take_along_axis(np.stack([ascending[:, ::-1], -ascending]), counts[..., None] - 1, axis=-1)
        is_passed = candidates.consensus.rank <= cutoffs.compute_median_count(counts, axis=1)[:, None]
        return Outcome(is_passed, _TINY, (counts, np.where(counts > 0, last_kept[..., 0], _INFINITY)))

    def _check_log2fc(self, candidates: Candidates) -> Outcome:
        excess = _SIGNS * candidates.log2fc.astype(float) - self.options.min_log2fc
        thresholds = (_SIGNS * candidates.effects.median_log_fold - excess * math.log(2)).astype(np.float32)
        return Outcome(excess >= 0, thresholds if self.uses_log_folds else None)

    def _check_pct(self, candidates: Candidates) -> Outcome:
        return Outcome(np.stack([candidates.pct_in, candidates.pct_out]) >= np.float32(self.options.min_pct))


def _mask_directions(values: np.ndarray) -> np.ndarray:
    return np.stack([values > 0, values < 0])


def _check_detected(candidates: Candidates) -> Outcome:
    return Outcome((candidates.pct_in != 0) | (candidates.pct_out != 0))


def _check_ambient(candidates: Candidates) -> Outcome:
    is_ambient = candidates.effects.is_ambient
    return Outcome(True if is_ambient is None else ~is_ambient)


def compute_evidence_thresholds(
    values: np.ndarray, median: np.ndarray, excess: np.ndarray, holdout: float
) -> np.ndarray:
    r"""Return directions by features: the signed effect at which a member's subsample passes the test.

    Holding out the fraction :math:`h` shifts a z-score by :math:`\sigma \epsilon`, with :math:`\sigma^2 = h / (1 - h)`.
    A member's :math:`\epsilon` is the deviation of its value from `median`, over the root mean square of the deviations
    in that direction. The member passes if :math:`z + \sigma \epsilon \ge z^* + \sigma`, where `excess` is
    :math:`z - z^*`. The margin :math:`\sigma` is the largest at which every significant feature passes in some member.
    """
    # The factor keeps rounding from excluding the most extreme member.
    spread = np.sqrt(_sum_one_sided_squares(values, median) / max(len(values) // 2, 1)) * np.float32(0.999)
    required = 1 - excess / np.float32(max(math.sqrt(holdout / (1 - holdout)), 1e-6))
    return np.where((spread == 0) & np.signbit(excess), _INFINITY, _SIGNS * median + spread * required)


@numba.njit(cache=True, nogil=True)
def _sum_one_sided_squares(values: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return each column's sum of squared deviations above `center`, and that below it."""
    sums, zero = np.zeros((2, len(center)), np.float32), np.float32(0)
    above, below = sums[0], sums[1]
    for member in range(len(values)):
        for feature in range(len(center)):
            deviation = values[member, feature] - center[feature]
            above[feature] += max(deviation, zero) * deviation
            below[feature] += min(deviation, zero) * deviation
    return sums


@numba.njit(cache=True, nogil=True)
def _count_votes(
    values: np.ndarray, thresholds: np.ndarray, member_thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count, for each direction, the signed `values` that reach both thresholds: by feature, and by member."""
    votes, counts = np.zeros(thresholds.shape, np.int32), np.zeros(member_thresholds.shape, np.int32)
    for direction in range(2):
        sign, direction_votes, minimum = np.float32(1 - 2 * direction), votes[direction], thresholds[direction]
        for member in range(len(values)):
            count, member_minimum = 0, member_thresholds[direction, member]
            for feature in range(len(minimum)):
                value = sign * values[member, feature]
                is_kept = (value >= minimum[feature]) & (value >= member_minimum)
                direction_votes[feature] += is_kept
                count += is_kept
            counts[direction, member] = count
    return votes, counts
