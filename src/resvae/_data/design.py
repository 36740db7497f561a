"""The experimental design: factors, samples, batches and covariates."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from resvae._messages import format_names, warn

from .factors import Factor, combine_codes, encode_hard_factor, encode_one_hot, encode_soft_factor, encode_trend_factor
from .modalities import Data, get_obs_column, get_obsm_table
from .nuisance import encode_nuisance_factor, is_absorbed
from .replicates import choose_samples, compute_between_fraction, count_cells, has_replicates, is_aggregated

logger = logging.getLogger("resvae")

MIN_CELLS = 3  # the minimum for a variance and for held-out cells
MAX_LABELS = 5000  # the linear model holds matrices of labels by labels
_MAX_AUTO_PSEUDOBULKS, _MIN_AUTO_POOLS = 600, 16  # 600 pseudobulks of 20,000 genes take 160 MB in a result


@dataclass(frozen=True)
class Design:
    """The factors of one model, compared ones first, and the cells that are used."""

    factors: tuple[Factor, ...]
    cells: np.ndarray
    """A mask over the modality's cells."""
    samples: Factor | None = None
    """The biological replicates. Without them, cells count as independent."""

    def get_factors(self, *roles: str) -> list[Factor]:
        """Return the factors with these roles."""
        return [factor for factor in self.factors if factor.role in roles]

    def drop_unusable(self) -> Design:
        """Leave out the cells that lack a label, a batch or a sample, and labels with too few cells."""
        cells, factors = self.cells, [*self.factors, *([] if self.samples is None else [self.samples])]
        for factor in factors:
            if missing_count := np.count_nonzero(cells & ~factor.labelled):
                description = "label" if factor.role == "compared" else f"value of {factor.name!r}"
                logger.warning("%d cells have no %s and are left out.", missing_count, description)
            cells = cells & factor.labelled
        min_cells = 1 if self._has_pseudobulk_rows() else MIN_CELLS
        while True:
            trimmed = [_drop_rare_labels(factor, cells, min_cells) for factor in factors]
            if all(new is old for new, old in zip(trimmed, factors, strict=True)):
                break
            factors, cells = trimmed, cells & np.all([factor.labelled for factor in trimmed], axis=0)
        samples = None if self.samples is None else factors.pop()
        check_label_count(sum(len(factor.labels) for factor in factors))
        return Design(tuple(factors), cells, samples)

    def count_combinations(self) -> int:
        """Count the combinations of hard labels that the cells have."""
        hard = [factor.codes[self.cells] for factor in self.get_factors("compared", "within") if factor.exclusive]
        return int(combine_codes(hard).max()) + 1 if hard else 0

    def check_replicated(self) -> None:
        """Raise if a compared factor has no label with two samples."""
        for factor in self.get_factors("compared"):
            if self.samples is not None and not has_replicates(self.samples.subset_cells(self.cells), [factor]):
                raise ValueError(
                    f"Each label of {factor.name!r} has only one level of {self.samples.name!r}, so there are no "
                    "replicates. Pass sample_key=None to test the cells; that result may not hold in other samples."
                )

    def _has_pseudobulk_rows(self) -> bool:
        samples, compared = self.samples, self.get_factors("compared")
        return samples is not None and all(is_aggregated(count_cells(samples, factor)) for factor in compared)

    def drop_cells(self, cells: np.ndarray) -> Design:
        """Return the usable design without these cells."""
        return replace(self, cells=self.cells & ~cells).drop_unusable()


def check_label_count(n_labels: int) -> None:
    """Raise if `n_labels` exceeds `MAX_LABELS`."""
    if n_labels > MAX_LABELS:
        raise ValueError(
            f"There are {n_labels:,} labels, combinations of labels and batches, and the limit is {MAX_LABELS:,}. "
            "Merge or subset them."
        )


def read_design(
    data: Data,
    modality: str | None,
    groupby: Sequence[str],
    *,
    memberships: str | None = None,
    batch_keys: Sequence[str] = (),
    sample_key: str | None = None,
    within: str | None = None,
    trend_key: str | None = None,
) -> Design:
    """Read the design as the user gave it, with all cells."""
    if not groupby and memberships is None and trend_key is None:
        raise ValueError(
            "Give groupby (obs columns of labels), memberships (an obsm key) or trend_key (a numeric obs column)."
        )
    if not isinstance(memberships, str | None):
        raise TypeError(f"memberships must be an obsm key, not a {type(memberships).__name__}. Store it in .obsm.")
    for option, value in (("sample_key", sample_key), ("within", within), ("trend_key", trend_key)):
        if not isinstance(value, str | None):
            raise TypeError(f"{option} must be the name of one obs column, not {value!r}.")
    if within is not None and memberships is not None:
        raise ValueError(
            f"within={within!r} needs hard labels. Leave out memberships={memberships!r}, or run on each level's cells."
        )
    names = [name for name in (*groupby, memberships, trend_key, within, *batch_keys) if name is not None]
    if len(set(names)) < len(names):
        raise ValueError(f"A factor is given twice in {format_names(names)}, so it is fully confounded with itself.")
    factors = [encode_hard_factor(name, get_obs_column(data, modality, name)) for name in groupby]
    if memberships is not None:
        factors.append(encode_soft_factor(memberships, get_obsm_table(data, modality, memberships)))
    if trend_key is not None:
        factors.append(encode_trend_factor(trend_key, get_obs_column(data, modality, trend_key)))
    compared = list(factors)
    if within is not None:
        factors.append(encode_hard_factor(within, get_obs_column(data, modality, within), "within"))
    columns = {name: get_obs_column(data, modality, name) for name in batch_keys}
    batches = [encode_nuisance_factor(name, column, compared) for name, column in columns.items()]
    if (samples := choose_samples(data, modality, sample_key, factors + batches)) is not None:
        batches = [encode_nuisance_factor(name, column, compared, samples) for name, column in columns.items()]
    factors += [batch for batch in batches if batch.name != sample_key and not is_absorbed(batch, compared, samples)]
    design = Design(tuple(factors), np.ones(factors[0].memberships.shape[0], bool), samples)
    return _pool_atlas_samples(design) if sample_key == "auto" else design


def _pool_atlas_samples(design: Design) -> Design:
    """Merge the samples into independent pools, if there are many and the compared labels vary within them.

    The stored sums grow with samples times labels, while the markers of cell types gain nothing from more replicates.
    """
    samples, factors = design.samples, design.get_factors("compared", "within")
    if samples is None or design.get_factors("within"):
        return design
    pool_count = max(_MAX_AUTO_PSEUDOBULKS // math.prod(len(factor.labels) for factor in factors), _MIN_AUTO_POOLS)
    if len(samples.labels) <= pool_count or any(
        compute_between_fraction(samples.memberships, factor.memberships, factor.labelled) > 0.5 for factor in factors
    ):
        return design
    logger.warning(
        "They are merged into %d pools to save memory. Pass sample_key=%r to keep them apart.", pool_count, samples.name
    )
    pools = np.full(len(design.cells), -1)
    pools[samples.labelled] = combine_codes([samples.codes[samples.labelled]]) % pool_count
    names = pd.Index([f"pool {index + 1}" for index in range(pool_count)])
    pooled = replace(samples, labels=names, memberships=encode_one_hot(pools, pool_count))
    return replace(design, samples=pooled)


def _drop_rare_labels(factor: Factor, cells: np.ndarray, min_cells: int) -> Factor:
    if factor.role == "covariate":
        return factor
    compared = factor.role == "compared"
    is_kept = cells.astype(np.int64) @ (factor.memberships > 0) >= (min_cells if compared else 1)
    if compared and is_kept.sum() < 2:
        raise ValueError(
            f"{factor.name!r} needs at least two labels with {min_cells} or more cells, since labels are compared "
            f"with each other. It has {format_names(factor.labels[is_kept]) or 'none'}."
        )
    rare = factor.labels[~is_kept & (factor.memberships.sum(axis=0) > 0)]
    if compared and len(rare):
        warn(
            f"These labels of {factor.name!r} have fewer than {min_cells} usable cells and are left out: "
            f"{format_names(rare)}."
        )
    return factor if is_kept.all() else factor.subset_labels(is_kept)
