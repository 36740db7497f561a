"""The cells' plain means and detection, from the stored fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from resvae._data.factors import encode_one_hot
from resvae._inference.contrasts import SHARED, ContrastMatrix
from resvae._inference.differential_test import DifferentialTester
from resvae._inference.evaluation import build_contrast_matrices
from resvae._stats.linear_model import compute_shrinkage_weight
from resvae._storage.result import Result

_SATURATED_FRACTION = 0.75


@dataclass(frozen=True)
class Expression:
    """Contrast groups by features, for some groups and everything that they were compared with."""

    contrast_groups: pd.DataFrame
    """`factor`, `group`, `n_cells`, and the `row` in the result, which is -1 for a control."""
    mean: np.ndarray
    """In proportion to the mean proportion of a cell's counts."""
    detection: np.ndarray

    @classmethod
    def from_result(cls, result: Result, rows: np.ndarray, features: np.ndarray) -> Expression:
        """Compute it for the groups in `rows`, and these indices of features."""
        groups = result.groups.assign(row=result.groups.index)
        if not result.has_fit:
            return cls._from_fold_changes(result, groups[groups["factor"].isin(groups["factor"][rows])], features)
        tester, found = DifferentialTester(result.fit, result.n_threads), {}
        means, detection = (_take_features(result, values, features) for values in (tester.means, tester.detection))
        for contrast in _build_contrasts(result, groups.iloc[rows]):
            # As in the table, levels count by their precision in a mean, and by their cells in the detection.
            group_means = contrast.pool_groups(compute_shrinkage_weight) @ means
            group_detection = contrast.pool_groups(lambda n_cells: n_cells) @ detection
            for index in np.flatnonzero(contrast.n_cells):
                found[contrast.spec.factor, contrast.names[index], contrast.n_cells[index]] = (
                    group_means[index],
                    group_detection[index],
                )
        contrast_groups = pd.DataFrame(list(found), columns=["factor", "group", "n_cells"])
        contrast_groups = contrast_groups.merge(groups.drop(columns="n_cells"), how="left")
        contrast_groups["row"] = contrast_groups["row"].fillna(-1).astype(int)
        mean, detected = np.stack(list(found.values()), axis=1)
        return cls(contrast_groups, np.maximum(mean, 0), detected)

    @classmethod
    def _from_fold_changes(cls, result: Result, contrast_groups: pd.DataFrame, features: np.ndarray) -> Expression:
        """Without a fit, a label's fold change over the others' mean gives its fraction of their total."""
        cells = np.ix_(contrast_groups["row"].to_numpy(), features)
        folds = np.exp2(result.evidence.log2fc[cells], dtype=float)
        if np.isnan(folds).all():
            raise ValueError("This result holds weights but no expression values. Draw it with rv.pl.heatmap.")
        n_others = contrast_groups.groupby("factor")["row"].transform("size").to_numpy()[:, None] - 1
        return cls(
            contrast_groups.reset_index(drop=True),
            folds / (folds + np.maximum(n_others, 1)),
            result.evidence.pct_in[cells],
        )


def has_saturated_detection(result: Result) -> bool:
    """Return whether a typical cell has most features, as with antibodies, so that detection separates no labels."""
    return result.has_fit and result.fit.median_detected_count > _SATURATED_FRACTION * result.detected.sum()


def compute_sample_means(result: Result, groups: pd.DataFrame, feature: int) -> pd.DataFrame:
    """Return a row for each `sample` of these groups and their controls.

    It has `factor`, `group`, `n_cells`, the feature's `mean` proportion, and its `change` in the group:
    1 if it is selected as enriched, -1 as depleted, or 0.
    """
    fit, requested = result.fit, set(_list_group_keys(groups))
    assert fit.groups.sample is not None
    in_sample = encode_one_hot(fit.groups.sample, fit.groups.sample.max() + 1).T
    weighted_sum = _take_features(result, fit.sums.weighted_sum, np.array([feature]))[:, 0]
    sums = np.column_stack([fit.groups.n_cells, fit.sums.weight, weighted_sum])
    changes = dict(zip(_list_group_keys(result.groups), [1, -1] @ result.selection.selected[..., feature], strict=True))
    rows = {}
    for contrast in _build_contrasts(result, groups):
        spec, combinations = contrast.spec, contrast.pool_groups(np.sign) > 0
        memberships = (combinations.astype(float) @ fit.groups.memberships[:, : len(fit.combinations)].T).toarray()
        # A control comes first, so that a response reads from left to right.
        for index, name in sorted(enumerate(contrast.names), key=lambda item: item[1] != spec.reference):
            if (group_key := (spec.factor, name)) in requested or name == spec.reference:
                n_cells, weight, total = (in_sample @ (memberships[index][:, None] * sums)).T
                for sample in np.flatnonzero(weight):
                    rows[*group_key, sample] = (
                        n_cells[sample],
                        total[sample] / weight[sample],
                        changes.get(group_key, 0),
                    )
    columns = ["factor", "group", "sample", "n_cells", "mean", "change"]
    return pd.DataFrame([(*location, *values) for location, values in rows.items()], columns=columns)


def get_compared_levels(result: Result) -> dict[str, Result]:
    """Return the result for each level of `within` that has labels to compare."""
    numbers = [number for number in result.tables.rows["level"].unique() if number != SHARED]
    return {result.levels[number]: result.select_level(result.levels[number]) for number in numbers}


def format_group_names(contrast_groups: pd.DataFrame) -> list[str]:
    """Name these contrast groups. Labels that would clash are written `factor:label`."""
    names = contrast_groups["group"]
    return names.mask(names.duplicated(keep=False), contrast_groups["factor"] + ":" + names).tolist()


def _list_group_keys(groups: pd.DataFrame) -> list[tuple[str, str]]:
    return list(zip(groups["factor"], groups["group"], strict=True))


def _build_contrasts(result: Result, groups: pd.DataFrame) -> list[ContrastMatrix]:
    """Return the comparisons, in the result's level, in which these groups take part."""
    requested = set(_list_group_keys(groups))
    specs = [
        spec
        for spec in result.specs
        if spec.level == result.level and any((spec.factor, name) in requested for name in spec.groups)
    ]
    return build_contrast_matrices(result.fit, specs, result.settings.within)


def _take_features(result: Result, values: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return these features' columns of an array of the fit, with zeros for those that no cell has."""
    return values[:, (np.cumsum(result.detected) - 1)[features]] * result.detected[features]
