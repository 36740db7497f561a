"""Peak names as intervals, and the names of chromosomes."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from resvae._messages import format_names, warn

_PEAK = re.compile(r"(\S+)[:_-]([0-9]{1,11})[_-]([0-9]{1,11})")


def _parse_interval(name: object) -> tuple[str, int, int] | None:
    match = _PEAK.fullmatch(str(name))
    return (match[1], int(match[2]), int(match[3])) if match and int(match[2]) < int(match[3]) else None


def has_peak_names(names: Iterable[object]) -> bool:
    """Return whether there are names, and all are intervals such as `chr1:100-200`, `chr1-100-200` or `1_100_200`."""
    names = list(names)
    return bool(names) and all(map(_parse_interval, names))


def parse_peaks(names: Iterable[object]) -> pd.DataFrame:
    """Return the `chrom`, `start` and `end` in each name."""
    names = list(names)
    intervals = [_parse_interval(name) for name in names]
    invalid = [name for name, interval in zip(names, intervals, strict=True) if interval is None]
    if invalid:
        raise ValueError(
            f"{len(invalid)} of {len(names)} features are not named as peaks, such as {format_names(invalid[:3])}. "
            "Name them like 'chr1:100-200', with the start below the end, or choose the peaks' modality."
        )
    return pd.DataFrame(intervals, columns=["chrom", "start", "end"]).astype({"start": int, "end": int})


def normalize_chromosome_names(names: Iterable[object]) -> np.ndarray:
    """Normalise chromosome names so that UCSC's and Ensembl's names agree."""
    codes, distinct = pd.factorize(np.array(list(names), dtype=object))
    normalized = [str(name).upper().removeprefix("CHR") for name in distinct]
    return np.array(["MT" if name == "M" else name for name in normalized], dtype=object)[codes]


def find_chromosomes(chroms: pd.Series, known: Iterable[str], source: str, item_name: str = "peaks") -> pd.Series:
    """Map `chroms` to their names in `known`, with missing values and a warning for those that it lacks."""
    known = list(dict.fromkeys(known))
    by_normalized_name = dict(zip(normalize_chromosome_names(known), known, strict=True))
    found = pd.Series(normalize_chromosome_names(chroms), chroms.index).map(by_normalized_name)
    unmatched = chroms[found.isna()]
    if len(unmatched) == len(chroms):
        raise ValueError(
            f"The {item_name} and {source} have no chromosome in common: {format_names(unmatched.unique(), 3)} against "
            f"{format_names(known, 3) or 'none'}. Use files of one assembly that use the same chromosome names."
        )
    if len(unmatched):
        examples = format_names(unmatched.unique(), 5)
        warn(f"{len(unmatched)} {item_name} are on chromosomes that are not in {source}: {examples}.")
    return found


def get_peak_indices(names: Iterable[object], reference: Iterable[object]) -> np.ndarray:
    """Return each peak's first index in `reference`, in any naming convention, or -1."""
    queries, known = (
        list(zip(normalize_chromosome_names(peaks["chrom"]), peaks["start"], peaks["end"], strict=True))
        for peaks in (parse_peaks(names), parse_peaks(reference))
    )
    first = {peak: index for index, peak in reversed(list(enumerate(known)))}
    return np.array([first.get(peak, -1) for peak in queries], dtype=int)
