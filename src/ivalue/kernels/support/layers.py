"""Layers that plan their work once for each shape of input, and the constants that they hold."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ivalue.kernels.support.checks import dtype_mismatch
from ivalue.kernels.support.half_precision import astype
from ivalue.kernels.support.pieces import CACHED_ELEMENTS
from ivalue.operators.promotion import Dtype, opmath
from ivalue.tensors.bridge import Array

Layer: TypeAlias = Callable[[Array], Array]

_REMEMBERED_SHAPES = 16

# Until glibc has seen a large block freed, it hands each layer's memory back to the system, and
# the next layer pays a fifth of its time to fault it in again. This block is never touched.
np.empty(30 << 20, np.uint8)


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
