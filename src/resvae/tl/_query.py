"""Opening other cells beside a stored result, and matching their features to the result's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, product
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from resvae._data.matrix import Matrix, choose_matrix, choose_modalities
from resvae._data.modalities import Data, get_modalities, get_modality_option
from resvae._genomics.peaks import has_peak_names, normalize_chromosome_names, parse_peaks
from resvae._messages import format_names
from resvae._storage.files import read_annotations
from resvae._storage.result import Result
from resvae._storage.results import read_results
from resvae._storage.store import check_writable

Source = Data | str | PathLike[str]
LayerOption = str | Mapping[str, str | None] | None
RawOption = bool | Mapping[str, bool | None] | None

# Of the shorter list of features. Two species share a few names, and two assemblies' peaks overlap by chance.
_MIN_SHARED_FRACTION = 0.1
_ENSEMBL_ID = r"ENS[A-Z]*\d{6,}"
_VERSIONED_ID = re.compile(rf"{_ENSEMBL_ID}\.\d+")


@dataclass(frozen=True)
class Query:
    """One modality of the cells to score or label, with the result whose features it shares."""

    adata: AnnData
    modality: str | None
    matrix: Matrix
    result: Result
    reference: AnnData
    """The modality that holds `result`. It has no matrix if it was read from a file."""
    shared: np.ndarray
    """Indices among the result's detected features."""
    columns: np.ndarray
    """The matrix's column for each of `shared`."""

    @classmethod
    def open(
        cls,
        adata: AnnData,
        modality: str | None,
        result: Result,
        reference: AnnData,
        layer: str | None,
        use_raw: bool | None,
    ) -> Query:
        """Choose the matrix of `adata`, and match its features to those of `result`."""
        matrix = choose_matrix(adata, layer=layer, use_raw=use_raw)
        holder: Any = adata.raw if matrix.use_raw else adata
        columns = _match_features(result, matrix, holder.var)
        return cls(adata, modality, matrix, result, reference, np.flatnonzero(columns >= 0), columns[columns >= 0])

    def subset_features(self, mask: np.ndarray) -> Query:
        """Return the query with only these of the shared features."""
        return replace(self, shared=self.shared[mask], columns=self.columns[mask])

    def iterate_count_blocks(self) -> Iterator[tuple[slice, sparse.csr_array]]:
        """Yield slices of cells with their counts of the shared features."""
        return ((cells, block[:, self.columns]) for cells, block in self.matrix.iterate_count_blocks())


def open_queries(
    data: Data, reference: Source | None, key: str, modality: str | None, layer: LayerOption, use_raw: RawOption
) -> list[Query]:
    """Pair the modalities of `data` with the results in `reference`, or with its own results if that is `None`.

    Modalities are paired by name. If no name is shared, as for an AnnData, the pair with the most shared features is
    taken. `modality` applies to whichever object is a MuData.
    """
    source = data if reference is None else reference
    source = read_annotations(source) if isinstance(source, str | PathLike) else source
    results = read_results(
        source, key, modality if isinstance(source, MuData) or not isinstance(data, MuData) else None
    )
    modalities = choose_modalities(data, modality if isinstance(data, MuData) else None)

    def open_pair(name: str | None, reference_name: str | None) -> Query:
        result, holder = results[reference_name], get_modalities(source)[reference_name]
        own_layer, own_use_raw = (get_modality_option(data, name, option) for option in (layer, use_raw))
        if source is data and own_layer is None and own_use_raw is None:
            own_layer, own_use_raw = result.settings.layer, result.settings.use_raw or None
        check_writable(adata := modalities[name])
        return Query.open(adata, name, result, holder, own_layer, own_use_raw)

    if names := [name for name in modalities if name in results]:
        return [open_pair(name, name) for name in names]
    queries, errors = [], []
    for pair in product(modalities, results):
        try:
            queries.append(open_pair(*pair))
        except ValueError as error:
            errors.append(error)
    if not queries:
        raise errors[0]
    return [max(queries, key=lambda query: len(query.shared))]


def _match_features(result: Result, matrix: Matrix, var: pd.DataFrame) -> np.ndarray:
    """Return the matrix's column for each detected feature of the result, or -1. Too few matches raise an error.

    Genes match by name or, failing that, by symbol. If neither gives enough matches, the columns of `var` are tried.
    """
    features, symbols = result.features[result.detected], result.display_names[result.detected]
    min_count = _compute_min_shared_count(features, matrix.features)
    columns = matrix.features.get_indexer(features)
    if (columns >= 0).all():
        return columns
    if has_peak_names(features) and has_peak_names(matrix.features):
        columns = _match_peaks(features, matrix.features)
    else:
        var_columns = (
            (var[name].astype(object).fillna("").astype(str) for name in var.columns)
            if isinstance(var, pd.DataFrame)
            else ()
        )
        own_names = [matrix.features] if matrix.symbols is None else [matrix.features, matrix.symbols]
        for index, names in enumerate(chain(own_names, var_columns)):
            if index >= len(own_names) and np.count_nonzero(columns >= 0) >= min_count:
                break
            for reference_names in [features] if result.symbols is None else [features, symbols]:
                found = _match_names(reference_names, pd.Index(names))
                columns = np.where((columns < 0) & ~np.isin(found, columns), found, columns)
    if (count := np.count_nonzero(columns >= 0)) < min_count:
        raise ValueError(
            f"The data have only {count} of the reference's {len(features):,} features: "
            f"{format_names(matrix.features[:2])} against {format_names(features[:2])}. "
            f"{_describe_mismatch(matrix.features, features)}"
        )
    return columns


def _compute_min_shared_count(first: pd.Index, second: pd.Index) -> float:
    return max(_MIN_SHARED_FRACTION * min(len(first), len(second)), 2)


def _match_names(names: pd.Index, others: pd.Index) -> np.ndarray:
    """Return each name's index in `others`, ignoring Ensembl versions, or -1. A repeated name matches nothing."""
    names, others = _remove_versions(names), _remove_versions(others)
    unique = np.flatnonzero(~others.duplicated(keep=False))
    return np.where(names.duplicated(keep=False), -1, np.append(unique, -1)[others[unique].get_indexer(names)])


def _remove_versions(names: pd.Index) -> pd.Index:
    return pd.Index([name.partition(".")[0] if _VERSIONED_ID.fullmatch(name) else name for name in names.tolist()])


def _match_peaks(peaks: pd.Index, others: pd.Index) -> np.ndarray:
    """Return for each peak the index of the one in `others` that overlaps it most, or -1."""
    import bioframe

    tables = [
        table.assign(chrom=normalize_chromosome_names(table["chrom"])) for table in map(parse_peaks, (peaks, others))
    ]
    pairs = bioframe.overlap(*tables, how="inner", return_input=False, return_index=True, return_overlap=True)
    pairs = pairs.assign(length=pairs["overlap_end"] - pairs["overlap_start"]).sort_values("length", kind="stable")
    best = pairs.drop_duplicates("index", keep="last")
    indices = np.full(len(peaks), -1)
    indices[best["index"].to_numpy(int)] = best["index_"].to_numpy(int)
    return indices


def _describe_mismatch(features: pd.Index, reference_features: pd.Index) -> str:
    """Return the likely cause of too few matches, with its remedy."""
    min_count = _compute_min_shared_count(features, reference_features)
    if has_peak_names(features) and has_peak_names(reference_features):
        return "The peaks hardly overlap. Use one genome assembly, or count the data in the reference's peaks."
    if has_peak_names(features) or has_peak_names(reference_features):
        return "Only one of them has peaks. Use a reference of the same modality."
    if features.str.upper().isin(reference_features.str.upper()).sum() >= min_count:
        return "The names differ in letter case, as those of mouse and human do. Rename the genes to their orthologues."
    unversioned = [names.str.replace(r"\.\d+$", "", regex=True) for names in (features, reference_features)]
    if unversioned[0].isin(unversioned[1]).sum() >= min_count:
        return "The IDs differ in their version, such as the '.12' at the end. Remove it from the var_names."
    in_data, in_reference = (np.mean(names.str.match(_ENSEMBL_ID)) > 0.5 for names in (features, reference_features))
    if in_data != in_reference:
        subject = "data have" if in_data else "reference has"
        return f"Only the {subject} Ensembl IDs. Add the symbols as var['gene_symbols'] beside the IDs."
    return "Give both the same kind of var_names, of one species."
