"""The counts and the design of a result's cells, for tools that work on single cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from resvae._data.design import Design, read_design
from resvae._data.libraries import compute_library_sizes
from resvae._data.matrix import Matrix, choose_matrix
from resvae._data.modalities import Data, as_list, match_cells
from resvae._storage.labels import get_current_labels
from resvae._storage.result import Result

_MAX_BLOCK_SIZE = 512  # cells; callers allocate dense arrays of a block's cells by genes


@dataclass(frozen=True)
class CountReader:
    """Some features of a matrix, which is read in blocks of cells."""

    matrix: Matrix
    columns: np.ndarray
    """Indices into `matrix.features`."""

    @classmethod
    def from_result(cls, adata: AnnData, result: Result) -> CountReader:
        """Read the matrix that `result` was fitted on, with those of its modelled features that remain."""
        matrix = choose_matrix(adata, layer=result.settings.layer, use_raw=result.settings.use_raw or None)
        columns = matrix.features.get_indexer(result.features[result.detected])
        if (columns < 0).all():
            raise ValueError(f"{matrix.name} has none of the result's features. Run rv.tl.ensemble again.")
        return cls(matrix, columns[columns >= 0])

    @property
    def features(self) -> pd.Index:
        """The names of `columns`."""
        return self.matrix.features[self.columns]

    def iterate_blocks(self) -> Iterator[tuple[slice, sparse.csr_array, np.ndarray]]:
        """Yield consecutive cells with their counts and their library sizes, which include all features of the type."""
        libraries = self.matrix.libraries
        library = 0 if libraries is None else np.bincount(libraries[self.columns]).argmax()
        is_complete = np.array_equal(self.columns, np.arange(self.matrix.n_columns))
        for cells, counts in self.matrix.iterate_count_blocks(masked=False):
            for start in range(0, counts.shape[0], _MAX_BLOCK_SIZE):
                block = counts if counts.shape[0] <= _MAX_BLOCK_SIZE else counts[start : start + _MAX_BLOCK_SIZE]
                rows = slice(cells.start + start, cells.start + start + block.shape[0])
                sizes = compute_library_sizes(block, libraries)[:, library]
                yield rows, block if is_complete else block[:, self.columns], sizes

    def compute_margins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's library size and each feature's total count."""
        library_sizes, totals = np.zeros(self.matrix.n_cells), np.zeros(len(self.columns))
        for cells, counts, block_sizes in self.iterate_blocks():
            library_sizes[cells] = block_sizes
            totals += counts.sum(axis=0)
        return library_sizes, totals


def read_result_design(data: Data, modality: str | None, result: Result) -> Design:
    """Return the design of the run, for the cells that the modality has now. Raises if their labels have changed."""
    settings = result.settings
    for factor in settings.groupby:
        get_current_labels(data, modality, result, factor)
    return read_design(
        data,
        modality,
        settings.groupby,
        memberships=settings.memberships,
        batch_keys=as_list(settings.batch_key),
        sample_key=settings.sample_key,
        within=settings.within,
        trend_key=settings.trend_key,
    )


def find_paired_cells(first: pd.Index, second: pd.Index) -> np.ndarray:
    """Return the index in `first` of each cell name in `second`, or -1."""
    if not (first.equals(second) or (first.is_unique and second.is_unique)):
        raise ValueError("Cells cannot be paired, because their names repeat. Call obs_names_make_unique() first.")
    return match_cells(first, second)
