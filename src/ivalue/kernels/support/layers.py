"""What the kernels of network layers share: dtype guards, constants and cache-sized pieces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.half_precision import astype
from ivalue.operators.promotion import Dtype, opmath
from ivalue.tensors.bridge import Array

Layer: TypeAlias = Callable[[Array], Array]
Index: TypeAlias = tuple[Any, ...]

CACHED_ELEMENTS = 1 << 15
"""How many elements several passes can work on without leaving a core's own cache."""
LONGEST_DOT = 1 << 14
"""BLAS is quicker than `sum`, but adds rows longer than this less exactly."""
_REMEMBERED_SHAPES = 16

# Until glibc has seen a large block freed, it hands each layer's memory back to the system, and
# the next layer pays a fifth of its time to fault it in again. This block is never touched.
np.empty(30 << 20, np.uint8)


def dtype_mismatch(expected: Dtype, got: Dtype) -> OperatorError:
    """Build the error for an input whose dtype is not that of the layer's weights."""
    return OperatorError(f"expected an input of the weights' dtype {expected}, got {got}")


def planned(plan: Callable[[Array], Layer]) -> Layer:
    """Return a layer that asks `plan` for a function once for each shape and dtype of input.

    Compiled code finds `plan` as the attribute `shaped`, and calls its function with no checks.
    """
    plans: dict[tuple[object, ...], Layer] = {}

    def run(x: Array) -> Array:
        layer = plans.get(key := (x.shape, x.dtype))
        if layer is None:
            if len(plans) >= _REMEMBERED_SHAPES:
                plans.clear()
            layer = plans[key] = plan(x)
        return layer(x)

    vars(run)["shaped"] = plan
    return run


def planned_for(dtype: Dtype, plan: Callable[[tuple[int, ...]], Layer]) -> Layer:
    """Like `planned`, for inputs of `dtype` alone. The functions compute in `opmath(dtype)`."""

    def plan_checked(x: Array) -> Layer:
        if x.dtype != dtype:
            raise dtype_mismatch(dtype, x.dtype)
        return widened(plan(x.shape), dtype)

    return planned(plan_checked)


def widened(layer: Layer, dtype: Dtype) -> Layer:
    """Make a layer that computes in `opmath(dtype)` take and return `dtype`."""
    wide = opmath(dtype)
    return layer if wide == dtype else lambda x: astype(layer(astype(x, wide)), dtype)


def with_shaped(shaped: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """Like `planned`, for a layer of several arguments. It plans anew at each plain call."""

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


def strided(x: Array, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
    """View a C-ordered array with `steps` counted in elements. NumPy checks that the view fits."""
    return np.ndarray(shape, x.dtype, x, start * x.itemsize, [step * x.itemsize for step in steps])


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


def require_rank(x: Array, name: str, *ranks: int) -> None:
    """Refuse a tensor whose number of dimensions is not among `ranks`."""
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise OperatorError(f"expected {name} of {wanted} dimensions, got shape {list(x.shape)}")


def require_shape(x: Array | None, name: str, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of another shape, which NumPy might broadcast. An absent tensor passes."""
    if x is not None and x.shape != shape:
        raise OperatorError(f"expected {name} of shape {list(shape)}, got {list(x.shape)}")
