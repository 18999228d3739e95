"""Write the zip archives that torch reads: stored records under one folder, aligned for mmap."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, Protocol

from isal.isal_zlib import crc32

from ivalue.errors import UnsupportedValueError, brief

ALIGNMENT = 64

_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_DESCRIPTOR = struct.Struct("<4s3L")
_WIDE_DESCRIPTOR = struct.Struct("<4sL2Q")
_WIDE_END = struct.Struct("<4sQ2H2L4Q")
_WIDE_END_LOCATOR = struct.Struct("<4sLQL")
_END = struct.Struct("<4s4H2LH")
# UTF-8 names, and the CRC after the data: so each byte is read once, and the sink need not seek.
_FLAGS = 0x808
_VERSION, _WIDE_VERSION = 20, 45
_DATE = 0x21  # 1980-01-01, so that equal values give equal bytes
_FULL_16, _FULL_32 = 0xFFFF, 0xFFFFFFFF
_PADDINGS = [b"FB" + struct.pack("<H", size) + b"Z" * size for size in range(ALIGNMENT)]


class Sink(Protocol):
    """A buffered binary stream: `write` takes all that it is given."""

    def write(self, data: Any, /) -> object: ...


class ZipWriter:
    """Writes records in one pass. The archive is valid only after `finish`."""

    def __init__(self, sink: Sink, folder: str = "archive") -> None:
        self._write = sink.write
        self._folder = folder + "/"
        self._offset = 0
        self._directory: list[bytes] = []

    def add(self, name: str, data: bytes) -> None:
        """Write one record."""
        self.add_chunks(name, len(data), (data,))

    def add_chunks(self, name: str, size: int, chunks: Iterable[Any]) -> None:
        """Write one record of `size` bytes from contiguous buffers."""
        path = (self._folder + name).encode()
        if len(path) > _FULL_16:
            raise UnsupportedValueError(f"the name of a record is too long: {brief(name)}")
        write, offset = self._write, self._offset
        is_wide = size >= _FULL_32 or offset >= _FULL_32
        version, short_size = (_WIDE_VERSION, _FULL_32) if is_wide else (_VERSION, size)
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if is_wide else b""
        extra += _PADDINGS[-(offset + _LOCAL.size + len(path) + len(extra) + 4) % ALIGNMENT]
        header = _LOCAL.pack(
            b"PK\3\4", version, _FLAGS, 0, 0, _DATE, 0, 0, 0, len(path), len(extra)
        ) + (path + extra)
        write(header)
        crc = 0
        for chunk in chunks:
            crc = crc32(chunk, crc)
            write(chunk)
        trailer = (_WIDE_DESCRIPTOR if is_wide else _DESCRIPTOR).pack(b"PK\7\10", crc, size, size)
        write(trailer)
        self._offset = offset + len(header) + size + len(trailer)

        extra = struct.pack("<2H3Q", 1, 24, size, size, offset) if is_wide else b""
        entry = _CENTRAL.pack(
            b"PK\1\2", version, version, _FLAGS, 0, 0, _DATE, crc, short_size, short_size,
            len(path), len(extra), 0, 0, 0, 0, _FULL_32 if is_wide else offset,
        )  # fmt: skip
        self._directory.append(entry + path + extra)

    def finish(self) -> None:
        """Write the central directory."""
        directory, count, start = b"".join(self._directory), len(self._directory), self._offset
        size, short_count = len(directory), min(count, _FULL_16)
        self._write(directory)
        self._write(
            _WIDE_END.pack(
                b"PK\6\6", 44, _WIDE_VERSION, _WIDE_VERSION, 0, 0, count, count, size, start
            )
            + _WIDE_END_LOCATOR.pack(b"PK\6\7", 0, start + size, 1)
            + _END.pack(
                b"PK\5\6", 0, 0, short_count, short_count,
                min(size, _FULL_32), min(start, _FULL_32), 0,
            )
        )  # fmt: skip
