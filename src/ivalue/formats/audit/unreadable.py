"""Search a file that could not be read for dangerous names: other readers check less than we do."""

from __future__ import annotations

import zlib
from contextlib import suppress

from ivalue.errors import FormatError, LimitError
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.audit.pickles import START_BYTES, look_for_danger
from ivalue.formats.file_kinds import is_unmarked_pickle
from ivalue.formats.reading import Reading
from ivalue.formats.zip.headers import LOCAL_HEADER, STORED
from ivalue.storage.source import Source, SourceFile, source_in_memory

_HEADER = LOCAL_HEADER.only("method name_length extra_length")
_MOST_PICKLES = {"legacy": 5, "pickle": 100_000}
_MOST_BYTES = 32 << 20


def search_failed_file(
    source: Source, format: str | None, reading: Reading, audit: AuditLog
) -> None:
    if format == "zip":
        search_zip(source, reading, audit)
        return
    source = source.part(0, reading.nesting.searchable(source.size))
    if format in _MOST_PICKLES:
        look_for_danger(source, audit, _MOST_PICKLES[format])
    elif is_unmarked_pickle(source):
        look_for_danger(source, audit)
    else:
        look_for_danger(source.part(0, min(source.size, START_BYTES)), audit)


def search_zip(source: Source, reading: Reading, audit: AuditLog) -> None:
    """Trace each pickle that the directory or a run of headers leads to, whatever its CRC."""
    import zipfile

    from ivalue.formats.zip.recovery import scan_directory

    offsets, room = set[int](), _MOST_BYTES
    with suppress(FormatError):
        found = scan_directory(source)
        offsets |= {found.start, *(record.offset for record in found.records)}
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        offsets |= {each.header_offset for each in zipfile.ZipFile(SourceFile(source)).infolist()}
    places = sorted(at for at in offsets if 0 <= at <= source.size - _HEADER.size)
    for at, limit in zip(places, [*places[1:], source.size], strict=False):
        _, method, named, extra = _HEADER.unpack(source.read(at, _HEADER.size))
        name = source.peek(at + _HEADER.size, named).lower()
        start = min(at + _HEADER.size + named + extra, limit)
        is_pickle = name.endswith(b".pkl")
        if b"/data/" in name and not is_pickle:
            continue
        content = source.part(start, min(limit - start, _MOST_BYTES if is_pickle else START_BYTES))
        with suppress(zlib.error, LimitError):
            if method != STORED:
                most = max(room, 1) if is_pickle else START_BYTES
                data = zlib.decompressobj(-15).decompress(content.read(0, content.size), most)
                content, room = source_in_memory(data), room - len(data)
                reading.nesting.parse(len(data), "the record")
            look_for_danger(content, audit)
