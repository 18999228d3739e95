"""Run work of several passes on pieces that stay in the cache.

The pieces are not shared between threads: in a whole model BLAS's own threads spin between
products and hold the other cores, so more threads only cost time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ivalue.tensors.bridge import Array

Index: TypeAlias = tuple[Any, ...]
CACHED_ELEMENTS = 1 << 15
"""How many elements several passes can work on without leaving a core's own cache."""
LONGEST_DOT = 1 << 14
"""BLAS is quicker than `sum`, but adds rows longer than this less exactly."""
PIECE = 1 << 16
"""The most elements in a piece, for work that holds few other arrays."""


def in_pieces(work: Callable[[slice], object], lines: int, length: int) -> None:
    """Cover `lines` lines of `length` elements with calls of `work`."""
    rounds = max(1, -(-lines * length // PIECE))
    step = max(1, -(-lines // rounds))
    for at in range(0, lines or 1, step):
        work(slice(at, at + step))


def fill_in_pieces(fill: Callable[[Array, Array], object], x: Array, result: Array) -> Array:
    """Call `fill` on flat pieces of a contiguous `x` and of a `result` that is laid out alike."""
    source, target = x.ravel("K"), result.ravel("K")
    in_pieces(lambda piece: fill(source[piece], target[piece]), x.size, 1)
    return result


def tiles(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into even pieces of about `cells` cells, keeping inner dimensions whole."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        pieces = -(-size // max(cells, 1))
        step = -(-size // pieces) if size else 1
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        cells //= max(size, 1)
    return itertools.product(*reversed(cuts))
