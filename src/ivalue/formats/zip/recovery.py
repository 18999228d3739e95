"""Find the records of a zip file that has lost its directory, by their local headers."""

from __future__ import annotations

from ivalue.formats.zip.directory import Directory, Record, read_zip64_field
from ivalue.formats.zip.headers import DESCRIPTOR, DESCRIPTOR64, LOCAL_HEADER, STORED
from ivalue.storage.source import Source

_HEADER = LOCAL_HEADER.only("flags method crc stored_size size name_length extra_length")
_DESCRIPTORS = [part.only("crc stored_size size") for part in (DESCRIPTOR, DESCRIPTOR64)]
_HAS_DESCRIPTOR = 8
_FIRST_STEP, _LONGEST_STEP = 1 << 10, 4 << 20


def scan_directory(source: Source) -> Directory:
    """Return the records up to the first that is not whole."""
    records, at = list[Record](), 0
    while (record := _record_at(source, at)) is not None:
        records.append(record)
        at = record.limit
    return Directory(records, at, source.size - at)


def _record_at(source: Source, offset: int) -> Record | None:
    head = source.peek(offset, _HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(LOCAL_HEADER.signature):
        return None
    record = Record()
    _, flags, record.method, record.crc, record.stored_size, record.size, named, extra = (
        _HEADER.unpack(head)
    )
    fields = source.peek(offset + _HEADER.size, named + extra)
    record.name, record.offset = fields[:named], offset
    start = offset + _HEADER.size + named + extra
    if start > source.size:
        return None
    if flags & _HAS_DESCRIPTOR:
        is_whole = _find_descriptor(source, start, record)
    else:
        read_zip64_field(record, fields[named:] + bytes(24))  # a damaged field may be short
        record.limit = start + record.stored_size
        is_whole = record.limit <= source.size
    has_one_size = record.method != STORED or record.size == record.stored_size
    return record if is_whole and has_one_size else None


def _find_descriptor(source: Source, start: int, record: Record) -> bool:
    """Complete `record` from the descriptor after its data. torch gives its size nowhere else."""
    at, step = start, _FIRST_STEP
    while at < source.size:
        data = source.peek(at, step + DESCRIPTOR64.size + 2)
        found = -1
        while (found := data.find(DESCRIPTOR.signature, found + 1, step + 3)) >= 0:
            for layout in _DESCRIPTORS:
                end = found + layout.size
                # Only what follows tells the two widths apart: a header, or the file's end.
                if end <= len(data) and b"PK".startswith(data[end : end + 2]):
                    _, crc, stored_size, size = layout.unpack_from(data, found)
                    if stored_size == at + found - start:
                        record.crc, record.stored_size, record.size = crc, stored_size, size
                        record.limit = at + end
                        return True
        at, step = at + step, min(step * 4, _LONGEST_STEP)
    return False
