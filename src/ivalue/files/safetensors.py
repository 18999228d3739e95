"""The safetensors format: the length of a JSON header, the header, and the data."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.files.bulk import unchecked_roots
from ivalue.files.reading import Reading
from ivalue.files.source import Source
from ivalue.tensors.bridge import Array
from ivalue.types.dtypes import DType, numpy_dtype

_DTYPES = {dtype.safetensors_name: dtype for dtype in DType if dtype.safetensors_name}
_LENGTH_BYTES = 8
_ONLY_INTS = frozenset({int})


class _Entry(NamedTuple):
    start: int
    end: int
    dtype: DType
    shape: list[int]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise FormatError("the safetensors header has a name twice")
    return table


def _read_header(source: Source) -> tuple[dict[str, Any], int]:
    size = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    source.require(_LENGTH_BYTES, size, "its header")
    limits.current().check("header_bytes", size, "the safetensors header")
    try:
        header = json.loads(source.read(_LENGTH_BYTES, size).decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    return header, _LENGTH_BYTES + size


def _entry(fields: Any) -> _Entry:
    try:
        name, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        dtype = _DTYPES.get(name)
        is_valid = type(shape) is list and _ONLY_INTS.issuperset(map(type, (start, end, *shape)))
    except (KeyError, TypeError, ValueError):
        is_valid = False
    if not is_valid or len(shape) > 64 or (shape and min(shape) < 0):
        raise FormatError(f"expected a dtype, a shape and two offsets, got {describe(fields)}")
    if dtype is None:
        raise FormatError(f"expected a dtype that torch has, got {brief(name)}")
    if dtype is DType.float4_e2m1fn_x2:  # the header counts halves of bytes, and torch pairs
        if not shape or shape[-1] % 2:
            raise FormatError(f"expected an even last dimension for F4, got {brief(shape)}")
        shape = [*shape[:-1], shape[-1] // 2]
    if math.prod(shape) * dtype.itemsize != end - start:
        raise FormatError(f"{brief(end - start)} bytes do not hold {dtype} of shape {brief(shape)}")
    return _Entry(start, end, dtype, shape)


def _shaped(root: Array, entry: _Entry) -> Array:
    try:
        return root.view(numpy_dtype(entry.dtype)).reshape(entry.shape)
    except (ValueError, OverflowError):
        raise FormatError(f"no array can have the shape {brief(entry.shape)}") from None


def read_safetensors(source: Source, reading: Reading) -> tuple[dict[str, Any], int]:
    """Return the tensors by name, in the order of the header, and where their data ends."""
    header, base = _read_header(source)
    metadata = header.pop("__metadata__", None) or {}
    if type(metadata) is not dict or not all(type(text) is str for text in metadata.values()):
        raise FormatError(f"expected metadata that maps text to text, got {describe(metadata)}")
    reading.metadata |= metadata
    entries: dict[str, _Entry] = {}
    reached = 0
    try:
        for name, fields in header.items():
            entries[name] = _entry(fields)
        order = sorted(entries, key=lambda name: entries[name][:2])
        for name in order:
            start, end, _, _ = entries[name]
            if start != reached:
                raise FormatError(
                    f"the file is damaged: data starts at {brief(start)}, expected {reached}"
                )
            source.require(base + start, end - start, "a tensor")
            reached = end
    except Error as error:
        error.at(name)
        raise
    spans = [
        (base + entries[name].start, entries[name].end - entries[name].start) for name in order
    ]
    roots = dict(zip(order, unchecked_roots(source, spans, reading), strict=True))
    tensors = {name: reading.adopt(_shaped(roots[name], entry)) for name, entry in entries.items()}
    return tensors, base + reached
