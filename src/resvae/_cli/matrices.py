"""Opening the input of a command."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import mudata as md

from resvae._data.modalities import Data

from . import cell_ranger

_READERS: dict[str, Callable[[Path], Data]] = {
    ".h5ad": ad.read_h5ad,
    ".h5mu": md.read_h5mu,
    ".zarr": md.read_zarr,
    ".h5": cell_ranger.read_h5,
}


@dataclass(frozen=True)
class Input:
    """The user's data."""

    data: Data
    backing_file: Path | None = None
    """The h5ad in which the matrices stay. `data` then lacks what a run does not read, such as graphs."""


@contextmanager
def open_input(path: Path) -> Iterator[Input]:
    """Open a file or directory, for reading only."""
    if path.suffix.lower() not in _READERS and not path.is_dir():
        raise ValueError(
            f"{path} is not an h5ad, h5mu, zarr or Cell Ranger .h5 file, nor a directory with a matrix.mtx."
        )
    with ExitStack() as open_files:
        try:
            source = _open_path(path, open_files)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
        yield source


def _open_path(path: Path, open_files: ExitStack) -> Input:
    if path.suffix.lower() == ".h5ad":
        file = open_files.enter_context(h5py.File(path, "r"))
        # Before anndata 0.7 the tables were record arrays, which only `read_h5ad` understands.
        if isinstance(file.get("obs"), h5py.Group):
            return Input(_open_on_disk(file), path)
    return Input(_READERS.get(path.suffix.lower(), cell_ranger.read_directory)(path))


def _open_on_disk(file: h5py.File) -> ad.AnnData:
    """Leave every matrix in the file. anndata's backed mode would load the layers and the graphs."""
    slots: Any = {slot: _open_element(file[slot]) for slot in ("X", "obs", "var", "uns") if slot in file}
    slots |= {
        slot: {name: _open_element(node) for name, node in file.get(slot, {}).items()} for slot in ("layers", "obsm")
    }
    return ad.AnnData(
        **slots,
        raw={slot: _open_element(file["raw"][slot]) for slot in ("X", "var")} if "raw/X" in file else None,
    )


def _open_element(node: h5py.Group | h5py.Dataset) -> Any:
    if node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix") and not node.name.startswith("/obsm"):
        return ad.io.sparse_dataset(node)
    return node if isinstance(node, h5py.Dataset) and node.ndim == 2 else ad.io.read_elem(node)
