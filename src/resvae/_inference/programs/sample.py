"""The sample of cells from which programs are learnt, and the pass that gives all cells their usage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from resvae._data import blocks
from resvae._data.factors import encode_one_hot
from resvae._data.matrix import Matrix
from resvae._data.pairing import PairedCells
from resvae._data.preparation import PreparedData
from resvae._data.scale import Scale

from .activity import center_on_inactive_cells
from .residuals import CountModel, DesignProjection, LibraryResiduals
from .start import select_covarying_features


@dataclass(frozen=True)
class SampledLibrary:
    """One library, which is a modality or a feature type of one, in the sampled cells."""

    modality: int
    residuals: LibraryResiduals
    trained: np.ndarray
    """The indices, among the residuals' features, of those that the members train on."""


class ProgramSample:
    """The residuals of paired modalities in the cells of `paired` that have the indices in `cells`."""

    def __init__(
        self,
        matrices: Sequence[Matrix],
        modalities: Sequence[PreparedData],
        paired: PairedCells,
        cells: np.ndarray,
        rng: np.random.Generator,
        n_threads: int,
    ) -> None:
        self.matrices, self.paired, self.cells = matrices, paired, cells
        self.row_count = int(paired.design_row.max()) + 1
        # The rows add the interactions of labels and batches, and the memberships what varies within a row.
        self.design = sparse.hstack(
            [encode_one_hot(paired.design_row, self.row_count), paired.memberships], format="csr"
        )
        self.obs_indices = [
            np.where(indices < 0, -1, np.flatnonzero(data.design.cells)[indices])
            for data, indices in zip(modalities, paired.cell_indices, strict=True)
        ]
        """For each modality and paired cell: the cell's row in the user's matrix, or -1."""
        self.libraries = [
            SampledLibrary(index, residuals, select_covarying_features(residuals, rng))
            for index, data in enumerate(modalities)
            for residuals in self._read_libraries(index, data.counts.libraries, n_threads)
        ]
        self.residuals = np.hstack([library.residuals.to_dense(library.trained) for library in self.libraries])
        """Sampled cells by the trained features of all libraries."""

    def _read_libraries(self, modality: int, codes: np.ndarray | None, n_threads: int) -> list[LibraryResiduals]:
        matrix, obs_indices = self.matrices[modality], self.obs_indices[modality][self.cells]
        is_read = np.zeros(matrix.n_cells, bool)
        is_read[obs_indices[obs_indices >= 0]] = True
        values = replace(matrix, columns=None).read_counts(is_read, libraries=codes, n_threads=n_threads)
        positions = np.where(obs_indices < 0, -1, np.cumsum(is_read)[obs_indices] - 1)
        counts = encode_one_hot(positions, values.counts.shape[0]) @ values.counts
        counts.sort_indices()
        is_detected = np.bincount(counts.indices, minlength=matrix.n_columns) > 0
        is_reported = is_detected & (matrix.columns is None or np.isin(np.arange(matrix.n_columns), matrix.columns))
        rows, libraries = self.paired.design_row[self.cells], []
        for code in np.unique(values.library_of_feature[is_reported]):
            columns = np.flatnonzero(is_detected & (values.library_of_feature == code))
            model = CountModel.fit(counts, columns, rows, self.row_count)
            model = model.subset_features(np.flatnonzero(is_reported[columns]))
            libraries.append(LibraryResiduals(model, counts, rows, self.design[self.cells]))
        return libraries

    def split_by_library(self, values: np.ndarray) -> list[np.ndarray]:
        """Split trained features by columns."""
        return np.split(values, np.cumsum([len(library.trained) for library in self.libraries])[:-1])

    def compute_usage(self, weights: np.ndarray, n_threads: int) -> np.ndarray:
        """Return the residuals of all paired cells times `weights`, in one pass over each modality's matrix.

        Each column has unit variance, and is zero on average in the inactive cells of each design row.
        """
        usage = np.zeros((len(self.paired.design_row), weights.shape[1]), np.float32)
        total_depths = np.zeros(len(usage), np.float32)
        for modality, (matrix, obs_indices) in enumerate(zip(self.matrices, self.obs_indices, strict=True)):
            encoders = [
                (library.residuals.model.subset_features(library.trained), own_weights)
                for library, own_weights in zip(self.libraries, self.split_by_library(weights), strict=True)
                if library.modality == modality
            ]
            is_present, rows = obs_indices >= 0, np.zeros(matrix.n_cells, np.int32)
            rows[obs_indices[is_present]] = self.paired.design_row[is_present]
            step, project = (
                blocks.get_cells_per_block(matrix.values_per_cell),
                partial(_project_block, matrix.scale, encoders, rows),
            )
            projected = np.concatenate(
                blocks.reduce_blocks(matrix.values, step, project, _join_lists, n_threads), axis=1
            )
            for values in projected[:, obs_indices[is_present]]:
                projection = DesignProjection(self.design[is_present], np.sqrt(values[:, 0]))
                usage[is_present] += projection.remove(values[:, 1:])
                total_depths[is_present] += values[:, 0]
        usage = center_on_inactive_cells(usage, self.paired.design_row, np.sqrt(total_depths))
        return usage / np.maximum(usage.std(axis=0), 1e-30)


def _project_block(
    scale: Scale, encoders: list[tuple[CountModel, np.ndarray]], rows: np.ndarray, start: int, block: sparse.csr_array
) -> list[np.ndarray]:
    """Return one array of libraries by cells by columns: the depth, and then the weighted standardised counts."""
    counts, parts = scale.to_counts(*scale.clean_block(block)), []
    for model, weights in encoders:
        depths, _, standardized = model.standardize_counts(counts, rows[start : start + block.shape[0]])
        parts.append(np.column_stack([depths, standardized @ weights]))
    return [np.stack(parts)]


def _join_lists(total: list[np.ndarray] | None, addend: list[np.ndarray]) -> list[np.ndarray]:
    return (total or []) + addend
