"""A checkpoint of `torch.save` or TorchScript that was unzipped into a folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ivalue.formats.checkpoint import read_archive
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import Access, Reading
from ivalue.formats.unread import UnreadBytes, storages_at
from ivalue.formats.zip.archive import Archive, is_archive_root
from ivalue.formats.zip.members import ZipFolder
from ivalue.tensors.bridge import Array


def is_unzipped(folder: OpenedFolder) -> bool:
    return is_archive_root(folder.entries)


def read_unzipped(folder: OpenedFolder) -> Any:
    archive = _UnzippedArchive(folder)
    folder.reading.budget.earn(archive.stored_bytes // 64)
    value = read_archive(archive, folder.reading)
    for name, size in archive.sizes.items():
        if kind := archive.kind_if_used(name):
            folder.reading.account.add(folder.prefix + name, kind, size)
    folder.why_not_used = "the unzipped checkpoint does not refer to it"
    if folder.reading.audit is not None:
        folder.reading.audit.note_refusal("it is unzipped")
    return value


def file_sizes(folder: OpenedFolder, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield the path and the size of each file in a folder and below it."""
    for name in folder.files:
        if (entry := folder.entries[name]).kind == "file":
            yield prefix + name, folder.size_of(name) if entry.size is None else entry.size
    for name in folder.folders:
        yield from file_sizes(folder.child(name), f"{prefix}{name}/")


class _UnreadFile(UnreadBytes):
    def __init__(self, folder: OpenedFolder, name: str, nbytes: int) -> None:
        self._folder, self._name, self.nbytes = folder, name, nbytes

    def read(self, start: int, count: int) -> Array:
        with self._folder.borrow(self._name) as source:
            return UnreadBytes(source, 0, self.nbytes, self._folder.reading).read(start, count)

    @property
    def batch_bytes(self) -> int:
        return 0  # each has a file of its own

    @property
    def is_mappable(self) -> bool:
        return False

    def check(self) -> None:
        pass


class _UnzippedArchive(Archive):
    def __init__(self, folder: OpenedFolder) -> None:
        self._folder, self.sizes = folder, dict(file_sizes(folder))
        super().__init__(self.sizes, sum(self.sizes.values()), folder.reading)

    def _size(self, name: str) -> int:
        return self.sizes[name]

    def _read_all(self, names: Iterable[str]) -> dict[str, bytes]:
        contents = {}
        for name in names:
            with self._folder.borrow(name) as source:
                contents[name] = source.read(0, source.size)
        return contents

    def storage_reader(self, folder: str, reading: Reading) -> Callable[[str], Any]:
        def root_of(name: str) -> Any:
            self.size_of(name)  # refuses a name that is not there
            if self.used.get(name) is None:
                self.used[name] = _storage(self._folder, name, reading)
            return self.used[name]

        return root_of


def storages_of(folder: OpenedFolder, names: list[str]) -> list[Any]:
    """Return the bytes of files that are tensor data, as arrays or unread."""
    if isinstance(folder.folder, ZipFolder):
        return folder.folder.storages(names)
    return [_storage(folder, name, folder.reading) for name in names]


def _storage(folder: OpenedFolder, name: str, reading: Reading) -> Any:
    with folder.borrow(name) as source:
        if reading.access is Access.SKIPPED:
            return _UnreadFile(folder, name, source.size)
        reading.nesting.parsed += source.size
        return storages_at(source, [(0, source.size)], reading)[0]
