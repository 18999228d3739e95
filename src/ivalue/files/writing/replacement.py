"""Write files so that a failure at any moment leaves what was there before."""

from __future__ import annotations

import errno
import functools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self, TypeAlias

AnyPath: TypeAlias = str | os.PathLike[str]

_BUFFER_BYTES = 1 << 17


class Replacement:
    """A set of new files that take their names, in order, only once all are complete.

    Until then each is a hidden `.partial` file beside its destination. One that replaces a file
    is synced first and takes its permissions. A symbolic link is followed. Whoever has the old
    file open or mapped keeps its contents.
    """

    def __init__(self, always_sync: bool = False) -> None:
        self._always_sync = always_sync
        self._pending: list[tuple[str, str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            while failure is None and self._pending:
                os.replace(*self._pending[0])
                del self._pending[0]
        finally:
            for partial, _ in self._pending:
                with suppress(OSError):
                    os.unlink(partial)

    @contextmanager
    def create(self, path: AnyPath) -> Iterator[BinaryIO]:
        """Give the stream for the new contents of `path`."""
        try:
            old = os.stat(path)
        except FileNotFoundError:
            old = None
        if old is not None and not stat.S_ISREG(old.st_mode):
            # A pipe or a device has no contents to keep, and must not be replaced.
            with open(path, "wb", _BUFFER_BYTES) as stream:
                yield stream
            return
        if old is not None and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
        with self._open_partial(path, 0o666 if old is None else 0o600) as stream:
            yield stream
            stream.flush()
            if old is not None:
                _take_access(stream.name, old)
            if old is not None or self._always_sync:
                os.fsync(stream.fileno())

    def _open_partial(self, path: AnyPath, mode: int) -> BinaryIO:
        if not os.path.basename(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
        target = os.path.realpath(path)
        folder, name = os.path.split(target)
        partial = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.partial")
        self._pending.append((partial, target))
        try:
            return open(partial, "xb", _BUFFER_BYTES, opener=functools.partial(os.open, mode=mode))
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _take_access(path: str, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # only some users may give a file away
                os.chown(path, *owner)
    os.chmod(path, stat.S_IMODE(old.st_mode))
