"""The covariate patterns of the cells, and the assignment of each pattern's cells to pseudobulks."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from .design import Design
from .factors import combine_codes, encode_one_hot, find_first_indices

# Additional patterns for soft labels, batches and covariates. Eight per label resolve gradients in the simulations,
# and the limits keep the sums small.
_PATTERNS_PER_COLUMN, _MIN_EXTRA_PATTERNS, _MAX_EXTRA_PATTERNS = 8, 64, 400


@dataclass(frozen=True)
class CovariatePatterns:
    """Groups of cells that share their sample and hard labels, and have similar values in the other columns."""

    memberships: sparse.csr_array
    """Patterns by the columns of the design matrix: the mean over a pattern's cells."""
    n_cells: np.ndarray
    sample: np.ndarray | None
    sample_names: np.ndarray | None = None
    """The name of each code in `sample`. Results of format 2 lack it."""

    def __len__(self) -> int:
        return len(self.n_cells)


def group_cells(
    design: Design, memberships: sparse.csr_array, n_exclusive: int
) -> tuple[CovariatePatterns, np.ndarray]:
    """Return the patterns, and each usable cell's pattern. If there are too many, the most similar are merged."""
    n_cells, n_labels = memberships.shape
    sample = np.zeros(n_cells, int) if design.samples is None else pd.factorize(design.samples.codes[design.cells])[0]
    combination = memberships[:, :n_exclusive].indices if n_exclusive else np.zeros(n_cells, int)
    partition = combine_codes([sample, combination])
    group = combine_codes([partition, factorize_rows(memberships)])
    partition_count = partition.max() + 1
    extra_count = min(
        max(_PATTERNS_PER_COLUMN * n_labels, _MIN_EXTRA_PATTERNS), max(_MAX_EXTRA_PATTERNS, partition_count)
    )
    if group.max() >= partition_count + extra_count:
        first = find_first_indices(group)
        rows = memberships[first][:, n_exclusive:].toarray()
        group = pd.factorize(
            _quantize(rows, np.bincount(group), partition[first], partition_count + extra_count)[group]
        )[0]
    sizes = np.bincount(group)
    sums = sparse.csr_array(encode_one_hot(group, len(sizes)).T.astype(float) @ memberships)
    sums.data /= np.repeat(sizes, np.diff(sums.indptr))
    if design.samples is None:
        return CovariatePatterns(sums, sizes, None), group
    names = design.samples.labels[pd.unique(design.samples.codes[design.cells])].to_numpy(object)
    return CovariatePatterns(sums, sizes, sample[find_first_indices(group)], names), group


def factorize_rows(matrix: sparse.csr_array) -> np.ndarray:
    """Return a code for each distinct row. A random projection distinguishes the rows without sorting."""
    return pd.factorize(matrix @ np.random.default_rng(0).uniform(1, 2, matrix.shape[1]))[0]


def _quantize(rows: np.ndarray, n_cells: np.ndarray, start: np.ndarray, n_parts: int) -> np.ndarray:
    """Bisect the parts in `start` recursively along the standardized column with the largest scatter."""
    rows = rows / np.sqrt(np.maximum(n_cells @ np.square(rows), 1e-30)).astype(np.float32)
    heap: list[tuple[float, int, np.ndarray, np.ndarray]] = []

    def push_part(part: np.ndarray) -> None:
        values, weights = rows[part], n_cells[part].astype(np.float32)
        deviation = values - weights @ values / weights.sum()
        scatter = weights @ np.square(deviation)
        upper = deviation[:, scatter.argmax()] > 0
        divisible = upper.any() and not upper.all()
        heapq.heappush(heap, (-float(scatter.max()) if divisible else 0.0, int(part[0]), part, upper))

    for part in np.split(np.argsort(start, kind="stable"), np.cumsum(np.bincount(start))[:-1]):
        push_part(part)
    while len(heap) < n_parts and heap[0][0] < 0:
        _, _, part, upper = heapq.heappop(heap)
        push_part(part[upper])
        push_part(part[~upper])
    part_of_row = np.empty(len(rows), int)
    for index, (_, _, part, _) in enumerate(heap):
        part_of_row[part] = index
    return part_of_row


def enumerate_within_groups(group: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
    """Return each item's index within its group: in their order, or in random order if `rng` is given."""
    order = np.arange(len(group)) if rng is None else rng.permutation(len(group))
    order = order[np.argsort(group[order], kind="stable")]
    sizes = np.bincount(group)
    indices = np.empty(len(group), int)
    indices[order] = np.arange(len(group)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return indices


def count_pseudobulks(groups: CovariatePatterns, per_label: int) -> np.ndarray:
    """Return each pattern's number of pseudobulks. With samples it is 1, since whole samples are subsampled."""
    if groups.sample is not None:
        return np.ones(len(groups), int)
    target = -(-per_label * groups.memberships.shape[1] // len(groups))
    return np.minimum(groups.n_cells, np.clip(target + target % 2, 2, max(per_label, 2)))


def assign_pseudobulks(group_of_cell: np.ndarray, per_group: np.ndarray) -> np.ndarray:
    """Return each cell's pseudobulk. Round-robin assignment spreads concatenated samples evenly over them."""
    first = np.cumsum(per_group) - per_group
    return first[group_of_cell] + enumerate_within_groups(group_of_cell) % per_group[group_of_cell]
