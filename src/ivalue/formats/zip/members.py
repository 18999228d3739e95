"""A zip archive of files, as a folder."""

from __future__ import annotations

from typing import Any

from ivalue.formats.file_kinds import HEAD_BYTES, format_of
from ivalue.formats.reading import Reading
from ivalue.formats.zip.archive import storage_roots
from ivalue.formats.zip.directory import Record, read_directory
from ivalue.formats.zip.headers import STORED
from ivalue.formats.zip.record_data import RecordReader
from ivalue.storage.archives import ArchiveFolder
from ivalue.storage.scratch import spooled_source
from ivalue.storage.source import Source


def content_of(record: Record, source: Source, reader: RecordReader) -> Source:
    """Return a record as a file. Only a compressed one is checked against its CRC."""
    if record.method != STORED:
        return spooled_source(reader.inflated(record), "")
    return source.part(reader.data_offsets([record])[0], record.size)


class ZipFolder(ArchiveFolder):
    """Stored members are read in place, and compressed ones are unpacked when they are opened."""

    def __init__(self, source: Source, reading: Reading) -> None:
        super().__init__(source.name)
        self._source, self._reading, self._reader = source, reading, RecordReader(source)
        directory = read_directory(source)
        reading.nesting.count_members(len(directory.records))
        for record in directory.records:
            if record.size or not record.name.endswith((b"/", b"\\")):
                self.add(record.name.decode(errors="surrogateescape"), record.size, record)
        self._counted: set[Record] = set()
        if reading.audit is not None:
            for record in directory.records:
                self._count(record)
            reading.audit.check_zip(directory, self._reader)

    def _count(self, record: Record) -> None:
        if record.method != STORED and record not in self._counted:
            self._counted.add(record)
            self._reading.nesting.expand(record.size, "the content of the archive")

    def open_member(self, member: Record) -> Source:
        self._count(member)
        content = content_of(member, self._source, self._reader)
        is_checked = self._reading.checks_all and member.method == STORED
        if is_checked and format_of(content.peek(0, HEAD_BYTES)) != "zip":  # which has its own CRCs
            self._reader.check([member])
        return content

    def storages(self, names: list[str]) -> list[Any]:
        """Return members that are tensor data, read as the storages of a checkpoint are."""
        records = list(map(self._member, names))
        for record in records:
            self._count(record)
        ordered = sorted(records, key=lambda record: record.offset)
        roots = storage_roots(self._source, self._reader, ordered, self._reading)
        return [roots[record] for record in records]

    def head_of_member(self, member: Record, count: int) -> bytes:
        return self._reader.head(member, count)
