"""Matching two lists of genes, each of which may have identifiers and symbols."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product

import pandas as pd

from resvae._messages import format_names, warn

_NAME_PATTERNS = {
    "Entrez numbers": r"\d+",
    "Ensembl IDs": r"ENS[A-Z]*\d+",
    "Ensembl IDs with a version": r"ENS[A-Z]*\d+\.\d+",
    "peaks": r".+[:_-]\d+[_-]\d+",
    "symbols": r"(?s).*",
}
_MIN_MATCH_FRACTION = 0.05  # of the shorter list; far below the overlap of two gene lists of one species
_CLASSIFIED_NAME_COUNT = 500  # only an error message depends on the sample


def strip_versions(identifiers: pd.Index) -> pd.Index:
    """Remove the version suffix from Ensembl IDs."""
    return identifiers.str.replace(r"^(ENS[A-Z]*\d+)\.\d+$", r"\1", regex=True)


def get_name_variants(identifiers: pd.Index, symbols: pd.Index | None = None) -> list[pd.Index]:
    """Return the distinct ways to name the genes, in order of precedence: as given, unversioned, and by symbol."""
    variants = [identifiers]
    for variant in (strip_versions(identifiers), symbols):
        if variant is not None and not variant.equals(identifiers):
            variants.append(variant)
    return variants


def match_names(
    first_variants: Sequence[pd.Index],
    second_variants: Sequence[pd.Index],
    *,
    ignore_case: bool,
    sources: tuple[str, str],
) -> tuple[pd.Index, pd.Index]:
    """Return the variant of each list for which the two have most names in common, in upper case if `ignore_case`.

    Raises if the lists have different kinds of identifier, or are of different species. `sources` names them.
    """
    candidates = [
        (first.str.upper(), second.str.upper()) if ignore_case else (first, second)
        for first, second in product(first_variants, second_variants)
    ]
    first, second = max(candidates, key=lambda pair: len(set(pair[0]).intersection(pair[1])))
    distinct = set(first)
    match_count = len(distinct.intersection(second))
    for left, right in candidates:
        by_upper_case = {name.upper(): name for name in left.unique()}
        caseless_matches = [name for name in right.unique() if name.upper() in by_upper_case]
        # A few symbols, such as C3, are the same in human and mouse.
        if len(caseless_matches) > 2 * match_count:
            example = next(name for name in caseless_matches if by_upper_case[name.upper()] != name)
            raise ValueError(
                f"The names in {sources[0]} and {sources[1]} differ in case, as human and mouse symbols do: "
                f"{by_upper_case[example.upper()]!r} against {example!r}. Use one species, or pass ignore_case=True."
            )
    if match_count <= _MIN_MATCH_FRACTION * min(len(distinct), second.nunique()):
        kinds = _classify_names(first), _classify_names(second)
        message = (
            f"Only {match_count} of {len(distinct)} names in {sources[0]} are in {sources[1]}: the first are "
            f"{kinds[0]} ({format_names(first.unique()[:3])}) and the second {kinds[1]} "
            f"({format_names(second.unique()[:3])}). Use the same kind of identifier and the same species in both."
        )
        if not match_count or kinds[0] != kinds[1]:
            raise ValueError(message)
        warn(message)
    return first, second


def _classify_names(names: pd.Index) -> str:
    sample = names[:: 1 + len(names) // _CLASSIFIED_NAME_COUNT]
    kinds = (next(kind for kind, pattern in _NAME_PATTERNS.items() if re.fullmatch(pattern, name)) for name in sample)
    return Counter(kinds).most_common(1)[0][0]
