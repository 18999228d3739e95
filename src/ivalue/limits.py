"""The one set of bounds on input.

Readers fetch `current()` once per job. The defaults lie well above what real files need.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ivalue.errors import LimitError, UsageError

_MIB = 1 << 20


class Limits(NamedTuple):
    """Upper bounds, each a count of levels, bytes, bits or items."""

    depth: int = 1000
    """Levels of nesting in a value, a graph or archive source."""
    type_depth: int = 64
    """Levels of nesting in a type."""
    archive_depth: int = 8
    """Levels of archives, compressed files and checkpoints kept as bytes, one inside the other."""
    folder_depth: int = 64
    """Levels of folders below an input."""
    members: int = 500_000
    """Files in a folder and members of archives, at all levels. A checkpoint counts as one."""
    header_bytes: int = 1024 * _MIB
    """Size of one pickle, JSON index or message header."""
    source_bytes: int = 64 * _MIB
    """Size of the text of a type, schema or graph, and of all source in an archive."""
    integer_bits: int = 8192
    """Width of one integer."""
    inflation: int = 200
    """How many times larger than its input the output of decompression or expansion may be."""
    inflation_floor_bytes: int = 256 * _MIB
    """Output up to this size is allowed whatever the ratio: zeros compress a thousandfold."""
    parsed_inflation: int = 50
    """Like `inflation`, for a compressed pickle or source, each byte of which costs far more.

    Of a pickle only the instructions count, and not the arrays and text that it holds.
    """
    parsed_floor_bytes: int = _MIB // 2
    """A pickle or source up to this size is allowed whatever the ratio."""
    repeats: int = 500_000
    """Extra entries that may arise from spelling out shared parts once for each path to them."""
    load_steps: int = 1_000_000
    """Loop iterations and calls that an archive's `__setstate__` methods may take to load."""

    def exceeded(self, name: str, what: str) -> LimitError:
        """Build the error for `what` going past the limit called `name`."""
        return LimitError(
            f"{what} exceeds the limit {name}={getattr(self, name)} "
            f"(ivalue.limits.override({name}=...) or --limit {name}=N raises it)"
        )

    def check(self, name: str, amount: int, what: str) -> None:
        """Raise LimitError if `amount` is past the limit called `name`."""
        if amount > getattr(self, name):
            raise self.exceeded(name, what)

    def check_inflation(self, stored: int, expanded: int, what: str) -> None:
        """Raise LimitError if `stored` bytes may not grow to `expanded` bytes."""
        if expanded > max(stored * self.inflation, self.inflation_floor_bytes):
            raise self.exceeded("inflation", f"{what}, {expanded} bytes from {stored},")

    def check_parsed(self, stored: int, parsed: int, what: str) -> None:
        """Raise LimitError if a file of `stored` bytes may not hold `parsed` bytes to parse."""
        if parsed > max(stored * self.parsed_inflation, self.parsed_floor_bytes):
            raise self.exceeded("parsed_inflation", f"{what}, {parsed} bytes from {stored},")


_DEFAULTS = Limits()
_current = ContextVar("ivalue.limits", default=_DEFAULTS)


def current() -> Limits:
    """Return the limits in force in this thread or task."""
    return _current.get()


@contextmanager
def override(**bounds: int) -> Iterator[Limits]:
    """Change some limits for the length of a `with` block, in this thread or task only."""
    for name, bound in bounds.items():
        if name not in Limits._fields:
            raise UsageError(f"unknown limit {name!r}; the limits are {', '.join(Limits._fields)}")
        if not isinstance(bound, int) or bound < 0:
            raise UsageError(f"the limit {name} must be a whole number, got {bound!r}")
    token = _current.set(current()._replace(**bounds))
    try:
        yield current()
    finally:
        _current.reset(token)
