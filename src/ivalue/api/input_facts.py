"""What every job says of its input: its name, its size, and the parts that were not used."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from ivalue.errors import printable, some_of
from ivalue.formats.account import Account
from ivalue.storage.urls import is_url, redacted

_MOST_REASONS, _MOST_NAMES = 10, 20


Progress = Callable[[int], AbstractContextManager[Callable[[int], object]]]
"""Is given the bytes of work to do, and gives a function to call with each count of bytes done."""


def no_progress(total: int) -> AbstractContextManager[Callable[[int], object]]:
    return nullcontext(lambda count: None)


def shown_name(text: str) -> str:
    """Return an argument as it may be printed: a URL can hold a secret."""
    return redacted(text) if is_url(text) else text


def size_on_disk(path: str) -> int:
    """Return the size of a file, or of the files in a folder; 0 for what cannot be read."""
    try:
        if not os.path.isdir(path):
            return os.path.getsize(path)
        files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        found = map(os.stat, filter(os.path.isfile, files))  # links to one file count once
        return sum({(each.st_dev, each.st_ino): each.st_size for each in found}.values())
    except (OSError, ValueError):
        return 0


def unused_lines(account: Account, title: str = "not used") -> Iterator[str]:
    """Name the parts that are not in the value, grouped by the reason, and give any notes."""
    groups: dict[str, list[str]] = {}
    for part in account.unused:
        groups.setdefault(part.reason, []).append(part.name[:200])
    listed = list(groups.items())
    for reason, names in listed[:_MOST_REASONS]:
        yield printable(f"{title} ({reason}): {some_of(names, _MOST_NAMES)}")
    if rest := [name for _, names in listed[_MOST_REASONS:] for name in names]:
        yield printable(f"{title}: {some_of(rest, _MOST_NAMES)}")
    yield from map(printable, account.notes)
