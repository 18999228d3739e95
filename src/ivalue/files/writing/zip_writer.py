"""Write the zip archives that torch reads: stored records under one folder, aligned for mmap."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Protocol

from isal.isal_zlib import crc32

from ivalue.errors import UnsupportedValueError, brief

ALIGNMENT = 64

_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<16s3L2H10xL")
_DESCRIPTOR = struct.Struct("<4s3L")
_WIDE_DESCRIPTOR = struct.Struct("<4sL2Q")
_WIDE_END = struct.Struct("<4sQ2H2L4Q")
_WIDE_END_LOCATOR = struct.Struct("<4sLQL")
_END = struct.Struct("<4s4H2LH")
# UTF-8 names, and the CRC after the data: so each byte is read once, and the sink need not seek.
_FLAGS = 0x808
_VERSION, _WIDE_VERSION = 20, 45
_DATE = 0x21  # 1980-01-01, so that equal values give equal bytes
_WORTH_A_THREAD = 2 << 20
_FULL_16, _FULL_32 = 0xFFFF, 0xFFFFFFFF
_ENTRY, _WIDE_ENTRY = (
    struct.pack("<4s6H", b"PK\1\2", version, version, _FLAGS, 0, 0, _DATE)
    for version in (_VERSION, _WIDE_VERSION)
)


@lru_cache(maxsize=1024)
def _local_header(name_length: int, misalignment: int, is_wide: bool) -> tuple[bytes, bytes]:
    """Return what goes before and after the name of a record, so that its data is aligned."""
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if is_wide else b""
    padding = -(misalignment + _LOCAL.size + name_length + len(extra) + 4) % ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    version = _WIDE_VERSION if is_wide else _VERSION
    fixed = _LOCAL.pack(b"PK\3\4", version, _FLAGS, 0, 0, _DATE, 0, 0, 0, name_length, len(extra))
    return fixed, extra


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
        """Write one record of `size` bytes from flat buffers of bytes."""
        path = (self._folder + name).encode()
        if len(path) > _FULL_16:
            raise UnsupportedValueError(f"the name of a record is too long: {brief(name)}")
        write, offset, length = self._write, self._offset, len(path)
        is_wide = size >= _FULL_32 or offset >= _FULL_32
        fixed, extra = _local_header(length, offset % ALIGNMENT, is_wide)
        write(header := fixed + path + extra)
        crc = 0
        for chunk in chunks:
            if len(chunk) < _WORTH_A_THREAD:
                crc = crc32(chunk, crc)
                write(chunk)
            else:
                crc = self._write_while_summing(chunk, crc)
        if is_wide:
            trailer = _WIDE_DESCRIPTOR.pack(b"PK\7\10", crc, size, size)
            entry = _CENTRAL.pack(_WIDE_ENTRY, crc, _FULL_32, _FULL_32, length, 28, _FULL_32)
            path += struct.pack("<2H3Q", 1, 24, size, size, offset)
        else:
            trailer = _DESCRIPTOR.pack(b"PK\7\10", crc, size, size)
            entry = _CENTRAL.pack(_ENTRY, crc, size, size, length, 0, offset)
        write(trailer)
        self._offset = offset + len(header) + size + len(trailer)
        self._directory.append(entry + path)

    def _write_while_summing(self, chunk: Any, crc: int) -> int:
        sums: list[int] = []
        summing = threading.Thread(target=lambda: sums.append(crc32(chunk, crc)))
        try:
            summing.start()
        except RuntimeError:  # there are no new threads for a save at exit
            summing.run()
        try:
            self._write(chunk)
        finally:
            if summing.ident is not None:
                summing.join()
        return sums[0]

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
