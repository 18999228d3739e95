"""Tensors made from sizes, numbers and lists. `empty` and its kin give zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, checked_number, scalar_tensor, widen
from ivalue.kernels.support.checks import require, require_cpu, require_kind
from ivalue.kernels.support.memory import PRESERVE, memory_order, preserved_order, zeros_in_order
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dims
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    Dtype,
    accumulating_dtype,
    dtype_for,
    floating,
    kind_of,
    result_type,
)
from ivalue.tensors.bridge import Array
from ivalue.tensors.devices import Device
from ivalue.tensors.views import strided_view


def chosen_dtype(
    default: Dtype,
    code: int | None,
    layout: int | None = None,
    device: Device | None = None,
    pin_memory: bool | None = None,
) -> Dtype:
    """Return the dtype that the usual four options ask for, and check the other three."""
    if layout or device is not None:
        require_cpu(device, layout)
    require(not pin_memory, "there is no accelerator to pin memory for")
    return default if code is None else dtype_for(code)


def _filled(array: Array, value: Any) -> Array:
    array[...] = checked_number(value, array.dtype)
    return array


def _zeros(shape: Sequence[int], dtype: Dtype, memory_format: int | None) -> Array:
    if not memory_format:
        return np.zeros(shape, dtype)
    return zeros_in_order(shape, dtype, memory_order(memory_format, len(shape)))


@kernel("aten::zeros")
def zeros(shape: list[int], *options: Any) -> Array:
    return np.zeros(shape, chosen_dtype(FLOAT32, *options))


@kernel("aten::ones")
def ones(shape: list[int], *options: Any) -> Array:
    return np.ones(shape, chosen_dtype(FLOAT32, *options))


@kernel("aten::full")
def full(shape: list[int], value: Any, *options: Any) -> Array:
    return _filled(np.empty(shape, chosen_dtype(result_type(value), *options)), value)


@kernel("aten::empty.memory_format")
def empty(shape: list[int], *options: Any) -> Array:
    return _zeros(shape, chosen_dtype(FLOAT32, *options[:-1]), options[-1])


@kernel("aten::empty_permuted")
def empty_permuted(shape: list[int], order: list[int], *options: Any) -> Array:
    require(len(order) == len(shape), "expected one place in the layout for each dimension")
    require(min(order, default=0) >= 0, "the dimensions of a layout cannot be negative")
    return zeros_in_order(shape, chosen_dtype(FLOAT32, *options), wrap_dims(order, len(shape)))


def _strided_zeros(shape: list[int], strides: list[int], dtype: Dtype) -> Array:
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return strided_view(np.zeros(max(span, 0) * all(shape), dtype), dtype, 0, shape, strides)


kernel("aten::empty_strided")(
    lambda shape, strides, *options: _strided_zeros(shape, strides, chosen_dtype(FLOAT32, *options))
)
kernel("aten::new_empty_strided")(
    lambda x, shape, steps, *options: _strided_zeros(shape, steps, chosen_dtype(x.dtype, *options))
)


@kernel("aten::zeros_like", "aten::empty_like")
def zeros_like(x: Array, *options: Any) -> Array:
    dtype, memory_format = chosen_dtype(x.dtype, *options[:-1]), options[-1]
    if not x.flags.c_contiguous and memory_format in (None, PRESERVE):
        return np.zeros_like(x, dtype, preserved_order(x))
    return _zeros(x.shape, dtype, None if memory_format == PRESERVE else memory_format)


kernel("aten::ones_like")(lambda x, *options: _filled(zeros_like(x, *options), 1))
kernel("aten::full_like")(lambda x, value, *options: _filled(zeros_like(x, *options), value))
kernel("aten::new_zeros", "aten::new_empty")(
    lambda x, shape, *options: np.zeros(shape, chosen_dtype(x.dtype, *options))
)
kernel("aten::new_ones")(lambda x, shape, *options: np.ones(shape, chosen_dtype(x.dtype, *options)))
kernel("aten::new_full")(
    lambda x, shape, value, *options: _filled(
        np.empty(shape, chosen_dtype(x.dtype, *options)), value
    )
)
kernel("aten::scalar_tensor")(
    lambda value, *options: scalar_tensor(value, chosen_dtype(FLOAT32, *options))
)

_DEFAULTS = {"b": BOOL, "i": INT64, "f": FLOAT32, "c": COMPLEX64}
_NUMBER_TYPES = ("bool", "int", "float", "complex")


@kernel(
    *aten("tensor as_tensor.list"),
    *[f"aten::{name}.{number}" for name in ("tensor", "as_tensor") for number in _NUMBER_TYPES],
)
def from_numbers(data: Any, code: int | None, device: Any, requires_grad: bool = False) -> Array:
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    array = np.array(data)
    if array.dtype.kind not in _DEFAULTS or isinstance(first, np.ndarray):
        raise OperatorError("expected a number, or lists of numbers that nest evenly")
    return cast(array, chosen_dtype(_DEFAULTS[array.dtype.kind], code, None, device))


kernel("aten::as_tensor")(
    lambda x, code, device: cast(x, chosen_dtype(x.dtype, code, None, device))
)


def _progression(start: Any, end: Any, step: Any, dtype: Dtype, includes_end: bool) -> Array:
    require_kind(dtype, "if")
    require(math.isfinite(start) and math.isfinite(end), "the bounds of a range must be finite")
    if kind_of(dtype) == "i" and (dtype == INT64 or includes_end):
        start, end, step = int(start), int(end), int(step)
    if not (end >= start if step > 0 else step < 0 and end <= start):
        raise OperatorError(f"a step of {step} does not lead from {start} to {end}")
    if type(start) is type(end) is type(step) is int:
        last = end + includes_end * (1 if step > 0 else -1)
        count = len(range(start, last, step))
        return cast(np.arange(start, start + count * step, step, dtype=INT64), dtype)
    count = int((end - start) / step + 1) if includes_end else math.ceil((end - start) / step)
    if kind_of(dtype) == "i":
        start, step = int(start), int(step)
    return cast(start + step * np.arange(count), dtype)


@kernel("aten::arange.start_step")
def arange(start: Any, end: Any, step: Any, *options: Any) -> Array:
    default = FLOAT32 if float in (type(start), type(end), type(step)) else INT64
    return _progression(start, end, step, chosen_dtype(default, *options), False)


kernel("aten::arange")(lambda end, *options: arange(0, end, 1, *options))
kernel("aten::arange.start")(lambda start, end, *options: arange(start, end, 1, *options))


@kernel("aten::range.step")
def closed_range(start: Any, end: Any, step: Any, *options: Any) -> Array:
    return _progression(start, end, step, chosen_dtype(FLOAT32, *options), True)


kernel("aten::range")(lambda start, end, *options: closed_range(start, end, 1, *options))


def _spaced(start: Any, end: Any, count: int, options: Sequence[Any], base: float | None) -> Array:
    require(count >= 0, f"expected a number of steps from 0 up, got {count}")
    require(not np.ndim(start) and not np.ndim(end), "the ends must have no dimensions")
    start, end = np.asarray(start).item(), np.asarray(end).item()
    inferred = floating(result_type(start, end))
    dtype = chosen_dtype(inferred, *options)
    require_kind(dtype, "c" if kind_of(inferred) == "c" else "ifc" if count > 1 else "bifc")
    wide = COMPLEX128 if kind_of(dtype) == "c" else FLOAT64
    if base is None or (kind_of(dtype) == "i" and count > 1):
        start, end = (cast(checked_number(bound, dtype), wide) for bound in (start, end))
    step, at = (end - start) / max(count - 1, 1), np.arange(count, dtype=wide)
    # Each half is measured from its own end, so that both ends are exact.
    half = max(count // 2, 1)
    points = np.concatenate([start + step * at[:half], end - step * (count - 1 - at[half:])])
    return cast(points if base is None else base**points, dtype)


_ENDS = ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")
kernel(*[f"aten::linspace{ends}" for ends in _ENDS])(
    lambda start, end, count, *options: _spaced(start, end, count, options, None)
)
kernel(*[f"aten::logspace{ends}" for ends in _ENDS])(
    lambda start, end, count, base, *options: _spaced(start, end, count, options, base)
)


@kernel("aten::eye.m")
def eye(rows: int, columns: int, *options: Any) -> Array:
    return np.eye(rows, columns, dtype=chosen_dtype(FLOAT32, *options))


kernel("aten::eye")(lambda size, *options: eye(size, size, *options))


kernel("aten::_dim_arange")(lambda x, dim: np.arange(x.shape[dim], dtype=INT64))


@kernel("aten::vander")
def vandermonde(x: Array, columns: int | None, is_increasing: bool) -> Array:
    return np.vander(widen(x), columns, is_increasing).astype(accumulating_dtype(x.dtype, None))


def _triangle_indices(is_lower: bool) -> Function:
    def run(rows: int, columns: int, offset: int, *options: Any) -> Array:
        require(min(rows, columns) >= 0, "the numbers of rows and columns must not be negative")
        below = np.tri(rows, columns, offset if is_lower else offset - 1, BOOL)
        return np.array(np.nonzero(below == is_lower), chosen_dtype(INT64, *options))

    return run


kernel("aten::tril_indices")(_triangle_indices(True))
kernel("aten::triu_indices")(_triangle_indices(False))
