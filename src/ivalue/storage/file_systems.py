"""Files and folders on any file system of fsspec: hf://, s3://, gs:// and the rest."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ivalue.errors import DependencyError, Error, FormatError, MissingFileError, RemoteError
from ivalue.storage.folders import Entry, Folder, locate_local, steps_of
from ivalue.storage.remote import EDGE, Receive, Transport
from ivalue.storage.retrying import CONNECTIONS, TransientError, changed, retried
from ivalue.storage.source import Source, remote_source
from ivalue.storage.urls import describe_failure, redacted

_STEP = 8 << 20  # a file system returns a whole range at once, beside its place in the tensor
# Each file system has its own word for a version. The time of the last access must not count.
_VERSION_KEYS = {
    *("size", "etag", "versionid", "generation", "blob_id", "xet_hash", "sha"),
    *("mtime", "modify", "lastmodified", "last_modified", "created"),
}
_PERMANENT = (PermissionError, IsADirectoryError, NotADirectoryError, ValueError, TypeError)
_SINGLE_CONNECTION = {"ftp", "sftp", "ssh", "tar", "zip", "libarchive"}  # unsafe across threads


class _System:
    """A file system, whose errors lose their secrets, and whose calls are retried."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._options = options
        try:
            self.files, self.path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:  # fsspec says what to install
            raise DependencyError(describe_failure(error, options)) from None
        except Exception as error:
            raise RemoteError(describe_failure(error, options)) from None

    def call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        def attempt() -> Any:
            try:
                return method(*arguments, **keywords)
            except Exception as error:  # each file system has classes of its own
                cause = describe_failure(error, self._options)
                if isinstance(error, FileNotFoundError):
                    raise MissingFileError(f"it does not exist ({cause})") from None
                failure = RemoteError if isinstance(error, _PERMANENT) else TransientError
                raise failure(cause) from None

        return retried(attempt)

    def info(self, path: str) -> dict[str, Any]:
        self.call(self.files.invalidate_cache, path)
        found: dict[str, Any] = self.call(self.files.info, path)
        return found

    def locate(self, path: str, name: str) -> Source | Folder:
        try:
            info = self.info(path)
            if info["type"] == "directory":
                return _RemoteFolder(self, path, name)
            if info.get("size") is None:
                raise RemoteError("the file system does not tell the size of the file")
            source = remote_source(_SystemTransport(self, path, info), info["size"], name)
            source.prefetch([(0, min(EDGE, source.size))])
        except Error as error:
            raise error.within(name) from None
        source.parent = partial(_RemoteFolder, self, *map(posixpath.dirname, (path, name)))
        return source


def _version(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key.lower() in _VERSION_KEYS}


class _SystemTransport(Transport):
    def __init__(self, system: _System, path: str, info: Mapping[str, Any]) -> None:
        self._system, self._path, self._version = system, path, _version(info)
        files = system.files
        protocols = {files.protocol} if isinstance(files.protocol, str) else set(files.protocol)
        self.connections = 1 if protocols & _SINGLE_CONNECTION else CONNECTIONS
        # The default `cat_file` opens a file that reads megabytes ahead.
        reads_ahead = files.cat_file.__qualname__ == "AbstractFileSystem.cat_file"
        self._keywords = {"cache_type": "none"} if reads_ahead and not files.async_impl else {}

    def _fetch(self, start: int, end: int) -> memoryview:
        system = self._system
        data = system.call(
            system.files.cat_file, self._path, start=start, end=end, **self._keywords
        )
        if len(data) != end - start:
            self.confirm()
            if len(data) != self._version["size"]:
                raise RemoteError(f"{len(data)} bytes came where {end - start} were asked for")
            return memoryview(data)[start:]  # the server knows no ranges
        return memoryview(data)

    @contextmanager
    def request(self, offset: int, count: int) -> Iterator[Receive]:
        end, waiting = offset + count, memoryview(b"")

        def receive(target: memoryview) -> None:
            nonlocal offset, waiting
            while target:
                waiting = waiting or self._fetch(offset, min(offset + _STEP, end))
                taken = min(len(target), len(waiting))
                target[:taken] = waiting[:taken]
                target, waiting, offset = target[taken:], waiting[taken:], offset + taken

        yield receive

    def confirm(self) -> None:
        if _version(self._system.info(self._path)) != self._version:
            raise changed()


class _RemoteFolder(Folder):
    def __init__(self, system: _System, path: str, name: str) -> None:
        self._system, self._path, self.name = system, path, name

    def _below(self, name: str) -> tuple[str, str]:
        steps = steps_of(name)
        return posixpath.join(self._path, *steps), posixpath.join(self.name, *steps)

    def entries(self) -> list[Entry]:
        system, found = self._system, []
        system.call(system.files.invalidate_cache, self._path)
        for info in system.call(system.files.ls, self._path, detail=True):
            path = info["name"].strip("/")
            if path != self._path.strip("/"):  # object stores list the marker of the folder too
                kind: Any = {"file": "file", "directory": "folder"}.get(info["type"], "other")
                size = info.get("size") if kind == "file" else None
                found.append(Entry(posixpath.basename(path), kind, size))
        return sorted(found)

    def open(self, name: str) -> Source:
        found = self._system.locate(*self._below(name))
        if isinstance(found, Folder):
            raise FormatError(f"expected a file, but {found.name} is a folder")
        return found

    def child(self, name: str) -> Folder:
        return _RemoteFolder(self._system, *self._below(name))


def locate_on_file_system(url: str, options: Mapping[str, Any]) -> Source | Folder:
    try:
        system = _System(url, options)
    except Error as error:
        raise error.within(redacted(url)) from None
    if isinstance(system.files, LocalFileSystem):
        return locate_local(system.path)
    return system.locate(system.path, redacted(url))
