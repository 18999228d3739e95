"""The safetensors format: the length of a JSON header, the header, and the data."""

from __future__ import annotations

import json
import math
import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.formats.bulk import Placed, unchecked_arrays
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.formats.unread import UnreadBytes, ViewRef
from ivalue.storage.source import Source
from ivalue.tensors.views import is_shape
from ivalue.types.dtypes import DType, find_dtype, numpy_dtype

_DTYPES = {dtype.safetensors_name: dtype for dtype in DType if dtype.safetensors_name}
_NOT_IN_TORCH = ("F6_E2M3", "F6_E3M2")
_LENGTH_BYTES = 8
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


def _table(pairs: Any) -> dict[str, Any]:
    if type(pairs) is not tuple:
        raise FormatError(f"expected a JSON object, got {describe(pairs)}")
    table = dict(pairs)
    if len(table) < len(pairs):
        raise FormatError("the safetensors header has a name twice")
    return table


def _read_header(source: Source) -> tuple[dict[str, Any], int]:
    """Return the header, whose inner objects are still tuples of pairs, and where it ends."""
    size = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    source.require(_LENGTH_BYTES, size, "its header")
    limits.current().check("header_bytes", size, "the safetensors header")
    try:
        pairs = _DECODER.decode(source.read(_LENGTH_BYTES, size).decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    return _table(pairs), _LENGTH_BYTES + size


@lru_cache(maxsize=1024, typed=True)  # a file has few
def _layout(spelled: Any, *shape: Any) -> tuple[int, np.dtype[Any], tuple[int, ...]]:
    """Return the size in bytes, the dtype and the shape of the array that a header describes."""
    if not is_shape(shape):
        raise TypeError
    if (dtype := _DTYPES.get(spelled)) is None:
        error = UnreadFormatError if spelled in _NOT_IN_TORCH else FormatError
        raise error(f"expected a dtype that torch has, got {brief(spelled)}")
    if spelled == "F4":  # the header counts halves of bytes, and torch counts pairs of them
        if not shape or shape[-1] % 2:
            raise UnreadFormatError(f"expected an even last dimension for F4, got {brief(shape)}")
        shape = (*shape[:-1], shape[-1] // 2)
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise FormatError(f"no array can have the shape {brief(shape)}")
    return math.prod(shape) * dtype.itemsize, numpy_dtype(dtype), shape


@cache
def _dtype_of(dtype: np.dtype[Any]) -> DType:
    found = find_dtype(dtype)
    assert found is not None
    return found


def _entry(pairs: Any, base: int) -> Placed:
    """Return where in the file a tensor lies, whose offsets count from `base`."""
    fields = _table(pairs)
    try:
        spelled, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        if not (type(start) is type(end) is int and type(shape) is list and type(spelled) is str):
            raise TypeError
        size, dtype, shape = _layout(spelled, *shape)
    except Error:
        raise
    except (KeyError, TypeError, ValueError):
        raise FormatError(
            f"expected a dtype, a shape and two offsets, got {brief(fields)}"
        ) from None
    if size != end - start:
        raise FormatError(f"{brief(end - start)} bytes do not hold {dtype} of shape {brief(shape)}")
    return base + start, size, dtype, shape


def _read_metadata(pairs: Any) -> dict[str, str]:
    metadata = {} if pairs is None else _table(pairs)
    if not all(type(text) is str for text in metadata.values()):
        raise FormatError(f"expected metadata that maps text to text, got {brief(metadata)}")
    return metadata


def read_safetensors(source: Source, reading: Reading) -> tuple[dict[str, Any], int]:
    """Return the tensors by name, in the order of the header, and where their data ends."""
    header, base = _read_header(source)
    reading.metadata |= _read_metadata(header.pop("__metadata__", None))
    reached = base
    try:
        for name, pairs in header.items():
            header[name] = _entry(pairs, base)
        names = sorted(header, key=lambda name: header[name][:2])
        for name in names:
            start, size, _, _ = header[name]
            if start != reached:
                problem = f"data starts at {brief(start - base)}, expected {reached - base}"
                raise FormatError(f"the file is damaged: {problem}")
            if (reached := start + size) > source.size and not reading.salvages:
                source.require(start, size, "a tensor")
    except Error as error:
        error.at(name)
        raise
    placed = list(map(header.__getitem__, names))
    reading.nesting.parsed -= reached - base
    arrays: list[Any]
    if reading.access is Access.SKIPPED:
        arrays = [
            ViewRef(UnreadBytes(source, start, size, reading), _dtype_of(dtype), 0, shape)
            for start, size, dtype, shape in placed
        ]
    else:
        arrays = unchecked_arrays(source, placed, reading)
        arrays = arrays if reading.torch is None else list(map(reading.adopt, arrays))
    header.update(zip(names, arrays, strict=True))
    return header, reached
