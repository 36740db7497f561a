"""Compression of large results. Small ones are stored as plain arrays, and read back exactly."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numcodecs import BitRound, Blosc

_MAX_PLAIN_BYTES = 80_000_000
_MIN_COMPRESSED_BYTES = 100_000
_CHUNK_SIZE = 2**24  # values; Blosc takes at most 2 GB at once
_CODEC = Blosc(cname="zstd", clevel=1, shuffle=Blosc.SHUFFLE, blocksize=2**21)

# Mantissa bits that are kept of a float. With n bits, the relative error is at most 2 ** -(n + 1).
_FIT_BITS, _PVALUE_BITS, _TABLE_BITS = 15, 15, 7
_EXACT_RANK_COUNT = 1000
_EXACT_BELOW_PVALUE = 0.05


def compress_result(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a packed result, with its arrays rounded and compressed if together they are large.

    Integers, such as ranks and votes, are exact. So are all values of a feature that is selected, significant, or near
    either end of a group's ranking.
    """
    sizes: list[int] = []

    def measure(_: str, array: np.ndarray) -> np.ndarray:
        sizes.append(array.nbytes)
        return array

    entry = _map_arrays(entry, measure)  # which also turns deferred mappings into dicts
    if sum(sizes) <= _MAX_PLAIN_BYTES or is_compressed(entry["consensus"]["rank"]):
        return dict(entry)
    is_exact = (
        entry["selection"]["selected"].any(axis=0)
        | (entry["consensus"]["rank"].min(axis=0) <= _EXACT_RANK_COUNT)
        | (entry["evidence"]["log10_pval_adj"] <= np.log10(_EXACT_BELOW_PVALUE))
    )

    def compress_table(name: str, array: np.ndarray) -> Any:
        if array.shape[-2:] == is_exact.shape:
            array = np.where(is_exact, array, _round(array, _PVALUE_BITS if "pval" in name else _TABLE_BITS))
        return _compress(array)

    def compress_source(_: str, array: np.ndarray) -> Any:
        return _compress(_round(array, _FIT_BITS) if array.ndim > 1 else array)

    compressors: dict[str, Callable[[str, np.ndarray], Any]] = {
        **dict.fromkeys(["consensus", "evidence", "selection"], compress_table),
        **dict.fromkeys(["fit", "member_weights"], compress_source),
        "pinned_weights": lambda _, array: _compress(_round(array, _TABLE_BITS)),
    }
    return {name: _map_arrays(part, compressors[name]) if name in compressors else part for name, part in entry.items()}


def is_compressed(stored: Any) -> bool:
    """Return whether this is one compressed array."""
    return isinstance(stored, Mapping) and "blosc" in stored and "header" in stored


def decompress(stored: Mapping[str, Any]) -> np.ndarray:
    """Return the array that :func:`compress_result` compressed."""
    header = json.loads(str(stored["header"]))
    array = np.empty(header["shape"], header["dtype"])
    chunks = np.split(np.asarray(stored["blosc"]), np.cumsum(header["chunk_bytes"])[:-1])
    for chunk, output in zip(chunks, _split_into_chunks(array), strict=True):
        _CODEC.decode(chunk, output)
    return array


def _compress(array: np.ndarray) -> Any:
    if array.nbytes < _MIN_COMPRESSED_BYTES:
        return array
    chunks = [np.frombuffer(_CODEC.encode(chunk), np.uint8) for chunk in _split_into_chunks(array)]
    header = {"shape": array.shape, "dtype": array.dtype.str, "chunk_bytes": list(map(len, chunks))}
    return {"header": json.dumps(header), "blosc": np.concatenate(chunks)}


def _split_into_chunks(array: np.ndarray) -> list[np.ndarray]:
    return np.split(array.ravel(), range(_CHUNK_SIZE, array.size, _CHUNK_SIZE))


def _round(array: np.ndarray, bit_count: int) -> np.ndarray:
    if array.dtype.kind != "f" or array.itemsize < 4 or array.nbytes < _MIN_COMPRESSED_BYTES:
        return array
    return BitRound(bit_count).encode(np.ascontiguousarray(array)).view(array.dtype)


def _map_arrays(value: Any, function: Callable[[str, np.ndarray], Any], name: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _map_arrays(item, function, key) for key, item in value.items()}
    return function(name, value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value
