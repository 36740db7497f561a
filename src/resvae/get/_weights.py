"""Every member's weights."""

from __future__ import annotations

from typing import Any

import xarray as xr

from resvae._data.modalities import Data
from resvae._docs import document_parameters
from resvae._storage.results import read_result


@document_parameters
def weights(
    data: Data,
    group: Any = None,
    *,
    factor: str | None = None,
    within: Any = None,
    modality: str | None = None,
    key: str = "resvae",
) -> xr.DataArray:
    """Return a copy of the members' weights, with the dimensions `member`, `group` and `feature`.

    If the features are identifiers, the coordinate `symbol` holds their gene symbols.

    Parameters
    ----------
    {data, group, factor, within, modality, key}

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type", n_members=5, config=rv.Config.linear())
    >>> rv.get.weights(adata).sel(group="Ery").shape
    (5, 11)
    """
    result = read_result(data, key, modality, within)
    rows = result.get_rows(group, factor)
    coords: dict[str, Any] = {
        "member": result.members["member"].to_numpy(),
        "group": result.get_group_names(rows),
        "factor": ("group", result.groups["factor"].to_numpy(dtype=object)[rows]),
        "feature": result.features.to_numpy(dtype=object),
    }
    if result.symbols is not None:
        coords["symbol"] = ("feature", result.symbols.to_numpy(dtype=object))
    values = result.get_member_weights(rows)
    return xr.DataArray(values, coords=coords, dims=("member", "group", "feature"), name="weight")
