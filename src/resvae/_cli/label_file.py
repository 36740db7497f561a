"""Labels or memberships by barcode, from a table as Loupe, Cell Ranger, R or a spreadsheet saves it."""

from __future__ import annotations

import csv
import gzip
import io
import logging
import re
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import pandas as pd

from resvae._messages import format_names
from resvae.io._text_table import unescape_formula

logger = logging.getLogger("resvae")

# The missing values of R, pandas and Excel. R writes the label NA in quotes, which then get an apostrophe here.
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>")
_QUOTED_MISSING = re.compile(r'(?<![^\s,;|])"(NA|NaN|nan)"(?![^\s,;|])')
_OWN_HEADER = re.compile(r"barcode([,\t])(\w+)\1\2_confidence\b")
_BARCODE_LIKE = re.compile(r"\d|[ACGT]{8}", re.IGNORECASE)
_FRACTION = re.compile(r"\d*[.,]\d+")
_SEPARATORS = "\t,; |"  # in a tie, the first wins
_MIN_MATCHING = 0.5  # with a smaller proportion of barcodes in common, the file is of other cells or spelt otherwise
Rows = dict[int, list[str]]


def read_label_table(path: Path, cells: pd.Index, expected_columns: list[str], default_name: str) -> pd.DataFrame:
    """Return the file's columns as text, for `cells` in their order.

    `expected_columns` are names that it may have, in any case. A lone column without a header is called `default_name`.
    """
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path} cannot be read as text. Save it as 'CSV UTF-8', and end its name in .gz only if it is gzipped."
        ) from error
    if not cells.is_unique:
        raise ValueError("Cell names repeat in the input, so labels cannot be matched to them.")
    if own_header := _OWN_HEADER.match(text):
        return _align_to_cells(path, _read_own_table(text, own_header[1]), cells)
    text = _QUOTED_MISSING.sub('"\'\\1"', unicodedata.normalize("NFC", text))
    key = str.casefold if cells.str.casefold().is_unique else str
    known = {key(cell): cell for cell in cells}

    def count_matches(rows: Rows) -> Counter[int]:
        return Counter(
            index for row in rows.values() if len(row) > 1 for index, field in enumerate(row) if key(field) in known
        )

    def split_text(separator: str) -> tuple[Rows, Rows]:
        """Return the rows and the comments. A row that starts with `#` and holds a barcode starts with a label."""
        rows = _split_rows(text, separator)
        marked = [line for line, row in rows.items() if row[0].startswith("#")]
        return rows, {line: rows.pop(line) for line in marked if not any(key(field) in known for field in rows[line])}

    rows, comments = max(
        (split_text(separator) for separator in _SEPARATORS if separator in text),
        key=lambda parts: (count_matches(parts[0]).total(), _find_typical_width(parts[0]) > 1),
        default=({}, {}),
    )
    if _find_typical_width(rows) < 2:
        raise ValueError(f"{path} needs a column of barcodes and at least one of labels.")
    if not (n_matches := count_matches(rows)):
        raise ValueError(_describe_mismatch(path, [row[0] for row in rows.values()][-3:], cells, "No barcode"))
    barcode_index = n_matches.most_common(1)[0][0]
    first_match = next(line for line, row in rows.items() if row[barcode_index:] and key(row[barcode_index]) in known)
    header_line, header = _find_header(rows, comments, barcode_index, first_match, expected_columns)
    table = _build_table(path, {line: row for line, row in rows.items() if line > header_line}, header, barcode_index)
    table = _name_columns(path, table, header, expected_columns, default_name)
    table.index = pd.Index([known.get(key(barcode), barcode) for barcode in table.index])
    return _align_to_cells(path, table, cells)


def _read_own_table(text: str, separator: str) -> pd.DataFrame:
    """Read the output of `resvae predict`, in which only an empty field is missing and all spelling is exact."""
    table = pd.read_csv(io.StringIO(text), sep=separator, dtype=object, keep_default_na=False, na_values=[""])
    table = table.map(unescape_formula, na_action="ignore").dropna(how="all")
    return table.set_index("barcode").rename_axis(None).astype("category")


def _align_to_cells(path: Path, table: pd.DataFrame, cells: pd.Index) -> pd.DataFrame:
    table = table[~table.reset_index().duplicated().to_numpy()]
    if not table.index.is_unique:
        raise ValueError(
            f"{path} gives different labels for {format_names(table.index[table.index.duplicated()], most=3)}."
        )

    unmatched = table.index.difference(cells)
    if len(table) - len(unmatched) < _MIN_MATCHING * min(len(table), len(cells)):
        raise ValueError(
            _describe_mismatch(path, list(unmatched), cells.difference(table.index), "Under half of the barcodes")
        )
    if len(unmatched):
        logger.warning(
            "%d barcodes of %s are not in the input: %s.", len(unmatched), path, format_names(unmatched, most=3)
        )
    return table.reindex(cells)


def _split_rows(text: str, separator: str) -> Rows:
    """Return the rows that hold anything, by line number."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [" ".join(field.replace("\0", "").split()) for field in row]) for row in reader]
    except csv.Error:
        return {}
    return {line: row for line, row in rows if any(row)}


def _find_typical_width(rows: Rows) -> int:
    return Counter(map(len, rows.values())).most_common(1)[0][0] if rows else 0


def _find_header(
    rows: Rows, comments: Rows, barcode_index: int, first_match: int, expected_columns: list[str]
) -> tuple[int, list[str]]:
    """Find the header's line and fields above the first known barcode. Without one, the fields are empty."""
    width, names = _find_typical_width(rows), {name.casefold() for name in expected_columns}
    # R's write.table gives the column of row names no header.
    above = {
        line: [""] * (len(row) == width - 1) + row for line, row in (comments | rows).items() if line < first_match
    }
    above = {line: row for line, row in above.items() if len(row) >= width and any(row[1:])}
    naming = [line for line, row in above.items() if any(field.casefold() in names for field in row)]
    plain = [line for line, row in above.items() if not _BARCODE_LIKE.search(row[barcode_index])]
    # `#barcode` may start a header, but `# barcodes of` starts a comment.
    plain = [line for line in plain if line in rows or re.match(r"#\w", above[line][0])]
    # A cell that the input lacks may have any name, but its values are like those below it.
    values = {field for line, row in rows.items() if line >= first_match for field in row}
    unlike_cells = [
        line
        for line in plain
        if not all(
            field in values or _FRACTION.fullmatch(field)
            for index, field in enumerate(above[line])
            if index != barcode_index
        )
    ]
    line = (naming or unlike_cells or plain or [0])[-1]
    return line, above.get(line, [""] * width)


def _build_table(path: Path, rows: Rows, header: list[str], barcode_index: int) -> pd.DataFrame:
    """Return the rows by barcode, with the columns that hold anything by position."""
    body = {line: row for line, row in rows.items() if row != header and row[barcode_index:]}
    for line, row in body.items():
        if any(row[len(header) :]):
            raise ValueError(
                f"Line {line} of {path} has more fields than its header. Quote labels that hold the separator."
            )
    table = pd.DataFrame([row[: len(header)] for row in body.values() if row[barcode_index]], dtype=object)
    table = table.set_index(barcode_index).rename_axis(None)
    if missing_count := table.isin(["NA"]).to_numpy().sum():
        logger.warning('%d fields of %s hold NA, and are missing. To make NA a label, write "NA".', missing_count, path)
    return table.mask(table.isin(_MISSING)).map(_unescape_field, na_action="ignore").dropna(axis=1, how="all")


def _unescape_field(field: str) -> str:
    return field[1:] if field[0] == "'" and field[1:] in _MISSING[1:] else unescape_formula(field)


def _name_columns(
    path: Path, table: pd.DataFrame, header: list[str], expected_columns: list[str], default_name: str
) -> pd.DataFrame:
    # An unnamed column beside named ones holds R's row numbers.
    table = table[[index for index in table if header[index]] or list(table)]
    spelling = {name.casefold(): name for name in expected_columns if name not in header}
    names = [spelling.get(header[index].casefold(), header[index]) for index in table]
    if names == [""]:
        names = [default_name]
    if not names:
        raise ValueError(f"{path} has barcodes, but every other column is empty.")
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"{path} needs a header that gives each column of labels its own name.")
    return table.set_axis(names, axis=1)


def _describe_mismatch(path: Path, in_file: list[str], cells: pd.Index, quantifier: str) -> str:
    return (
        f"{quantifier} of {path} can be found in the input. The file has {format_names(in_file[:3])}; "
        f"the input has {format_names(cells[:3])}. Make their prefixes and suffixes the same."
    )
