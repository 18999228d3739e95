"""A folder while it is read. Each file that is opened through it goes into the account."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ivalue import limits
from ivalue.errors import Error, FormatError, brief
from ivalue.formats.checkpoint import read_source
from ivalue.formats.file_kinds import HEAD_BYTES, is_from_macos, kind_of
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.storage.archives import ArchiveFolder
from ivalue.storage.folders import Entry, Folder, LocalFolder, steps_of
from ivalue.storage.media import version_of
from ivalue.storage.source import Source

_MOST_KEPT_OPEN = 64


class _LocalFiles:
    """Keeps links from leading out of a folder, and notices files that are replaced meanwhile."""

    def __init__(self, root: str) -> None:
        self._root = Path(os.path.realpath(root))
        self.linked: list[Path] = []
        """Other folders into which links may lead."""
        self._stores: list[Path] = []
        # The Hugging Face cache links CACHE/REPO/snapshots to REPO/blobs, and on to CACHE/blobs.
        is_repository = self._root.name.startswith("models--")
        for above in [self._root / "snapshots"] if is_repository else self._root.parents:
            if above.name == "snapshots":
                self._stores += [above.parent / "blobs", above.parent.parent / "blobs"]
        self._versions: dict[str, tuple[int, ...] | None] = {}

    def admit(self, folder: LocalFolder, name: str) -> None:
        real = Path(folder.real_path(name))
        if real.parent not in self.linked and not any(
            map(real.is_relative_to, (self._root, *self._stores))
        ):
            raise UnreadFormatError(
                f"{brief(name)} is a link that leads out of the folder; name what it leads to"
            )

    def require_unchanged(self, path: str | None = None) -> None:
        """Raise if this file, or else any so far, is no longer the one that was first seen."""
        for each in self._versions if path is None else [path]:
            if self._versions.setdefault(each, now := _version(each)) != now:
                raise FormatError(
                    f"{brief(os.path.basename(each))} changed while it was being read"
                )


def _version(path: str) -> tuple[int, ...] | None:
    try:
        return version_of(path)
    except OSError:
        return None


class OpenedFolder:
    """`prefix` leads from the input to this folder, and starts the names of its parts."""

    def __init__(
        self, folder: Folder, prefix: str, reading: Reading, local: _LocalFiles | None = None
    ) -> None:
        self.folder, self.prefix, self.reading = folder, prefix, reading
        if local is None and isinstance(folder, LocalFolder):
            local = _LocalFiles(folder.path)
        self._local = local
        self.why_not_used = ""
        """The reason given for the files here and below that the value does not need."""
        self.children: dict[str, OpenedFolder] = {}
        self._normal_names: dict[str, str] = {}
        self._kept: dict[str, Source] = {}
        self._seen: set[str] = set()

    @cached_property
    def entries(self) -> dict[str, Entry]:
        entries = {entry.name: entry for entry in self.folder.entries()}
        if not isinstance(self.folder, ArchiveFolder):  # whose members have been counted
            self.reading.nesting.count_members(len(entries))
        return entries

    @cached_property
    def files(self) -> list[str]:
        """The names that a layout may go by. Opening a link to nothing says what is wrong."""
        found = self.entries.items()
        return [name for name, e in found if e.kind != "folder" and not is_from_macos(name)]

    @cached_property
    def folders(self) -> Collection[str]:
        """The names of the folders in it, without links to folders, which could form a circle."""
        found = self.entries.items()
        return dict.fromkeys(name for name, e in found if e.kind == "folder" and not e.real_path)

    def child(self, name: str) -> OpenedFolder:
        if name not in self.children:
            limits.current().check("folder_depth", self.prefix.count("/"), "the nesting of folders")
            self.children[name] = OpenedFolder(
                self.folder.child(name), f"{self.prefix}{name}/", self.reading, self._local
            )
        return self.children[name]

    def normal_name(self, name: object) -> str:
        """Check a name that a file gives, and return its normal form."""
        if not isinstance(name, str):
            raise FormatError(f"expected the name of a shard, got {brief(name)}")
        if name not in self._normal_names:  # an index repeats a few names many times
            self._normal_names[name] = "/".join(steps_of(name)) or "."
        return self._normal_names[name]

    def allow_links_beside(self, name: str) -> None:
        """An index that is a link may have its shards where it leads."""
        if self._local is not None and isinstance(self.folder, LocalFolder):
            self._local.linked.append(Path(self.folder.real_path(name)).parent)

    def require_present(self, name: str) -> None:
        """Raise now, before gigabytes of others are read, if a local file cannot be opened."""
        if self._local is not None:
            self._open(name).close()

    def require_unchanged(self) -> None:
        if self._local is not None:
            self._local.require_unchanged()

    def _open(self, name: str) -> Source:
        if self._local is None or not isinstance(self.folder, LocalFolder):
            source = self.folder.open(name)
        else:
            if name not in self._seen:
                self._local.admit(self.folder, name)
            self._local.require_unchanged(path := os.path.join(self.folder.path, name))
            source = self.folder.open(name)
            try:
                self._local.require_unchanged(path)  # so what was opened is what was first seen
            except Error:
                source.close()
                raise
        if name not in self._seen:
            self.reading.nesting.store(source.size)
            self._seen.add(name)
        return source

    def head(self, name: str) -> bytes:
        """Return the first bytes of a file, which does not count as using it."""
        if isinstance(self.folder, ArchiveFolder):
            return self.folder.head(name, HEAD_BYTES)
        with self._open(name) as source:
            return source.peek(0, HEAD_BYTES)

    def size_of(self, name: str) -> int:
        with self.borrow(name) as source:
            return source.size

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        """Open a file for the value. It stays open if there are to be refs into it."""
        path, audit = self.prefix + name, self.reading.audit
        with self.reading.files.using(self._open(name)) as source:
            self.reading.account.add(path, kind_of(source.peek(0, HEAD_BYTES)), source.size)
            if audit is None:
                yield source
            else:
                with audit.of_part(path, self.reading):
                    yield source

    @contextmanager
    def borrow(self, name: str) -> Iterator[Source]:
        """Open a file that is read many times. There may be more such than can be open at once."""
        if self._local is not None and name not in self._kept:
            with self._open(name) as source:
                yield source
            return
        if name not in self._kept:
            self._kept[name] = self.reading.files.hold(self._open(name))
        try:
            yield self._kept[name]
        except Error as error:
            raise error.within(name) from None

    def hold(self, name: str) -> Source:
        """Open a file that stays open for as long as the reading does."""
        return self._kept.get(name) or self.reading.files.hold(self._open(name))

    @contextmanager
    def keeping_open(self, names: Iterable[str]) -> Iterator[None]:
        """Spare `borrow` the opening of these files, as far as that takes few descriptors."""
        pinned = list(islice(names, _MOST_KEPT_OPEN)) if self._local is not None else []
        try:
            for name in pinned:
                self._kept[name] = self._open(name)
            yield
        finally:
            for name in self._kept.keys() & pinned:
                self._kept.pop(name).close()

    def read(self, name: str) -> Any:
        """Return the value of a file that must be one checkpoint."""
        with self.open(name) as source:
            return read_source(source, self.reading, f"{self.prefix}{name}/")

    def read_again(self, name: str, access: Access) -> Any:
        """Like `read`, apart from the account and the audit, and as arrays."""
        with self.borrow(name) as source:
            return read_source(source, self.reading.aside(access))

    def read_json(self, name: str) -> Any:
        with self.open(name) as source:
            return parse_json(source, self.reading)


def parse_json(source: Source, reading: Reading) -> Any:
    limits.current().check("header_bytes", source.size, "the size of the JSON")
    reading.nesting.parse(source.size, "the JSON")
    data = source.read(0, source.size)
    try:
        return json.loads(data, object_pairs_hook=_unique)
    except Error:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the file is not valid JSON: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise FormatError(f"the JSON gives {brief(key)} twice, with different values")
        members[key] = value
    return members
