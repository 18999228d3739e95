"""Padding with a constant, or with the tensor's own edge: reflected, replicated or wrapped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ivalue.calls.kernel_table import kernel
from ivalue.errors import OperatorError, brief
from ivalue.kernels.checks import require
from ivalue.kernels.layers import require_rank
from ivalue.kernels.promotion import checked_number
from ivalue.tensors.bridge import Array

Shape = tuple[int, ...]
Index = tuple[Any, ...]


def _sides(shape: Shape, amounts: Shape) -> list[tuple[int, int, int]]:
    """Return the padding before, the size and the padding after, from the last dimension on."""
    if len(amounts) % 2 or len(amounts) > 2 * len(shape):
        raise OperatorError(
            f"expected two amounts of padding for each of at most {len(shape)} dimensions, "
            f"got {brief(amounts)}"
        )
    return list(zip(amounts[::2], shape[::-1], amounts[1::2], strict=False))


@lru_cache(maxsize=256)
def _placement(shape: Shape, amounts: Shape) -> tuple[Shape, Index, Index]:
    """Return the padded shape, the part that negative padding leaves, and where that goes."""
    sizes, kept, target = [], [], []
    for before, size, after in _sides(shape, amounts)[::-1]:
        start, stop = max(-before, 0), size + min(after, 0)
        require(start <= stop, f"negative padding of {before}, {after} exceeds the size {size}")
        sizes.append(before + size + after)
        kept.append(slice(start, stop))
        target.append(slice(before + start, before + stop))
    return (*shape[: len(shape) - len(sizes)], *sizes), (..., *kept), (..., *target)


@kernel("aten::constant_pad_nd")
def pad_constant(x: Array, amounts: Sequence[int], value: Any = 0) -> Array:
    shape, kept, target = _placement(x.shape, tuple(amounts))
    result = np.full(shape, checked_number(value, x.dtype)) if value else np.zeros(shape, x.dtype)
    result[target] = x[kept]
    return result


def _reflect(places: Array, before: int, size: int, after: int) -> Array:
    require(max(before, after) < size, f"reflected padding must be less than the size {size}")
    return np.asarray(size - 1 - abs(size - 1 - abs(places)))


def _replicate(places: Array, before: int, size: int, after: int) -> Array:
    return places.clip(0, size - 1)


def _wrap(places: Array, before: int, size: int, after: int) -> Array:
    require(max(before, after) <= size, f"circular padding must not exceed the size {size}")
    start, stop = max(-before, 0), size + min(after, 0)
    return (places - start) % max(stop - start, 1) + start


Rule = Callable[[Array, int, int, int], Array]
_RULES: dict[str, Rule] = {"reflect": _reflect, "replicate": _replicate, "circular": _wrap}


@lru_cache(maxsize=256)
def _edge_moves(rule: Rule, shape: Shape, amounts: Shape) -> list[tuple[int, Array, Array]]:
    """For each padded axis, return the padding's places and the places that they repeat."""
    moves = []
    for back, (before, size, after) in enumerate(_sides(shape, amounts), 1):
        places = np.r_[-before:0, size : size + after]
        moves.append((-back, places + before, rule(places, before, size, after) + before))
    return moves


def _pad_edges(rule: Rule, x: Array, amounts: Sequence[int]) -> Array:
    if not all(x.shape[1:]):
        raise OperatorError(f"only the batch may be empty, got shape {list(x.shape)}")
    if min(amounts) < 0:
        for back, (before, size, after) in enumerate(_sides(x.shape, tuple(amounts)), 1):
            require(before + size + after >= (rule is not _wrap), "the padding leaves nothing")
            x = x.take(rule(np.arange(-before, size + after), before, size, after), -back)
        return x
    shape, _, target = _placement(x.shape, tuple(amounts))
    result = np.empty(shape, x.dtype)
    result[target] = x
    for axis, places, sources in _edge_moves(rule, x.shape, tuple(amounts)):
        result[..., places, *[slice(None)] * (-1 - axis)] = result.take(sources, axis)
    return result


def _pad_batch(rule: Rule, rank: int | None, x: Array, amounts: Sequence[int]) -> Array:
    padded = len(amounts) // 2
    if not 1 <= padded <= 3 or rank not in (None, padded):
        raise OperatorError(f"cannot pad {rank or '1 to 3'} dimensions by {brief(amounts)}")
    require_rank(x, "an input", padded + 1, padded + 2)
    return _pad_edges(rule, x, amounts)


@kernel("aten::pad")
def pad(x: Array, amounts: Sequence[int], mode: str, value: float | None = None) -> Array:
    if mode == "constant":
        return pad_constant(x, amounts, value)
    if mode not in _RULES:
        raise OperatorError(f"expected the mode constant, {', '.join(_RULES)}; got {brief(mode)}")
    require(not value, "only constant padding takes a value")
    return _pad_batch(_RULES[mode], None, x, amounts)


kernel("aten::_pad_circular")(partial(_pad_batch, _wrap, None))
for _rank in (1, 2, 3):
    kernel(f"aten::reflection_pad{_rank}d")(partial(_pad_batch, _reflect, _rank))
    kernel(f"aten::replication_pad{_rank}d")(partial(_pad_batch, _replicate, _rank))
