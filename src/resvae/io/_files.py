"""Atomic file writes, and validation of file suffixes."""

from __future__ import annotations

import gzip
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from resvae._messages import format_names


def check_suffix(path: str | Path, *suffixes: str) -> str:
    """Return the suffix before any `.gz`. Besides `suffixes`, it may be empty or one for tab-separated text."""
    suffix = Path(Path(path).name.lower().removesuffix(".gz")).suffix
    known = [*suffixes, ".tsv", ".tab", ".txt"]
    if suffix and suffix not in known:
        raise ValueError(
            f"path={Path(path).name!r} has the unsupported suffix {suffix}. End it in one of {format_names(known)}."
        )
    return suffix


@contextmanager
def open_partial_path(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` once it is complete."""
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. Give the name of the file to write.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The directory {path.parent} does not exist. Create it first.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".resvae-") as temporary_directory:
        yield (partial := Path(temporary_directory) / path.name)
        partial.replace(path)


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[TextIO]:
    """Open a :func:`open_partial_path` for text. A name that ends in `.gz` is compressed."""
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    with open_partial_path(path) as partial, opener(partial, "wt", encoding="utf-8", newline="") as file:
        yield file
