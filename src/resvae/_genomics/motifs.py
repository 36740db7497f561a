"""Motifs from JASPAR, MEME and HOMER files, and the genes that their names refer to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import chain, dropwhile, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from resvae._messages import build_unknown_name_error, format_names, import_extra

from .text import build_line_error, read_lines

type Motifs = str | Path | Mapping[str, Any]
type NumberedLines = list[tuple[int, str]]
_BASES = list("ACGT")
_HEADER = re.compile(r">|MOTIF\s")
_HOMER_HEADER = re.compile(r">[ACGTURYSWKMBDHVN]+\t([^\t]+)\t[+-]?\d")  # consensus, name and score threshold
_PSEUDOCOUNT = 0.8  # JASPAR's, divided among the four bases
_DEFAULT_SITE_COUNT = 20  # MEME's, for probabilities without a number of sites
# Biopython needs the lines that MEME's format makes optional, and rounds probabilities to counts of `nsites`.
_MEME_RESOLUTION = 10**9
_MEME_PREAMBLE = [
    *("MEME version 4", "ALPHABET= ACGT", "Background letter frequencies", "A 0.25 C 0.25 G 0.25 T 0.25", ""),
    *("MOTIF unnamed", f"letter-probability matrix: nsites= {_MEME_RESOLUTION}"),
]
_SUM_TOLERANCE = 0.05  # relative; four probabilities with two decimals are off by up to 0.02
_JASPAR_FORMAT = (
    "A JASPAR motif is a line '>name' and four equally long rows of counts, for A, C, G and T. "
    "A HOMER motif has a row of four probabilities for each position."
)
_MEME_FORMAT = (
    "A MEME motif is a line 'MOTIF name', a line 'letter-probability matrix: w= ...' and w rows of 4 numbers."
)


def read_motifs(source: Motifs) -> dict[str, np.ndarray]:
    """Return each motif's probabilities, with a pseudocount, as rows A, C, G and T."""
    if isinstance(source, Mapping):
        motifs = {str(name): _normalize_matrix(name, _orient_matrix(matrix)) for name, matrix in source.items()}
    elif isinstance(source, str | Path):
        motifs = _read_motif_file(source)
    else:
        raise TypeError(f"motifs must be a JASPAR, MEME or HOMER file, or a dict, not {type(source).__name__}.")
    if not motifs:
        raise ValueError(f"There are no motifs in {source}. {_JASPAR_FORMAT} {_MEME_FORMAT}")
    return motifs


def resolve_motif_name(motifs: Mapping[str, np.ndarray], name: str | None) -> str:
    """Return the full name of the motif with this name or identifier. `None` resolves a single motif."""
    if name in motifs:
        return str(name)
    matches = [
        title
        for title in motifs
        if name is None or name.upper() in [*title.upper().split(), re.split(r"[(/]", title.upper())[0]]
    ]
    if not matches:
        raise build_unknown_name_error("motif", name, [word for title in motifs for word in title.split()[::-1]])
    if len(matches) > 1:
        raise ValueError(f"motif={name!r} is ambiguous. Choose one of {format_names(matches)}.")
    return matches[0]


def find_motif_genes(motif_names: Iterable[str], symbols: pd.Index) -> pd.DataFrame:
    """Return the indices `motif` and `gene` of each symbol that a motif's name contains, in any case.

    This covers `MA0099.3 FOS::JUN(var.2)` (JASPAR), `Oct4:Sox17(POU)/...` (HOMER), `GATA1_HUMAN.H11MO.0.A` (HOCOMOCO)
    and `ENSG00000102145_LINE2073_GATA1_D` (CIS-BP). Parentheses and paths hold families and experiments.
    """
    genes = pd.DataFrame({"symbol": symbols.str.upper()}).reset_index(names="gene")
    known, rows = set(genes["symbol"]), []
    for motif, name in enumerate(motif_names):
        for word in re.split(r"[\s:+]+", name.upper().partition("/")[0]):
            stem = word.partition("(")[0]
            # Single letters are quality grades.
            candidates = [word, stem, stem.replace(".", "-"), *re.findall(r"[^_.]{2,}", stem)]
            rows += [(motif, candidate) for candidate in candidates if candidate in known][:1]
    pairs = pd.DataFrame(rows, columns=["motif", "symbol"]).astype({"motif": int, "symbol": genes["symbol"].dtype})
    return pairs.merge(genes)[["motif", "gene"]].drop_duplicates(ignore_index=True)


def _read_motif_file(path: str | Path) -> dict[str, np.ndarray]:
    """Parse one record at a time. Given a whole file, Biopython truncates names and silently drops invalid records."""
    records: list[NumberedLines] = []
    for number, line in read_lines(path):
        line = line.replace('"', "").strip()
        if _HEADER.match(line):
            records.append([])
        if records:
            records[-1].append((number, line))
    motifs = {}
    for header, *rows in records:
        homer_header = _HOMER_HEADER.match(header[1])
        name = " ".join((homer_header[1] if homer_header else _HEADER.sub("", header[1], count=1)).split())
        if not name or name in motifs:
            raise build_line_error(path, *header, "Each motif needs a unique name.")
        if not header[1].startswith(">"):
            motifs[name] = _normalize_matrix(name, *_parse_meme(path, header, rows))
        elif rows and rows[0][1][0].isalpha():
            motifs[name] = _normalize_matrix(name, _parse_jaspar(path, header, rows))
        else:
            matrix = _parse_unlabelled_rows(path, header, rows)
            motifs[name] = _normalize_matrix(name, matrix.T if homer_header else _orient_matrix(matrix))
    return motifs


def _parse_unlabelled_rows(path: str | Path, header: tuple[int, str], rows: NumberedLines) -> np.ndarray:
    values = []
    for number, line in rows:
        try:
            values.append(np.array(line.strip("[]").split(), float))
        except ValueError as error:
            raise build_line_error(path, number, line, _JASPAR_FORMAT) from error
    if len(set(map(len, values))) != 1:
        raise build_line_error(path, *header, f"This motif has another shape. {_JASPAR_FORMAT}")
    return np.array(values)


def _orient_matrix(matrix: Any) -> np.ndarray:
    """Return a matrix with the bases as rows. Labels, the shape, or the axis with equal sums identify the bases."""
    if isinstance(matrix, pd.DataFrame):
        for table in (matrix, matrix.T):
            if sorted(map(str, table.index)) == _BASES:
                return table.loc[_BASES].to_numpy(float)
    matrix = np.asarray(matrix, float)
    if matrix.ndim != 2 or matrix.shape[1] != len(_BASES):
        return matrix
    if len(matrix) != len(_BASES):
        return matrix.T
    column_spread, row_spread = (np.ptp(matrix.sum(axis=axis)) for axis in (0, 1))
    return matrix.T if row_spread <= _SUM_TOLERANCE * matrix.sum() / len(_BASES) < column_spread else matrix


def _parse_jaspar(path: str | Path, header: tuple[int, str], rows: NumberedLines) -> np.ndarray:
    if len(rows) != len(_BASES):
        raise build_line_error(path, *header, f"This motif has another shape. {_JASPAR_FORMAT}")
    # Biopython accepts a row's letter only before brackets.
    rows = [(number, re.sub(r"^([ACGT])[\s|:\[]*(.*?)]?$", r"\1 [\2]", row.upper())) for number, row in rows]
    return _parse_counts(path, header, [">unnamed"], rows, "jaspar", _JASPAR_FORMAT)


def _parse_meme(path: str | Path, header: tuple[int, str], lines: NumberedLines) -> tuple[np.ndarray, float]:
    matrix = list(dropwhile(lambda numbered: not numbered[1].startswith("letter-probability"), lines))
    fields = {key: int(value) for _, line in matrix[:1] for key, value in re.findall(r"(\w+)\s*=\s*(\d+)", line)}
    rows = list(takewhile(lambda numbered: numbered[1][0] in "0123456789.", matrix[1:]))
    counts = _parse_counts(path, header, _MEME_PREAMBLE, rows, "minimal", _MEME_FORMAT)
    if not 0 < counts.shape[1] == len(rows) == fields.get("w", len(rows)):
        raise build_line_error(path, *header, f"This motif has another shape. {_MEME_FORMAT}")
    # Exporters write a placeholder of 0 or 1 if the number of sites is unknown.
    return counts / _MEME_RESOLUTION, fields["nsites"] if fields.get("nsites", 0) > 1 else _DEFAULT_SITE_COUNT


def _parse_counts(
    path: str | Path, header: tuple[int, str], preamble: list[str], rows: NumberedLines, file_format: str, expected: str
) -> np.ndarray:
    read, remaining = import_extra("Bio.motifs", "genome").read, iter(rows)
    try:
        counts = read(chain(preamble, (line for _, line in remaining)), file_format).counts
    except ValueError as error:
        raise build_line_error(path, *[header, *rows][-1 - len(list(remaining))], expected) from error
    except Exception as error:  # Biopython raises this class itself for rows of unequal length
        raise build_line_error(path, *header, f"This motif has another shape. {expected}") from error
    return np.array([counts[base] for base in _BASES])


def _normalize_matrix(name: object, matrix: np.ndarray, site_count: float = _DEFAULT_SITE_COUNT) -> np.ndarray:
    if matrix.ndim != 2 or len(matrix) != 4 or not matrix.size or not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise ValueError(f"The motif {name!r} must be counts or probabilities, in four rows for A, C, G and T.")
    counts = matrix * site_count if np.allclose(matrix.sum(axis=0), 1, atol=_SUM_TOLERANCE) else matrix
    return (counts + _PSEUDOCOUNT / 4) / (counts.sum(axis=0) + _PSEUDOCOUNT)
