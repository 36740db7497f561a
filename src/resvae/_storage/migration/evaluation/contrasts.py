"""Release 0.2.0's regression on covariate patterns, and its contrasts as weights over label combinations."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from resvae._storage.packing import unpack

SHARED = -1
TINY = 1e-30


def compute_shrinkage(cell_counts: Any, half_count: float = 30) -> np.ndarray:
    """Return the weight, from 0 to 1, of a label or sample with this many cells."""
    return cell_counts / (cell_counts + half_count)


class StoredFit:
    """The arrays of a fit of format 2, with the weighted regression on label combinations and covariates."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        stored = entry["fit"]
        self.labels: dict[str, list[str]] = json.loads(str(stored["labels"]))
        self.codes, exclusive_count = np.asarray(stored["populations"]), int(stored["n_exclusive"])
        self.sums, self.decoders, patterns = (unpack(dict, stored[name]) for name in ("sums", "decoders", "groups"))
        self.memberships, self.pattern_sizes = patterns["memberships"], patterns["n_cells"]
        self.samples: Any = patterns["sample"] if json.loads(str(entry["settings"]))["sample_key"] else None
        self.cell_counts = (self.pattern_sizes @ self.memberships)[: len(self.codes)]
        self.configs = [json.loads(text) for text in np.asarray(entry["members"]["config"])]
        self.is_log_fold = np.array([c["contrast"] != "zscore" and not c["decoder_widths"] for c in self.configs])
        detected_count = float(stored["typical_detected"])
        self.half_count = 30 * float(np.clip(700 / detected_count, 1, 8))
        self.pseudocounts = [config["floor"] / ((detected_count + 300) / 1000) for config in self.configs]
        self.pseudocount = 4e-5 / ((detected_count + 300) / 1000)
        if self.is_log_fold.any():
            self.pseudocount = self.pseudocounts[self.is_log_fold.argmax()]
        self._solve(exclusive_count)

    def _solve(self, exclusive_count: int) -> None:
        weights = self.sums["weight"] if self.samples is None else compute_shrinkage(self.pattern_sizes)
        self.owner = self.memberships[:, :exclusive_count].indices if exclusive_count else np.zeros(len(weights), int)
        totals = np.bincount(self.owner, weights)
        self.averaging = np.eye(len(totals))[:, self.owner] * (weights / totals[self.owner])
        columns = self.memberships[:, exclusive_count:].toarray()
        column_means, root = self.averaging @ columns, np.sqrt(weights)[:, None]
        self.centered = columns - column_means[self.owner]
        norms = np.maximum(np.linalg.norm(columns * root, axis=0), TINY)
        left, singular, right = np.linalg.svd(self.centered * root / norms, full_matrices=False)
        kept = singular > 1e-3
        self.slopes = (right[kept].T / singular[kept] / norms[:, None]) @ (left[:, kept] * root).T
        soft_count, is_set = len(self.codes) - exclusive_count, self.codes[exclusive_count:] >= 0
        base = np.vstack([np.eye(exclusive_count, len(totals)), np.tile(totals / totals.sum(), (soft_count, 1))])
        shrinkage, same_factor = compute_shrinkage(np.bincount(self.owner, self.pattern_sizes)), is_set @ is_set.T
        for _ in range(3):
            targets = np.tile(np.average(column_means, axis=0, weights=shrinkage), (len(self.codes), 1))
            targets[exclusive_count:, :soft_count][same_factor] = np.eye(soft_count)[same_factor]
            self.influence = base @ self.averaging + (targets - base @ column_means) @ self.slopes
            self.effective_counts = 1 / (self.influence**2 @ (1 / self.pattern_sizes))
            if exclusive_count:
                shrinkage = compute_shrinkage(self.effective_counts[:exclusive_count])

    def get_codes(self, factor: str) -> np.ndarray:
        """Return each label combination's label in one factor."""
        return self.codes[:, list(self.labels).index(factor)]


class Stratum:
    """A contrast's groups among the cells that agree in all other factors."""

    def __init__(self, fit: StoredFit, group_of: np.ndarray, group_count: int, control: int | None) -> None:
        cells = (group_of == np.arange(group_count)[:, None]) * fit.cell_counts
        self.weights, self.control = cells / np.maximum(cells.sum(axis=1, keepdims=True), TINY), control
        noise = self.weights**2 @ (1 / fit.effective_counts)
        self.cell_counts = np.divide(1, noise, out=np.zeros(group_count), where=noise > 0)
        self.shrinkage = compute_shrinkage(self.cell_counts, fit.half_count)
        if control is not None:
            self.shrinkage = ((np.arange(group_count) == control) & (noise > 0)).astype(float)
        self.reference_sum = np.maximum(self.shrinkage.sum() - self.shrinkage, TINY)
        noise = 1 / np.maximum(self.cell_counts, TINY)
        parts = self.shrinkage**2 * noise
        is_comparable = (self.cell_counts > 0) & (np.count_nonzero(self.shrinkage) > (self.shrinkage > 0))
        self.compared_counts = is_comparable / (noise + np.maximum(parts.sum() - parts, 0) / self.reference_sum**2)

    def compute_reference_weights(self) -> np.ndarray:
        """Return groups by label combinations."""
        return (self.shrinkage @ self.weights - self.weights * self.shrinkage[:, None]) / self.reference_sum[:, None]


class Contrast:
    """A stored contrast, resolved on a fit. `label_names` maps its labels to those of the fit."""

    def __init__(
        self, fit: StoredFit, spec: Mapping[str, Any], label_names: Mapping[str, str], within: str | None
    ) -> None:
        self.factor, self.level, self.names = spec["factor"], spec["level"], list(spec["sides"])
        index_of = {
            label_names[label]: index for index, labels in enumerate(spec["sides"].values()) for label in labels
        }
        group_of = np.array([*(index_of.get(label, -1) for label in fit.labels[self.factor]), -1])
        group_of, group_count = group_of[fit.get_codes(self.factor)], len(self.names)
        self.all_levels = None if within is None else Stratum(fit, group_of, group_count, None).weights
        if within is not None and self.level != SHARED:
            group_of = np.where(fit.get_codes(within) == self.level, group_of, -1)
        other_codes = np.delete(fit.codes, list(fit.labels).index(self.factor), axis=1)
        stratum_of = pd.factorize(np.array([str(codes) for codes in other_codes.tolist()]))[0]
        control = None if spec["reference"] is None else self.names.index(spec["reference"])
        self.strata = [
            Stratum(fit, np.where(stratum_of == stratum, group_of, -1), group_count, control)
            for stratum in pd.unique(stratum_of[group_of >= 0])
        ]
        self.sizes = np.array([stratum.compared_counts for stratum in self.strata]).reshape(-1, group_count)
        weights = compute_shrinkage(self.sizes) * (self.sizes >= np.minimum(10, self.sizes.max(axis=0, initial=0) / 2))
        self.stratum_weights = weights / np.maximum(weights.sum(axis=0), TINY)
        self.reported = np.flatnonzero(weights.any(axis=0))

    def compute_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the reported groups by label combinations: their own weights, and those of their references."""
        pairs = list(zip(self.stratum_weights[..., None], self.strata, strict=True))
        own: Any = sum(weights * stratum.weights for weights, stratum in pairs)
        reference: Any = sum(weights * stratum.compute_reference_weights() for weights, stratum in pairs)
        return own[self.reported], reference[self.reported]

    def pool_strata(self, weigh: Any) -> np.ndarray:
        """Return all groups by label combinations, with each stratum weighted by `weigh` of its cell counts."""
        pooled: Any = sum(weigh(stratum.cell_counts)[:, None] * stratum.weights for stratum in self.strata)
        return pooled / np.maximum(pooled.sum(axis=1, keepdims=True), TINY)
