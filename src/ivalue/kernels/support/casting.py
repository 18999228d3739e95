"""Cast arrays and numbers as torch does, and compute half precision in a wider type."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast as assume

import numpy as np

from ivalue.errors import MissingOperatorError, OperatorError
from ivalue.kernels.support.half_precision import astype
from ivalue.kernels.support.memory import preserved_order
from ivalue.operators.promotion import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Dtype,
    Operand,
    kind_of,
    opmath,
    result_type,
)
from ivalue.tensors.bridge import Array
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.tensor_record import TensorRecord

F = TypeVar("F", bound=Callable[..., Any])


@cache
def _intermediate_dtypes(source: Dtype, target: Dtype) -> tuple[Dtype, ...]:
    """Return the dtypes that torch's cast passes through, where NumPy's direct one would differ."""
    kinds = kind_of(source) + kind_of(target)
    first = (opmath(source),) if kinds[0] == "c" else ()
    if kinds in ("fi", "ci") and target.itemsize < 4:
        return (*first, INT64)  # it wraps around, where a direct cast is undefined
    return (*first, opmath(target)) if opmath(target) != target else first


def cast(operand: Operand, dtype: Dtype) -> Array:
    """Return an operand as an array of `dtype`, itself if it is one. Integers wrap around."""
    array: Array = np.asarray(operand)
    if array.dtype is dtype or array.dtype == dtype:
        return array
    if isinstance(operand, TensorRecord):
        raise MissingOperatorError(f"expected a dense tensor, got {operand!r}")
    order = preserved_order(array)
    for between in _intermediate_dtypes(array.dtype, dtype):
        array = _for_dtype(array, between).astype(between, order, copy=False)
    return astype(_for_dtype(array, dtype), dtype, order)


def _for_dtype(array: Array, dtype: Dtype) -> Array:
    """Drop an imaginary part that `dtype` cannot hold, which NumPy would warn about."""
    return array.real if array.dtype.kind == "c" and kind_of(dtype) in "if" else array


def checked_number(number: Any, dtype: Dtype) -> Array:
    """Return a number as a zero-dimensional array, refusing one that `dtype` cannot hold."""
    kind = kind_of(dtype)
    if kind == "f" and dtype.itemsize >= 4 and type(number) is not complex and abs(number) < 1e38:
        return np.array(number, dtype)
    converted, fits = cast(number, dtype), kind in "bc" or not number.imag
    if kind == "i":
        low, high = integer_range(dtype)
        # A negative integer may wrap around into an unsigned dtype.
        fits = fits and (low or -high * isinstance(number, int)) <= number.real <= high
    elif kind in "fc" and 65504 < abs(number) < np.inf:
        fits = fits and bool(np.isfinite(converted))
    if not fits:
        raise OperatorError(f"the value {number} cannot be converted to {dtype} without overflow")
    return converted


def scalar_tensor(number: Any, dtype: Dtype) -> Array:
    """Like `checked_number`, but here torch lets a narrow float overflow to infinity."""
    if dtype.itemsize < 4 and kind_of(dtype) == "f":
        return cast(checked_number(number, FLOAT64), dtype)
    return checked_number(number, dtype)


@cache
def integer_range(dtype: Dtype) -> tuple[int, int]:
    """Return the least and the greatest value of an integer or bool dtype."""
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def promoted(*operands: Operand) -> list[Array]:
    """Return the operands as arrays of their common dtype."""
    dtype = result_type(*operands)
    return [cast(operand, dtype) for operand in operands]


def widen(array: Array) -> Array:
    """Return a half, bfloat16 or float8 array as float32, and any other as it is."""
    return array if array.dtype is FLOAT32 else cast(array, opmath(array.dtype))


def in_opmath(function: F) -> F:
    """Make a function of arrays compute in float32 where its first argument is narrower.

    Arguments of that dtype are widened, also inside lists, and float32 results are rounded back.
    """

    @wraps(function)
    def run(first: Array, *others: Any) -> Any:
        narrow = first.dtype
        if narrow is FLOAT32 or (wide := opmath(narrow)) == narrow:
            return function(first, *others)
        return _recast(function(*_recast((first, *others), narrow, wide)), wide, narrow)

    return assume(F, run)


def _recast(value: Any, source: Dtype, target: Dtype) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_recast(item, source, target) for item in value)
    if isinstance(value, SparseTensor):
        return value.with_parts(_recast(value.parts, source, target))
    is_source = isinstance(value, np.ndarray) and value.dtype == source
    return astype(value, target) if is_source else value
