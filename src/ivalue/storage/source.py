"""Random access to the bytes of a path, a buffer or an open binary file."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from ivalue.errors import Error, FormatError, MissingFileError, UsageError, describe
from ivalue.storage.media import Disk, Medium, Memory, Piece, Span, shrunk
from ivalue.tensors.bridge import Array

if TYPE_CHECKING:
    from ivalue.storage.remote import Transport

R = TypeVar("R")

Readable: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


class Source:
    """A run of `size` bytes. Every access is checked against its end.

    A `with` block closes it, and puts its name on the errors raised inside.
    """

    def __init__(self, medium: Medium, start: int, size: int, name: str) -> None:
        self._medium, self._start, self.size, self.name = medium, start, size, name
        self.is_remote = medium.is_remote
        """Whether each separate read is costly, as from a URL or a stream that decompresses."""
        self.may_continue = False
        """Whether the caller holds the file open, and may have saved more values after this one."""
        self.consumed = size
        """Where the value ended, if it may continue."""
        self.release: Callable[[Source], object] | None = None
        """Is called once, by `close` or at the end of a `with` block."""
        self.parent: Callable[[], Any] | None = None
        """Returns the `Folder` that the file lies in, if it was found by its path or URL."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            error.within(self.name)
        try:
            self.close()
        except Error:
            if error is None:
                raise

    def close(self) -> None:
        release, self.release = self.release, None
        if release is not None:
            release(self)

    def free_descriptor(self) -> None:
        """Let a file that was opened by its path hold no descriptor between reads."""
        if self.release is not None and isinstance(self._medium, Disk):
            self._medium.free_descriptor()

    @property
    def connections(self) -> int:
        """How many reads of a remote source are worth making at once."""
        return self._medium.connections

    @property
    def is_mappable(self) -> bool:
        return isinstance(self._medium, Disk)

    def require(self, offset: int, count: int, what: str = "its content") -> None:
        """Raise unless `count` bytes exist at `offset`."""
        if offset < 0 or count < 0 or offset + count > self.size:
            raise FormatError(
                f"the file is cut off or damaged: it has {self.size} bytes, "
                f"but {what} reaches byte {offset + count}"
            )

    def read(self, offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= self.size:
            self.require(offset, count)
        data = self._medium.read(self._start + offset, count)
        if len(data) < count:
            raise shrunk()
        return data

    def peek(self, offset: int, count: int) -> bytes:
        """Like `read`, but stop at the end."""
        return self.read(offset, min(count, self.size - offset))

    def read_into(self, target: Array, offset: int) -> None:
        """Fill a flat array of bytes. Other threads run meanwhile."""
        self.require(offset, len(target))
        self._medium.fill(target, self._start + offset)

    def _placed(self, spans: Sequence[Span]) -> list[Span]:
        for offset, count in spans:
            self.require(offset, count)
        return [(self._start + offset, count) for offset, count in spans]

    def _through(self, medium: Medium) -> Source:
        return self if medium is self._medium else Source(medium, self._start, self.size, self.name)

    def prefetch(self, spans: Sequence[Span]) -> None:
        """Announce reads. A remote source gets these bytes together and keeps them for a while."""
        if self.is_remote:
            self._medium.prefetch(self._placed(spans))

    @contextmanager
    def sequential(self, offset: int, count: int) -> Iterator[Source]:
        """Give this source in a form for one thread, where ascending reads share one request."""
        self.require(offset, count)
        with self._medium.sequential(self._start + offset, count) as medium:
            yield self._through(medium)

    def map_pieces(
        self, spans: Sequence[Span], work: Callable[[Source, Piece], R]
    ) -> list[tuple[Piece, R]]:
        """Cut the spans into pieces, and return each with the result of `work`, done on threads.

        `work` reads its piece from start to stop, through the source that it is given. The pieces
        of one span come in order. Remote pieces that lie close together share a request.
        """
        return self._medium.map_pieces(
            self._placed(spans), lambda medium, piece: work(self._through(medium), piece)
        )

    def mapping(self) -> memoryview:
        """Return all the bytes of a mappable source, mapped. Writes never reach the file."""
        assert isinstance(self._medium, Disk)
        if not self.size:  # an empty file cannot be mapped
            return memoryview(bytearray())
        mapping = memoryview(self._medium.mapping())[self._start : self._start + self.size]
        if len(mapping) < self.size:
            raise shrunk()
        return mapping

    def mapped(self, offset: int, count: int) -> Array:
        """Return a part of the `mapping` as an array of its own."""
        self.require(offset, count)
        return np.frombuffer(self.mapping(), np.uint8, count, offset)

    def part(self, offset: int, count: int) -> Source:
        self.require(offset, count)
        return Source(self._medium, self._start + offset, count, self.name)


class SourceFile(io.RawIOBase):
    """A source as a binary file, for the readers of other libraries."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._source.size)[whence], 0)
        return self._position

    def readinto(self, target: Any) -> int:
        data = self._source.peek(min(self._position, self._source.size), len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def joined_archives() -> FormatError:
    """Build the error for a source that holds a second file after its first."""
    return FormatError("the file is several archives joined end to end; expected one")


def source_in_memory(data: bytes, name: str = "the given bytes") -> Source:
    return Source(Memory(data), 0, len(data), name)


def remote_source(transport: Transport, size: int, name: str, head: bytes = b"") -> Source:
    """Return a source that, when it is closed, makes sure that it gave one version of the file."""
    from ivalue.storage.remote import Remote

    remote = Remote(transport, size, head)
    source = Source(remote, 0, size, name)
    source.release = lambda source: remote.confirm()
    return source


def _is_seekable(file: Any) -> bool:
    if hasattr(file, "seekable"):
        return bool(file.seekable())
    try:  # torch asks no more of a file than this
        file.seek(file.tell())
    except (AttributeError, OSError):
        return False
    return True


def _size_of_stream(file: Any) -> int | None:
    """Return the size of a stream, or None if it can only be read from start to end."""
    # GzipFile claims to seek even where what it wraps is a pipe.
    if not _is_seekable(file) or not _is_seekable(getattr(file, "fileobj", None) or file):
        return None
    try:
        file.seek(0, os.SEEK_END)
    except (io.UnsupportedOperation, ValueError):
        return None
    return int(file.tell())


def _rest_of(file: Any, start: int, name: str) -> Source:
    """Return what an open file holds from its position, which is `start`."""
    # Wrappers such as GzipFile give the descriptor of other bytes than those that they read.
    is_direct = type(file) in (io.BufferedReader, io.BufferedRandom) and type(file.raw) is io.FileIO
    if is_direct and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        size = file.seek(0, os.SEEK_END)
        return Source(Disk(file, size), start, max(size - start, 0), name)
    if type(file) is io.BytesIO:
        content = file.getvalue()  # shares the memory until either is written to
        return Source(Memory(content), start, max(len(content) - start, 0), name)
    if not is_direct and (size := _size_of_stream(file)) is not None:
        from ivalue.storage.remote import Remote, StreamTransport

        return Source(Remote(StreamTransport(file), size), start, max(size - start, 0), name)
    return source_in_memory(bytes(file.read()), name)


def _open_path(path: str) -> io.FileIO:
    try:
        return io.FileIO(path)
    except (FileNotFoundError, NotADirectoryError):
        cause = "is a link to nothing" if os.path.islink(path) else "does not exist"
        raise MissingFileError(f"{path} {cause}") from None
    except IsADirectoryError:
        raise FormatError(f"expected a file, but {path} is a folder") from None
    except ValueError as error:
        raise UsageError(f"expected a path, got {describe(path)}: {error}") from None


def source_at_path(path: str) -> Source:
    file = _open_path(path)
    try:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            source = Source(Disk(file, status.st_size, path), 0, status.st_size, path)
        else:
            source = source_in_memory(file.readall(), path)
    except BaseException:
        file.close()
        raise
    source.release = lambda source: file.close()
    return source


def source_of_file(file: Any) -> Source:
    """Read an open file from its position, and leave it open just after what was read."""
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise UsageError(f"expected a path, bytes or a binary file, got {describe(file)}")
    name = file.name if isinstance(getattr(file, "name", None), str) else "the given file"
    if getattr(file, "closed", False) or not getattr(file, "readable", lambda: True)():
        raise UsageError(f"{name} is not open for reading")
    is_seekable = _is_seekable(file)
    start = file.tell() if is_seekable else 0
    source = _rest_of(file, start, name)
    if start and not source.size:
        raise UsageError(f"{name} is open at its end; call seek(0) first")
    if is_seekable:
        source.may_continue = True
        source.release = lambda source: file.seek(start + source.consumed)
    return source
