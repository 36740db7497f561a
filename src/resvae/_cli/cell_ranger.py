"""The matrices that Cell Ranger, Cell Ranger ATAC and STARsolo write."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import mudata as md
import pandas as pd

from resvae._data.modalities import Data
from resvae._messages import format_names

_MATRIX = "matrix.mtx"
_FEATURE_LISTS = ("features.tsv", "genes.tsv", "peaks.bed")


@contextmanager
def _allow_repeated_names() -> Iterator[None]:
    """Keep anndata from asking for unique names, which `_split_by_modality` is about to make."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Variable names are not unique")
        yield


@_allow_repeated_names()
def read_h5(path: Path) -> Data:
    """Read Cell Ranger's HDF5 file, as muon would, whose first import spends half a minute compiling."""
    import scanpy as sc

    return _split_by_modality(getattr(sc, "io", sc).read_10x_h5(path, gex_only=False))


@_allow_repeated_names()
def read_directory(directory: Path) -> Data:
    """Read a matrix with its barcodes and features. Each file may be gzipped, and GEO's have a prefix.

    `read_10x_mtx` of scanpy and of muon reads neither plain `features.tsv` nor `peaks.bed`.
    """
    matrices = [
        *directory.glob(f"[!.]*{_MATRIX}"),
        *directory.glob(f"[!.]*{_MATRIX}.gz"),
        *directory.glob(f"{_MATRIX}*"),
    ]
    prefixes = sorted({path.name.rpartition(_MATRIX)[0] for path in matrices})
    if not prefixes:
        raise ValueError(f"it holds no {_MATRIX}. Pass the directory that does, such as filtered_feature_bc_matrix.")
    if len(prefixes) > 1 and "" not in prefixes:
        raise ValueError(
            f"it holds the matrices of {format_names(prefixes, most=3)}. Put each in its own directory, or join them."
        )

    def find_file(*names: str) -> Path:
        for path in (directory / f"{prefixes[0]}{name}{suffix}" for name in names for suffix in ("", ".gz")):
            if path.is_file():
                return path
        raise ValueError(f"it holds no {' or '.join(prefixes[0] + name for name in names)}.")

    barcode_file, feature_file = find_file("barcodes.tsv"), find_file(*_FEATURE_LISTS)
    barcodes, features = _read_columns(barcode_file)[0], _read_features(feature_file)
    counts: Any = ad.io.read_mtx(find_file(_MATRIX)).X
    if counts.shape != (len(features), len(barcodes)):
        raise ValueError(
            f"the matrix has {counts.shape[0]} rows and {counts.shape[1]} columns, but {feature_file.name} has "
            f"{len(features)} lines and {barcode_file.name} has {len(barcodes)}. They need a line for each row and "
            "for each column, and no header."
        )
    adata = ad.AnnData(counts.T.tocsr(), obs=pd.DataFrame(index=barcodes.to_numpy()), var=features)
    return _split_by_modality(adata)


def _read_columns(path: Path, comment: str | None = None) -> pd.DataFrame:
    # Without na_filter, a fly's gene `nan` would be missing.
    return pd.read_csv(path, sep="\t", header=None, dtype=str, na_filter=False, comment=comment)


def _read_features(path: Path) -> pd.DataFrame:
    if ".bed" in path.suffixes:
        peaks = _read_columns(path, comment="#")
        return pd.DataFrame(index=(peaks[0] + ":" + peaks[1] + "-" + peaks[2]).to_numpy())
    table = _read_columns(path)
    names = table.get(1, table[0]).to_numpy()
    return table.filter([0, 2]).rename(columns={0: "gene_ids", 2: "feature_types"}).set_axis(names)


def _split_by_modality(adata: ad.AnnData) -> Data:
    """Split by feature type, and only then make names unique: the antibody CD4 keeps its name beside the gene."""
    is_multimodal = "feature_types" in adata.var and adata.var["feature_types"].nunique() > 1
    parts = dict(md.MuData(adata).mod) if is_multimodal else {"": adata}
    for part in parts.values():
        part.var_names_make_unique()
    return md.MuData(parts) if is_multimodal else adata
