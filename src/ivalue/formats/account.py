"""What one opening keeps track of: the parts of its input, its open files, and what it unpacked."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

from ivalue import limits
from ivalue.errors import Error, LimitError, UsageError

if TYPE_CHECKING:
    from ivalue.storage.source import Source


class Part(NamedTuple):
    """One file of a folder, or one member of an archive."""

    name: str
    """Its path below the input, with `/` also between an archive and its members."""
    kind: str
    """What its content is, whatever its name: "zip", "safetensors", "pickle", "json", "text"..."""
    size: int | None
    used: bool
    """Whether it went into the value."""
    reason: str = ""
    """Why it did not."""


class Account:
    """The parts of an input. Unless it is `complete`, it has only the files that were seen."""

    def __init__(self, complete: bool = True) -> None:
        self.complete = complete
        self.parts: dict[str, Part] = {}
        self.notes: list[str] = []
        """What else a user should know of the value, such as a listed tensor that is absent."""
        self.part_of_ranks: str | None = None
        """The note that a file is one rank's part of a checkpoint, if one is."""

    def add(self, name: str, kind: str, size: int | None, why_not_used: str = "") -> None:
        self.parts[name] = Part(name, kind, size, not why_not_used, why_not_used)

    def add_input(self, name: str, kind: str, size: int) -> None:
        """Enter the one file that was given. A member of it may have the same name."""
        self.parts[""] = Part(name, kind, size, True)

    @property
    def unused(self) -> list[Part]:
        return [part for part in self.parts.values() if not part.used]


class OpenFiles:
    """Keeps the files open that refs point into, until `close` or until the last ref has gone."""

    def __init__(self, are_kept: bool) -> None:
        self.are_kept, self._is_open = are_kept, True
        self._sources: list[Source] = []

    def hold(self, source: Source) -> Source:
        if not self._sources:
            weakref.finalize(self, _close_forgotten, self._sources)
        elif len(self._sources) >= _most_descriptors():
            source.free_descriptor()
        self._sources.append(source)
        return source

    def using(self, source: Source) -> AbstractContextManager[Source]:
        """Like `with source`, but leave it open if refs may need it."""
        return self._holding(source) if self.are_kept else source

    @contextmanager
    def _holding(self, source: Source) -> Iterator[Source]:
        try:
            yield self.hold(source)
        except Error as error:
            raise error.within(source.name) from None

    def require_open(self) -> None:
        if not self._is_open:
            raise UsageError("the checkpoint is closed; read its tensors inside the `with` block")

    def close(self) -> None:
        self._is_open = False
        if self._sources:
            _close_all(self._sources)


def _most_descriptors() -> int:
    """Return how many files one input may keep open: a fair part of what the process may."""
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return allowed // 4 if allowed > 0 else 128


def _close_all(sources: list[Source]) -> None:
    """Close all, and then raise what closing found, such as a remote file that had changed."""
    with ExitStack() as stack:
        while sources:
            stack.callback(_close, sources.pop())


def _close(source: Source) -> None:
    try:
        source.close()
    except ValueError as error:
        if isinstance(error, Error):  # any other is from a file that the caller has closed
            raise


def _close_forgotten(sources: list[Source]) -> None:
    with suppress(Error):  # no one is left to tell
        _close_all(sources)


class Nesting:
    """Applies the limits to the sums over all levels, so that packing again gains nothing."""

    def __init__(self) -> None:
        self.stored = 0
        """The size of the outermost files."""
        self.expanded = self.parsed = self._searched = self._members = self._depth = 0

    def store(self, size: int) -> None:
        """Count a file, unless it came out of another."""
        self.stored += 0 if self._depth else size

    def expand(self, count: int, what: str) -> None:
        """Count bytes that decompression gives."""
        self.expanded += count
        limits.current().check_inflation(self.stored, self.expanded, what)

    def parse(self, count: int, what: str) -> None:
        """Count bytes of which each may become an object."""
        self.parsed += count
        if self.expanded:
            limits.current().check_parsed(self.stored, self.parsed, what)

    def parsing(self, size: int) -> AbstractContextManager[int]:
        """Bound the pickles of a file that mixes them with data, and give the bytes they may take.

        The reader takes the data off `parsed` when it finds it.
        """
        if self.expanded:
            return self._parsing_unpacked(size)
        self.parsed += size
        return nullcontext(size)

    @contextmanager
    def _parsing_unpacked(self, size: int) -> Iterator[int]:
        bounds = limits.current()
        room = self._room(self.parsed)
        self.parsed += size
        try:
            with limits.override(header_bytes=min(room, bounds.header_bytes)):
                yield min(size, room)
        except LimitError as error:
            if room < bounds.header_bytes and f"header_bytes={room} " in str(error):
                raise bounds.exceeded("parsed_inflation", "the unpacked pickle") from None
            raise
        self.parse(0, "the unpacked pickle")

    def searchable(self, size: int) -> int:
        """Return how many of a failed file's bytes may still be searched for names."""
        size = min(size, self._room(self._searched)) if self.expanded else size
        self._searched += size if self.expanded else 0
        return size

    def _room(self, used: int) -> int:
        bounds = limits.current()
        return max(max(self.stored * bounds.parsed_inflation, bounds.parsed_floor_bytes) - used, 0)

    def count_members(self, count: int) -> None:
        self._members += count
        limits.current().check("members", self._members, "the number of files and members")

    @contextmanager
    def deeper(self) -> Iterator[None]:
        """Enter an archive, a compressed file, or bytes that hold a checkpoint."""
        self._depth += 1
        try:
            limits.current().check("archive_depth", self._depth, "the nesting of archives")
            yield
        finally:
            self._depth -= 1
