"""Casts, copies, and the operators that overwrite a whole tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.shape.views import narrow
from ivalue.kernels.support.casting import cast, checked_number
from ivalue.kernels.support.checks import (
    require,
    require_cpu,
    require_no_partial_overlap,
    require_writable,
    unsupported,
)
from ivalue.kernels.support.memory import (
    CONTIGUOUS,
    PRESERVE,
    blank_like,
    contiguous_copy,
    copy_in_format,
    has_format,
    suggested_format,
)
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.strides import resize
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import Dtype, Operand, dtype_for, result_type
from ivalue.tensors.bridge import Array
from ivalue.tensors.devices import Device
from ivalue.tensors.sparse import SparseTensor
from ivalue.types.dtypes import DType

kernel("aten::lift_fresh_copy", "aten::_lazy_clone")(lambda x: copy_in_format(x, None))
kernel("aten::narrow_copy")(lambda *arguments: narrow(*arguments).copy())


@kernel("aten::contiguous")
def contiguous(x: Array, memory_format: int = CONTIGUOUS) -> Array:
    if memory_format == CONTIGUOUS:
        return x if x.flags.c_contiguous else contiguous_copy(x)
    if has_format(x, memory_format):
        return x
    require(memory_format != PRESERVE, "contiguous needs a definite memory format")
    return copy_in_format(x, memory_format)


@kernel("aten::clone")
def clone(x: Any, memory_format: int | None) -> Any:
    if type(x) is SparseTensor:
        return x.with_parts([part.copy() for part in x.parts])
    return copy_in_format(x, memory_format)


def _converted(x: Operand, dtype: Dtype | None, copy: bool, memory_format: int | None) -> Any:
    if type(x) is SparseTensor:
        x = clone(x, None) if copy else x
        return x.with_parts([*x.parts[:-1], _converted(x.values, dtype, False, None)])
    if dtype is None:
        dtype = x.dtype if type(x) is np.ndarray else result_type(x)
    result = cast(x, dtype)
    is_same = result is x
    if memory_format is None or memory_format == PRESERVE:
        return copy_in_format(x, None) if copy and is_same else result
    if is_same:
        # Torch takes a tensor of any strides for contiguous here, unless it is channels last.
        stays = not copy and suggested_format(x) == memory_format
    else:
        stays = has_format(result, memory_format)
    return result if stays else copy_in_format(result, memory_format)


@kernel("aten::to.dtype", "aten::to.prim_dtype")
def to_dtype(
    x: Operand, code: int | None, non_blocking: bool, copy: bool, memory_format: int | None = None
) -> Any:
    return _converted(x, None if code is None else dtype_for(code), copy, memory_format)


@kernel("aten::to.device", "aten::to.prim_Device")
def to_device(x: Operand, device: Device | None, *options: Any) -> Any:
    require_cpu(device)
    return to_dtype(x, *options)


@kernel("aten::to.dtype_layout")
def to_options(
    x: Operand, code: int | None, layout: int | None, device: Any, pinned: Any, *options: Any
) -> Any:
    is_kept = type(x) is SparseTensor and layout in (None, x.layout.code)
    require(is_kept or type(x) is not SparseTensor, "`to` cannot change the layout of a tensor")
    require_cpu(device, None if is_kept else layout)
    return to_dtype(x, code, *options)


@kernel("aten::_to_copy")
def to_copy(*arguments: Any) -> Any:
    *options, memory_format = arguments
    return to_options(*options, True, memory_format)


def _elements(x: Any) -> Any:
    return x.values if type(x) is SparseTensor else x


@kernel("aten::to.other")
def to_other(x: Operand, other: Array, non_blocking: bool, copy: bool, order: int | None) -> Any:
    return _converted(x, _elements(other).dtype, copy, order)


kernel("aten::to.prim_other")(lambda x, non_blocking, copy: _converted(x, None, copy, None))
kernel("aten::type_as")(lambda x, other: _converted(x, _elements(other).dtype, False, None))
kernel(*aten("cpu detach_"))(lambda x: x)
kernel("aten::cuda")(lambda x: require_cpu(Device("cuda")))


@kernel("aten::resize_")
def resize_in_place(x: Array, shape: list[int], memory_format: int | None) -> Array:
    if memory_format not in (None, CONTIGUOUS):
        raise unsupported("resizing into another memory format")
    return resize(x, shape)


@kernel("aten::resize")
def resized(x: Array, shape: list[int], memory_format: int | None) -> Array:
    return resize_in_place(np.resize(x, shape), shape, memory_format)


kernel("aten::resize_as_")(lambda x, other, order: resize_in_place(x, other.shape, order))
kernel("aten::chalf")(lambda x, order: _converted(x, DType.complex32.numpy, False, order))


@kernel("aten::to_dense")
def to_dense(x: Any, code: int | None, masked_grad: bool | None) -> Any:
    return to_dtype(x if isinstance(x, np.ndarray) else x.to_dense(), code, False, False)


def _cast_to(dtype: DType) -> Function:
    return lambda x, non_blocking: cast(x, dtype.numpy)


for _dtype in list(DType)[: DType.float64.code + 1]:
    kernel(f"aten::_cast_{_dtype.scalar_name}")(_cast_to(_dtype))


@kernel(*aten("copy_ copy_.Tensor copy_.int copy_.float"))
def copy_into(target: Array, source: Operand, non_blocking: bool = False) -> Array:
    require_writable(target)
    require_no_partial_overlap(target, source)
    source = cast(source, target.dtype)
    if source.ndim > target.ndim:  # NumPy would drop leading dimensions of size 1
        raise OperatorError(f"cannot copy shape {list(source.shape)} into {list(target.shape)}")
    target[...] = source
    return target


kernel("aten::copy")(lambda x, source, non_blocking: copy_into(blank_like(x), source))


def fill_value(value: Operand, dtype: Dtype) -> Array:
    """Return a number, or a tensor without dimensions, as an element of `dtype`."""
    if isinstance(value, np.ndarray):
        require(not value.ndim, f"expected a value without dimensions, got {value.ndim}")
        value = value.item()
    return checked_number(value, dtype)


@kernel("aten::fill.Scalar", "aten::fill.Tensor", takes_out=True)
def fill(x: Array, value: Operand, out: Any = ...) -> Array:
    result = x if out is x else blank_like(x)
    is_tensor = isinstance(value, np.ndarray) and not value.ndim
    result[...] = cast(value, x.dtype) if is_tensor else fill_value(value, x.dtype)
    return result


kernel("aten::zero", takes_out=True)(lambda x, out=...: fill(x, 0, out))
