"""Resolving the result or table that a tool or plot reads, if `modality` or `within` is not given."""

from __future__ import annotations

from typing import Any

import pandas as pd

from resvae._data.modalities import Data, get_modalities
from resvae._inference.contrasts import SHARED
from resvae._messages import UnknownNameError, format_names
from resvae._storage.result import Result
from resvae._storage.results import read_results
from resvae._storage.tables import list_table_modalities, list_table_names, read_table

from .gene_names import strip_versions
from .peaks import has_peak_names

_SAMPLED_NAME_COUNT = 100  # enough to tell peaks from genes


def read_result_of_kind(
    data: Data, key: str, modality: str | None, *, peaks: bool, within: Any = None, option: str = "modality"
) -> tuple[str | None, Result]:
    """Return the only result on peaks, or the only one on other features, with its modality."""
    results = read_results(data, key, modality)
    candidates = {name: result for name, result in results.items() if _has_peak_features(result) == peaks}
    name = _get_single_name(list(candidates or results), option)
    return name, results[name].select_level(within)


def find_result(
    data: Data, key: str, modality: str | None, *, peaks: bool, within: Any = None, option: str = "modality"
) -> tuple[str | None, Result | None]:
    """Like :func:`read_result_of_kind`, but return `None` as the result if there is none of this kind."""
    get_modalities(data, modality)
    try:
        read_results(data, key, modality)
    except UnknownNameError:
        return None, None
    name, result = read_result_of_kind(data, key, modality, peaks=peaks, option=option)
    return (name, result.select_level(within)) if _has_peak_features(result) == peaks else (None, None)


def get_peak_modality(data: Data, modality: str | None) -> str | None:
    """Return the only modality whose features are peaks."""
    modalities = get_modalities(data, modality)
    names = [name for name, adata in modalities.items() if has_peak_names(adata.var_names[:_SAMPLED_NAME_COUNT])]
    return _get_single_name(names or list(modalities), "modality")


def read_link_table(data: Data, key: str, name: str) -> pd.DataFrame:
    """Return a table of :func:`resvae.tl.link_peaks`."""
    table = read_table(data, key, name)
    if "holds_within" not in table:
        raise ValueError(f"The table name={name!r} was not made by rv.tl.link_peaks.")
    return table


def read_gene_and_peak_results(
    data: Data, key: str, rna: str | None, atac: str | None, within: Any = None
) -> tuple[tuple[str | None, Result], tuple[str | None, Result]]:
    """Return the modality and result for genes, and those for peaks."""
    genes = read_result_of_kind(data, key, rna, peaks=False, within=within, option="rna")
    peaks = read_result_of_kind(data, key, atac, peaks=True, within=within, option="atac")
    if genes[0] == peaks[0]:
        raise ValueError("Linking needs a MuData with results for genes and for peaks. Run rv.tl.ensemble on both.")
    return genes, peaks


def get_table_modality(data: Data, key: str, name: str, modality: str | None) -> str | None:
    """Return the only modality that holds a table."""
    return _get_single_name(list_table_modalities(data, key, name, modality), "modality")


def get_level_name(result: Result) -> str | None:
    """Return the level of `within` that a result is about. A table that was made from its sets records that."""
    return None if result.level == SHARED else result.levels[result.level]


def get_table_level(table: pd.DataFrame, name: str, within: Any) -> Any:
    """Return the level that a table was made for, and refuse any other. One that records none serves all."""
    level = table.attrs.get("within", within)
    if within is not None and (level is None or str(level) != str(within)):
        description = "all levels together" if level is None else repr(level)
        raise ValueError(f"The table {name!r} was made for {description}. Run its tool again with within={within!r}.")
    return level


def get_peak_genes(data: Data, key: str, modality: str | None, result: Result) -> pd.DataFrame | None:
    """Return each feature's nearest `gene` and `distance`, if the peaks of this result or its fit were annotated."""
    if not _has_peak_features(result):
        return None
    fit_key = str(get_modalities(data, modality)[modality].uns[key].get("fit_of", key))
    for table_key in dict.fromkeys([key, fit_key]):
        for name in sorted(
            list_table_names(data, table_key, modality), key=lambda name: (name != "annotate_peaks", name)
        ):
            table = read_table(data, table_key, name, modality)
            if list(table) == ["feature", "gene", "distance"]:
                return table.set_index("feature")
    return None


def insert_symbols(table: pd.DataFrame, result: Result) -> pd.DataFrame:
    """Insert the column `symbol` after `gene`, if the features of `result` are identifiers."""
    if result.symbols is not None:
        symbols = result.symbols[result.features.get_indexer(table["gene"])]
        table.insert(table.columns.get_loc("gene") + 1, "symbol", symbols)
    return table


def replace_identifiers(data: Data, key: str, genes: pd.Index) -> pd.Index:
    """Replace gene identifiers with the symbols that any modality's result has for them."""
    for result in read_results(data, key).values():
        if result.symbols is not None:
            symbols = dict(zip(strip_versions(result.features), result.symbols, strict=True))
            genes = pd.Index([symbols.get(*pair) for pair in zip(strip_versions(genes), genes, strict=True)])
    return genes


def _has_peak_features(result: Result) -> bool:
    return has_peak_names(result.features[:_SAMPLED_NAME_COUNT])


def _get_single_name(names: list[Any], option: str) -> str | None:
    if len(names) > 1:
        raise ValueError(f"{option}=None is ambiguous. Choose one with {option}=, among {format_names(names)}.")
    return names[0]
