"""Write the zip archives that torch reads: stored records under one folder, aligned for mmap."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, Protocol

from isal.isal_zlib import crc32

from ivalue.errors import UnsupportedValueError, brief
from ivalue.formats.zip.headers import (
    DESCRIPTOR,
    DESCRIPTOR64,
    END,
    END64,
    ENTRY,
    EXTRA_FIELD,
    FULL_16,
    FULL_32,
    LOCAL_HEADER,
    LOCATOR,
    ZIP64_TAG,
    Part,
)
from ivalue.storage.threads import BYTES_PER_THREAD, in_parallel

ALIGNMENT = 64

# UTF-8 names, and the CRC after the data: so each byte is read once, and the sink need not seek.
_FLAGS = 0x808
_VERSION, _WIDE_VERSION = 20, 45
_DATE = 0x21  # 1980-01-01, so that equal values give equal bytes
_PADDING_TAG = int.from_bytes(b"FB", "little")  # as torch marks it


def _packer(part: Part, names: str, *first: int) -> Callable[..., bytes]:
    """Return the function that packs these fields of `part`, of which the `first` are given."""
    return partial(part.only(names).pack, part.signature, *first)


_pack_header = _packer(LOCAL_HEADER, "version flags date name_length extra_length")
_pack_descriptor = _packer(DESCRIPTOR, "crc stored_size size")
_pack_descriptor64 = _packer(DESCRIPTOR64, "crc stored_size size")
_pack_entry, _pack_entry64 = (
    _packer(
        ENTRY,
        "made_by version flags date crc stored_size size name_length extra_length offset",
        *(version, version, _FLAGS, _DATE),
    )
    for version in (_VERSION, _WIDE_VERSION)
)
_pack_end = _packer(END, "on_disk count size start")
_pack_end64 = _packer(
    END64,
    "length made_by version on_disk count size start",
    *(END64.size - 12, _WIDE_VERSION, _WIDE_VERSION),  # the length counts what follows it
)
_pack_locator = _packer(LOCATOR, "offset disks")


def _zip64_field(*numbers: int) -> bytes:
    return EXTRA_FIELD.pack(ZIP64_TAG, 8 * len(numbers)) + struct.pack(
        f"<{len(numbers)}Q", *numbers
    )


@lru_cache(maxsize=1024)
def _local_header(name_length: int, misalignment: int, is_wide: bool) -> tuple[bytes, bytes]:
    """Return what goes before and after the name of a record, so that its data is aligned."""
    extra = _zip64_field(0, 0) if is_wide else b""
    used = misalignment + LOCAL_HEADER.size + name_length + len(extra) + EXTRA_FIELD.size
    padding = -used % ALIGNMENT
    extra += EXTRA_FIELD.pack(_PADDING_TAG, padding) + b"Z" * padding
    version = _WIDE_VERSION if is_wide else _VERSION
    return _pack_header(version, _FLAGS, _DATE, name_length, len(extra)), extra


class Sink(Protocol):
    """A buffered binary stream: `write` takes all that it is given."""

    def write(self, data: Any, /) -> object: ...


class ZipWriter:
    """Writes records in one pass. The archive is valid only after `finish`."""

    def __init__(self, sink: Sink, folder: str = "archive") -> None:
        self._write = sink.write
        self._folder = folder + "/"
        self._offset = 0
        self._trailer = b""  # of the last record, to be written in one call with what follows
        self._directory: list[bytes] = []

    def add(self, name: str, data: bytes) -> None:
        """Write one record."""
        self.add_chunks(name, len(data), (data,))

    def add_chunks(self, name: str, size: int, chunks: Iterable[Any]) -> None:
        """Write one record of `size` bytes from flat buffers of bytes."""
        path = (self._folder + name).encode()
        if len(path) > FULL_16:
            raise UnsupportedValueError(f"the name of a record is too long: {brief(name)}")
        write, offset, length = self._write, self._offset, len(path)
        is_wide = size >= FULL_32 or offset >= FULL_32
        fixed, extra = _local_header(length, offset % ALIGNMENT, is_wide)
        write(b"".join((self._trailer, fixed, path, extra)))
        crc = 0
        for chunk in chunks:
            if len(chunk) < BYTES_PER_THREAD:
                crc = crc32(chunk, crc)
                write(chunk)
            else:
                steps: list[Any] = [partial(write, chunk), partial(crc32, chunk, crc)]
                _, crc = in_parallel(lambda step: step(), steps, 2 * len(chunk))
        if is_wide:
            trailer, wide = _pack_descriptor64(crc, size, size), _zip64_field(size, size, offset)
            entry = _pack_entry64(crc, FULL_32, FULL_32, length, len(wide), FULL_32)
            path += wide
        else:
            trailer = _pack_descriptor(crc, size, size)
            entry = _pack_entry(crc, size, size, length, 0, offset)
        self._offset = offset + len(fixed) + length + len(extra) + size + len(trailer)
        self._trailer = trailer
        self._directory.append(entry + path)

    def finish(self) -> None:
        """Write the central directory."""
        directory, count, start = b"".join(self._directory), len(self._directory), self._offset
        size, short_count = len(directory), min(count, FULL_16)
        self._write(self._trailer + directory)
        self._write(
            _pack_end64(count, count, size, start)
            + _pack_locator(start + size, 1)
            + _pack_end(short_count, short_count, min(size, FULL_32), min(start, FULL_32))
        )
