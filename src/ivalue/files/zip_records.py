"""The content of the records of a zip file, inflated and checked."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np
from isal import isal_zlib

from ivalue.files.bulk import Run, Window, in_parallel, is_long, read_runs
from ivalue.files.source import Source
from ivalue.files.zip_directory import DEFLATED, LOCAL_SIGNATURE, STORED, Record
from ivalue.tensors.bridge import Array

_LOCAL = struct.Struct("<4s22xHH")
_INFLATE_STEP = 1 << 20


def is_short(record: Record) -> bool:
    return record.method == STORED and not is_long(record.size)


def check_crc(record: Record, crc: int) -> None:
    # torch writes zero where it is told not to compute CRCs.
    if crc != record.crc and record.crc:
        raise record.damaged(f"is damaged: its CRC is {crc:08x}, expected {record.crc:08x}")


class RecordReader:
    """Reads records of one source."""

    def __init__(self, source: Source) -> None:
        self._source, self._window = source, Window(source)
        self.progress: Callable[[int], object] = lambda count: None

    @staticmethod
    def _header_length(record: Record, data: bytes, at: int) -> int:
        """Check the local header at `at` against the directory, and return its length."""
        signature, named, extra = _LOCAL.unpack_from(data, at)
        length: int = _LOCAL.size + named + extra
        is_same = named == len(record.name) and data.startswith(record.name, at + _LOCAL.size)
        if signature != LOCAL_SIGNATURE or not is_same:
            raise record.damaged("is damaged: its header does not match the zip directory")
        if record.offset + length + record.stored_size > record.limit:
            raise record.damaged("overlaps the next part of the archive")
        return length

    def data_offset(self, record: Record) -> int:
        """Return where the stored bytes of `record` start."""
        count = _LOCAL.size + len(record.name)
        if is_short(record):
            data, at = self._window.view(record.offset, count)
        else:
            data, at = self._source.read(record.offset, count), 0
        return record.offset + self._header_length(record, data, at)

    def read(self, record: Record) -> Array:
        """Return the checked content of one record, in memory of its own."""
        if not is_short(record):
            return self.read_long([record])[0]
        data, at = self._window.view(self.data_offset(record), record.size)
        content = np.frombuffer(data, np.uint8, record.size, at).copy()
        check_crc(record, isal_zlib.crc32(content))  # type: ignore[arg-type]
        return content

    def read_long(self, records: Sequence[Record]) -> list[Array]:
        """Like `read` for each record, on several threads."""
        contents = [np.empty(record.size, np.uint8) for record in records]
        self.check(records, contents)
        return contents

    def check(self, records: Sequence[Record], targets: Sequence[Array] | None = None) -> None:
        """Raise unless each record has its CRC."""
        for record, crc in zip(records, self.crcs(records, targets), strict=True):
            check_crc(record, crc)

    def crcs(
        self,
        records: Sequence[Record],
        targets: Sequence[Array] | None = None,
    ) -> list[int]:
        """Return the CRC that each record really has, and fill the `targets` if there are any."""
        runs = [
            Run(self.data_offset(record), record.stored_size, target)
            for record, target in zip(records, targets or [None] * len(records), strict=True)
        ]
        stored = [at for at, record in enumerate(records) if record.method == STORED]
        packed = [at for at, record in enumerate(records) if record.method != STORED]
        found = read_runs(
            self._source, [runs[at] for at in stored], checksum=True, progress=self.progress
        )
        crcs = dict(zip(stored, found, strict=True))

        def inflate(number: int) -> None:
            at = packed[number]
            crcs[at] = self._inflate(records[at], runs[at])
            self.progress(runs[at].size)

        in_parallel(inflate, len(packed), sum(records[at].size for at in packed))
        return [crcs[at] for at in range(len(records))]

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
                except isal_zlib.error as error:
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
