"""The table of contents of a zip file.

`zipfile` is several times slower on thousands of records, and reads the last of several joined
archives as if it were the only one.
"""

from __future__ import annotations

import stat
import struct
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

from ivalue import limits
from ivalue.errors import FormatError, brief
from ivalue.formats.reading import UnreadFormatError
from ivalue.formats.zip.headers import (
    END,
    END64,
    ENTRY,
    EXTRA_FIELD,
    FULL_32,
    LOCAL_HEADER,
    LOCATOR,
    STORED,
    ZIP64_TAG,
)
from ivalue.storage.source import Source, joined_archives

_END, _END64 = END.only("count size start"), END64.only("count size start")
_LOCATOR = LOCATOR.only("offset")
_ENTRY = ENTRY.only(
    "flags method crc stored_size size name_length extra_length comment_length mode offset"
)
_LONGEST_COMMENT = 0xFFFF
_ENCRYPTED = 1
_SETTINGS_BYTES = 4 << 10


class Record:
    """One member. Its local header is at `offset`, and it must end by `limit`."""

    __slots__ = ("crc", "entry", "limit", "method", "name", "offset", "size", "stored_size")
    # It has no `__init__`: a call for each of thousands would double the time to make them.
    name: bytes
    method: int
    crc: int
    size: int
    stored_size: int
    offset: int
    limit: int
    entry: int
    """Where in the directory it is listed."""

    def with_crc(self, crc: int) -> Record:
        other = Record()
        other.name, other.method, other.crc = self.name, self.method, crc
        other.size, other.stored_size = self.size, self.stored_size
        other.offset, other.limit = self.offset, self.limit
        return other

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"the record {brief(self.name.decode(errors='replace'))} {problem}")

    def unread(self, problem: str) -> FormatError:
        """Like `damaged`, for a record that may be sound."""
        return UnreadFormatError(*self.damaged(problem).args)


class Directory(NamedTuple):
    records: list[Record]
    """In the order in which they lie in the file."""
    start: int
    spare_bytes: int
    """The size of its comments, and of what follows it."""
    links: Collection[Record] = ()
    """The records that are marked as symbolic links. Their content is where they lead."""


def _damaged(problem: str) -> FormatError:
    return FormatError(f"the zip directory is damaged: {problem}")


def _find_end(source: Source) -> int:
    for length in (_END.size, _END.size + _LONGEST_COMMENT):
        start = max(source.size - length, 0)
        tail = source.peek(start, length)
        found = tail.rfind(END.signature, 0, max(len(tail) - _END.size + 4, 0))
        if found >= 0:
            return start + found
    raise FormatError(
        f"the file is cut off: it starts as a zip archive, but its {source.size} bytes "
        "do not end with a zip directory"
    )


def read_directory(source: Source) -> Directory:
    """Parse the directory, and check that it belongs to this file and that no records overlap."""
    end = _find_end(source)
    _, count, size, start = _END.unpack(source.read(end, _END.size))
    spare = source.size - end - _END.size
    if spare and source.peek(end + _END.size, 4) == LOCAL_HEADER.signature:
        raise joined_archives()
    shift = None
    if end >= _LOCATOR.size + _END64.size:
        zip64 = source.read(end - _LOCATOR.size - _END64.size, _LOCATOR.size + _END64.size)
        signature, claimed = _LOCATOR.unpack_from(zip64, _END64.size)
        if signature == LOCATOR.signature:
            end -= len(zip64)
            shift = end - claimed
            signature, count, size, start = _END64.unpack_from(zip64)
            if signature != END64.signature:
                raise _damaged("its zip64 end record is missing")
    gap = end - size - start
    if gap > 0 and shift in (None, gap) and source.peek(gap, 4) == LOCAL_HEADER.signature:
        raise joined_archives()
    if gap or shift:
        raise _damaged(f"it should end at byte {start + size}, but ends at byte {end}")
    limits.current().check("header_bytes", size, "the zip directory")
    # torch's last records are a few short settings, which the same request can bring.
    source.prefetch([(max(start - _SETTINGS_BYTES, 0), min(start, _SETTINGS_BYTES) + size)])
    records, comments, links = _parse_entries(source.read(start, size))
    if (len(records) - count) % 0x10000:  # some writers let the count wrap
        raise _damaged(f"it counts {count} records and lists {len(records)}")
    records.sort(key=attrgetter("offset"))
    limit, fixed = start, LOCAL_HEADER.size
    for record in reversed(records):
        if record.offset + fixed + len(record.name) + record.stored_size > limit:
            raise record.damaged("overlaps the next part of the archive")
        record.limit, limit = limit, record.offset
    return Directory(records, start, spare + comments, links)


def _parse_entries(data: bytes) -> tuple[list[Record], int, set[Record]]:
    links: set[Record] = set()
    records, at, end, comments = list[Record](), 0, len(data), 0
    unpack, fixed, expected = _ENTRY.unpack_from, ENTRY.size, ENTRY.signature
    try:
        while at < end:
            record = Record()
            (
                signature, flags, record.method, record.crc, record.stored_size, record.size,
                named, extra, comment, mode, record.offset,
            ) = unpack(data, at)  # fmt: skip
            if signature != expected:
                raise _damaged(f"entry {len(records)} has no signature")
            record.entry = at
            at += fixed + named
            record.name = data[at - named : at]
            if extra:
                read_zip64_field(record, data[at : at + extra])
            if mode and stat.S_ISLNK(mode):
                links.add(record)
            if flags & _ENCRYPTED:
                raise record.unread("is encrypted")
            if record.size != record.stored_size and record.method == STORED:
                raise record.damaged("is damaged: it has two different sizes")
            records.append(record)
            at += extra + comment
            comments += comment
    except struct.error:
        raise _damaged(f"entry {len(records)} is incomplete") from None
    if at != end:
        raise _damaged("its last entry is incomplete")
    return records, comments, links


def read_zip64_field(record: Record, extra: bytes) -> None:
    at = 0
    while at + EXTRA_FIELD.size <= len(extra):
        tag, length = EXTRA_FIELD.unpack_from(extra, at)
        at += EXTRA_FIELD.size
        if tag == ZIP64_TAG:
            for field in ("size", "stored_size", "offset"):
                if getattr(record, field) == FULL_32:
                    setattr(record, field, struct.unpack_from("<Q", extra, at)[0])
                    at += 8
            return
        at += length
