"""Reading the results in a file without its matrices."""

from __future__ import annotations

from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import zarr
from mudata import MuData

from resvae._data.modalities import Data

from .labels import get_codes_key
from .schema import TABLES


def read_annotations(path: str | PathLike[str]) -> Data:
    """Return an object that has only the `uns`, `obs` and label codes of an h5ad, h5mu or zarr file's modalities.

    `obs` and the codes show whether labels were renamed after the run.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not (h5py.is_hdf5(path) if path.is_file() else path.suffix.lower() == ".zarr"):
        raise ValueError(f"{path} is not an h5ad, h5mu or zarr file. Give a file that holds a result of resvae.")
    with h5py.File(path, "r") if path.is_file() else nullcontext(zarr.open_group(path, mode="r")) as file:
        root: Any = file
        if "mod" not in root:
            return _read_modality(root)
        data = MuData({name: _read_modality(root["mod"][name]) for name in root["mod"]})
        obs: Any = ad.io.read_elem(root["obs"])
        data.obs = obs.reindex(data.obs_names)
        if TABLES in root.get("uns", {}):
            data.uns[TABLES] = ad.io.read_elem(root["uns"][TABLES])
        return data


def _read_modality(group: Any) -> ad.AnnData:
    slots: Any = {slot: ad.io.read_elem(group[slot]) for slot in ("obs", "uns") if slot in group}
    obsm = group.get("obsm", {})
    codes: Any = {key: ad.io.read_elem(obsm[key]) for key in obsm if key.endswith(get_codes_key(""))}
    return ad.AnnData(**slots, obsm=codes)
