"""The zip container of `torch.save`, `torch::pickle_save` and TorchScript."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.files.reading import Access, Maker, Reading
from ivalue.files.source import Source
from ivalue.files.storages import StoredData, byte_count, id_text, storage_dtype
from ivalue.files.unpickling.pickles import unpickle
from ivalue.files.zip_directory import STORED, Record, read_directory
from ivalue.files.zip_records import RecordReader, is_short
from ivalue.tensors.bridge import Array

_MAIN_RECORDS = (b"data.pkl", b"model.json")
_NEWEST_VERSION = 10


class Archive:
    """The records of one archive, by their names below its root folder."""

    def __init__(self, source: Source) -> None:
        self.source, self.directory = source, read_directory(source)
        self.reader = RecordReader(source)
        everything = self.directory.records
        inflated = sum(record.size for record in everything)
        limits.current().check_inflation(source.size, inflated, "the content of the archive")
        self.root = root = _find_root(everything)
        self.records = {
            record.name[len(root) :].decode(errors="surrogateescape"): record
            for record in everything
            if record.name.startswith(root)
        }
        if len({record.name for record in everything}) < len(everything):
            raise _find_repeated(everything).damaged("occurs twice, so readers may disagree on it")
        self.used: dict[str, Array | None] = {}
        """The records read so far, with the bytes of those that are storages."""
        for name, record in self.records.items():
            # One flipped bit in a name could otherwise hide a record that changes the meaning.
            if not name.startswith("data/"):
                self.reader.data_offset(record)
        self.byteorder = self._setting("byteorder", "little")
        if self.byteorder not in ("little", "big"):
            raise FormatError(f"expected the byte order little or big, got {brief(self.byteorder)}")
        self.version = self._version()

    @property
    def names(self) -> list[str]:
        return [name for name in self.records if name and not name.endswith("/")]

    @property
    def is_script(self) -> bool:
        return "constants.pkl" in self or "model.json" in self

    def __contains__(self, name: str) -> bool:
        return name in self.records

    def _record(self, name: str) -> Record:
        if name not in self.records:
            raise FormatError(f"the archive is damaged: it has no record {brief(name)}")
        return self.records[name]

    def size_of(self, name: str) -> int:
        return self._record(name).size

    def read(self, name: str) -> bytes:
        """Return the content of a record that is not a storage, checked against its CRC."""
        record = self._record(name)
        limits.current().check("header_bytes", record.size, f"the record {brief(name)}")
        self.used.setdefault(name)
        return self.reader.read(record).tobytes()

    def _setting(self, name: str, default: str) -> str:
        return self.read(name)[:32].decode("latin-1").strip() if name in self else default

    def _version(self) -> int:
        text = self._setting(".data/version", self._setting("version", "1"))
        if not (text.isascii() and text.isdigit() and 1 <= int(text) <= _NEWEST_VERSION):
            raise FormatError(
                f"expected an archive of version 1 to {_NEWEST_VERSION}, got {brief(text)}"
            )
        return int(text)

    def _must_read(self, reading: Reading) -> Callable[[Record], bool]:
        if reading.access is Access.SKIPPED:
            return lambda record: False
        if reading.access.maps and self.source.is_mappable:
            return lambda record: record.method != STORED
        return lambda record: True

    def storage_reader(self, folder: str, reading: Reading) -> Callable[[str], Array]:
        """Return a function that gives the bytes of a record in `folder`, as `reading` wants them.

        The long records that must be read are all read now, so that threads can share the work.
        """
        must_read, self.reader.progress = self._must_read(reading), reading.progress
        inside = {name: r for name, r in self.records.items() if name.startswith(folder + "/")}
        if reading.access is Access.MAPPED_CHECKED:
            self.reader.check([record for record in inside.values() if not must_read(record)])
        long = {name: r for name, r in inside.items() if not is_short(r) and must_read(r)}
        self.used.update(zip(long, self.reader.read_long(list(long.values())), strict=True))

        def root_of(name: str) -> Array:
            root = self.used.get(name)
            if root is None:
                record = self._record(name)
                root = (
                    self.reader.read(record) if must_read(record) else self._unread(record, reading)
                )
                self.used[name] = root
            return root

        return root_of

    def _unread(self, record: Record, reading: Reading) -> Array:
        if reading.access.maps:
            return self.source.mapped(self.reader.data_offset(record), record.size, writable=True)
        if record.method == STORED:
            return self.source.mapped(record.offset, record.size, writable=False)
        return np.frombuffer(bytes(record.size), np.uint8)  # its pages are never touched

    def unpickle(
        self, name: str, reading: Reading, resolve: Callable[[str], Maker | None] | None = None
    ) -> Any:
        """Return the value of `NAME.pkl`, whose storages lie in the folder `NAME`.

        `resolve` is asked first for each name that starts with `__torch__`.
        """
        data = self.read(f"{name}.pkl")
        root_of = self.storage_reader(name, reading)
        storages: dict[str, StoredData] = {}

        def storage(saved_id: Any) -> StoredData:
            if (
                type(saved_id) is not tuple
                or len(saved_id) != 5
                or id_text(saved_id[0]) != "storage"
            ):
                raise FormatError(f"expected a reference to a storage, got {describe(saved_id)}")
            _, storage_class, key, location, count = saved_id
            dtype, key = storage_dtype(storage_class), id_text(key)
            known = storages.get(key)
            if known is not None and known.dtype is dtype:
                return known
            root = root_of(f"{name}/{key}")
            if len(root) < byte_count(dtype, count):
                raise self.records[f"{name}/{key}"].damaged(
                    f"is damaged: it has {len(root)} bytes, expected {byte_count(dtype, count)}"
                )
            byteorder = self.byteorder if known is None else sys.byteorder
            made = storages[key] = StoredData(root, dtype, id_text(location), reading, byteorder)
            return made

        try:
            value, end = unpickle(data, 0, len(data), reading, storage, resolve)
        except Error as error:
            error.within(f"{name}.pkl")
            raise
        if reading.audit is not None:
            reading.audit.note_unexplained(f"after the pickle in {name}.pkl", len(data) - end)
        return value


def _find_repeated(records: list[Record]) -> Record:
    last = {record.name: record for record in records}
    return next(record for record in records if last[record.name] is not record)


def _find_root(records: list[Record]) -> bytes:
    """Return the folder of the main record: the outermost, and of those the first."""
    mains = [record.name for record in records if record.name.endswith(_MAIN_RECORDS)]
    mains = [name for name in mains if name.rpartition(b"/")[2] in _MAIN_RECORDS]
    if not mains:
        from ivalue.files.misfits import describe_other_zip

        raise FormatError(describe_other_zip([record.name for record in records]))
    folder, slash, _ = min(mains, key=lambda name: name.count(b"/")).rpartition(b"/")
    return folder + slash
