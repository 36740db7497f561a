"""The user's matrix, read a block of cells at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from resvae._messages import check_choice, format_names

from . import blocks
from .feature_annotation import FeatureAnnotation
from .libraries import compute_library_sizes, drop_excluded_columns
from .log_ratios import LogRatios
from .modalities import Data, Names, get_modalities
from .scale import Kind, MissingValuesError, Scale, ScaleError, UnknownScaleError, select_positive_values
from .scale_inference import PANEL_SIZE, infer_scale
from .scale_validation import ScaleValidation
from .smallest_values import SmallestValues
from .unmeasured_features import Partition

logger = logging.getLogger("resvae")

# Slices of cells are quick to read from disk, and a thousand cells estimate a binary matrix's rates well enough.
_SAMPLED_SLICE_COUNT, _CELLS_PER_SLICE = 16, 64
_MAX_BLOCK_FACTOR = 6  # times the usual block: 100 MB with its indices
_NEGATIVE_NOISE = 0.05  # of the largest value; the noise in scanpy's simulations is up to 0.03
_MAX_NOISE = 0.5  # more would round to a count of -1
_MAX_NOISY_FRACTION = 0.01  # of the values; ComBat makes nearly half of them slightly negative


@dataclass(frozen=True)
class CellCounts:
    """The counts of some cells, in memory."""

    counts: sparse.csr_array
    """Cells by the features of the mask."""
    library_sizes: np.ndarray
    """Cells by libraries, summed over all columns. A cell may have 0 in some."""
    library_of_feature: np.ndarray
    """-1 for a feature that takes no part, and whose counts are zero here."""
    weights: np.ndarray
    """The square root of the number of features that a cell has."""


@dataclass(frozen=True)
class Matrix:
    """A matrix of the user's, in memory or on disk. It is never modified."""

    values: Any
    name: str
    features: pd.Index
    """After the mask."""
    columns: np.ndarray | None
    """The column indices of `features`, if there is a mask."""
    scale: Scale
    values_per_cell: float
    layer: str | None
    use_raw: bool
    symbols: pd.Index | None = None
    """The gene symbol of each of `features`, if those are identifiers."""
    libraries: np.ndarray | None = None
    """For each column before the mask, the code of the library whose size normalises it. `None` means one library."""
    partitions: tuple[Partition, ...] = ()
    """The groupings of the cells in which the aggregation looks for unmeasured features."""

    @property
    def n_cells(self) -> int:
        """The number of rows."""
        return self.values.shape[0]

    @property
    def n_columns(self) -> int:
        """The number of features before the mask."""
        return self.values.shape[1]

    def reduce_blocks[T](
        self,
        summarise: Callable[[int, sparse.csr_array], T],
        combine: Callable[[T | None, T], T],
        *,
        n_threads: int,
        min_cells: int = 1,
    ) -> T:
        """Make one pass over the cells, in threads or on Dask's scheduler, and validate the scale of each cell.

        `summarise` gets the index of a block's first cell, and the block, which it must not modify: canonical
        float32 CSR over all columns, with positive values that are proportional to the counts within each cell.
        `combine` folds the results in cell order, starting from `None`. It must also accept two totals, and may add
        to the first in place. For a Dask array, both must be picklable. Blocks hold at least `min_cells`, within a
        bound on their memory.
        """
        step = int(np.clip(min_cells, self._cells_per_block, _MAX_BLOCK_FACTOR * self._cells_per_block))
        # No reference to the values may be sent to a worker with these.
        steps = partial(_summarise_validated, self.scale, self.n_cells, summarise), partial(_combine_validated, combine)
        with _translate_scale_errors(self.name):
            total, validation = blocks.reduce_blocks(self.values, step, *steps, n_threads)
            validation.raise_if_mixed(self.scale, self.n_cells)
        return total

    def iterate_count_blocks(self, *, masked: bool = True) -> Iterator[tuple[slice, sparse.csr_array]]:
        """Yield slices of cells with their counts. Mixed scales may be refused only after the last."""

        def convert_block(start: int, block: sparse.csr_array) -> tuple[slice, sparse.csr_array, ScaleValidation]:
            block, extremes, validation = _validate_block(self.scale, self.n_cells, start, block)
            counts = self.scale.to_counts(block, extremes)
            counts = counts[:, self.columns] if masked and self.columns is not None else counts
            return slice(start, start + block.shape[0]), counts, validation

        total = ScaleValidation()
        with _translate_scale_errors(self.name):
            for cells, counts, validation in blocks.map_blocks(self.values, self._cells_per_block, convert_block, 1):
                total += validation
                yield cells, counts
            total.raise_if_mixed(self.scale, self.n_cells)

    def read_counts(self, cells: np.ndarray, *, libraries: np.ndarray | None = None, n_threads: int) -> CellCounts:
        """Read the counts of the cells in a mask, without validating their scale.

        `libraries` replaces the matrix's own. Those of the aggregated counts leave out unmeasured features.
        """
        libraries = self.libraries if libraries is None else libraries
        convert = partial(_convert_selected_cells, self.scale, self.columns, libraries)
        with _translate_scale_errors(self.name):
            parts = blocks.map_selected_cells(self.values, cells, self._cells_per_block, convert, n_threads)
        counts, sizes, weights = zip(*parts, strict=True)
        codes = np.zeros(self.n_columns, np.int32) if libraries is None else libraries
        codes = codes if self.columns is None else codes[self.columns]
        return CellCounts(sparse.vstack(counts, format="csr"), np.vstack(sizes), codes, np.concatenate(weights))

    @property
    def _cells_per_block(self) -> int:
        return blocks.get_cells_per_block(self.values_per_cell)


def _validate_block(
    scale: Scale, n_cells: int, start: int, block: sparse.csr_array
) -> tuple[sparse.csr_array, SmallestValues, ScaleValidation]:
    block, extremes = scale.clean_block(block)
    return block, extremes, ScaleValidation.from_block(scale, block, extremes, start, n_cells)


def _summarise_validated(scale: Scale, n_cells: int, summarise: Any, start: int, block: sparse.csr_array) -> Any:
    block, _, validation = _validate_block(scale, n_cells, start, block)
    return summarise(start, scale.to_linear(block)), validation


def _combine_validated(combine: Any, total: Any, addend: Any) -> Any:
    summary, validation = total or (None, ScaleValidation())
    return combine(summary, addend[0]), validation + addend[1]


def _convert_selected_cells(
    scale: Scale, columns: np.ndarray | None, libraries: np.ndarray | None, block: sparse.csr_array
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    counts = drop_excluded_columns(scale.to_counts(*scale.clean_block(block)), libraries)
    weights = np.sqrt(np.diff(counts.indptr), dtype=np.float32)
    return counts if columns is None else counts[:, columns], compute_library_sizes(counts, libraries), weights


@contextmanager
def _translate_scale_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ScaleError as error:
        raise ValueError(f"{name} {error}. Pass layer= with the counts of all cells.") from None


def choose_matrix(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    mask_var: Any = None,
    gene_symbols: str | None = "auto",
) -> Matrix:
    """Resolve `layer`, `use_raw`, `mask_var` and `gene_symbols`, and infer the scale from a sample of the cells."""
    if use_raw and layer is not None:
        raise ValueError(f"Pass either layer={layer!r} or use_raw=True, not both.")
    if use_raw and adata.raw is None:
        raise ValueError("use_raw=True, but the object has no .raw.")
    if layer is not None:
        check_choice("layer", layer, _get_layer_names(adata))
    if not adata.n_obs:
        raise ValueError("The object has no cells.")
    fallbacks = []
    if layer is None and use_raw is None:
        fallbacks = [_Source("counts")] * ("counts" in adata.layers) + [_Source(use_raw=True)] * (adata.raw is not None)
    source, opened = _open_first_usable(adata, _Source(layer, bool(use_raw)), fallbacks)

    annotation = FeatureAnnotation(adata, use_raw=source.use_raw)
    columns, symbols = annotation.resolve_mask(mask_var), annotation.find_symbols(gene_symbols)
    features = annotation.names
    if columns is not None:
        features, symbols = features[columns], None if symbols is None else symbols[columns]
    if not features.is_unique:
        repeated = format_names(features[features.duplicated()].unique(), most=3)
        remedy = "raw = adata.raw.to_adata(); raw.var_names_make_unique(); adata.raw = raw"
        raise ValueError(
            f"Feature names repeat in {source.name} ({repeated}). "
            f"Call {remedy if source.use_raw else 'var_names_make_unique()'} first."
        )
    logger.info("%s holds %s.", source.name, opened.scale)
    return Matrix(
        name=source.name,
        features=features,
        columns=columns,
        symbols=symbols,
        libraries=annotation.find_libraries(),
        **source._asdict(),
        **opened._asdict(),
    )


def choose_modalities(data: Data, modality: Names = None) -> dict[str | None, AnnData]:
    """Return the named modalities. `None` takes those with a matrix, which one of immune receptors lacks."""
    chosen = get_modalities(data, modality)
    with_matrix = {name: adata for name, adata in chosen.items() if _has_matrix(adata)}
    return with_matrix if modality is None and with_matrix else chosen


def _has_matrix(adata: AnnData) -> bool:
    return adata.raw is not None or bool(adata.n_vars and (_get_layer_names(adata) or adata.X is not None))


class _Source(NamedTuple):
    layer: str | None = None
    use_raw: bool = False

    @property
    def name(self) -> str:
        return f"layers[{self.layer!r}]" if self.layer is not None else ".raw" if self.use_raw else "X"


class _Opened(NamedTuple):
    values: Any
    scale: Scale
    values_per_cell: float


def _open_first_usable(adata: AnnData, requested: _Source, fallbacks: list[_Source]) -> tuple[_Source, _Opened]:
    """Prefer any matrix that can be traced to counts to a panel whose values are used as they are."""
    first = _try_to_open(adata, requested)
    if isinstance(first, _Opened) and first.scale.kind is not Kind.PANEL:
        return requested, first
    reason = "cannot be traced to counts" if isinstance(first, _Opened) else first
    for source in [] if isinstance(first, MissingValuesError) else fallbacks:
        opened = _try_to_open(adata, source)
        if isinstance(opened, _Opened) and (opened.scale.kind is not Kind.PANEL or not isinstance(first, _Opened)):
            logger.warning("%s %s, so %s is used.", requested.name, reason, source.name)
            return source, opened
    if isinstance(first, _Opened):
        return requested, first
    raise ValueError(f"{requested.name} {reason}. {_describe_alternatives(adata)}")


def _try_to_open(adata: AnnData, source: _Source) -> _Opened | ScaleError:
    holder: Any = adata.raw if source.use_raw else adata
    values = holder.X if source.layer is None else adata.layers[source.layer]
    if values is None:
        return MissingValuesError("is None")
    values = blocks.convert_to_row_major(values)
    starts = range(0, values.shape[0], max(_CELLS_PER_SLICE, -(-values.shape[0] // _SAMPLED_SLICE_COUNT)))
    sample = blocks.read_slices(values, [slice(start, start + _CELLS_PER_SLICE) for start in starts])
    try:
        return _Opened(values, _infer_sample_scale(sample), sample.nnz / sample.shape[0])
    except ScaleError as error:
        return error


def _infer_sample_scale(sample: sparse.csr_array) -> Scale:
    """Apply the rules of `infer_scale`, then try log ratios, and then take a small panel's values as they are."""
    is_panel, noise = sample.shape[1] < PANEL_SIZE, 0.0
    if is_panel or np.count_nonzero(sample.data < 0) <= _MAX_NOISY_FRACTION * sample.nnz:
        noise = min(_NEGATIVE_NOISE * float(sample.data.max(initial=0)), _MAX_NOISE)
    try:
        return replace(_infer_validated_scale(sample, noise), negative_noise=noise)
    except MissingValuesError:
        raise
    except ScaleError as error:
        if (log_ratios := LogRatios.fit(sample)) is not None:
            return Scale(Kind.LOG_RATIOS, log_ratios=log_ratios)
        if is_panel and isinstance(error, UnknownScaleError):
            return Scale(Kind.PANEL, negative_noise=noise)
        raise


def _infer_validated_scale(sample: sparse.csr_array, negative_noise: float) -> Scale:
    sample, extremes = select_positive_values(sample, negative_noise)
    has_values = extremes.distinct_count > 0
    scale = infer_scale(sample if has_values.all() else sample[has_values])
    ScaleValidation.from_block(scale, sample, extremes, 0, len(has_values)).raise_if_mixed(scale, len(has_values))
    return scale


def _get_layer_names(adata: AnnData) -> list[str]:
    return [name for name in list(adata.layers.keys()) if name is not None]


def _describe_alternatives(adata: AnnData) -> str:
    usable = [name for name in _get_layer_names(adata) if isinstance(_try_to_open(adata, _Source(name)), _Opened)]
    if usable:
        return f"Pass layer= with one of the usable layers: {format_names(usable)}."
    if adata.raw is not None and isinstance(_try_to_open(adata, _Source(use_raw=True)), _Opened):
        return "There is no usable layer, but .raw is usable: pass use_raw=True."
    return "There is no usable layer: keep the counts in layers['counts'] before you change X."
