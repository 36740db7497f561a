"""Converting typed values to and from the dicts, arrays and strings that h5ad, h5mu and zarr files hold."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
from scipy import sparse

from .compression import decompress, is_compressed

_ORDER = "_order"
_get_field_types = cache(get_type_hints)


def pack(value: Any) -> Any:
    """Return `value` as an entry for `uns`, without copying its arrays.

    A value that holds no array becomes JSON. A dataclass becomes a dict of its fields that are not `None`.
    """
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, pd.Index):
        return value.to_numpy(dtype=object)
    if sparse.issparse(value):
        return sparse.csr_matrix(value)
    if isinstance(value, pd.DataFrame):
        # pandas 2 and 3 write a DataFrame's text differently, so it is stored as plain columns, without its index.
        return pack({name: _convert_to_array(column) for name, column in value.items()})
    try:
        return json.dumps(value, default=_convert_to_json)
    except TypeError:
        if is_dataclass(value):
            return {name: pack(item) for name, item in get_fields(value).items() if item is not None}
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        order = np.array([str(name) for name in items], dtype=object)
        return {_escape(name): pack(item) for name, item in zip(order, items.values(), strict=True)} | {_ORDER: order}


def unpack(kind: Any, stored: Any, **overrides: Any) -> Any:
    """Return the value of the annotated type `kind` that :func:`pack` stored. `overrides` replace a dataclass's fields.

    A field that is not stored takes its default, or `None`. Arrays are read-only, since they may be those in `uns`.
    """
    if is_compressed(stored):
        stored = decompress(stored)
    elif hasattr(stored, "compute"):  # an array of a lazily read file
        stored = stored.compute()
    if isinstance(stored, str):
        return _build(kind, json.loads(stored), _build_from_json, overrides)
    if sparse.issparse(stored):
        return sparse.csr_array(stored)
    kind = _resolve_union(kind, stored)
    if not isinstance(stored, Mapping):
        array = np.asarray(stored)
        array = array.astype(object) if array.dtype.kind in "UT" else array.view()
        array.flags.writeable = False
        return pd.Index(array) if kind is pd.Index else array
    if _ORDER in stored:
        stored = {str(name): stored[_escape(str(name))] for name in np.asarray(stored[_ORDER])}
    if kind is pd.DataFrame:
        return pd.DataFrame({name: unpack(np.ndarray, column) for name, column in stored.items()})
    is_sequence = (get_origin(kind) or kind) in (list, tuple)
    return _build(kind, list(stored.values()) if is_sequence else stored, unpack, overrides)


def unpack_lazily(kind: Any, stored: Mapping[str, Any], **overrides: Any) -> Any:
    """Like :func:`unpack` for a dataclass, but decompress each field only when it is first read."""
    value: Any = object.__new__(_define_lazy_subclass(kind))
    vars(value).update(overrides, _stored=stored)
    return value


@cache
def _define_lazy_subclass(kind: Any) -> type:
    def define_property(name: str) -> cached_property[Any]:
        def unpack_field(self: Any) -> Any:
            stored = self._stored.get(name)
            return getattr(kind, name, None) if stored is None else unpack(_get_field_types(kind)[name], stored)

        return cached_property(unpack_field)

    return type(kind.__name__, (kind,), {field.name: define_property(field.name) for field in fields(kind)})


def get_fields(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name, without copying them."""
    return {field.name: getattr(value, field.name) for field in fields(value) if field.init}


def _build(kind: Any, value: Any, build_item: Callable[[Any, Any], Any], overrides: Mapping[str, Any]) -> Any:
    kind = _resolve_union(kind, value)
    arguments = [argument for argument in get_args(kind) if argument is not ...] or [Any]
    if isinstance(value, list):
        items = [build_item(arguments[index % len(arguments)], item) for index, item in enumerate(value)]
        return tuple(items) if get_origin(kind) is tuple else items
    if not isinstance(value, Mapping):
        return value
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return {name: build_item(arguments[-1], item) for name, item in value.items()}
    types = {field.name: _get_field_types(kind)[field.name] for field in fields(kind) if field.init}
    omitted = {name: None for name in types if not hasattr(kind, name) and NoneType in get_args(types[name])}
    present = {name: build_item(types[name], value[name]) for name in types if name in value and name not in overrides}
    return kind(**(omitted | present | dict(overrides)))


def _build_from_json(kind: Any, value: Any) -> Any:
    return _build(kind, value, _build_from_json, {})


def _resolve_union(kind: Any, value: Any) -> Any:
    if get_origin(kind) not in (Union, UnionType):
        return kind
    options = [option for option in get_args(kind) if option is not NoneType]
    return next((option for option in options if is_dataclass(option) == isinstance(value, Mapping)), options[0])


def _convert_to_json(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else get_fields(value)


def _convert_to_array(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy()
    return column.astype(object).where(column.notna(), "").astype(str).to_numpy(dtype=object)


def _escape(name: str) -> str:
    """HDF5 and zarr read `/` in a key as a path separator."""
    return name.replace("/", "%2F")
