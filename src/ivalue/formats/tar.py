"""The tar file of torch's first releases: tables of storages and tensors, and a pickle."""

from __future__ import annotations

import struct
import tarfile
from typing import Any

from ivalue.errors import FormatError, brief, describe
from ivalue.formats.file_kinds import OtherArchiveError
from ivalue.formats.pickle.pickles import pickles_in
from ivalue.formats.pickle.stream import PickleStream
from ivalue.formats.reading import Reading
from ivalue.formats.storages import StoredData, byte_count, id_text, storage_dtype
from ivalue.formats.unread import storages_at
from ivalue.storage.source import Source, joined_archives
from ivalue.tensors.saved_info import with_info
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign

_BLOCK = tarfile.BLOCKSIZE
_NEEDED = ("storages", "pickle")
_KNOWN = (*_NEEDED, "tensors", "sys_info")
_MOST_MEMBERS = 64
_LONGEST_PAX_HEADER = 128  # enough for a time


def _is_harmless_extension(header: tarfile.TarInfo, member: Source) -> bool:
    """Whether this is a PAX header that changes neither the name nor the size of what follows."""
    if header.type != tarfile.XHDTYPE or header.size > _LONGEST_PAX_HEADER:
        return False
    return not any(key in member.read(0, member.size) for key in (b"path=", b"size=", b"GNU."))


def require_checkpoint(source: Source) -> None:
    """Raise OtherArchiveError unless one of the first members has a name that torch gave."""
    at = 0
    for _ in range(_MOST_MEMBERS):
        try:
            block = source.peek(min(at, source.size), _BLOCK)
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except tarfile.HeaderError:
            break
        if header.name in ("sys_info", "storages") and header.isreg():
            return
        at += _BLOCK + -(-max(header.size, 0) // _BLOCK) * _BLOCK
    raise OtherArchiveError("the file is a tar archive of other files")


def _members(source: Source, reading: Reading) -> dict[str, Source]:
    """Index the members by their headers alone: TarFile would act on links and sparse maps."""
    members: dict[str, Source] = {}
    at = 0
    while any(block := source.peek(min(at, source.size), _BLOCK)) and len(members) < _MOST_MEMBERS:
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except tarfile.HeaderError as error:
            raise FormatError(f"the tar file is cut off or damaged at byte {at}: {error}") from None
        source.require(at + _BLOCK, header.size, f"the member {brief(header.name)}")
        member = source.part(at + _BLOCK, header.size)
        at += _BLOCK + -(-header.size // _BLOCK) * _BLOCK
        if _is_harmless_extension(header, member):
            continue
        if header.name in members and header.name in _KNOWN:
            raise FormatError(f"the tar file holds {header.name} twice")
        members[header.name] = member
        if reading.audit is not None and header.name not in _KNOWN:
            reading.audit.note_unexplained(f"in the member {header.name}", _BLOCK + header.size)
    if not all(name in members for name in _NEEDED):
        raise FormatError(f"the tar file is cut off: it holds {brief(list(members))}")
    rest = source.peek(min(at, source.size), tarfile.RECORDSIZE + 2 * _BLOCK)
    if b"ustar" in rest or b"ustar" in source.peek(min(at + len(rest), source.size), _BLOCK):
        raise joined_archives()
    if reading.audit is not None:
        reading.audit.note_unexplained("after the archive", source.size - at - rest.count(0))
    return members


def _row(value: Any, length: int, what: str) -> Any:
    if type(value) not in (tuple, list) or len(value) != length:
        raise FormatError(f"expected {what}, got {describe(value)}")
    return value


def _look_up(table: dict[str, Any], key: Any) -> Any:
    if id_text(key) not in table:
        raise FormatError(f"the file is damaged: it has no storage or tensor {brief(key)}")
    return table[id_text(key)]


def _read_storages(stream: PickleStream) -> dict[str, Any]:
    reading, described, spans = stream.reading, [], []
    for _ in range(byte_count(None, stream.value())):
        key, location, storage_class = _row(stream.table_row(), 3, "a storage")
        dtype = storage_dtype(storage_class)
        size = byte_count(dtype, int.from_bytes(stream.take(8), "little"))
        stream.source.require(stream.position, size, f"the storage {brief(key)}")
        described.append((id_text(key), dtype, id_text(location)))
        spans.append((stream.position, size))
        stream.position += size
    roots = storages_at(stream.source, spans, reading)
    storages = {
        key: StoredData(root, dtype, location, reading)
        for (key, dtype, location), root in zip(described, roots, strict=True)
    }
    views = stream.value() if stream.position < stream.source.size else []
    for view in _row(views, len(views) if type(views) is list else 0, "the views of storages"):
        key, whole, offset, count = _row(view, 4, "a view of a storage")
        storages[id_text(key)] = _look_up(storages, whole).part(offset, count, reading)
    return storages


def _read_tensors(stream: PickleStream, storages: dict[str, Any]) -> dict[str, Any]:
    reading, tensors = stream.reading, {}
    for _ in range(byte_count(None, stream.value())):
        key, storage_key, _ = _row(stream.table_row(), 3, "a tensor")
        storage = _look_up(storages, storage_key)
        (rank,) = struct.unpack("<I4x", stream.take(8))
        *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", stream.take(8 * (2 * rank + 1)))
        dtype = storage.dtype or DType.uint8
        tensor = storage.tensor(reading, dtype, offset, sizes[:rank], sizes[rank:])
        tensors[id_text(key)] = with_info(tensor, reading.info_for(storage.location))
    return tensors


def read_tar(source: Source, reading: Reading) -> Any:
    members = _members(source, reading)
    streams = {name: pickles_in(members[name], reading) for name in _KNOWN if name in members}
    objects = _read_storages(streams["storages"])
    if "tensors" in streams:
        objects |= _read_tensors(streams["tensors"], objects)

    def persistent(saved_id: Any) -> Any:
        if type(saved_id) is not tuple or len(saved_id) < 3:
            return _look_up(objects, saved_id)
        is_class = type(saved_id[0]) is Foreign  # saved with its source
        return saved_id[0] if is_class else _look_up(objects, saved_id[2])

    value = streams["pickle"].value(persistent)
    if reading.audit is not None:
        if "sys_info" in members:
            streams["sys_info"].value()
        for name, stream in streams.items():
            reading.audit.note_unexplained(
                f"at the end of {name}", stream.source.size - stream.position
            )
    return value
