"""Cells: values with many readers or one writer for each group of aliases."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ivalue.errors import BorrowError
from ivalue.values.objects import Box


class Tracker:
    """The borrows of one group of aliases."""

    __slots__ = ("_borrows", "_lock")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._borrows = 0  # the number of readers, or -1 for a writer

    def acquire(self, write: bool) -> None:
        with self._lock:
            if self._borrows < 0 or (write and self._borrows):
                held = "for writing" if self._borrows < 0 else "for reading"
                raise BorrowError(f"the cell or one of its aliases is already borrowed {held}")
            self._borrows = -1 if write else self._borrows + 1

    def release(self) -> None:
        with self._lock:
            self._borrows = max(self._borrows - 1, 0)


class Cell:
    """A value that is reached only through borrows."""

    __slots__ = ("__weakref__", "_content", "_tracker")

    def __init__(self, value: Any = None) -> None:
        self._content = value
        self._tracker = Tracker()

    @contextmanager
    def borrow_content(self) -> Iterator[Any]:
        """Borrow for reading what the cell was given: a plain value, or an IValue."""
        self._tracker.acquire(write=False)
        try:
            yield self._content
        finally:
            self._tracker.release()

    @contextmanager
    def borrow(self) -> Iterator[Any]:
        """Borrow the plain value for reading."""
        with self.borrow_content() as content:
            yield content._payload if isinstance(content, Box) else content
