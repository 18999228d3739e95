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
from ivalue.formats.bulk import Placed, start_and_end, unchecked_arrays
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.formats.safetensors import METADATA
from ivalue.formats.unread import UnreadBytes, ViewRef
from ivalue.storage.source import Source
from ivalue.tensors.views import is_shape
from ivalue.types.dtypes import DType, find_dtype, numpy_dtype

_DTYPES = {dtype.safetensors_name: dtype for dtype in DType if dtype.safetensors_name}
_NOT_IN_TORCH = ("F6_E2M3", "F6_E3M2")
_LENGTH_BYTES = 8
_STRINGS_PER_TENSOR = 5  # its name, the names of its three fields, and its dtype


def _table_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise FormatError("the safetensors header has a name twice")
    return table


_decode = json.JSONDecoder().decode
_decode_refusing_repeats = json.JSONDecoder(object_pairs_hook=_table_of).decode


def _not_an_object(value: Any) -> FormatError:
    return FormatError(f"expected a JSON object, got {describe(value)}")


def _count_strings(text: bytes) -> int:
    """Return the number of strings in valid JSON."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return text.count(b'"') // 2


def _read_header(source: Source) -> tuple[dict[str, Any], dict[str, str], int]:
    """Return the entries of the tensors, the metadata, and where the header ends."""
    size = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    source.require(_LENGTH_BYTES, size, "its header")
    limits.current().check("header_bytes", size, "the safetensors header")
    text = source.read(_LENGTH_BYTES, size)
    try:
        if type(entries := _decode(text.decode())) is not dict:
            raise _not_an_object(entries)
        has_metadata = METADATA in entries
        metadata = _checked_metadata(entries.pop(METADATA, None))
        # Looking for repeated names is slow, and each would be a string beyond the needed ones.
        needed = has_metadata + 2 * len(metadata) + _STRINGS_PER_TENSOR * len(entries)
        if _count_strings(text) != needed:
            _decode_refusing_repeats(text.decode())
    except Error:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    return entries, metadata, _LENGTH_BYTES + size


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if metadata is None:
        return {}
    if type(metadata) is not dict:
        raise _not_an_object(metadata)
    if not {str}.issuperset(map(type, metadata.values())):
        raise FormatError(f"expected metadata that maps text to text, got {brief(metadata)}")
    return metadata


@lru_cache(maxsize=1024, typed=True)  # a file has few
def _layout(dtype_name: Any, *shape: Any) -> tuple[int, np.dtype[Any], tuple[int, ...]]:
    """Return the size in bytes, the dtype and the shape of the array that a header describes."""
    if type(dtype_name) is not str or not is_shape(shape):
        raise TypeError
    if (dtype := _DTYPES.get(dtype_name)) is None:
        error = UnreadFormatError if dtype_name in _NOT_IN_TORCH else FormatError
        raise error(f"expected a dtype that torch has, got {brief(dtype_name)}")
    if dtype_name == "F4":  # the header counts halves of bytes, and torch counts pairs of them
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


def _placed(header: dict[str, Any], base: int) -> list[Placed]:
    """Return where in the file each tensor lies, whose offsets count from `base`."""
    placed = []
    for name, fields in header.items():
        try:
            if type(fields) is not dict:
                raise _not_an_object(fields)
            dtype_name, shape, (start, end) = (
                fields["dtype"],
                fields["shape"],
                fields["data_offsets"],
            )
            if not (type(start) is type(end) is int and type(shape) is list):
                raise TypeError
            size, dtype, shape = _layout(dtype_name, *shape)
            if size != end - start:
                raise FormatError(
                    f"{brief(end - start)} bytes do not hold {dtype} of shape {brief(shape)}"
                )
        except Error as error:
            raise error.at(name) from None
        except (KeyError, TypeError, ValueError):
            problem = f"expected a dtype, a shape and two offsets, got {brief(fields)}"
            raise FormatError(problem).at(name) from None
        placed.append((base + start, base + end, dtype, shape))
    return placed


def read_safetensors(source: Source, reading: Reading) -> tuple[dict[str, Any], int]:
    """Return the tensors by name, in the order of the header, and where their data ends."""
    header, metadata, base = _read_header(source)
    reading.metadata |= metadata
    names, placed, reached = list(header), _placed(header, base), base
    spans = list(map(start_and_end, placed))
    if spans != sorted(spans):  # most writers list the tensors in the order of their data
        order = sorted(range(len(spans)), key=spans.__getitem__)
        names, placed = [names[at] for at in order], [placed[at] for at in order]
    for name, (start, end, _, _) in zip(names, placed, strict=True):
        try:
            if start != reached:
                problem = f"data starts at {brief(start - base)}, expected {reached - base}"
                raise FormatError(f"the file is damaged: {problem}")
            if (reached := end) > source.size and not reading.salvages:
                source.require(start, end - start, "a tensor")
        except Error as error:
            raise error.at(name) from None
    reading.nesting.parsed -= reached - base
    arrays: list[Any]
    if reading.access is Access.SKIPPED:
        arrays = [
            ViewRef(UnreadBytes(source, start, end - start, reading), _dtype_of(dtype), 0, shape)
            for start, end, dtype, shape in placed
        ]
    else:
        arrays = unchecked_arrays(source, placed, reading)
        arrays = arrays if reading.torch is None else list(map(reading.adopt, arrays))
    header.update(zip(names, arrays, strict=True))
    return header, reached
