"""The zip container of `torch.save`, `torch::pickle_save` and TorchScript."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.pickle.weight import weight_of
from ivalue.formats.reading import Access, Maker, Reading
from ivalue.formats.storages import StoredData, byte_count, id_text, storage_dtype
from ivalue.formats.zip.directory import Record, read_directory
from ivalue.formats.zip.layout import STORED
from ivalue.formats.zip.records import RecordReader
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array

_MAIN_RECORDS = (b"data.pkl", b"model.json")
_SETTINGS = ("byteorder", "version", ".data/version")
_NEWEST_VERSION = 10


class Archive:
    """The records of one archive, by their names below its root folder."""

    def __init__(self, source: Source) -> None:
        self.source, self.directory = source, read_directory(source)
        self.reader = RecordReader(source)
        everything = self.directory.records
        inflated = sum(map(attrgetter("size"), everything))
        limits.current().check_inflation(source.size, inflated, "the content of the archive")
        paths = [record.name.replace(b"\\", b"/") for record in everything]  # as Windows zips them
        if len(set(paths)) < len(paths):
            repeated = everything[paths.index(Counter(paths).most_common(1)[0][0])]
            raise repeated.damaged("occurs twice, so readers may disagree on it")
        self.root = root = _find_root(paths)
        self.records: dict[str, Record] = {}
        records, others, skipped = self.records, [], len(root)
        for path, record in zip(paths, everything, strict=True):
            name = path[skipped:].decode("utf-8", "surrogateescape")
            if is_inside := path[:skipped] == root:
                records[name] = record
            if not is_inside or name[:5] != "data/":
                others.append(record)
        self.used: dict[str, Array | None] = {}
        """The records read so far, with the bytes of those that are storages."""
        self.reader.prefetch(others)
        # One flipped bit in a name could otherwise hide a record that changes the meaning.
        self.reader.data_offsets(others)
        found = self.read_all(filter(self.records.__contains__, _SETTINGS))
        settings = {name: data[:32].decode("latin-1").strip() for name, data in found.items()}
        self.byteorder = settings.get("byteorder", "little")
        if self.byteorder not in ("little", "big"):
            raise FormatError(f"expected the byte order little or big, got {brief(self.byteorder)}")
        self.version = _version(settings.get(".data/version", settings.get("version", "1")))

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
        return self.read_all([name])[name]

    def read_all(self, names: Iterable[str]) -> dict[str, bytes]:
        """Like `read`, for many records. Those that lie close together are read in one call."""
        wanted = {name: self._record(name) for name in names}
        for name, record in wanted.items():
            if record.size > (bounds := limits.current()).header_bytes:
                raise bounds.exceeded("header_bytes", f"the record {brief(name)}")
            self.used.setdefault(name)
        contents = self.reader.read(sorted(wanted.values(), key=attrgetter("offset")))
        return {name: contents.pop(record).tobytes() for name, record in wanted.items()}

    def read_pickle(self, name: str) -> bytes:
        """Like `read`, for a record of which each byte may become an object."""
        data = self.read(name)
        if len(data) > self.source.size:
            limits.current().check_parsed(self.source.size, weight_of(data), f"the record {name}")
        return data

    def _roots(self, records: list[Record], reading: Reading) -> dict[Record, Array]:
        source, self.reader.progress = self.source, reading.progress
        if reading.access is Access.SKIPPED:
            # Nothing touches these pages, so where they lie does not matter.
            return {
                r: source.placeholder(r.offset, r.size)
                if r.method == STORED
                else np.frombuffer(bytes(r.size), np.uint8)
                for r in records
            }
        if not reading.maps(source):
            return self.reader.read(records)
        stored = [record for record in records if record.method == STORED]
        if reading.access is Access.MAPPED_CHECKED:
            self.reader.check(stored)
        return self.reader.read([record for record in records if record.method != STORED]) | {
            record: source.mapped(offset, record.size)
            for record, offset in zip(stored, self.reader.data_offsets(stored), strict=True)
        }

    def storage_reader(self, folder: str, reading: Reading) -> Callable[[str], Array]:
        """Return a function that gives the bytes of a record in `folder`, as `reading` wants them.

        The records are all read now, so that threads can share the work.
        """
        prefix, records, used = folder + "/", self.records, self.used
        roots = self._roots([r for name, r in records.items() if name.startswith(prefix)], reading)

        def root_of(name: str) -> Array:
            root = used[name] = roots[records.get(name) or self._record(name)]
            return root

        return root_of

    def _storage_folder(self, name: str) -> str:
        folders = (name, "tensors") if name == "data" else (name,)  # as torch 1.4 named it
        in_use = (f for f in folders if any(other.startswith(f + "/") for other in self.records))
        return next(in_use, name)

    def unpickle(
        self, name: str, reading: Reading, resolve: Callable[[str], Maker | None] | None = None
    ) -> Any:
        """Return the value of `NAME.pkl`, whose storages lie in the folder `NAME`.

        `resolve` is asked first for each name that starts with `__torch__`.
        """
        record = f"{name}.pkl"
        data = self.read_pickle(record)
        folder = self._storage_folder(name)
        root_of = self.storage_reader(folder, reading)
        storages: dict[str, StoredData] = {}

        def storage(saved_id: Any) -> StoredData:
            if type(saved_id) is not tuple or len(saved_id) not in (5, 6):
                raise FormatError(f"expected a reference to a storage, got {describe(saved_id)}")
            _, storage_class, key, location, count = saved_id[:5]  # torch 1.3 and 1.4 add a None
            if type(key) is not str or type(location) is not str or location != "cpu":
                key, location = id_text(key), id_text(location)
            dtype = storage_dtype(storage_class)
            known = storages.get(key)
            if known is not None and known.dtype is dtype:
                return known
            root = root_of(f"{folder}/{key}")
            if len(root) < byte_count(dtype, count):
                raise self.records[f"{folder}/{key}"].damaged(
                    f"is damaged: it has {len(root)} bytes, expected {byte_count(dtype, count)}"
                )
            byteorder = self.byteorder if known is None else sys.byteorder
            made = storages[key] = StoredData(root, dtype, location, reading, byteorder)
            return made

        try:
            value, end = unpickle(data, 0, len(data), reading, storage, resolve)
        except Error as error:
            error.within(record)
            raise
        if reading.audit is not None:
            reading.audit.note_unexplained(f"after the pickle in {record}", len(data) - end)
        return value


def _version(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= _NEWEST_VERSION):
        raise FormatError(
            f"expected an archive of version 1 to {_NEWEST_VERSION}, got {brief(text)}"
        )
    return int(text)


def _find_root(paths: list[bytes]) -> bytes:
    """Return the folder of the main record: the outermost, and of those the first."""
    mains = [path for path in paths if path.endswith(_MAIN_RECORDS)]
    mains = [name for name in mains if name.rpartition(b"/")[2] in _MAIN_RECORDS]
    if not mains:
        from ivalue.formats.other_formats import describe_other_zip

        raise FormatError(describe_other_zip(paths))
    folder, slash, _ = min(mains, key=lambda name: name.count(b"/")).rpartition(b"/")
    return folder + slash
