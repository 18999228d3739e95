"""Share long loops between as many threads as NumPy's BLAS is set to use.

NumPy releases the GIL inside each operation. Work that calls BLAS on large matrices must not be
shared: BLAS runs it on threads of its own.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from concurrent.futures import Executor

Piece = TypeVar("Piece")

_MOST_THREADS = 4
"""More would spend their time waiting for the GIL."""
_WORTH_A_THREAD = 1 << 20
"""Passes over this many elements take longer than it takes to wake a thread."""
_CACHED_PIECE, _SHARED_PIECE = 1 << 16, 1 << 17
"""Threads take longer pieces than suit the cache, so that they seldom meet at the GIL."""


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def _helpers() -> Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MOST_THREADS - 1, "ivalue", np.seterr, ("ignore",))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def threads_for(cost: int) -> int:
    """Return how many threads should share `cost`: elements times the passes over them."""
    if cost < 2 * _WORTH_A_THREAD:
        return 1
    allowed = min((library.num_threads or 1 for library in _blas_libraries()), default=1)
    return min(allowed, _MOST_THREADS, cost // _WORTH_A_THREAD)


def share(work: Callable[[Piece], object], pieces: Iterable[Piece], threads: int) -> None:
    """Call `work` on each piece, in any order. The caller takes whatever no helper has begun."""
    if threads == 1:
        for piece in pieces:
            work(piece)
        return
    waiting = deque(pieces)

    def take_pieces() -> None:
        while True:
            try:
                piece = waiting.popleft()
            except IndexError:
                return
            work(piece)

    helping = []
    with suppress(RuntimeError):  # no thread can start, as when the interpreter is exiting
        for _ in range(min(threads, len(waiting)) - 1):
            helping.append(_helpers().submit(take_pieces))
    try:
        take_pieces()
    finally:
        waiting.clear()
        for future in helping:
            if not future.cancel():
                future.result()


def in_pieces(work: Callable[[slice], object], lines: int, length: int, passes: int) -> None:
    """Cover `lines` lines of `length` elements with calls of `work`, each of `passes` passes."""
    size = lines * length
    if size <= _CACHED_PIECE:
        work(slice(0, lines))
        return
    threads = threads_for(size * passes)
    rounds = -(-size // (_CACHED_PIECE if threads == 1 else _SHARED_PIECE * threads))
    step = -(-lines // (rounds * threads))
    share(work, (slice(at, at + step) for at in range(0, lines, step)), threads)
