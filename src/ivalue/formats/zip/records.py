"""The content of the records of a zip file, inflated and checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from isal import isal_zlib

from ivalue.errors import FormatError
from ivalue.formats.bulk import BYTE, LONG_RUN, Run, aligned_bytes, gathered, owned, read_runs
from ivalue.formats.zip.directory import Record
from ivalue.formats.zip.layout import DEFLATED, LOCAL_HEADER, STORED
from ivalue.storage.source import Source
from ivalue.storage.threads import in_parallel
from ivalue.tensors.bridge import Array

_INFLATE_STEP = 1 << 20
_LOCAL_HEADER = LOCAL_HEADER.only("name_length extra_length")


def _crc_fault(record: Record, crc: int) -> FormatError | None:
    # torch writes zero where it is told not to compute CRCs.
    if crc == record.crc or not record.crc:
        return None
    return record.damaged(f"is damaged: its CRC is {crc:08x}, expected {record.crc:08x}")


class RecordReader:
    """Reads records of one source."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.progress: Callable[[int], object] = lambda count: None

    def _located(
        self, records: Sequence[Record], spans: list[tuple[int, int]]
    ) -> Iterator[tuple[Record, bytearray, int, int]]:
        """Read the span of each record, and check the local header with which it starts.

        Yield the record, a buffer, where that starts, and where in it the record's data starts.
        """
        unpack, fixed, wanted = _LOCAL_HEADER.unpack_from, LOCAL_HEADER.size, LOCAL_HEADER.signature
        for record, (data, base) in zip(records, gathered(self._source, spans), strict=True):
            signature, named, extra = unpack(data, at := record.offset - base)
            at += fixed + named
            if signature != wanted or data[at - named : at] != record.name:
                raise record.damaged("is damaged: its header does not match the zip directory")
            at += extra
            if base + at + record.stored_size > record.limit:
                raise record.damaged("overlaps the next part of the archive")
            yield record, data, base, at

    def data_offsets(self, records: Sequence[Record]) -> list[int]:
        """Return where the stored bytes of each record start. Records come in the file's order."""
        spans = [(r.offset, r.offset + LOCAL_HEADER.size + len(r.name) + 1) for r in records]
        return [base + at for _, _, base, at in self._located(records, spans)]

    def read(self, records: Sequence[Record]) -> dict[Record, Array]:
        """Return the checked content of each record, in memory of its own."""
        short = [r for r in records if r.method == STORED and r.limit - r.offset < LONG_RUN]
        contents, crc32 = {}, isal_zlib.crc32
        for record, data, _, at in self._located(short, [(r.offset, r.limit) for r in short]):
            content = data[at : at + record.size]
            if (crc := crc32(content)) != record.crc and (fault := _crc_fault(record, crc)):
                raise fault
            contents[record] = owned(content, BYTE, record.size)
        if len(contents) < len(records):
            long = {r: aligned_bytes(r.size) for r in records if r not in contents}
            self.check(list(long), list(long.values()))
            contents.update(long)
        return contents

    def check(self, records: Sequence[Record], targets: Sequence[Array] | None = None) -> None:
        """Raise unless each record has its CRC."""
        for fault in self.faults(records, targets).values():
            raise fault

    def faults(
        self, records: Sequence[Record], targets: Sequence[Array] | None = None
    ) -> dict[Record, FormatError]:
        """Go through the content of the records, fill any `targets`, and return what is wrong."""
        kept: Sequence[Array | None] = targets or [None] * len(records)
        places = zip(self.data_offsets(records), kept, strict=True)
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
            try:
                faults[at] = _crc_fault(records[at], self._inflate(records[at], runs[at]))
            except FormatError as fault:
                faults[at] = fault
            self.progress(runs[at].size)

        in_parallel(inflate, packed, sum(records[at].size for at in packed))
        return {record: fault for at, record in enumerate(records) if (fault := faults[at])}

    def _inflate(self, record: Record, run: Run) -> int:
        if record.method != DEFLATED:
            raise record.damaged(
                f"is compressed by method {record.method}; expected deflate or none"
            )
        inflater, filled, crc = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS), 0, 0
        for start in range(0, run.size, _INFLATE_STEP):
            pending = self._source.read(run.offset + start, min(_INFLATE_STEP, run.size - start))
            while not inflater.eof:
                try:
                    chunk = inflater.decompress(pending, _INFLATE_STEP)
                except isal_zlib.error as error:  # type: ignore[misc]  # isal's stub is wrong
                    raise record.damaged(f"is damaged: {error}") from None
                if filled + len(chunk) > record.size:
                    raise record.damaged(f"is damaged: it inflates past its {record.size} bytes")
                if run.target is not None:
                    run.target[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                filled, crc = filled + len(chunk), isal_zlib.crc32(chunk, crc)
                pending = inflater.unconsumed_tail
                if not pending and len(chunk) < _INFLATE_STEP:
                    break
        if filled != record.size:
            raise record.damaged(f"is damaged: it inflates to {filled} of its {record.size} bytes")
        return crc
