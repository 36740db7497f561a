"""Names, gene symbols, libraries and the mask of a matrix's columns, from `var` and `raw.var`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.acc import AdRef

from resvae._messages import check_choice

# Column names of CELLxGENE, scanpy, biomaRt, Bioconductor and Seurat's converters.
_SYMBOL_COLUMN = re.compile(
    r"feature.?names?|(?:gene|hgnc|mgi)?.?symbols?|(?:external.)?gene.?(?:short.)?names?|genes?|features|_index", re.I
)
_IDENTIFIER = r"\d+|[A-Za-z_:]*\d{6,}(?:\.\d+)?"  # Entrez; Ensembl, FlyBase or WormBase
_INTERVAL = r".+[:_-]\d+[:_-]\d+"
_SAMPLED_NAME_COUNT = 500


class FeatureAnnotation:
    """The annotation of the columns of `X` and the layers, or of `.raw`.

    `.raw` keeps the names and columns that it had when it was set. Columns that it lacks are taken from `adata.var`.
    """

    def __init__(self, adata: AnnData, *, use_raw: bool) -> None:
        self._adata, self._use_raw = adata, use_raw
        self._var = adata.raw.var if use_raw and adata.raw is not None else adata.var
        self.names = pd.Index(self._var.index).astype(str)

    def find_symbols(self, gene_symbols: str | None) -> pd.Index | None:
        """Return each feature's symbol, or `None` if the names are no identifiers.

        A feature without a symbol gets its name. Symbols may repeat.
        """
        if gene_symbols is None:
            return None
        if gene_symbols != "auto":
            check_choice("var column", gene_symbols, self._column_names)
            return self._fill_missing(self._get_column(gene_symbols))
        sampled = slice(None, None, len(self.names) // _SAMPLED_NAME_COUNT + 1)
        names = self.names[sampled]
        for candidate in self._iterate_symbol_candidates():
            symbols = candidate.iloc[sampled].astype(object).fillna("").astype(str).to_numpy(object)
            texts, is_given = pd.Index(symbols, dtype=str), symbols != ""
            is_new = is_given & (texts.str.lower() != names.str.lower()) & ~texts.str.fullmatch(_IDENTIFIER)
            # A column beside peaks names their nearest genes.
            if (is_new & ~names.str.fullmatch(_INTERVAL)).sum() > is_given.sum() / 4:
                return self._fill_missing(candidate)
        return None

    def find_libraries(self) -> np.ndarray | None:
        """Return a code for each feature's type, such as genes or antibodies, or `None` if there is one type."""
        # CELLxGENE's `feature_type` holds biotypes, which share a library.
        for name, required in (
            ("feature_types", None),
            ("feature_type", "Gene Expression"),
            ("feature_biotype", "spike-in"),
        ):
            if name in self._column_names:
                codes, types = pd.factorize(self._get_column(name))
                if len(types) > 1 and (required is None or required in types):
                    return np.where(codes < 0, np.bincount(codes[codes >= 0]).argmax(), codes).astype(np.int32)
        return None

    def resolve_mask(self, mask_var: Any) -> np.ndarray | None:
        """Return the indices of the features that `mask_var` keeps."""
        if mask_var is None:
            return None
        values = self._adata[mask_var] if isinstance(mask_var, AdRef) else mask_var
        if isinstance(mask_var, str):
            check_choice("var column", mask_var, self._column_names)
            values = _read_column(self._adata.var if mask_var in self._adata.var.columns else self._var, mask_var)
        mask = np.asarray(values)
        if mask.dtype != bool or mask.shape not in {(self._adata.n_vars,), (len(self.names),)}:
            raise ValueError(
                f"mask_var must be a boolean var column or {self._adata.n_vars} booleans, "
                f"but has dtype {mask.dtype} and shape {mask.shape}."
            )
        if self._use_raw and len(mask) == self._adata.n_vars:
            indices = self._indices_in_var
            if (indices >= 0).any():
                mask = mask[indices] & (indices >= 0)
            elif len(mask) != len(self.names):
                raise ValueError(
                    f"mask_var refers to var_names, none of which .raw has. Pass {len(self.names)} booleans."
                )
        return np.flatnonzero(mask)

    @cached_property
    def _column_names(self) -> list[str]:
        return list(dict.fromkeys([*self._var.columns, *self._adata.var.columns]))

    def _get_column(self, name: str) -> pd.Series:
        if name in self._var.columns:
            return _read_column(self._var, name)
        return _read_column(self._adata.var, name).reindex(self._indices_in_var)

    @cached_property
    def _indices_in_var(self) -> np.ndarray:
        """The row of `adata.var` for each feature of `.raw`, or -1. Either may hold the other's names in a column."""
        var, var_names = self._adata.var, pd.Index(self._adata.var_names)
        best = _find_indices(var_names, self.names)
        if np.count_nonzero(best >= 0) > min(len(var_names), len(self.names)) / 2:
            return best
        candidates = [_find_indices(column, self.names) for column in _iterate_text_columns(var)]
        candidates += [_find_indices(var_names, column) for column in _iterate_text_columns(self._var)]
        return max([best, *candidates], key=lambda indices: len(np.unique(indices)))

    def _iterate_symbol_candidates(self) -> Iterator[pd.Series]:
        yield from (self._get_column(name) for name in self._column_names if _SYMBOL_COLUMN.fullmatch(str(name)))
        if self._use_raw and self.names[:_SAMPLED_NAME_COUNT].str.fullmatch(_IDENTIFIER).any():
            yield pd.Series(self._adata.var_names).reindex(self._indices_in_var)

    def _fill_missing(self, symbols: pd.Series) -> pd.Index:
        text = symbols.astype(object).fillna("").astype(str).str.strip().to_numpy(object)
        return pd.Index(np.where(text == "", self.names, text), dtype=str)


def _read_column(var: Any, name: str) -> pd.Series:
    """Return a column with a range index. A lazily read table holds xarray columns."""
    column = var[name] if isinstance(var, pd.DataFrame) else var[[name]].to_memory()[name]
    return column.reset_index(drop=True)


def _iterate_text_columns(var: Any) -> Iterator[pd.Index]:
    columns = (_read_column(var, name) for name in var.columns)
    return (pd.Index(column.astype(str)) for column in columns if not pd.api.types.is_numeric_dtype(column))


def _find_indices(names: pd.Index, queries: pd.Index) -> np.ndarray:
    """Return the first index of each of `queries` in `names`, or -1."""
    first = np.flatnonzero(~names.duplicated())
    return np.append(first, -1)[names[first].get_indexer(queries)]
