"""Find the file or folder that a caller names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ivalue.errors import UsageError
from ivalue.storage.folders import Folder, LocalFolder, open_local
from ivalue.storage.source import Readable, Source, open_source
from ivalue.storage.urls import is_url, redacted


def locate(
    given: Readable, storage_options: Mapping[str, Any] | None = None, *, urls: bool = True
) -> Source | Folder:
    """Open what the caller gave. This is the only way to a URL: never pass text from a file."""
    if is_url(given) and not urls:
        raise UsageError(f"{redacted(given)} is a URL, which only ivalue.load and open take")
    if not isinstance(given, str | os.PathLike):
        return open_source(given)
    path = os.fsdecode(given)
    return LocalFolder(path) if os.path.isdir(path) else open_local(path)
