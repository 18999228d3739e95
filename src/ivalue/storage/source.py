"""Random access to the bytes of a path, a buffer or an open binary file."""

from __future__ import annotations

import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, Self, TypeAlias

import numpy as np

from ivalue.errors import Error, FormatError, MissingFileError, UsageError, describe
from ivalue.tensors.bridge import Array

Readable: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
Buffer: TypeAlias = bytes | mmap.mmap

# Without this flag Linux refuses a copy-on-write mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0
# A mapping would hold a descriptor of its own, and a model may have a thousand shards.
_NO_DESCRIPTOR: dict[str, Any] = (
    {"trackfd": False} if sys.version_info >= (3, 13) and os.name == "posix" else {}
)
_LONGEST_CALL = 1 << 30  # systems read less than was asked for from about 2 GiB
_SMALL_FILE = 64 << 10


class _Memory:
    """Bytes that are in memory already."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, offset: int, count: int) -> bytes:
        return self._data[offset : offset + count]

    def read_into(self, target: Array, offset: int) -> int:
        np.copyto(target, np.frombuffer(self._data, np.uint8, len(target), offset))
        return len(target)

    def whole(self, writable: bool) -> Buffer:
        return self._data


class _Disk:
    """A regular file, which several threads may read at once. A small one is read in one call."""

    def __init__(self, file: Any, size: int) -> None:
        self._file, self._descriptor = file, file.fileno()
        self._lock = threading.Lock()
        self._mappings: dict[bool, mmap.mmap] = {}
        self._content = b""
        if size <= _SMALL_FILE:
            self._content = self.read(0, size)
            if len(self._content) < size:
                raise _shrunk()

    def read(self, offset: int, count: int) -> bytes:
        if self._content:
            return self._content[offset : offset + count]
        if hasattr(os, "pread") and count < _LONGEST_CALL:
            return os.pread(self._descriptor, count, offset)
        with self._lock:
            self._file.seek(offset)
            data: bytes = self._file.read(count)
        return data

    def read_into(self, target: Array, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [target.data], offset)
        with self._lock:
            self._file.seek(offset)
            return int(self._file.readinto(target))

    def whole(self, writable: bool) -> Buffer:
        if self._content and not writable:
            return self._content
        if writable not in self._mappings:
            options: dict[str, Any] = {"access": mmap.ACCESS_COPY if writable else mmap.ACCESS_READ}
            if writable and _NO_RESERVE:
                options = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
            options |= _NO_DESCRIPTOR
            with self._lock:  # Windows rewinds the descriptor, behind the back of the file's buffer
                position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
                try:
                    self._mappings[writable] = mmap.mmap(self._descriptor, 0, **options)
                finally:
                    os.lseek(self._descriptor, position, os.SEEK_SET)
        return self._mappings[writable]


class Source:
    """A run of `size` bytes. Every access is checked against its end."""

    def __init__(self, medium: _Memory | _Disk, start: int, size: int, name: str) -> None:
        self._medium, self._start, self.size, self.name = medium, start, size, name
        self.may_continue = False
        """Whether the caller holds the file open, and may have saved more values after this one."""
        self.consumed = size
        """Where the value ended, if it may continue."""
        self.release: Callable[[Source], object] | None = None
        """Is called at the end of a `with` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            error.within(self.name)
        if self.release is not None:
            self.release(self)

    @property
    def is_mappable(self) -> bool:
        return isinstance(self._medium, _Disk)

    def require(self, offset: int, count: int, what: str = "its content") -> None:
        """Raise unless `count` bytes exist at `offset`."""
        if offset < 0 or count < 0 or offset + count > self.size:
            raise FormatError(
                f"the file is cut off or damaged: it has {self.size} bytes, "
                f"but {what} reaches byte {offset + count}"
            )

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        data = self._medium.read(self._start + offset, count)
        if len(data) < count:
            raise _shrunk()
        return data

    def peek(self, offset: int, count: int) -> bytes:
        """Like `read`, but stop at the end."""
        return self.read(offset, min(count, self.size - offset))

    def read_into(self, target: Array, offset: int) -> None:
        """Fill a flat array of bytes. Other threads run meanwhile."""
        self.require(offset, len(target))
        while len(target):
            count = self._medium.read_into(target, self._start + offset)
            if not count:
                raise _shrunk()
            target, offset = target[count:], offset + count

    def mapped(self, offset: int, count: int, *, writable: bool) -> Array:
        """Return an array of its own over these bytes. Writes never reach the file."""
        self.require(offset, count)
        return np.frombuffer(self._medium.whole(writable), np.uint8, count, self._start + offset)

    def buffer(self) -> tuple[Buffer, int]:
        """Return a buffer that holds this source unread, and where in it the source starts."""
        return self._medium.whole(False), self._start

    def part(self, offset: int, count: int) -> Source:
        self.require(offset, count)
        return Source(self._medium, self._start + offset, count, self.name)


def _shrunk() -> FormatError:
    return FormatError("the file was cut off while it was being read")


def joined_archives() -> FormatError:
    """Build the error for a source that holds a second file after its first."""
    return FormatError("the file is several archives joined end to end; expected one")


def source_in_memory(data: bytes, name: str = "the given bytes") -> Source:
    return Source(_Memory(data), 0, len(data), name)


def _rest_of(file: Any, start: int, name: str) -> Source:
    """Return what an open file holds from its position, which is `start`."""
    # Wrappers such as GzipFile give the descriptor of other bytes than those that they read.
    is_direct = type(file) in (io.BufferedReader, io.BufferedRandom) and type(file.raw) is io.FileIO
    if is_direct and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        size = file.seek(0, os.SEEK_END)
        return Source(_Disk(file, size), start, max(size - start, 0), name)
    return source_in_memory(bytes(file.read()), name)


def _open_path(path: str) -> IO[bytes]:
    try:
        return open(path, "rb", io.DEFAULT_BUFFER_SIZE)
    except (FileNotFoundError, NotADirectoryError):
        cause = "is a link to nothing" if os.path.islink(path) else "does not exist"
        raise MissingFileError(f"{path} {cause}") from None
    except IsADirectoryError:
        raise FormatError(f"expected a file, but {path} is a folder") from None
    except ValueError as error:
        raise UsageError(f"expected a path, got {describe(path)}: {error}") from None


def _from_path(path: str) -> Source:
    file = _open_path(path)
    try:
        source = _rest_of(file, 0, path)
    except BaseException:
        file.close()
        raise
    source.release = lambda source: file.close()
    return source


def _from_file(file: Any) -> Source:
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise UsageError(f"expected a path, bytes or a binary file, got {describe(file)}")
    name = file.name if isinstance(getattr(file, "name", None), str) else "the given file"
    if getattr(file, "closed", False) or not getattr(file, "readable", lambda: True)():
        raise UsageError(f"{name} is not open for reading")
    is_seekable = hasattr(file, "seekable") and file.seekable()
    start = file.tell() if is_seekable else 0
    source = _rest_of(file, start, name)
    if start and not source.size:
        raise UsageError(f"{name} is open at its end; call seek(0) first")
    if is_seekable:
        source.may_continue = True
        source.release = lambda source: file.seek(start + source.consumed)
    return source


def open_source(given: Readable) -> Source:
    """Open `given` for a `with` block, which puts its name on the errors raised inside.

    An open file is read from its position, and is left open just after what was read.
    """
    if isinstance(given, bytes | bytearray | memoryview):
        return source_in_memory(bytes(given))
    if isinstance(given, str | os.PathLike):
        return _from_path(os.fsdecode(given))
    return _from_file(given)
