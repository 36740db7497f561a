"""Matching the cells and the design matrices of modalities, so that one model can be trained on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from .covariate_patterns import factorize_rows
from .factors import combine_codes, encode_one_hot
from .preparation import PreparedData


@dataclass(frozen=True)
class PairedCells:
    """The usable cells of one or more modalities, with the design matrix of the first."""

    cell_indices: np.ndarray
    """Modalities by cells: the index among the modality's usable cells, or -1."""
    memberships: sparse.csr_array
    label_count: int
    design_row: np.ndarray

    @classmethod
    def from_modality(cls, data: PreparedData) -> PairedCells:
        """Start with one modality's cells."""
        return cls(
            np.arange(len(data.pattern_of_cell))[None], data.memberships, len(data.combinations), _get_rows(data)
        )

    def add_modality(self, data: PreparedData, positions: np.ndarray) -> PairedCells | None:
        """Add a modality whose usable cells are at `positions` among these cells, with -1 for a new cell.

        Return `None` unless some cells are shared, and each of its design columns equals one of ours in those cells.
        """
        is_shared = positions >= 0
        probe = np.random.default_rng(0).uniform(1, 2, np.count_nonzero(is_shared))
        ours, theirs = probe @ self.memberships[positions[is_shared]], probe @ data.memberships[is_shared]
        # A covariate is standardised within each modality, so its columns differ slightly if the cells do.
        is_covariate = [matrix.min(axis=0).toarray() < 0 for matrix in (self.memberships, data.memberships)]
        for signatures, mask in zip((ours, theirs), is_covariate, strict=True):
            signatures[mask] = -1 - np.arange(np.count_nonzero(mask))
        known = pd.Series(np.arange(len(ours)), ours)[ours != 0]
        columns = known[~known.index.duplicated()].reindex(theirs)
        if columns.isna().any():
            return None
        column_map = encode_one_hot(columns.to_numpy(int), len(ours))
        new_count = int(np.count_nonzero(~is_shared))
        indices = np.pad(self.cell_indices, ((0, 1), (0, new_count)), constant_values=-1)
        indices[-1, np.append(positions[is_shared], len(self.design_row) + np.arange(new_count))] = np.append(
            np.flatnonzero(is_shared), np.flatnonzero(~is_shared)
        )
        return replace(
            self,
            cell_indices=indices,
            memberships=sparse.vstack([self.memberships, data.memberships[~is_shared] @ column_map], format="csr"),
            design_row=np.append(self.design_row, _get_rows(data)[~is_shared] + self.design_row.max() + 1),
        )

    def subset_cells(self, cells: np.ndarray) -> PairedCells:
        """Keep the cells with these indices."""
        rows = combine_codes([self.design_row[cells]])
        return replace(
            self, cell_indices=self.cell_indices[:, cells], memberships=self.memberships[cells], design_row=rows
        )


def _get_rows(data: PreparedData) -> np.ndarray:
    return factorize_rows(data.patterns.memberships)[data.pattern_of_cell]


def pair_modalities(
    modalities: Sequence[PreparedData], cell_names: Sequence[pd.Index]
) -> list[tuple[list[int], PairedCells]]:
    """Group the modalities that share cells and have the same labels in them. The others stay alone."""
    groups: list[tuple[list[int], PairedCells, pd.Index]] = []
    for index in sorted(range(len(modalities)), key=lambda index: -modalities[index].memberships.shape[1]):
        data = modalities[index]
        names = cell_names[index][data.design.cells]
        for position, (indices, paired, known) in enumerate(groups):
            if known.is_unique and names.is_unique and (joined := paired.add_modality(data, known.get_indexer(names))):
                groups[position] = [*indices, index], joined, known.append(names[~names.isin(known)])
                break
        else:
            groups.append(([index], PairedCells.from_modality(data), names))
    return [(indices, paired) for indices, paired, _ in groups]
