"""Converting the references of `anndata.acc`, which scanpy's functions take, to keys."""

from __future__ import annotations

from typing import Any

from anndata.acc import A, AdRef, LayerAcc, MetaAcc, MultiAcc


def resolve_obs_key(parameter: str, value: Any) -> Any:
    """Return the name of `A.obs[name]` or `A.obsm[name]`, or a list of such. Any other value is returned as it is."""
    if isinstance(value, list | tuple):
        return [resolve_obs_key(parameter, item) for item in value]
    match value:
        case AdRef(MetaAcc(dim="obs") as accessor, str() as name) | (MultiAcc(dim="obs", k=name) as accessor):
            return f"{accessor.mod}:{name}" if hasattr(accessor, "mod") else name
        case AdRef():
            raise ValueError(f"{parameter}={value!r} must refer to an obs column, as in A.obs['cell_type'].")
    return value


def resolve_mask(mask: Any, mask_var: Any) -> Any:
    """Merge scanpy's `mask`, which may be a string such as `"var.selected"`, with `mask_var`."""
    if mask is None:
        return mask_var
    if mask_var is not None:
        raise ValueError("Pass either mask or mask_var, not both.")
    return mask.removeprefix("var.") if isinstance(mask, str) else mask


def resolve_use(use: Any, layer: Any, use_raw: bool | None) -> tuple[Any, bool | None]:
    """Return the `layer` and `use_raw` for scanpy's `use`, such as `A.X`, `A.layers["counts"]` or `"layers.counts"`."""
    if use is None:
        return layer, use_raw
    if layer is not None or use_raw:
        raise ValueError(f"Pass either use={use!r} or layer and use_raw, not both.")
    accessor = A.resolve(use, vec=False) if isinstance(use, str) else use
    if not isinstance(accessor, LayerAcc):
        raise ValueError(f"use={use!r} must be A.X or one of A.layers.")
    return accessor.k, False
