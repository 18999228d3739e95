"""What all commands take as an input, and how they name what they did not use of it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

from ivalue.errors import printable, some_of
from ivalue.formats.account import Account
from ivalue.storage.source import Readable
from ivalue.storage.urls import is_url, redacted

INPUT_HELP = "a file, folder, archive or URL, or - for standard input"
_MOST_REASONS, _MOST_NAMES = 10, 20


def add_member_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--member", metavar="NAME", help="take one part of a folder or archive")


def as_input(text: str) -> Readable:
    return sys.stdin.buffer if text == "-" else text


def shown_name(text: str) -> str:
    """Return an argument as it may be printed: a URL can hold a secret."""
    return redacted(text) if is_url(text) else text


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
