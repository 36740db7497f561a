"""Reading an embedding."""

from __future__ import annotations

import numpy as np

from resvae._data.modalities import Data, get_modalities, get_obsm_table
from resvae._inference.selection import is_count
from resvae._messages import UnknownNameError


def read_embedding(data: Data, modality: str | None, use_rep: str, n_dims: int | None) -> np.ndarray:
    """Return the first dimensions of an `obsm` entry, for a modality's cells."""
    if n_dims is not None and not is_count(n_dims):
        raise ValueError(f"n_dims must be a whole number of at least 1, or None, not {n_dims!r}.")
    # With scanpy's 2.0 preset, `sc.pp.pca` writes "pca" instead of "X_pca".
    keys = {*data.obsm, *(key for adata in get_modalities(data).values() for key in adata.obsm)}
    if use_rep not in keys and use_rep.removeprefix("X_") in keys:
        use_rep = use_rep.removeprefix("X_")
    try:
        points = get_obsm_table(data, modality, use_rep).to_numpy(dtype=float)[:, :n_dims]
    except UnknownNameError as error:
        raise UnknownNameError(f"{error} Run sc.pp.pca first, or name an embedding with use_rep=.") from None
    if not np.isfinite(points).all():
        raise ValueError(f"obsm[{use_rep!r}] holds NaN or infinity. Remove those cells, or use another embedding.")
    return points
