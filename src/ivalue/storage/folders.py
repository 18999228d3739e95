"""List and open the files of a folder, wherever it is."""

from __future__ import annotations

import os
import re
import stat
from functools import partial
from typing import Literal, NamedTuple

from ivalue.errors import FormatError, MissingFileError, brief
from ivalue.storage.source import Source, source_at_path

_WIDE_SPACES = "[\xa0\u2000-\u200a\u202f\u3000]"  # macOS and East Asian keyboards type them


class Entry(NamedTuple):
    """One thing in a folder."""

    name: str
    kind: Literal["file", "folder", "other"]
    """Of what a link leads to. Others are devices, pipes and links to nothing."""
    size: int | None = None
    """None where the listing does not tell."""
    real_path: str | None = None
    """Where a local link leads."""


class Folder:
    """Files by name. A name may lead down through folders, and never up or elsewhere."""

    name: str
    """For messages: it holds no secret."""

    def entries(self) -> list[Entry]:
        """Return what lies directly in the folder, sorted by name."""
        raise NotImplementedError

    def open(self, name: str) -> Source:
        """Open a file, or raise MissingFileError."""
        raise NotImplementedError

    def child(self, name: str) -> Folder:
        raise NotImplementedError


def steps_of(name: str) -> tuple[str, ...]:
    """Split a name that may come from a file, and refuse one that would leave its folder."""
    from pathlib import PureWindowsPath

    path = PureWindowsPath(name)  # knows both separators, and drives
    is_printable = name.isprintable() or re.sub(_WIDE_SPACES, " ", name).isprintable()
    if not is_printable or path.anchor or ".." in path.parts or "://" in name:
        raise FormatError(f"{brief(name)} does not lie inside the folder")
    return path.parts


class LocalFolder(Folder):
    """A folder on this machine. Links are followed; `real_path` tells where to."""

    def __init__(self, path: str) -> None:
        self.name = self.path = path
        self._listed: set[str] = set()

    def _path_of(self, name: str) -> str:
        # What the system itself has listed may have any characters in its name.
        return os.path.join(self.path, *([name] if name in self._listed else steps_of(name)))

    def real_path(self, name: str) -> str:
        return os.path.realpath(self._path_of(name))

    def entries(self) -> list[Entry]:
        with os.scandir(self.path or os.curdir) as found:
            entries = sorted(map(_local_entry, found))
        self._listed.update(entry.name for entry in entries)
        return entries

    def open(self, name: str) -> Source:
        path = self._path_of(name)
        if not os.path.exists(path):
            raise MissingFileError(f"{brief(name)} is missing")
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise FormatError(f"{brief(name)} is not a regular file")
        return open_local(path)

    def child(self, name: str) -> Folder:
        return LocalFolder(self._path_of(name))


def open_local(path: str) -> Source:
    """Open a file by its path, so that it knows its folder."""
    source = source_at_path(path)
    source.parent = partial(_folder_of, path)
    return source


def locate_local(path: str) -> Source | Folder:
    try:
        return open_local(path)  # first, since asking what a path is would add a tenth to its load
    except (FormatError, OSError):
        if os.path.isdir(path):
            return LocalFolder(path)
        raise


def _folder_of(path: str) -> Folder:
    return LocalFolder(os.path.dirname(path))


def _local_entry(found: os.DirEntry[str]) -> Entry:
    real_path = os.path.realpath(found.path) if found.is_symlink() else None
    try:
        status = found.stat()
    except OSError:
        return Entry(found.name, "other", None, real_path)
    if stat.S_ISREG(status.st_mode):
        return Entry(found.name, "file", status.st_size, real_path)
    return Entry(found.name, "folder" if stat.S_ISDIR(status.st_mode) else "other", None, real_path)
