"""The safetensors format: the length of a JSON header, the header, and the data."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.files.bulk import unchecked_roots
from ivalue.files.reading import Reading
from ivalue.files.source import Source
from ivalue.tensors.bridge import Array
from ivalue.types.dtypes import DType, numpy_dtype

_DTYPES = {dtype.safetensors_name: dtype for dtype in DType if dtype.safetensors_name}
_LENGTH_BYTES = 8

_Entry = tuple[int, int, str, np.dtype[Any], list[int]]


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
        pairs = json.loads(source.read(_LENGTH_BYTES, size).decode(), object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    return _table(pairs), _LENGTH_BYTES + size


def _entry(name: str, pairs: Any) -> _Entry:
    """Return where a tensor's data starts and ends, and its name, dtype and shape."""
    fields, count = _table(pairs), 1
    try:
        spelled, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        dtype = _DTYPES.get(spelled)
        if (
            type(start) is not int
            or type(end) is not int
            or type(shape) is not list
            or len(shape) > 64
        ):
            raise TypeError
        for length in shape:
            if type(length) is not int or length < 0:
                raise TypeError
            count *= length
    except (KeyError, TypeError, ValueError):
        raise FormatError(
            f"expected a dtype, a shape and two offsets, got {brief(fields)}"
        ) from None
    if dtype is None:
        raise FormatError(f"expected a dtype that torch has, got {brief(spelled)}")
    if spelled == "F4":  # the header counts halves of bytes, and torch counts pairs of them
        if not shape or shape[-1] % 2:
            raise FormatError(f"expected an even last dimension for F4, got {brief(shape)}")
        shape, count = [*shape[:-1], shape[-1] // 2], count // 2
    if count * dtype.itemsize != end - start:
        raise FormatError(f"{brief(end - start)} bytes do not hold {dtype} of shape {brief(shape)}")
    return start, end, name, numpy_dtype(dtype), shape


def _read_metadata(pairs: Any) -> dict[str, str]:
    metadata = {} if pairs is None else _table(pairs)
    if not all(type(text) is str for text in metadata.values()):
        raise FormatError(f"expected metadata that maps text to text, got {brief(metadata)}")
    return metadata


def read_safetensors(source: Source, reading: Reading) -> tuple[dict[str, Any], int]:
    """Return the tensors by name, in the order of the header, and where their data ends."""
    header, base = _read_header(source)
    reading.metadata |= _read_metadata(header.pop("__metadata__", None))
    placed, spans, reached = [], [], 0
    try:
        for name, pairs in header.items():
            placed.append(_entry(name, pairs))
        placed.sort()
        for start, end, name, _, _ in placed:  # noqa: B007 - an error is given the name
            if start != reached:
                problem = f"data starts at {brief(start)}, expected {reached}"
                raise FormatError(f"the file is damaged: {problem}")
            source.require(base + start, end - start, "a tensor")
            spans.append((base + start, end - start))
            reached = end
        roots = unchecked_roots(source, spans, reading)
        for (_, _, name, dtype, shape), root in zip(placed, roots, strict=True):
            header[name] = reading.adopt(_shaped(root, dtype, shape))
    except Error as error:
        error.at(name)
        raise
    return header, base + reached


def _shaped(root: Array, dtype: np.dtype[Any], shape: list[int]) -> Array:
    try:
        return np.ndarray(shape, dtype, root)
    except (ValueError, OverflowError):
        raise FormatError(f"no array can have the shape {brief(shape)}") from None
