"""Contrasts between labels, as weights over the label combinations of a fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.covariate_patterns import CovariatePatterns
from resvae._data.factors import combine_codes, normalize_rows
from resvae._data.label_combinations import LabelCombinations
from resvae._messages import build_unknown_name_error, check_choice, format_names
from resvae._stats.linear_model import HALF_RELIABLE_CELLS, LinearModel, compute_shrinkage_weight

from .fit import build_linear_model

SHARED = -1
"""The value of `ContrastSpec.level` for all levels of `within` together."""
_MIN_STRATUM_CELLS = 10  # with fewer, a stratum has the smallest effect by chance alone


@dataclass(frozen=True)
class ContrastSpec:
    """Groups, each a label or merged labels of one factor, compared with each other or with one of them."""

    factor: str
    groups: dict[str, list[str]]
    reference: str | None = None
    """The group that the others are compared with. It is not reported itself."""
    level: int = SHARED
    """The index of a level of `within`."""


@dataclass(frozen=True)
class Stratum:
    """The groups of a contrast among the cells that agree in all other factors."""

    sides: sparse.csr_array
    """Groups by label combinations. A row sums to 1, or is empty if the stratum lacks that group."""
    n_cells: np.ndarray
    """Each group's effective number of cells."""
    control: int | None
    half_reliable: float
    """A group of this many cells has a weight of 0.5 in a reference."""

    @cached_property
    def shrinkage_weight(self) -> np.ndarray:
        """Each group's weight in the others' reference."""
        if self.control is None:
            return compute_shrinkage_weight(self.n_cells, self.half_reliable)
        return ((np.arange(len(self.n_cells)) == self.control) & (self.n_cells > 0)).astype(float)

    @cached_property
    def reference_weight_sum(self) -> np.ndarray:
        """The sum of the other groups' `shrinkage_weight`."""
        return np.maximum(self.shrinkage_weight.sum() - self.shrinkage_weight, 1e-30)

    @cached_property
    def compared_cells(self) -> np.ndarray:
        """For each group: the number of cells whose mean has the variance of its difference from its reference."""
        variance = 1 / np.maximum(self.n_cells, 1e-30)
        weighted = self.shrinkage_weight**2 * variance
        comparable = (self.n_cells > 0) & (np.count_nonzero(self.shrinkage_weight) > (self.shrinkage_weight > 0))
        return np.where(
            comparable, 1 / (variance + np.maximum(weighted.sum() - weighted, 0) / self.reference_weight_sum**2), 0
        )

    def compute_reference_weights(self) -> Any:
        """Return groups by label combinations: each group's reference."""
        if self.control is not None:
            return self.sides[np.full(len(self.n_cells), self.control)]
        groups = np.arange(len(self.n_cells))
        return self.compute_reference(self.shrinkage_weight @ self.sides, self.sides.toarray(), groups)

    def compute_reference(self, total: np.ndarray, value: np.ndarray, group: int | np.ndarray) -> np.ndarray:
        """Return the reference mean of `group`: the mean of the other groups, weighted by `shrinkage_weight`.

        `total` is the weighted sum of all groups' values. If `group` is an array, `value` has a row for each index.
        """
        shape = np.shape(group) + (1,) * (value.ndim - np.ndim(group))
        reference = value * -self.shrinkage_weight[group].astype(value.dtype).reshape(shape)
        reference += total
        reference /= self.reference_weight_sum[group].astype(value.dtype).reshape(shape)
        return reference


@dataclass(frozen=True)
class ContrastMatrix:
    """A `ContrastSpec` as weights over the label combinations of a fit."""

    spec: ContrastSpec
    strata: list[Stratum]
    stratum_weights: np.ndarray
    """Strata by groups. A group's weights sum to 1 over the strata in which it can be compared."""
    n_cells: np.ndarray

    @cached_property
    def reported_groups(self) -> np.ndarray:
        """The indices of the groups that have a result."""
        return np.flatnonzero(self.stratum_weights.any(axis=0))

    @cached_property
    def names(self) -> list[str]:
        """The names of all groups."""
        return list(self.spec.groups)

    def has_only_small_strata(self, group: int) -> bool:
        """Return whether no stratum has enough cells of `group` to be evaluated alone."""
        return max(stratum.compared_cells[group] for stratum in self.strata) < _MIN_STRATUM_CELLS

    def compute_weights(self) -> tuple[Any, Any]:
        """Return two matrices of reported groups by label combinations: the groups, and their references."""
        mixing = [sparse.diags_array(weights).tocsr()[self.reported_groups] for weights in self.stratum_weights]
        pairs = list(zip(mixing, self.strata, strict=True))
        return (
            sum(weights @ stratum.sides for weights, stratum in pairs),
            sum(weights @ stratum.compute_reference_weights() for weights, stratum in pairs),
        )

    def pool_groups(self, weight: Any) -> sparse.csr_array:
        """Return all groups by label combinations. `weight` maps a stratum's cell counts to its weights."""
        pooled: Any = sum(sparse.diags_array(weight(stratum.n_cells)) @ stratum.sides for stratum in self.strata)
        return normalize_rows(pooled)


def build_default_specs(
    combinations: LabelCombinations,
    within: str | None,
    reference: str | Mapping[str, str] | None,
    trend_key: str | None = None,
) -> list[ContrastSpec]:
    """Return a spec for each factor, which compares each label with its control or the rest, and one for each level."""
    factors = {name: labels for name, labels in combinations.labels.items() if name != within}
    if isinstance(reference, Mapping):
        for name, label in reference.items():
            check_choice("factor", name, factors)
            check_choice(f"usable label of {name!r} to take as the reference", str(label), factors[name])
        controls = {name: str(label) for name, label in reference.items()}
    elif reference is not None:
        controls = {name: str(reference) for name, labels in factors.items() if str(reference) in labels}
        if not controls:
            labels = [label for labels in factors.values() for label in labels]
            raise build_unknown_name_error("usable label to take as the reference", reference, labels)
        if len(controls) > 1:
            raise ValueError(f"reference={reference!r} is a label of {format_names(controls)}. Give a dict by factor.")
    else:
        controls = {}
    if trend_key is not None:
        controls[trend_key] = factors[trend_key][0]
    specs = [
        ContrastSpec(name, {label: [label] for label in labels}, controls.get(name)) for name, labels in factors.items()
    ]
    return expand_specs_by_level(specs, combinations, within)


def expand_specs_by_level(
    specs: list[ContrastSpec], combinations: LabelCombinations, within: str | None
) -> list[ContrastSpec]:
    """Return `specs`, followed by a copy for each level of `within`."""
    levels = range(SHARED, 0 if within is None else len(combinations.labels[within]))
    return [replace(spec, level=level) for level in levels for spec in specs]


def build_contrast_matrix(
    spec: ContrastSpec,
    combinations: LabelCombinations,
    n_cells: np.ndarray,
    model: LinearModel,
    within: str | None,
    half_reliable: float = HALF_RELIABLE_CELLS,
) -> ContrastMatrix:
    """Return the weights of `spec`, or raise if it is not estimable. `n_cells` is by label combination."""
    labels, codes = pd.Index(combinations.labels[spec.factor]), combinations.get_codes(spec.factor)
    group_count, group_of_label = len(spec.groups), np.full(len(labels) + 1, -1)
    group_of_label[labels.get_indexer([label for merged in spec.groups.values() for label in merged])] = np.repeat(
        np.arange(group_count), [len(merged) for merged in spec.groups.values()]
    )
    is_used = group_of_label[codes] >= 0
    if spec.level != SHARED and within is not None:
        is_used &= combinations.get_codes(within) == spec.level
    used = np.flatnonzero(is_used)
    group_of_used = group_of_label[codes[used]]
    other_codes = [combinations.get_codes(name)[used] + 1 for name in combinations.labels if name != spec.factor]
    stratum_of_used = combine_codes([np.zeros(len(used), int), *other_codes])
    control = None if spec.reference is None else list(spec.groups).index(spec.reference)

    strata = []
    for index in range(stratum_of_used.max(initial=-1) + 1):
        columns, groups = used[stratum_of_used == index], group_of_used[stratum_of_used == index]
        weights = n_cells[columns] / np.bincount(groups, n_cells[columns])[groups]
        variance = np.bincount(groups, weights**2 / model.effective_cells[columns], group_count)
        effective_cells = np.divide(1, variance, out=np.zeros(group_count), where=variance > 0)
        matrix = sparse.csr_array((weights, (groups, columns)), (group_count, len(combinations)))
        strata.append(Stratum(matrix, effective_cells, control, half_reliable))
    sizes = np.array([stratum.compared_cells for stratum in strata]).reshape(-1, group_count)
    is_large = sizes >= np.minimum(_MIN_STRATUM_CELLS, sizes.max(axis=0, initial=0) / 2)
    weights = compute_shrinkage_weight(sizes) * is_large
    weights /= np.maximum(weights.sum(axis=0), 1e-30)
    contrast = ContrastMatrix(spec, strata, weights, np.bincount(group_of_used, n_cells[used], group_count))
    if spec.level == SHARED:
        _check_not_confounded(contrast, model)
    return contrast


def check_estimable(
    specs: list[ContrastSpec], combinations: LabelCombinations, patterns: CovariatePatterns, within: str | None
) -> None:
    """Raise if a factor is confounded. This needs only the design, so it runs before the matrix is read."""
    model = build_linear_model(patterns, combinations, patterns.n_cells)
    for spec in specs:
        if spec.level == SHARED:
            build_contrast_matrix(spec, combinations, patterns.n_cells @ patterns.memberships, model, within)


def _check_not_confounded(contrast: ContrastMatrix, model: LinearModel) -> None:
    spec, estimable = contrast.spec, contrast.reported_groups
    if len(estimable) and model.offsets.size:
        group, reference = contrast.compute_weights()
        estimable = estimable[~model.find_inestimable(group - reference)]
    names = np.array(contrast.names, dtype=object)
    if confounded := [name for name in np.delete(names, estimable) if name != spec.reference]:
        raise ValueError(
            f"{spec.factor!r} is fully confounded: the effect of {format_names(confounded, 5)} cannot be separated "
            "from that of another factor, a batch or other memberships. Drop one of these, or those labels. "
            "Pass donors or other replicates as sample_key, and a measurement such as age as a column of z-scores."
        )
