"""Files of a folder or an archive that hold nothing but tensor data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import Access, Reading
from ivalue.formats.unread import UnreadBytes, storages_at
from ivalue.formats.zip.members import ZipFolder
from ivalue.tensors.bridge import Array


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


def storages_of(folder: OpenedFolder, names: list[str]) -> list[Any]:
    """Return the bytes of files that are tensor data, as arrays or unread."""
    if isinstance(folder.folder, ZipFolder):
        return folder.folder.storages(names)
    return [storage_of(folder, name, folder.reading) for name in names]


def storage_of(folder: OpenedFolder, name: str, reading: Reading) -> Any:
    with folder.borrow(name) as source:
        if reading.access is Access.SKIPPED:
            return _UnreadFile(folder, name, source.size)
        reading.nesting.parsed += source.size
        return storages_at(source, [(0, source.size)], reading)[0]
