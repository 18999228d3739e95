"""List many archives that each hold one dense tensor, and parse each layout only once.

A distributed checkpoint has such an archive for every chunk. Those of one dtype and shape differ
only in their data, their serialization id and the CRCs of these two, and no parser looks at those.
"""

from __future__ import annotations

from typing import NamedTuple

from ivalue.errors import Error
from ivalue.formats.file_kinds import HEAD_BYTES, format_of
from ivalue.formats.reading import Reading
from ivalue.formats.unread import ViewRef
from ivalue.formats.zip.archive import ZipArchive
from ivalue.formats.zip.directory import Record
from ivalue.formats.zip.headers import ENTRY, STORED
from ivalue.formats.zip.record_data import RecordReader
from ivalue.formats.zip.unread_records import UnreadRecord, UnreadRecords
from ivalue.storage.source import Source
from ivalue.tensors.info import PLAIN, tensor_info
from ivalue.types.dtypes import DType

_LONGEST_FRAME = 4 << 10
_CRC_BYTES, _CRC_IN_ENTRY = 4, ENTRY.offset_of("crc")


class LoneTensor(NamedTuple):
    """The layout of an archive that has been parsed, by the bytes around its tensor's data."""

    view: tuple[DType, int, tuple[int, ...], tuple[int, ...]]
    """The dtype, start, shape and strides of the tensor."""
    record: Record
    head: bytes
    tail: int
    """The bytes after the data as one number, of which `mask` has cleared those that may differ."""
    mask: int
    crc_at: int
    """Where in the tail the CRC of the data is."""

    def find_in(self, source: Source, reading: Reading) -> ViewRef | None:
        """Return the tensor of an archive of the same size, or None if its layout is another."""
        end = len(self.head) + self.record.size
        tail = source.read(end, source.size - end)
        if int.from_bytes(tail) & self.mask != self.tail:
            return None
        if source.read(0, len(self.head)) != self.head:
            return None
        crc = int.from_bytes(tail[self.crc_at : self.crc_at + _CRC_BYTES], "little")
        shared = UnreadRecords(source, RecordReader(source), reading)
        return ViewRef(UnreadRecord(self.record.with_crc(crc), shared), *self.view)


def lone_tensor(source: Source, listing: Reading) -> LoneTensor | None:
    """Return the layout of an archive, if it holds a plain tensor and little else."""
    if format_of(source.peek(0, HEAD_BYTES)) != "zip":
        return None
    try:
        archive = ZipArchive(source, listing)
        record = archive.records.get("data/0")
        if record is None or source.size - record.size > _LONGEST_FRAME or archive.is_script:
            return None
        if any(each.method != STORED for each in archive.directory.records):
            return None
        value = archive.unpickle("data", listing)
    except Error:  # reading it in the ordinary way will tell
        return None
    if type(value) is not ViewRef or value.storage is not archive.used.get("data/0"):
        return None
    is_plain = tensor_info(value) is PLAIN and not (value.is_swapped or any(value.bits))
    if not is_plain or listing.foreign_names or value.nbytes != record.size:
        return None
    (start,) = archive.reader.data_offsets([record])
    end = start + record.size
    mask = bytearray(b"\xff" * (source.size - end))
    crcs_at = archive.directory.start + _CRC_IN_ENTRY - end
    varying = {record: end}
    if (other := archive.records.get(".data/serialization_id")) and other.offset >= end:
        (varying[other],) = archive.reader.data_offsets([other])
    for each, first in varying.items():
        mask[first - end : each.limit - end] = bytes(each.limit - first)
        mask[crcs_at + each.entry : crcs_at + each.entry + _CRC_BYTES] = bytes(_CRC_BYTES)
    tail, kept = int.from_bytes(source.read(end, len(mask))), int.from_bytes(mask)
    view, head = (value.dtype, value.start, value.shape, value.strides), source.read(0, start)
    return LoneTensor(view, record, head, tail & kept, kept, crcs_at + record.entry)
