"""The stream that `torch.save` wrote before its zip format.

The stream is three small pickles, the value, the keys of its storages, and then their data.
"""

from __future__ import annotations

import copy
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ivalue.errors import FormatError, brief, describe
from ivalue.formats.bulk import gathered
from ivalue.formats.pickle.builder import Rule, only_named
from ivalue.formats.pickle.stream import PickleStream
from ivalue.formats.reading import Reading
from ivalue.formats.storages import STORAGE_CLASSES, StoredData, byte_count, id_text, storage_dtype
from ivalue.formats.unread import LostBytes, storages_at
from ivalue.storage.media import Span
from ivalue.storage.source import source_in_memory
from ivalue.tensors.bridge import Array
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign

_MAGIC = 0x1950A86A20F9469CFC6C
_MAGIC_BYTES, _MAGIC_DIGITS = _MAGIC.to_bytes(10, "little"), str(_MAGIC).encode()
_VERSION = 1001
_COUNT_BYTES = 8
_read_count = struct.Struct("<Q").unpack_from


def is_legacy(head: bytes) -> bool:
    return _MAGIC_BYTES in head[:32] or _MAGIC_DIGITS in head[:32]


class _Reference(NamedTuple):
    """What the pickle says of a storage, where it first uses it."""

    elements: int
    nbytes: int


def _is_class(saved_id: Any) -> bool:
    """Whether a persistent id is a class, saved with its source, and not a storage."""
    if type(saved_id) is tuple and len(saved_id) > 1:
        kind = id_text(saved_id[0])
        if kind == "storage" and len(saved_id) in (5, 6):
            return False
        if kind == "module":
            return True
    raise FormatError(f"expected a reference to a storage, got {describe(saved_id)}")


class _Storages:
    """Serves the references of the value that starts at the stream's position."""

    def __init__(self, stream: PickleStream) -> None:
        self._source, self._reading, self._ahead = stream.source, stream.reading, copy.copy(stream)
        self._roots: dict[str, Array] | None = None
        self._made: dict[tuple[str, DType | None], StoredData] = {}
        self.end: int | None = None

    def _read_all(self) -> dict[str, Any]:
        """Find the data. Only the pickle says how wide each storage's elements are, so skim it."""
        stream, references = self._ahead, dict[str, _Reference]()

        def note(saved_id: Any) -> None:
            if not _is_class(saved_id):
                _, storage_class, key, _, count = saved_id[:5]
                nbytes = byte_count(storage_dtype(storage_class), count)
                references.setdefault(id_text(key), _Reference(count, nbytes))

        stream.skim(note)
        keys = read_keys(stream)
        if sorted(keys) != sorted(references):
            raise FormatError("the file is damaged: its storages are not those that its value uses")
        spans, at = [], stream.position
        for key in keys:
            size = references[key].nbytes
            if at + _COUNT_BYTES + size > self._source.size and not self._reading.salvages:
                self._source.require(at, _COUNT_BYTES + size, f"the storage {brief(key)}")
            spans.append((at + _COUNT_BYTES, size))
            at += _COUNT_BYTES + size
        self.end = at
        reading = self._reading
        roots = dict(zip(keys, storages_at(self._source, spans, reading), strict=True))
        # The counts only repeat what the pickle says, and a listing would need a request for each.
        if reading.checks_all or reading.audit is not None or not self._source.is_remote:
            for at in self._wrong_counts([references[key] for key in keys], spans):
                if not reading.salvages:
                    raise FormatError(
                        f"the storage {brief(keys[at])} is damaged: it has two different sizes"
                    )
                for key in keys[max(at - 1, 0) : at + 1]:  # the damage may begin in the one before
                    roots[key] = LostBytes(self._source, reading)
        return roots

    def _wrong_counts(self, references: list[_Reference], spans: list[Span]) -> Iterator[int]:
        """Yield the number of each storage whose own count of elements is not the pickle's."""
        fields = [(start - _COUNT_BYTES, start) for start, _ in spans if start <= self._source.size]
        for group, data, base in gathered(self._source, range(len(fields)), fields):
            for at in group:
                (count,) = _read_count(data, fields[at][0] - base)
                if count != references[at].elements:
                    yield at

    def __call__(self, saved_id: Any) -> Any:
        if _is_class(saved_id):
            audit, cls = self._reading.audit, saved_id[1]
            if audit is not None and type(cls) is Foreign:
                # torch only compares this with its own source, so a stock layer brings no code.
                is_stock = cls.name.startswith("torch.nn.") and audit.is_allowed(cls.name)
                audit.model_code += [] if is_stock else [f"the source of {cls.name}"]
            return saved_id[1]
        if self._roots is None:
            self._roots = self._read_all()
        _, storage_class, key, location, _, view = (*saved_id, None)[:6]
        dtype, key, location = storage_dtype(storage_class), id_text(key), id_text(location)
        if key not in self._roots:
            raise FormatError(f"the file is damaged: it has no storage {brief(key)}")
        made = self._made.get((key, dtype))
        if made is None:
            made = self._made[key, dtype] = StoredData(
                self._roots[key], dtype, location, self._reading
            )
        if view is None:
            return made
        if type(view) is not tuple or len(view) != 3:
            raise FormatError(f"expected a view of a storage, got {describe(view)}")
        return made.part(view[1], view[2], self._reading)


def read_keys(stream: PickleStream) -> list[str]:
    keys = stream.value()
    if type(keys) is not list:
        raise FormatError(f"expected the list of the storages, got {describe(keys)}")
    return list(map(id_text, keys))


def _read_preamble(stream: PickleStream) -> None:
    for what, wanted in ("magic number", _MAGIC), ("format version", _VERSION):
        found = stream.value()
        if type(found) is not int or found != wanted:
            raise FormatError(f"expected the {what} {wanted}, got {describe(found)}")
    stream.value()  # about the machine that wrote it; the data is little-endian all the same


def read_legacy(stream: PickleStream) -> tuple[Any, int]:
    """Return the value of the stream, and where it ends."""
    _read_preamble(stream)
    storages = _Storages(stream)
    value = stream.value(storages)
    if storages.end is None and read_keys(stream):
        raise FormatError("the file is damaged: its storages are not those that its value uses")
    return value, storages.end or stream.position


def _storage_class(name: str) -> Rule | None:
    return only_named if name in STORAGE_CLASSES else None


def read_embedded_storage(data: bytes, reading: Reading) -> StoredData:
    """Return the one storage of a stream that lies inside another pickle."""
    stream = PickleStream(source_in_memory(data), reading, _storage_class)
    _read_preamble(stream)
    storages, found = _Storages(stream), list[Any]()
    stream.value(lambda saved_id: found.append(storages(saved_id)))
    if len(found) != 1 or type(found[0]) is not StoredData:
        raise FormatError("expected the bytes of one storage")
    reading.budget.spend(len(data) - len(found[0].root))  # its pickles may be run many times
    return found[0]
