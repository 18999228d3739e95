"""What a `Source` reads from: the interface, and its forms for memory and for a local file."""

from __future__ import annotations

import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ivalue.errors import FormatError
from ivalue.storage.threads import in_parallel
from ivalue.tensors.bridge import Array

R = TypeVar("R")

Span: TypeAlias = tuple[int, int]
"""The offset and the size of some bytes."""
Piece: TypeAlias = tuple[int, int, int]
"""The number of a span in a list, and where within that span the piece starts and stops."""

# Without this flag Linux refuses a copy-on-write mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0
# A mapping would hold a descriptor of its own, and a model may have a thousand shards.
_NO_DESCRIPTOR: dict[str, Any] = (
    {"trackfd": False} if sys.version_info >= (3, 13) and os.name == "posix" else {}
)
_LONGEST_CALL = 1 << 30  # systems read less than was asked for from about 2 GiB
_SMALL_FILE, _EDGE = 64 << 10, 4 << 10
_PIECE = 16 << 20


def shrunk() -> FormatError:
    return FormatError("the file was cut off while it was being read")


def version_of(file: int | str) -> tuple[int, ...]:
    """Return what differs once a file, given by its descriptor or path, is changed or replaced."""
    status = os.stat(file)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Medium:
    """Holds `size` bytes. The defaults suit one where a read costs no more than its bytes."""

    is_remote = False
    connections = 1

    def __init__(self, size: int) -> None:
        self.size = size

    def read_into(self, target: Array, offset: int) -> int:
        """Fill the start of `target`, and return how many bytes that took: zero at the end."""
        raise NotImplementedError

    def read(self, offset: int, count: int) -> bytes:
        self.fill(target := np.empty(count, np.uint8), offset)
        return target.tobytes()

    def fill(self, target: Array, offset: int) -> None:
        while len(target):
            count = self.read_into(target, offset)
            if not count:
                raise shrunk()
            target, offset = target[count:], offset + count

    def prefetch(self, spans: Sequence[Span]) -> None:
        pass

    def sequential(self, offset: int, count: int) -> AbstractContextManager[Medium]:
        return nullcontext(self)

    def map_pieces(
        self, spans: Sequence[Span], work: Callable[[Medium, Piece], R]
    ) -> list[tuple[Piece, R]]:
        pieces = [
            (number, start, min(start + _PIECE, size))
            for number, (_, size) in enumerate(spans)
            for start in range(0, size, _PIECE)
        ]
        total = sum(size for _, size in spans)
        return in_parallel(lambda piece: (piece, work(self, piece)), pieces, total)


class Memory(Medium):
    """Bytes that are in memory already."""

    def __init__(self, data: bytes) -> None:
        super().__init__(len(data))
        self._data = data

    def read(self, offset: int, count: int) -> bytes:
        return self._data[offset : offset + count]

    def read_into(self, target: Array, offset: int) -> int:
        np.copyto(target, np.frombuffer(self._data, np.uint8, len(target), offset))
        return len(target)


class Disk(Medium):
    """A regular file, which several threads may read at once.

    A small one is read in one call, and so is each end of any other: its tables lie there.
    """

    def __init__(self, file: Any, size: int, path: str | None = None) -> None:
        super().__init__(size)
        self._file, self._descriptor, self._path = file, file.fileno(), path
        self._version: tuple[int, ...] | None = None  # of a file that is opened for each read
        self._lock = threading.Lock()
        self._mapping: mmap.mmap | None = None
        self._head = self._tail = b""
        if size <= _SMALL_FILE:
            self._head = self.read(0, size)
            if len(self._head) < size:
                raise shrunk()
        elif path is not None:
            self._head, self._tail = self.read(0, _EDGE), self.read(size - _EDGE, _EDGE)

    def free_descriptor(self) -> None:
        """Close a file that has a path, and from now on open it for each read."""
        if self._path is not None and self._version is None:
            self._path, self._version = os.path.abspath(self._path), version_of(self._descriptor)
            self._file.close()

    @contextmanager
    def _reopened(self) -> Iterator[Disk]:
        with open(self._path or "", "rb", buffering=0) as file:
            if version_of(file.fileno()) != self._version:
                raise FormatError("the file was changed while it was being read")
            yield Disk(file, self.size)

    def read(self, offset: int, count: int) -> bytes:
        if offset + count <= len(self._head):
            return self._head[offset : offset + count]
        if (at := offset - self.size + _EDGE) >= 0 and self._tail:
            return self._tail[at : at + count]
        if self._version is not None:
            with self._reopened() as disk:
                return disk.read(offset, count)
        if count >= _LONGEST_CALL:
            return super().read(offset, count)
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, count, offset)
        with self._lock:
            self._file.seek(offset)
            data: bytes = self._file.read(count)
        return data

    def read_into(self, target: Array, offset: int) -> int:
        if self._version is not None:
            with self._reopened() as disk:
                return disk.read_into(target, offset)
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [target.data], offset)
        with self._lock:
            self._file.seek(offset)
            return int(self._file.readinto(target))

    def mapping(self) -> mmap.mmap:
        """Return the whole file, mapped copy-on-write."""
        if self._mapping is None and self._version is not None:
            with self._reopened() as disk:
                self._mapping = disk.mapping()
        if self._mapping is None:
            options: dict[str, Any] = {"access": mmap.ACCESS_COPY}
            if _NO_RESERVE:
                options = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
            options |= _NO_DESCRIPTOR
            with self._lock:  # Windows rewinds the descriptor, behind the back of the file's buffer
                position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
                try:
                    self._mapping = mmap.mmap(self._descriptor, 0, **options)
                except ValueError:  # it is empty now
                    raise shrunk() from None
                finally:
                    os.lseek(self._descriptor, position, os.SEEK_SET)
        return self._mapping
