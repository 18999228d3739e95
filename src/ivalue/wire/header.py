"""The first frame of a message: a fixed preamble, then the tables in MessagePack.

docs/wire-format.md specifies the format. Version 1 never changes its meaning.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import ormsgpack

from ivalue.errors import WireError
from ivalue.limits import Limits

Frame: TypeAlias = bytes | memoryview

MAGIC, VERSION = b"\x89IVW", 1
POOL_ALIGNMENT = 16
RECORD_REFERENCE, ARRAY_REFERENCE, TUPLE_REFERENCE = 0, 1, 2
"""The MessagePack extension types whose data is the number of a record, an array or a tuple."""


class _References(dict[int, ormsgpack.Ext]):
    """The references of one sort by number. The first few, which every message uses, are kept."""

    def __init__(self, sort: int) -> None:
        self._sort = sort
        self.update({number: self[number] for number in range(1024)})

    def __missing__(self, number: int) -> ormsgpack.Ext:
        return ormsgpack.Ext(self._sort, number.to_bytes(4))


RECORD_REFERENCES, ARRAY_REFERENCES = _References(RECORD_REFERENCE), _References(ARRAY_REFERENCE)

# In the host's byte order, as tensor data is: hosts that differ in it refuse each other's version.
_PREAMBLE = struct.Struct("=4sIQ")
_PREAMBLE_BYTES = _PREAMBLE.size


def write_header(tables: tuple[Any, ...]) -> bytes:
    body = ormsgpack.packb(tables)
    return _PREAMBLE.pack(MAGIC, VERSION, len(body)) + body


def read_header(data: Frame, bounds: Limits) -> tuple[int, list[Any]]:
    """Return the size and the tables of the header that `data` starts with."""
    if len(data) < _PREAMBLE_BYTES:
        raise WireError(f"expected the header of a message, got only {len(data)} bytes")
    magic, version, size = _PREAMBLE.unpack_from(data)
    if magic != MAGIC:
        raise WireError(
            f"expected the header of a message, got bytes that start with {magic!r}: "
            "this is no ivalue message, or its frames are out of order"
        )
    if version != VERSION:
        raise WireError(
            f"the message has format version {version}, and this release reads version {VERSION}"
        )
    if size > bounds.header_bytes:
        raise bounds.exceeded("header_bytes", f"a message header of {size} bytes")
    end = _PREAMBLE_BYTES + size
    if end > len(data):
        raise WireError(f"the header is short: expected {end} bytes, got {len(data)}")
    try:
        tables = ormsgpack.unpackb(data[_PREAMBLE_BYTES:end])
    except ValueError as error:
        raise WireError(f"the header is damaged: {error}") from None
    if type(tables) is not list or len(tables) != 5:
        raise WireError("the header is damaged: expected five tables")
    return end, tables


def leading_sizes(data: Frame) -> Iterator[int]:
    """Yield the first table, the sizes of the frames, of a header that is too long to unpack."""
    at = _PREAMBLE_BYTES + 1  # past the mark of the array of tables

    def number(small: range, widths: dict[int, int]) -> int:
        nonlocal at
        mark = data[at] if at < len(data) else -1
        width = widths.get(mark, 0)
        at += 1 + width
        if not width and mark not in small:
            raise WireError("the header is damaged: expected sizes of frames")
        return int.from_bytes(data[at - width : at]) if width else mark - small.start

    for _ in range(number(range(0x90, 0xA0), {0xDC: 2, 0xDD: 4})):
        yield number(range(0x80), {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8})
