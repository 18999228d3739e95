"""The content of the records of a zip file, inflated and checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from isal import isal_zlib

from ivalue.errors import FormatError
from ivalue.formats.bulk import (
    BYTE,
    LONG_RUN,
    WORTH_ALIGNING,
    Run,
    aligned_bytes,
    as_array,
    gathered,
    owned_array,
    read_runs,
)
from ivalue.formats.zip.directory import Record
from ivalue.formats.zip.headers import DEFLATED, FULL_16, LOCAL_HEADER, STORED
from ivalue.storage.media import Span
from ivalue.storage.source import Source
from ivalue.storage.threads import in_parallel, on_threads
from ivalue.tensors.bridge import Array

_INFLATE_STEP = 1 << 20
_SHORT = 1 << 10
_OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_PARSED = (b"/data.pkl", b"/constants.pkl")
_LOCAL_HEADER = LOCAL_HEADER.only("name_length extra_length")
_extent = attrgetter("offset", "limit")


def _longest_span(record: Record) -> Span:
    """Return the bytes that are sure to hold a record's local header and its data."""
    longest = LOCAL_HEADER.size + len(record.name) + FULL_16 + record.stored_size
    return record.offset, min(record.limit - record.offset, longest)


def _crc_fault(record: Record, crc: int) -> FormatError | None:
    # torch writes zero where it is told not to compute CRCs.
    if crc == record.crc or not record.crc:
        return None
    return record.damaged(f"is damaged: its CRC is {crc:08x}, expected {record.crc:08x}")


def _data_starts(records: Sequence[Record], data: Any, base: int) -> list[int]:
    """Check the local headers in a buffer that starts at `base`; return where in it each ends."""
    unpack, fixed, wanted = _LOCAL_HEADER.unpack_from, LOCAL_HEADER.size, LOCAL_HEADER.signature
    starts = []
    for record in records:
        signature, named, extra = unpack(data, at := record.offset - base)
        at += fixed + named
        if signature != wanted or data[at - named : at] != record.name:
            raise record.damaged("is damaged: its header does not match the zip directory")
        at += extra
        if base + at + record.stored_size > record.limit:
            raise record.damaged("overlaps the next part of the archive")
        starts.append(at)
    return starts


class RecordReader:
    """Reads records of one source."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.progress: Callable[[int], object] = lambda count: None

    def prefetch(self, records: Sequence[Record]) -> None:
        """Announce that the short records and the pickles among these are about to be read."""
        if self._source.is_remote:
            wanted = (r for r in records if r.size < _SHORT or r.name.endswith(_PARSED))
            self._source.prefetch([_longest_span(record) for record in wanted])

    def data_offsets(self, records: Sequence[Record]) -> list[int]:
        """Return where the stored bytes of each record start. Records come in the file's order."""
        fixed = LOCAL_HEADER.size + 1
        spans = ((r.offset, r.offset + fixed + len(r.name)) for r in records)
        return [
            base + at
            for group, data, base in gathered(self._source, records, spans)
            for at in _data_starts(group, data, base)
        ]

    def head(self, record: Record, count: int) -> bytes:
        """Return the first bytes of a record's content, unchecked."""
        (start,) = self.data_offsets([record])
        if record.method == STORED:
            return self._source.read(start, min(count, record.size))
        if record.method != DEFLATED:
            raise _unknown_method(record)
        inflater, head = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS), b""
        for at in range(0, record.stored_size, _SHORT):
            packed = self._source.read(start + at, min(_SHORT, record.stored_size - at))
            try:
                head += inflater.decompress(packed, count - len(head))
            except isal_zlib.error as error:  # type: ignore[misc]
                raise record.damaged(f"is damaged: {error}") from None
            if len(head) == count or inflater.eof:
                break
        return head

    def read(self, records: Sequence[Record]) -> dict[Record, Array]:
        """Return the checked content of each record, in memory of its own."""
        return {record: as_array(data) for record, data in self.read_buffers(records).items()}

    def read_buffers(self, records: Sequence[Record]) -> dict[Record, Any]:
        """Like `read`, but what is too short to be aligned may be left a bytearray."""
        if self._source.is_remote:
            return self._read_remote(records)
        short = [r for r in records if r.method == STORED and r.limit - r.offset < LONG_RUN]
        contents: dict[Record, Any] = {}
        crc32 = isal_zlib.crc32
        for group, data, base in gathered(self._source, short, map(_extent, short)):
            writable = bytearray(data)
            for record, at in zip(group, _data_starts(group, data, base), strict=True):
                content = writable[at : at + (size := record.size)]
                if (crc := crc32(content)) != record.crc and (fault := _crc_fault(record, crc)):
                    raise fault
                contents[record] = (
                    content if size < WORTH_ALIGNING else owned_array(size, BYTE, content)
                )
        return self._with_rest(contents, records)

    def read_bytes(
        self, records: Iterable[Record], starts: Mapping[Record, int]
    ) -> dict[Record, bytes]:
        """Like `read`, as bytes. `starts` has the `data_offsets` that are known already."""
        contents, rest = {}, []
        for record in records:
            if record.method != STORED or record not in starts or self._source.is_remote:
                rest.append(record)
                continue
            contents[record] = data = self._source.read(starts[record], record.size)
            if fault := _crc_fault(record, isal_zlib.crc32(data)):
                raise fault
        if rest:
            arrays = self.read(sorted(rest, key=attrgetter("offset")))
            contents |= {record: arrays.pop(record).tobytes() for record in rest}
        return contents

    def _read_remote(self, records: Sequence[Record]) -> dict[Record, Array]:
        """Get each header along with its data, since a request for each would cost far more."""
        stored = [record for record in records if record.method == STORED]
        runs = [Run(at, size, aligned_bytes(size)) for at, size in map(_longest_span, stored)]
        read_runs(self._source, runs, checksum=False, progress=self.progress)
        buffers = [run.target.data for run in runs if run.target is not None]
        contents = {}
        for record, data in zip(stored, buffers, strict=True):
            (at,) = _data_starts([record], data, record.offset)
            data[: record.size] = data[at : at + record.size]  # in place, to where it is aligned
            if fault := _crc_fault(record, isal_zlib.crc32(data[: record.size])):
                raise fault
            contents[record] = np.frombuffer(data, BYTE, record.size)
        return self._with_rest(contents, records)

    def _with_rest(
        self, contents: dict[Record, Array], records: Sequence[Record]
    ) -> dict[Record, Array]:
        if len(contents) < len(records):
            rest = {r: aligned_bytes(r.size) for r in records if r not in contents}
            self.check(list(rest), list(rest.values()))
            contents.update(rest)
        return contents

    def inflated(self, record: Record) -> Iterator[bytes]:
        """Yield the content of a compressed record in pieces. Damage raises by its end."""
        return _inflated(self._source, record, self.data_offsets([record])[0])

    def check(self, records: Sequence[Record], targets: Sequence[Array] | None = None) -> None:
        """Raise unless each record has its CRC."""
        for fault in self.faults(records, targets).values():
            raise fault

    def faults(
        self,
        records: Sequence[Record],
        targets: Sequence[Array] | None = None,
        offsets: Sequence[int] | None = None,
    ) -> dict[Record, FormatError]:
        """Go through the content of the records, fill any `targets`, and return what is wrong."""
        kept: Sequence[Array | None] = targets or [None] * len(records)
        places = zip(offsets or self.data_offsets(records), kept, strict=True)
        runs = [
            Run(at, r.stored_size, target) for r, (at, target) in zip(records, places, strict=True)
        ]
        stored = [at for at, record in enumerate(records) if record.method == STORED]
        packed = [at for at, record in enumerate(records) if record.method != STORED]
        found = read_runs(
            self._source, [runs[at] for at in stored], checksum=True, progress=self.progress
        )
        faults = {at: _crc_fault(records[at], crc) for at, crc in zip(stored, found, strict=True)}

        def inflate(at: int) -> None:
            faults[at], target, filled = None, runs[at].target, 0
            try:
                for chunk in _inflated(self._source, records[at], runs[at].offset):
                    if target is not None:
                        target[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    filled += len(chunk)
            except FormatError as fault:
                faults[at] = fault
            self.progress(runs[at].size)

        if self._source.is_remote:
            self._source.prefetch([runs[at][:2] for at in packed if runs[at].size < LONG_RUN])
            on_threads(inflate, packed, self._source.connections)
        elif packed:
            in_parallel(inflate, packed, sum(records[at].size for at in packed))
        return {record: fault for at, record in enumerate(records) if (fault := faults[at])}


def _unknown_method(record: Record) -> FormatError:
    method = _OTHER_METHODS.get(record.method, f"method {record.method}")
    return record.unread(f"is compressed with {method}, not with deflate; unpack it first")


def _pieces(source: Source, offset: int, size: int) -> Iterator[bytes]:
    with source.sequential(offset, size) as ordered:
        for start in range(0, size, _INFLATE_STEP):
            yield ordered.read(offset + start, min(_INFLATE_STEP, size - start))


def _inflated(source: Source, record: Record, offset: int) -> Iterator[bytes]:
    """Yield the content of a compressed record, and check it at its end."""
    if record.method != DEFLATED:
        raise _unknown_method(record)
    inflater, filled, crc = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS), 0, 0
    size = record.stored_size
    for pending in [source.read(offset, size)] if size < _SHORT else _pieces(source, offset, size):
        while not inflater.eof:
            try:
                chunk = inflater.decompress(pending, _INFLATE_STEP)
            except isal_zlib.error as error:  # type: ignore[misc]  # isal's stub is wrong
                raise record.damaged(f"is damaged: {error}") from None
            if filled + len(chunk) > record.size:
                raise record.damaged(f"is damaged: it inflates past its {record.size} bytes")
            yield chunk
            filled, crc = filled + len(chunk), isal_zlib.crc32(chunk, crc)
            pending = inflater.unconsumed_tail
            if not pending and len(chunk) < _INFLATE_STEP:
                break
    if filled != record.size:
        raise record.damaged(f"is damaged: it inflates to {filled} of its {record.size} bytes")
    if fault := _crc_fault(record, crc):
        raise fault
