"""Padding with a constant, or with the tensor's own edge: reflected, replicated or wrapped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.support.casting import checked_number
from ivalue.kernels.support.checks import require
from ivalue.kernels.support.layers import Layer
from ivalue.kernels.support.pieces import Index
from ivalue.operators.kernel_table import Call, kernel
from ivalue.tensors.bridge import Array

Shape = tuple[int, ...]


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
    return np.asarray(places.clip(0, size - 1))


def _wrap(places: Array, before: int, size: int, after: int) -> Array:
    require(max(before, after) <= size, f"circular padding must not exceed the size {size}")
    start, stop = max(-before, 0), size + min(after, 0)
    return np.asarray((places - start) % max(stop - start, 1) + start)


Rule = Callable[[Array, int, int, int], Array]
_RULES: dict[str, Rule] = {"reflect": _reflect, "replicate": _replicate, "circular": _wrap}


def _as_slice(places: Array) -> slice:
    """Return the slice of places that rise, fall or stay the same."""
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if first <= last else slice(first, last - 1 if last else None, -1)


def _cropper(rule: Rule, sides: list[tuple[int, int, int]]) -> Layer:
    """With negative padding, the edges to repeat may lie in what is cut off."""
    is_left = all(sum(side) >= (rule is not _wrap) for side in sides)
    require(is_left, "the padding leaves nothing")
    places = [rule(np.arange(-side[0], side[1] + side[2]), *side) for side in reversed(sides)]
    index: Index = (..., *np.ix_(*places))
    return lambda x: np.ascontiguousarray(x[index])


@lru_cache(maxsize=256)
def _edge_padder(mode: str, shape: Shape, amounts: Shape) -> Layer:
    if mode not in _RULES:
        raise OperatorError(f"expected the mode constant, {', '.join(_RULES)}; got {brief(mode)}")
    rule, sides = _RULES[mode], _sides(shape, amounts)
    if not (1 <= len(sides) <= 3 and 1 <= len(shape) - len(sides) <= 2 and all(shape[1:])):
        raise OperatorError(f"cannot pad shape {list(shape)} by {list(amounts)} in the mode {mode}")
    if min(amounts) < 0:
        return _cropper(rule, sides)
    padded_shape, _, target = _placement(shape, amounts)
    moves: list[list[Index]] = []
    for back, (before, size, after) in enumerate(sides):
        for places in filter(len, (np.arange(-before, 0), np.arange(size, size + after))):
            pair = places, rule(places, before, size, after)
            moves.append([(..., _as_slice(each + before), *[slice(None)] * back) for each in pair])

    def run(x: Array) -> Array:
        result = np.empty(padded_shape, x.dtype)
        result[target] = x
        for edge, source in moves:
            result[edge] = result[source]
        return result

    return run


def _shaped_pad(x: Array, amounts: Sequence[int], mode: str, value: float | None = None) -> Call:
    if mode == "constant":
        return Call(partial(pad_constant, amounts=tuple(amounts), value=value), (x,))
    require(not value, "only constant padding takes a value")
    return Call(_edge_padder(mode, x.shape, tuple(amounts)), (x,))


@kernel("aten::pad", shaped=_shaped_pad)
def pad(x: Array, amounts: Sequence[int], mode: str, value: float | None = None) -> Any:
    return _shaped_pad(x, amounts, mode, value).function(x)


def _pad_rank(mode: str, rank: int, x: Array, amounts: Sequence[int]) -> Array:
    if len(amounts) != 2 * rank:
        raise OperatorError(f"expected {2 * rank} amounts of padding, got {brief(amounts)}")
    return _edge_padder(mode, x.shape, tuple(amounts))(x)


kernel("aten::_pad_circular")(partial(pad, mode="circular"))
for _rank in (1, 2, 3):
    kernel(f"aten::reflection_pad{_rank}d")(partial(_pad_rank, "reflect", _rank))
    kernel(f"aten::replication_pad{_rank}d")(partial(_pad_rank, "replicate", _rank))
