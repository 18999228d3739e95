"""The record of a storage that is left in its zip file."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from isal import isal_zlib

from ivalue.formats.reading import Reading
from ivalue.formats.unread import UnreadBytes
from ivalue.formats.zip.directory import Record
from ivalue.formats.zip.headers import STORED
from ivalue.formats.zip.record_data import RecordReader
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array

_FURTHEST_AHEAD, _MOST_AHEAD = 64 << 20, 256


class UnreadRecords:
    """What the unread records of one archive share."""

    def __init__(self, source: Source, reader: RecordReader, reading: Reading) -> None:
        self.source, self.reader, self.reading = source, reader, reading
        self.lock = threading.Lock()
        self._inflated: dict[Record, Array] = {}

    def inflated(self, record: Record) -> Array:
        """Return a compressed record whole. The last is kept, since parts cannot be read alone."""
        if record not in (kept := self._inflated):
            kept = self._inflated = self.reader.read([record])
        return kept[record]


class UnreadRecord(UnreadBytes):
    """Reads that go through the record add up to its CRC, and so save a second pass.

    They need only be roughly in order, as those of several threads are.
    """

    def __init__(self, record: Record, shared: UnreadRecords) -> None:
        self.source, self.nbytes, self._files = shared.source, record.size, shared.reading.files
        self._record, self._shared = record, shared
        self.crc = record.crc
        self._reached = self._crc = 0
        self._ahead: dict[int, tuple[int, int]] = {}  # the size and the CRC of reads, by start
        self._is_checked = not record.crc

    @cached_property
    def offset(self) -> int:  # type: ignore[override]
        return self._shared.reader.data_offsets([self._record])[0]

    @property
    def is_mappable(self) -> bool:
        return self.source.is_mappable and self._record.method == STORED

    def _read_all(self, storages: Sequence[Any]) -> list[Array]:
        records = [each._record for each in storages]
        contents = self._shared.reader.read(sorted(records, key=lambda record: record.offset))
        for each in storages:
            each._is_checked = True
        return [contents[record] for record in records]

    def _read(self, start: int, count: int) -> Array:
        record, shared = self._record, self._shared
        if count == self.nbytes:
            data = shared.reader.read([record])[record]
        elif record.method != STORED:
            data = shared.inflated(record)[start : start + count].copy()
        else:
            data = super()._read(start, count)
            self._add_to_crc(data, start)
            return data
        self._is_checked = True
        return data

    def _read_into(self, target: Array, start: int) -> None:
        if len(target) == self.nbytes:
            self._shared.reader.check([self._record], [target])
            self._is_checked = True
        else:
            super()._read_into(target, start)
            self._add_to_crc(target, start)

    def _add_to_crc(self, data: Array, start: int) -> None:
        if self._is_checked or not 0 <= start - self._reached <= _FURTHEST_AHEAD:
            return
        crc = isal_zlib.crc32(data.data)
        with self._shared.lock:
            if len(ahead := self._ahead) >= _MOST_AHEAD:  # they are not coming in order
                ahead.clear()
            ahead[start] = len(data), crc
            while self._reached in ahead:
                count, crc = ahead.pop(self._reached)
                self._crc = isal_zlib.crc32_combine(self._crc, crc, count)
                self._reached += count
            self._is_checked |= (self._reached, self._crc) == (self.nbytes, self.crc)

    def _check(self) -> None:
        if not self._is_checked:
            self._shared.reader.check([self._record])
            self._is_checked = True
