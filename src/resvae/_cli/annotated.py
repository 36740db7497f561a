"""The copy of the input that holds the labels and the result."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import pandas as pd

from resvae._data.modalities import Data, get_modalities

from .matrices import Input

RESULT_KEY = "resvae"


def get_annotated_name(data: Data) -> str:
    """Return the copy's file name."""
    return "annotated.h5ad" if isinstance(data, ad.AnnData) else "annotated.h5mu"


def sanitize_name(name: str) -> str:
    """Return a column's name as HDF5 can store it: without a slash, and not as anndata's name for the row names."""
    return "index" if name == "_index" else name.replace("/", "_")


def write_annotated(source: Input, path: Path) -> None:
    """Write the copy. A disk that fills up raises the system's `OSError`."""
    data = source.data
    for holder in (data, *get_modalities(data).values()):
        raw = getattr(holder, "raw", None)
        for table in (holder.obs, holder.var, None if raw is None else raw.var, *holder.obsm.values()):
            if isinstance(table, pd.DataFrame):
                table.columns = _sanitize_names(table.columns)
    if source.backing_file:
        shutil.copyfile(source.backing_file, path)
    else:
        path.write_bytes(b"")
    with ad.settings.override(allow_write_nullable_strings=True), _open_hdf5_target(path) as target:
        if not isinstance(data, ad.AnnData):
            data.write_h5mu(target)
            return
        data.strings_to_categoricals(data.obs)
        with h5py.File(target, "r+" if source.backing_file else "w") as file:
            if source.backing_file:
                _add_results(file, data)
            else:
                ad.io.write_elem(file, "/", data)


def _sanitize_names(columns: pd.Index) -> list[str]:
    taken, names = set(columns), []
    for column in map(str, columns):
        name = sanitize_name(column)
        while name != column and name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def _add_results(file: h5py.File, adata: ad.AnnData) -> None:
    """Write what a run changes. The rest stays byte for byte, whichever program wrote it."""
    ad.io.write_elem(file, "obs", adata.obs)
    for slot in ("obsm", "uns"):
        if slot not in file:
            ad.io.write_elem(file, slot, {})
        for name in set(file[slot]) - set(getattr(adata, slot)):
            del file[slot][name]
    for name, entry in adata.uns.items():
        if name.startswith(RESULT_KEY) or name not in file["uns"]:
            ad.io.write_elem(file["uns"], name, entry)
    for name, entry in adata.obsm.items():
        if isinstance(entry, pd.DataFrame) or name.startswith(RESULT_KEY) or name not in file["obsm"]:
            ad.io.write_elem(file["obsm"], name, entry)


class _DeferredErrorFile(io.FileIO):
    """A file that records a failed write and raises no error, since HDF5 would crash the process on one."""

    error: OSError | None = None

    def __fspath__(self) -> str:
        # mudata opens the file once more by its path, to write the header.
        return str(self.name)

    def write(self, content: Any, /) -> int:
        remaining = memoryview(content).cast("B")
        size = len(remaining)
        with self._defer_errors():
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        return size

    def truncate(self, size: int | None = None, /) -> int:
        with self._defer_errors():
            return super().truncate(size)
        return 0

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def _open_hdf5_target(path: Path) -> Iterator[_DeferredErrorFile]:
    with _DeferredErrorFile(path, "r+") as file:
        try:
            yield file
        finally:
            if file.error:
                raise file.error
