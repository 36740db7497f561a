"""Keeping an entry of `uns` in one piece.

`anndata.concat(uns_merge=...)` merges nested dicts key by key, so it adds parts of one result to another, or drops
parts. An entry therefore lists its leaves in one string, which a merge keeps or drops whole.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

MANIFEST = "manifest"
_SAMPLED_STRING_COUNT = 100


def add_manifest(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry with a manifest of its leaves."""
    return {**entry, MANIFEST: json.dumps(_describe(entry))}


def extract_listed(entry: Any) -> dict[str, Any] | None:
    """Return the leaves that the entry's manifest lists, or `None` if one of them is missing or has been replaced."""
    try:
        return _extract(entry, json.loads(str(entry[MANIFEST])))
    except (KeyError, TypeError):
        return None


def _describe(value: Any) -> Any:
    """Return the shape of a numeric array, and a checksum of text."""
    if isinstance(value, Mapping):
        return {name: _describe(item) for name, item in value.items()}
    if isinstance(value, str):
        return zlib.crc32(value.encode())
    if getattr(value, "ndim", 0) == 1 and value.dtype.kind in "OUT":
        return _describe(" ".join(np.asarray(value[:: len(value) // _SAMPLED_STRING_COUNT + 1])))
    return list(map(int, np.shape(value)))


def _extract(value: Any, description: Any) -> Any:
    if isinstance(description, dict):
        return {name: _extract(value[name], item) for name, item in description.items()}
    if _describe(value) != description:
        raise KeyError(description)
    return value
