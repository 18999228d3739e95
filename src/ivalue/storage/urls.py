"""Tell URLs from paths, and keep their secrets out of messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

# A scheme of one letter is a drive. fsspec chains file systems with two colons.
_URL = r"(\w+::)*[A-Za-z][\w+.-]+://"
_USER = r"(?<=://)[^/?#]*@"
_SHORTEST_SECRET = 6
_QUERY = r"(://[^?#\s]*)[?#]\S*"


def is_url(given: object) -> TypeGuard[str]:
    """Whether `given` is a string that names a URL. A `Path` never does."""
    return isinstance(given, str) and "://" in given and re.match(_URL, given) is not None


def redacted(text: str) -> str:
    """Return a URL, or a message that holds some, without users, passwords and queries."""
    if is_url(text):  # as typed, it may hold spaces
        text = re.split("[?#]", text)[0]
    return re.sub(_QUERY, r"\1", re.sub(_USER, "", text))


def _texts_in(option: Any) -> Iterator[str]:
    if isinstance(option, str):
        yield from option.split()  # "Bearer TOKEN"
    elif isinstance(option, Mapping | list | tuple):
        for part in option.values() if isinstance(option, Mapping) else option:
            yield from _texts_in(part)


def describe_failure(error: BaseException, options: Mapping[str, Any]) -> str:
    """Word the error of another library, without queries or any text of the caller's options."""
    text = re.sub(r"\?\S+", "", redacted(" ".join(f"{type(error).__name__}: {error}".split())))
    for secret in sorted(_texts_in(options), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text.removesuffix(":")[:400]
