"""What the kernels of network layers share: dtype guards, constants and cache-sized pieces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.promotion import Dtype, opmath
from ivalue.tensors.bridge import Array

Layer: TypeAlias = Callable[[Array], Array]
Index: TypeAlias = tuple[Any, ...]

CACHED_ELEMENTS = 1 << 15
"""How many elements several passes can work on without leaving a core's own cache."""
_REMEMBERED_SHAPES = 16

# Until glibc has seen a large block freed, it hands each layer's memory back to the system, and
# the next layer pays a fifth of its time to fault it in again. This block is never touched.
np.empty(30 << 20, np.uint8)


def dtype_mismatch(expected: Dtype, got: Dtype) -> OperatorError:
    """Build the error for an input whose dtype is not that of the layer's weights."""
    return OperatorError(f"expected an input of the weights' dtype {expected}, got {got}")


def planned(dtype: Dtype, plan: Callable[[tuple[int, ...]], Layer]) -> Layer:
    """Return a layer for inputs of `dtype` that asks `plan` once for each of their shapes.

    `plan` checks the shape and returns a function that computes in `opmath(dtype)`. The layer's
    attribute `shaped` hands compiled code the function for one input, with no checks left in it.
    """
    wide = opmath(dtype)
    plans: dict[tuple[int, ...], Layer] = {}

    def shaped(x: Array) -> Layer:
        if x.dtype != dtype:
            raise dtype_mismatch(dtype, x.dtype)
        if len(plans) >= _REMEMBERED_SHAPES:
            plans.clear()
        layer = plan(x.shape)
        plans[x.shape] = found = (
            layer if wide == dtype else lambda x: layer(x.astype(wide)).astype(dtype)
        )
        return found

    def run(x: Array) -> Array:
        return ((x.dtype == dtype and plans.get(x.shape)) or shaped(x))(x)

    vars(run)["shaped"] = shaped
    return run


def with_shaped(shaped: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """Return a function that checks and plans with `shaped`, then runs what that returns.

    Compiled code finds `shaped` as an attribute, and calls it once while shapes stay the same.
    """

    def run(*arguments: Any) -> Any:
        return shaped(*arguments)(*arguments)

    vars(run)["shaped"] = shaped
    return run


@lru_cache(maxsize=256)
def constant(value: float, dtype: Dtype, shape: tuple[int, ...] = ()) -> Array:
    """Return a read-only array filled with `value`. Ufuncs take it faster than a number."""
    array = np.full(shape, value, dtype.type)
    array.flags.writeable = False
    return array


def spread(operand: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast an operand ahead of time to a small `shape`: equal shapes combine much faster."""
    if prod(shape) > CACHED_ELEMENTS // 2:
        return operand
    full = np.empty(shape, operand.dtype)
    full[...] = operand
    return full


def extremes(x: Array) -> tuple[float, float]:
    """Return the least and the greatest element, or NaN. `min` and `max` are slower to start."""
    return x.item(x.argmin()), x.item(x.argmax())


def tiles(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into even pieces of about `cells` cells, keeping inner dimensions whole."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        pieces = -(-size // max(cells, 1))
        step = -(-size // pieces) if size else 1
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        cells //= max(size, 1)
    return itertools.product(*reversed(cuts))


def per_dimension(values: Sequence[Any], rank: int, name: str) -> tuple[Any, ...]:
    """Return one value for each of `rank` dimensions, where a single one stands for all."""
    if len(values) == rank:
        return tuple(values)
    if len(values) != 1:
        raise OperatorError(f"expected 1 or {rank} values for {name}, got {len(values)}")
    return (values[0],) * rank


def require_rank(x: Array, name: str, *ranks: int) -> None:
    """Refuse a tensor whose number of dimensions is not among `ranks`."""
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise OperatorError(f"expected {name} of {wanted} dimensions, got shape {list(x.shape)}")


def require_shape(x: Array | None, name: str, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of another shape, which NumPy might broadcast. An absent tensor passes."""
    if x is not None and x.shape != shape:
        raise OperatorError(f"expected {name} of shape {list(shape)}, got {list(x.shape)}")
