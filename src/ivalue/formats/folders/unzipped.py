"""A checkpoint of `torch.save` or TorchScript that was unzipped into a folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ivalue.formats.checkpoint import DATA_PER_STEP, read_archive
from ivalue.formats.data_files import file_sizes, storage_of
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import Reading
from ivalue.formats.zip.archive import Archive, is_archive_root


def is_unzipped(folder: OpenedFolder) -> bool:
    return is_archive_root(folder.entries)


def is_remnant(folder: OpenedFolder) -> bool:
    """Whether it has what torch keeps beside the main record, which is no value by itself."""
    others = "constants.pkl", "attributes.pkl", "byteorder"
    return "version" in folder.files and any(name in folder.files for name in others)


def read_unzipped(folder: OpenedFolder) -> Any:
    archive = _UnzippedArchive(folder)
    folder.reading.budget.allow_for(archive.stored_bytes // DATA_PER_STEP)
    value = read_archive(archive, folder.reading)
    for name, size in archive.sizes.items():
        if kind := archive.kind_if_used(name):
            folder.reading.account.add(folder.prefix + name, kind, size)
    folder.why_not_used = "the unzipped checkpoint does not refer to it"
    if folder.reading.audit is not None:
        folder.reading.audit.note_refusal("it is unzipped")
    return value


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
                self.used[name] = storage_of(self._folder, name, reading)
            return self.used[name]

        return root_of
