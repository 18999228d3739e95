"""The container of `torch.save`, `torch::pickle_save` and TorchScript."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, UsageError, brief, describe
from ivalue.formats.file_kinds import HEAD_BYTES, OtherArchiveError, kind_of
from ivalue.formats.pickle.cost import instruction_cost
from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.reading import Access, Maker, Reading
from ivalue.formats.storages import StoredData, byte_count, id_text, storage_dtype
from ivalue.formats.unread import LostBytes
from ivalue.formats.zip.directory import Directory, Record, read_directory
from ivalue.formats.zip.headers import STORED
from ivalue.formats.zip.record_data import RecordReader
from ivalue.formats.zip.unread_records import UnreadRecord, UnreadRecords
from ivalue.storage.source import Source

_MAIN_RECORDS = (b"data.pkl", b"model.json")
_OTHER_FORMATS = (b"archive_format", b"serialized_exported_program.json", b"extern_modules")
_SETTINGS = ("byteorder", "version", ".data/version")
SETTINGS = (*_SETTINGS, ".format_version", ".storage_alignment", ".data/serialization_id")
_LONGEST_SETTING = 64
_CODE = (
    *("code/", "traced_inputs", "bytecode", "callstack_debug_map.pkl", "mobile_debug"),
    *("model.json", "libs.py", "tensors/"),  # before torch 1.3
)
_NEWEST_VERSION = 10


def is_archive_root(names: Collection[str]) -> bool:
    """Whether a folder with these files and folders is what torch zips."""
    if "data.pkl" in names:
        return any(name in names for name in ("version", "byteorder", ".data", "constants.pkl"))
    return "model.json" in names and "version" in names


class Archive:
    """The records of one archive, by their names below its root folder, wherever they are kept."""

    root_name = ""

    def __init__(self, names: Collection[str], size: int, reading: Reading) -> None:
        self._names, self._reading = names, reading
        self.stored_bytes = min(size, reading.nesting.stored) if reading.nesting.expanded else size
        """The size by which limits on expansion go."""
        self._used: dict[str, Any] = {}
        self._unlisted: list[tuple[str, dict[str, StoredData]]] = []
        found = self.read_all(filter(names.__contains__, _SETTINGS))
        settings = {name: data[:32].decode("latin-1").strip() for name, data in found.items()}
        self.byteorder = settings.get("byteorder", reading.default_byteorder)
        if self.byteorder not in ("little", "big"):
            raise FormatError(f"expected the byte order little or big, got {brief(self.byteorder)}")
        self.version = _version(settings.get(".data/version", settings.get("version", "1")))

    def _size(self, name: str) -> int:
        raise NotImplementedError

    def _read_all(self, names: Iterable[str]) -> dict[str, bytes]:
        raise NotImplementedError

    def storage_reader(self, folder: str, reading: Reading) -> Callable[[str], Any]:
        """Return a function that gives the bytes of a record in `folder`, as `reading` wants.

        They are for one `StoredData`. Any other that shares them takes the `root` of that one.
        """
        raise NotImplementedError

    @property
    def names(self) -> list[str]:
        return [name for name in self._names if name and not name.endswith("/")]

    @property
    def used(self) -> dict[str, Any]:
        """The records read so far, with the bytes of those that are storages."""
        while self._unlisted:  # only now, since most loads never ask
            folder, storages = self._unlisted.pop()
            self._used |= {f"{folder}/{key}": each.root for key, each in storages.items()}
        return self._used

    @property
    def is_script(self) -> bool:
        return "constants.pkl" in self or "model.json" in self

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def size_of(self, name: str) -> int:
        if name not in self._names:
            raise _no_record(name)
        return self._size(name)

    def kind_if_used(self, name: str) -> str | None:
        """Return what a record is to the value that has been read; None if it has no part in it."""
        if name in SETTINGS:
            return "setting" if self._size(name) <= _LONGEST_SETTING else None
        if self.used.get(name) is not None:
            return "tensor data"
        if self.is_script and name.startswith(_CODE):
            return "code"
        return None if name not in self.used else "pickle" if name.endswith(".pkl") else "extra"

    def read(self, name: str) -> bytes:
        """Return the content of a record that is not a storage, checked against its CRC."""
        return self.read_all([name])[name]

    def read_all(self, names: Iterable[str]) -> dict[str, bytes]:
        """Like `read`, for many records. Those that lie close together are read in one call."""
        wanted = list(names)
        for name in wanted:
            if self.size_of(name) > (bounds := limits.current()).header_bytes:
                raise bounds.exceeded("header_bytes", f"the record {brief(name)}")
            self._used.setdefault(name)
        return self._read_all(wanted)

    def read_pickle(self, name: str) -> bytes:
        """Like `read`, for a record of which each byte may become an object."""
        data, nesting = self.read(name), self._reading.nesting
        is_large = nesting.expanded and nesting.parsed + len(data) > nesting.stored
        nesting.parse(instruction_cost(data) if is_large else len(data), f"the record {name}")
        return data

    def _storage_folder(self, name: str) -> str:
        if f"{name}/0" in self._names:
            return name
        folders = (name, "tensors") if name == "data" else (name,)  # as torch 1.4 named it
        in_use = (f for f in folders if any(other.startswith(f + "/") for other in self._names))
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
        root_of, prefix = self.storage_reader(folder, reading), folder + "/"
        storages: dict[str, StoredData] = {}
        last_class, dtype, itemsize = object(), None, 1

        def storage(saved_id: Any) -> StoredData:
            nonlocal last_class, dtype, itemsize
            if type(saved_id) is not tuple or len(saved_id) not in (5, 6):
                raise FormatError(f"expected a reference to a storage, got {describe(saved_id)}")
            _, storage_class, key, location, count = saved_id[:5]  # torch 1.3 and 1.4 add a None
            if type(key) is not str or type(location) is not str or location != "cpu":
                key, location = id_text(key), id_text(location)
            if storage_class is not last_class:
                dtype, last_class = storage_dtype(storage_class), storage_class
                itemsize = byte_count(dtype, 1)
            byteorder = self.byteorder
            if key not in storages:
                root = root_of(prefix + key)
            else:
                if storages[key].dtype is dtype:
                    return storages[key]
                if reading.access is not Access.SKIPPED:  # it has been swapped in place
                    byteorder = sys.byteorder
                root = storages[key].root
            if type(count) is not int or not 0 <= count * itemsize <= len(root):
                raise FormatError(
                    f"the record {brief(self.root_name + prefix + key)} is damaged: "
                    f"it has {len(root)} bytes, expected {byte_count(dtype, count)}"
                )
            made = storages[key] = StoredData(root, dtype, location, reading, byteorder)
            return made

        try:
            value, end = unpickle(data, reading, storage, resolve)
        except Error as error:
            error.within(record)
            raise
        self._unlisted.append((folder, storages))
        if reading.audit is not None:
            reading.audit.note_unexplained(f"after the pickle in {record}", len(data) - end)
        return value


class _Roots(dict[str, Any]):
    """The bytes of storages, by the names of their records."""

    lost: LostBytes | None

    def __missing__(self, name: str) -> LostBytes:
        if self.lost is None:
            raise _no_record(name)
        return copy.copy(self.lost)


class ZipArchive(Archive):
    """An archive in its zip file. Any other zip file raises OtherArchiveError."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self.source, self.directory = source, _directory(source, reading)
        self.reader = RecordReader(source)
        everything = self.directory.records
        paths = [record.name for record in everything]
        if b"\\" in b"".join(paths):  # as Windows zips them
            paths = [path.replace(b"\\", b"/") for path in paths]
        self.root = root = _find_root(paths)
        self.root_name = root.decode(errors="replace")
        if root.count(b"/") > 1 and _has_files_outside(paths, root):  # torch writes one level
            raise OtherArchiveError("the file is a zip archive of folders")
        if len(set(map(bytes.lower, paths))) < len(paths):
            _refuse_twins(everything, paths, root)
        self.records, others = _by_name(everything, paths, root)
        records = self.records
        inflated = sum([record.size for record in everything if record.method != STORED])
        self.has_other_files = len(records) < len(everything)
        """Whether anything lies outside the root folder."""
        if inflated:
            reading.nesting.stored = reading.nesting.stored or source.size
            reading.nesting.expand(inflated, "the content of the archive")
        self.reader.prefetch(others)
        # One flipped bit in a name could otherwise hide a record that changes the meaning.
        self._starts = dict(zip(others, self.reader.data_offsets(others), strict=True))
        super().__init__(records, source.size, reading)

    def _size(self, name: str) -> int:
        return self.records[name].size

    def _read_all(self, names: Iterable[str]) -> dict[str, bytes]:
        wanted = {name: self.records[name] for name in names}
        contents = self.reader.read_bytes(wanted.values(), self._starts)
        return {name: contents[record] for name, record in wanted.items()}

    def _roots(self, records: list[Record], reading: Reading) -> dict[Record, Any]:
        source, whole = self.source, reading.shared_mapping
        if whole is None or not reading.maps(source):
            return storage_roots(source, self.reader, records, reading)
        is_plain = all(r.method == STORED for r in records) and self.byteorder == sys.byteorder
        if not is_plain or len(whole) != source.size:
            raise UsageError("MAP_SHARED cannot map what is compressed, swapped or archived")
        places = zip(records, self.reader.data_offsets(records), strict=True)
        return {r: np.frombuffer(whole.data, np.uint8, r.size, at) for r, at in places}

    def storage_reader(self, folder: str, reading: Reading) -> Callable[[str], Any]:
        """The records are all read now, so that threads can share the work."""
        first, past = folder + "/", folder + "0"  # comparing is faster than `startswith`
        names = [name for name in self.records if first <= name < past]
        records = list(map(self.records.__getitem__, names))
        roots = _Roots(zip(names, map(self._roots(records, reading).get, records), strict=True))
        roots.lost = LostBytes(self.source, reading) if reading.salvages else None
        return roots.__getitem__

    def unused_records(self) -> list[Record]:
        used = {record for name, record in self.records.items() if self.kind_if_used(name)}
        return [record for record in self.directory.records if record not in used]

    def add_to_account(self, prefix: str) -> None:
        names = {record: name for name, record in self.records.items()}
        for record in self.directory.records:
            if record.size or not record.name.endswith((b"/", b"\\")):
                kind = self.kind_if_used(names[record]) if record in names else None
                self._reading.account.add(
                    prefix + record.name.decode(errors="replace"),
                    kind or self._kind_of(record),
                    record.size,
                    "" if kind else "the checkpoint does not refer to it",
                )

    def _kind_of(self, record: Record) -> str:
        try:
            return kind_of(self.reader.head(record, HEAD_BYTES))
        except FormatError:  # damage to what is not used does not keep the value from loading
            return "unknown"


def storage_roots(
    source: Source, reader: RecordReader, records: list[Record], reading: Reading
) -> dict[Record, Any]:
    """Return the bytes of records, given in the file's order: read, mapped or unread, as wanted."""
    reader.progress = reading.progress
    if reading.access is Access.SKIPPED:
        shared = UnreadRecords(source, reader, reading)
        return {record: UnreadRecord(record, shared) for record in records}
    if not reading.maps(source):
        return reader.read_buffers(records)
    stored = [record for record in records if record.method == STORED]
    if reading.access is Access.MAPPED_CHECKED:
        reader.check(stored)
    mapping, places = source.mapping(), zip(stored, reader.data_offsets(stored), strict=True)
    roots: dict[Record, Any] = {record: mapping[at : at + record.size] for record, at in places}
    if len(stored) < len(records):
        roots |= reader.read_buffers([record for record in records if record.method != STORED])
    return roots


def _directory(source: Source, reading: Reading) -> Directory:
    try:
        return read_directory(source)
    except FormatError:
        if not reading.salvages:
            raise
    from ivalue.formats.zip.recovery import scan_directory

    found = scan_directory(source)
    if not any(record.name.endswith(_MAIN_RECORDS) for record in found.records):
        raise FormatError("nothing can be salvaged: the file has no whole record 'data.pkl'")
    reading.account.notes.append(f"not read: the last {found.spare_bytes:,} bytes of {source.name}")
    return found


def _no_record(name: str) -> FormatError:
    return FormatError(f"the archive is damaged: it has no record {brief(name)}")


def _version(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= _NEWEST_VERSION):
        raise FormatError(
            f"expected an archive of version 1 to {_NEWEST_VERSION}, got {brief(text)}"
        )
    return int(text)


def _by_name(
    records: list[Record], paths: list[bytes], root: bytes
) -> tuple[dict[str, Record], list[Record]]:
    """Return the records inside `root` by their names there, and all that are not in `data`."""
    named, others, first, past = {}, [], root + b"data/", root + b"data0"
    for path, record in zip(paths, records, strict=True):
        if not first <= path < past:  # faster than `startswith`
            others.append(record)
            if not path.startswith(root):
                continue
        named[path.removeprefix(root).decode("utf-8", "surrogateescape")] = record
    return named, others


def _has_files_outside(paths: list[bytes], root: bytes) -> bool:
    return any(not path.startswith(root) and not path.endswith(b"/") for path in paths)


def _refuse_twins(records: list[Record], paths: list[bytes], root: bytes) -> None:
    """torch's reader ignores case. Only its own source files may differ by no more than that."""
    keys = [path if path.startswith(root + b"code/") else path.lower() for path in paths]
    key, count = Counter(keys).most_common(1)[0]
    if count > 1:
        raise records[keys.index(key)].damaged("occurs twice, so readers may disagree on it")


def _find_root(paths: list[bytes]) -> bytes:
    """Return the folder of the main record: the outermost, and of those the first."""
    wanted = _MAIN_RECORDS + _OTHER_FORMATS
    marks = [path for path in paths if path[-1:] > b"9" and path.endswith(wanted)]  # no storage
    for path in marks:
        steps = path.replace(b".data/", b"").split(b"/")
        if steps[-1] in _OTHER_FORMATS and len(steps) <= 2:
            raise OtherArchiveError("the file is a torch.export program or a torch.package")
    mains = [path for path in marks if path.rpartition(b"/")[2] in _MAIN_RECORDS]
    if mains:
        main = min(mains, key=lambda name: name.count(b"/"))
        root = main[: main.rfind(b"/") + 1]
        # Other programs have files of these names too, so a sign of torch's layout must be there.
        if len(paths) == 1 or root + b"version" in paths[-8:] or root + b"data/0" in paths:
            return root
        inside = (path[len(root) :] for path in paths if path.startswith(root))
        if is_archive_root({path.partition(b"/")[0].decode("latin-1") for path in inside}):
            return root
    elif any(path.endswith((b"/byteorder", b"/.data/serialization_id")) for path in paths):
        raise _no_record("data.pkl")
    raise OtherArchiveError("the file is a zip archive of other files")
