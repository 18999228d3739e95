"""Run work of several passes on pieces that stay in the cache.

The pieces are not shared between threads: in a whole model BLAS's own threads spin between
products and hold the other cores, so more threads only cost time.
"""

from __future__ import annotations

from collections.abc import Callable

_CACHED_PIECE = 1 << 16


def in_pieces(work: Callable[[slice], object], lines: int, length: int) -> None:
    """Cover `lines` lines of `length` elements with calls of `work`."""
    rounds = max(1, -(-lines * length // _CACHED_PIECE))
    step = max(1, -(-lines // rounds))
    for at in range(0, lines or 1, step):
        work(slice(at, at + step))
