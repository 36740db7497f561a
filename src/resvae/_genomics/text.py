"""Line and column readers for text files."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import bioframe
import pandas as pd

_LINES_PER_BATCH = 50_000  # about 20 MB of a GENCODE GTF
# R writes 1e+05 only where that is exact. A spreadsheet's 1.23E+08 has lost digits, and its 2.000 may mean 2000.
_INTEGER = re.compile(r"\s*([0-9]+(\.0)?|[0-9](\.[0-9]+)?e\+[0-9]+)\s*")


def check_file_exists(path: str | Path) -> Path:
    """Return the absolute path of a local file, so that libraries that also accept URLs never receive one."""
    local_path = Path(path).expanduser()
    if not local_path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}. Pass the path of a local file.")
    return local_path.absolute()


def is_comment(line: str) -> bool:
    """Return whether a line starts with `#`, possibly inside a spreadsheet's quotes."""
    return line.lstrip(' \t"').startswith("#")


def read_lines(path: str | Path, *, keep_comments: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each non-blank line. `.gz` files are decompressed."""
    path = check_file_exists(path)
    try:
        with (gzip.open if path.suffix.lower() in (".gz", ".bgz") else open)(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.lstrip(' \t\n"') and (keep_comments or not is_comment(line)):
                    yield number, line.rstrip("\n")
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path.name} cannot be read ({error}). Save it as UTF-8 text, named .gz if and only if it is gzipped."
        ) from error


def build_line_error(path: str | Path, number: int, line: str, expected: str) -> ValueError:
    """Build the error for a line that violates its format."""
    return ValueError(f"Line {number} of {Path(path).name} is {line[:80]!r}. {expected}")


def read_columns(path: str | Path, lines: Iterable[tuple[int, str]], schema: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Yield the leading columns of `lines` as strings, in batches indexed by line number, with the raw `line`.

    The delimiter is a tab or, in a line without tabs, white space.
    """
    remaining = iter(lines)
    while batch := dict(islice(remaining, _LINES_PER_BATCH)):
        delimited = (line if "\t" in line else "\t".join(line.split()) for line in batch.values())
        # With a header, lines may have fewer fields than the schema.
        text = io.BytesIO("\n".join(["\t".join(schema), *delimited]).encode())
        try:
            table = bioframe.read_table(text, header=0, usecols=schema, dtype=object, na_filter=False)
            table.index = list(batch)
        except ValueError as error:
            number = next((number for number, line in batch.items() if line.count('"') % 2), min(batch))
            raise build_line_error(path, number, batch[number], "Each quote must be closed on its line.") from error
        yield table.assign(line=pd.Series(batch, dtype=object))


def parse_integers(text: pd.Series) -> pd.Series:
    """Convert strings to floats, with NaN for any that is not an unambiguous non-negative integer."""
    numbers = pd.Series([float(field) if _INTEGER.fullmatch(field) else None for field in text], text.index, float)
    return numbers.where(numbers % 1 == 0)


def check_lines(path: str | Path, table: pd.DataFrame, is_valid: pd.Series, expected: str) -> None:
    """Raise for the first invalid line of a batch from :func:`read_columns`."""
    if not is_valid.all():
        number = is_valid.idxmin()
        raise build_line_error(path, number, table["line"][number], expected)
