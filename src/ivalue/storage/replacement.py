"""Write files so that a failure at any moment leaves what was there before."""

from __future__ import annotations

import errno
import functools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, Self, TypeAlias

AnyPath: TypeAlias = str | os.PathLike[str]

_BUFFER_BYTES = 1 << 17
_ACCESS_LIST = "system.posix_acl_access"


class Replacement:
    """A set of new files that take their names, in order, only once all are complete.

    Until then each is a hidden `.partial` file beside its destination. One that replaces a file
    is synced first and takes its permissions. A symbolic link is followed. Whoever has the old
    file open or mapped keeps its contents.
    """

    def __init__(self, retiring: Iterable[AnyPath] = ()) -> None:
        """The files `retiring` belong together, so none may be seen beside a new one.

        They are renamed to hidden `.old` files, in order, before the first new one takes its name.
        They are deleted after the last has, and brought back if that fails.
        """
        self._retiring = [os.fspath(path) for path in retiring]
        for path in self._retiring:
            _require_writable(path)
        self._pending: list[tuple[str, str]] = []
        self._retired: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if failure is None:
                self._commit()
        finally:
            _delete(self._retired + [partial for partial, _ in self._pending])

    def _commit(self) -> None:
        aside = [(path, _hidden_beside(path, "old")) for path in self._retiring]
        with ExitStack() as undo:
            for source, target in aside + self._pending:
                if aside:
                    undo.callback(_move_back, source, target)
                _move(source, target)
            self._retired += [old for _, old in aside]
            undo.pop_all()
        _delete(self._retired)

    @contextmanager
    def create(self, path: AnyPath) -> Iterator[BinaryIO]:
        """Give the stream for the new contents of `path`."""
        try:
            old = os.stat(path)
        except FileNotFoundError:
            old = None
        if old is not None and is_stream(path):
            with _written_through(path, stat.S_ISREG(old.st_mode) and old.st_size > 0) as stream:
                yield stream
            return
        if old is not None:
            _require_writable(path)
        with self._open_partial(path, 0o666 if old is None else 0o600) as stream:
            yield stream
            stream.flush()
            if old is not None:
                _take_access(stream.name, path, old)
            if old is not None or self._retiring:
                os.fsync(stream.fileno())

    def _open_partial(self, path: AnyPath, mode: int) -> BinaryIO:
        if not os.path.basename(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
        target = os.path.realpath(path)
        partial = _hidden_beside(target, "partial")
        self._pending.append((partial, target))
        try:
            return open(partial, "xb", _BUFFER_BYTES, opener=functools.partial(os.open, mode=mode))
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def is_stream(path: AnyPath) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which no new file may replace."""
    if not os.path.isfile(path):
        return os.path.exists(path)
    while True:  # the links end, since they lead to a file
        folder = os.path.realpath(os.path.dirname(path))
        if re.fullmatch(r"/dev/fd|/proc/\d+(/task/\d+)?/fd", folder):
            return True
        if not os.path.islink(path):
            return False
        path = os.path.join(folder, os.readlink(path))


@contextmanager
def _written_through(path: AnyPath, has_contents: bool) -> Iterator[BinaryIO]:
    if not has_contents:
        with open(path, "wb", _BUFFER_BYTES) as stream:
            yield stream
        return
    import shutil
    import tempfile

    # What is being saved may be mapped from the old contents.
    with tempfile.TemporaryFile() as complete:
        yield complete
        complete.seek(0)
        with open(path, "wb") as stream:
            shutil.copyfileobj(complete, stream)


def _require_writable(path: AnyPath) -> None:
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))


def _hidden_beside(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.{ending}")


def _move(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except PermissionError as error:
        if sys.platform == "win32":
            error.strerror = (
                f"{error.strerror}; Windows cannot replace a file that is open, "
                "or that tensors loaded with mmap=True still map"
            )
        raise


def _move_back(source: str, target: str) -> None:
    if not os.path.lexists(source):  # else the move was never made
        os.replace(target, source)


def _delete(paths: list[str]) -> None:
    """Delete hidden files. An interrupt waits for that, since nobody would see what it left."""
    try:
        while paths:
            with suppress(OSError):
                os.unlink(paths[-1])
            paths.pop()
    except KeyboardInterrupt:
        _delete(paths)
        raise


def _take_access(path: str, old_path: AnyPath, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # only some users may give a file away
                os.chown(path, *owner)
    if hasattr(os, "getxattr"):
        # Without its list, the mode of such a file would open it to the whole group.
        with suppress(OSError):
            os.setxattr(path, _ACCESS_LIST, os.getxattr(old_path, _ACCESS_LIST))
    os.chmod(path, stat.S_IMODE(old.st_mode))
