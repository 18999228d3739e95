"""Torch's type promotion, and the wider types that half precision is computed in.

An operand is an array or a Python number. Dtypes here are NumPy's.
"""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from ivalue.errors import MissingOperatorError, OperatorError
from ivalue.tensors.info import tensor_info
from ivalue.types.dtypes import DType, dtype_from_code, find_dtype

Dtype: TypeAlias = np.dtype[Any]
Operand: TypeAlias = Any

BOOL: Dtype = np.dtype(np.bool_)
INT32: Dtype = np.dtype(np.int32)
INT64: Dtype = np.dtype(np.int64)
FLOAT32: Dtype = np.dtype(np.float32)
FLOAT64: Dtype = np.dtype(np.float64)
COMPLEX64: Dtype = np.dtype(np.complex64)
COMPLEX128: Dtype = np.dtype(np.complex128)

_KINDS = "bifc"
_NUMBERS: dict[type, Dtype] = {bool: BOOL, int: INT64, float: FLOAT32, complex: COMPLEX64}
_BY_KIND = dict(zip(_KINDS, _NUMBERS.values(), strict=True))


@cache
def kind_of(dtype: Dtype) -> str:
    """Return "b", "i", "f" or "c". Unlike `dtype.kind`, it knows bfloat16 and has no "u"."""
    if isinstance(dtype, DType):  # only a record has such a dtype
        raise MissingOperatorError(
            "expected a dense tensor, got a sparse, quantized, nested, meta or undefined one"
        )
    found = find_dtype(dtype)
    if found is None or found.category == "bits":
        raise OperatorError(f"expected a tensor of numbers, got dtype {dtype}")
    return found.category[0]


@cache
def dtype_for(code: int) -> Dtype:
    """Return the dtype that an operator's `ScalarType` argument stands for."""
    dtype = dtype_from_code(code)
    if dtype.category == "quantized":
        raise MissingOperatorError(f"this operator does not make {dtype} tensors")
    return dtype.numpy


@cache
def opmath(dtype: Dtype) -> Dtype:
    """Return the dtype that torch computes in: float32 for the narrower floats, else the same."""
    kind = kind_of(dtype)
    if kind == "f" and dtype.itemsize < 4:
        return FLOAT32
    return COMPLEX64 if kind == "c" and dtype.itemsize < 8 else np.dtype(dtype.type)


@cache
def floating(dtype: Dtype) -> Dtype:
    """Return float32 for integers and bools, else the same dtype."""
    return FLOAT32 if kind_of(dtype) in "bi" else dtype


@cache
def real_dtype(dtype: Dtype) -> Dtype:
    """Return the dtype of a complex dtype's parts; any other is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if kind_of(dtype) == "c" else dtype


@cache
def complex_dtype(dtype: Dtype) -> Dtype:
    """Return the complex dtype whose parts hold a floating `dtype`."""
    if kind_of(dtype) == "c":
        return dtype
    if dtype == np.float16:
        return dtype_for(8)
    return COMPLEX128 if dtype == FLOAT64 else COMPLEX64


@cache
def promote_types(first: Dtype, second: Dtype) -> Dtype:
    """Return the dtype that two tensors with dimensions meet in."""
    if first == second:
        return first
    low, high = sorted((first, second), key=lambda dtype: _KINDS.index(kind_of(dtype)))
    kinds = kind_of(low) + kind_of(high)
    for dtype in (low, high):
        is_wide_unsigned = dtype.kind == "u" and dtype.itemsize > 1 and kinds[1] != "f"
        if is_wide_unsigned or dtype.name.startswith("float8"):
            raise OperatorError(f"{first} and {second} have no common dtype")
    if kinds == "ii":
        return np.promote_types(low, high)
    if kinds[0] in "bi":
        return high
    if kinds == "ff":
        return FLOAT64 if 8 in (low.itemsize, high.itemsize) else FLOAT32
    return complex_dtype(promote_types(real_dtype(low), real_dtype(high)))


@cache
def _outrank(strong: Dtype | None, weak: Dtype | None) -> Any:
    """A weaker operand counts only where it is of a higher kind."""
    if strong is None or weak is None:
        return weak if strong is None else strong
    kinds = kind_of(strong) + kind_of(weak)
    if _KINDS.index(kinds[0]) >= _KINDS.index(kinds[1]):
        return strong
    return complex_dtype(strong) if kinds == "fc" else weak


def result_type(*operands: Operand) -> Dtype:
    """Return torch's dtype for these operands. Numbers and zero-dimensional arrays are weak."""
    ranks: list[Any] = [None, None, None]
    for operand in operands:
        dtype = _NUMBERS.get(type(operand))
        if dtype is not None:
            rank = 2
        elif operand.ndim:
            rank, dtype = 0, operand.dtype
        elif tensor_info(operand).is_wrapped_number:
            rank, dtype = 2, _BY_KIND[kind_of(operand.dtype)]
        else:
            rank, dtype = 1, operand.dtype
        ranks[rank] = dtype if ranks[rank] is None else promote_types(ranks[rank], dtype)
    found: Dtype = _outrank(ranks[0], _outrank(ranks[1], ranks[2]))
    return found if found.isnative else np.dtype(found.type)


def accumulating_dtype(dtype: Dtype, code: int | None) -> Dtype:
    """Return the dtype of a sum or product: the one asked for, or int64 for any integers."""
    if code is not None:
        return dtype_for(code)
    return INT64 if kind_of(dtype) in "bi" else dtype


def can_cast(source: Dtype, target: Dtype) -> bool:
    """Whether torch lets a result of dtype `source` be written into a tensor of `target`."""
    return _KINDS.index(kind_of(source)) <= _KINDS.index(kind_of(target))
