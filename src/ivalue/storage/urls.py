"""Tell URLs from paths, and keep their secrets out of messages."""

from __future__ import annotations

import re
from typing import TypeGuard

# A scheme of one letter is a drive. fsspec chains file systems with two colons.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_USER = re.compile(r"(?<=://)[^/?#]*@")
_QUERY = re.compile(r"(://[^?#\s]*)[?#]\S*")


def is_url(given: object) -> TypeGuard[str]:
    """Whether `given` is a string that names a URL. A `Path` never does."""
    return isinstance(given, str) and _URL.match(given) is not None


def redacted(text: str) -> str:
    """Return a URL, or a message that holds some, without users, passwords and queries."""
    if is_url(text):  # as typed, it may hold spaces
        text = re.split("[?#]", text)[0]
    return _QUERY.sub(r"\1", _USER.sub("", text))
