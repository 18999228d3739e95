"""Find the file or folder that a caller names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ivalue.errors import DependencyError, UsageError, install_command
from ivalue.storage.folders import Folder, locate_local
from ivalue.storage.source import Readable, Source, source_in_memory, source_of_file
from ivalue.storage.urls import is_url, redacted


def locate(
    given: Readable, storage_options: Mapping[str, Any] | None = None, *, urls: bool = True
) -> Source | Folder:
    """Open what the caller gave. This is the only way to a URL: never pass text from a file."""
    if is_url(given):
        if not urls:
            raise UsageError(f"{redacted(given)} is a URL; open it with ivalue.load")
        return _locate_url(given, {} if storage_options is None else storage_options)
    if isinstance(given, str | os.PathLike):
        return locate_local(os.fsdecode(given))
    if isinstance(given, bytes | bytearray | memoryview):
        return source_in_memory(bytes(given))
    return source_of_file(given)


def _locate_url(url: str, options: Mapping[str, Any]) -> Source | Folder:
    if not isinstance(options, Mapping):
        raise UsageError(f"expected a dict as storage_options, got {type(options).__name__}")
    is_http = url.lower().startswith(("http://", "https://"))
    for package in ("fsspec", "aiohttp") if is_http else ("fsspec",):
        try:
            import_module(package)
        except ImportError:
            raise DependencyError(
                f"reading a URL needs {package}; install it with: {install_command('remote')}"
            ) from None
    if not is_http:
        from ivalue.storage.file_systems import locate_on_file_system

        return locate_on_file_system(url, options)
    from ivalue.storage.http_client import Client
    from ivalue.storage.http_files import locate_http

    return locate_http(url, Client(options))
