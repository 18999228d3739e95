"""A zip archive of files, as a folder."""

from __future__ import annotations

import posixpath
from typing import Any

from ivalue.errors import FormatError
from ivalue.formats.bulk import as_array
from ivalue.formats.file_kinds import HEAD_BYTES, format_of
from ivalue.formats.reading import Reading
from ivalue.formats.zip.archive import storage_roots
from ivalue.formats.zip.directory import Record, read_directory
from ivalue.formats.zip.headers import STORED
from ivalue.formats.zip.record_data import RecordReader
from ivalue.storage.archives import LONGEST_NAME, MOST_LINKS, ArchiveFolder
from ivalue.storage.scratch import spooled_source
from ivalue.storage.source import Source


def content_of(record: Record, source: Source, reader: RecordReader) -> Source:
    """Return a record as a file. Only a compressed one is checked against its CRC."""
    if record.method != STORED:
        return spooled_source(reader.inflated(record), "")
    return source.part(reader.data_offsets([record])[0], record.size)


def _path_of(record: Record) -> str:
    return record.name.decode(errors="surrogateescape")


class ZipFolder(ArchiveFolder):
    """Stored members are read in place, and compressed ones are unpacked when they are opened.

    Links count where they lead to a member.
    """

    def __init__(self, source: Source, reading: Reading) -> None:
        super().__init__(source.name)
        self._source, self._reading, self._reader = source, reading, RecordReader(source)
        directory = read_directory(source)
        reading.nesting.count_members(len(directory.records))
        self._records = directory.records
        self._counted: set[Record] = set()
        self._opened: set[Record] = set()
        files = [r for r in directory.records if r.size or not r.name.endswith((b"/", b"\\"))]
        by_path = {posixpath.normpath(_path_of(record)): record for record in files}
        self._links = {
            record: posixpath.normpath(posixpath.join(posixpath.dirname(_path_of(record)), text))
            for record in directory.links
            if (text := self._link_text(record))
        }
        for record in files:
            target: Record | None = record
            for _ in range(MOST_LINKS):
                if target in self._links:
                    target = by_path.get(self._links[target])
            if target is None or target in self._links:
                self.add(_path_of(record), None, None)
            else:
                self.add(_path_of(record), target.size, target)
        if reading.audit is not None:
            for record in directory.records:
                self._count(record)
            reading.audit.check_zip(directory, self._reader)

    def _link_text(self, record: Record) -> str | None:
        """Return where a link leads, or None if the record is better taken for a file.

        Some programs unpack a link as a file, so an audit must read one that could be a pickle.
        """
        if not 0 < record.size <= LONGEST_NAME:
            return None
        self._count(record)
        try:
            text = self._reader.read([record])[record].tobytes().decode()
        except (FormatError, UnicodeDecodeError):  # opening it will tell
            return None
        return text if text.isprintable() and (text.isascii() or not self._reading.audit) else None

    def _count(self, record: Record) -> None:
        if record.method != STORED and record not in self._counted:
            self._counted.add(record)
            self._reading.nesting.expand(record.size, "the content of the archive")

    def check_names(self) -> None:
        """No CRC covers a name, but each record's own header repeats it."""
        self._reader.data_offsets(sorted(self._records, key=lambda record: record.offset))

    def open_member(self, member: Record) -> Source:
        self._count(member)
        if self._links and member in self._opened:  # few bytes could stand for many files
            self._reading.nesting.expand(member.size, "the content of the archive")
        self._opened.add(member)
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
        ordered = sorted(set(records), key=lambda record: record.offset)
        roots = storage_roots(self._source, self._reader, ordered, self._reading)
        arrays = {record: as_array(root) for record, root in roots.items()}
        return [arrays[record] for record in records]

    def head_of_member(self, member: Record, count: int) -> bytes:
        return self._reader.head(member, count)
