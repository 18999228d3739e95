"""Predict the layouts and aliasing of an operator's results, without running it.

Its type rule gives dtypes and shapes. On NumPy, `views` gives the strides of a view, and the record
those of a new tensor; where neither does, they are unknown. In the arguments, a `Layout` stands for
each tensor, and a type for a number that only the run knows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.calls.registry import Backend
from ivalue.ir.operations import Operation
from ivalue.operators.binding import is_wrapped_number
from ivalue.operators.op_info import OpInfo
from ivalue.operators.strides import arrays_among
from ivalue.passes.layouts import Layout, Prediction, has_layout
from ivalue.passes.specialize import views
from ivalue.passes.specialize.assumptions import torch_modes
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import from_torch_constant, require_torch, to_torch_constant
from ivalue.types.dtypes import MemoryFormat, find_dtype
from ivalue.types.model import TensorType

_CASTS = ("aten::to", "aten::type_as", "aten::cpu")
_CONTIGUOUS, _PRESERVE = MemoryFormat.contiguous_format.code, MemoryFormat.preserve_format.code
# Kernels take other ways for the rest, such as half precision.
_USUAL_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "int64", "bool")))


def described(value: Any) -> Any:
    """Return an argument as `predict` takes it."""
    if type(value) is list:
        return list(map(described, value))
    if is_wrapped_number(value):
        return value.item()
    return Layout.of(value) if has_layout(value) else value


def predict(
    operation: Operation, arguments: Sequence[Any], tensors: Backend, keeps_strides: bool = False
) -> Prediction | None:
    """Return what holds if the call returns. The operator must be one whose record `is_static`.

    Where results are laid out as torch's are, nothing is claimed of their strides.
    """
    found = _predict(operation, arguments, tensors)
    if found is None or not keeps_strides:
        return found
    aliases = frozenset(operation.info.aliases)
    return Prediction(_without_strides(found.layouts), aliases, found.is_checked)


def _without_strides(layout: Any) -> Any:
    if type(layout) is list:
        return list(map(_without_strides, layout))
    return layout and layout._replace(strides=None)


def _predict(operation: Operation, arguments: Sequence[Any], tensors: Backend) -> Prediction | None:
    info = operation.info
    named = dict(zip((it.name for it in info.schema.arguments), arguments, strict=False))
    if not _is_dense_on_cpu(arguments, named):
        return None
    if info.writes:
        is_returned = info.keeps_layouts and len(info.schema.returns) == 1
        return Prediction([arguments[0]], views.SOURCE) if is_returned else None
    if (
        tensors == "torch"
        and not info.is_view
        and torch_modes() != (require_torch().float32, False)
    ):
        return None
    layouts = [_layout_of(it, tensors) for it in info.infer(_abstract(list(arguments)))]
    if not any(layouts):
        return None
    if info.schema.name == "aten::broadcast_tensors":
        return views.broadcast(arguments[0], layouts[0])
    if not info.is_view:
        for at, layout in enumerate(layouts if tensors == "numpy" else ()):
            if type(layout) is Layout:
                layouts[at] = _laid_out(info, arguments, named, layout, at)
        is_product = info.schema.name == "aten::einsum" and len(arguments[1]) > 1
        return Prediction(layouts, frozenset(() if is_product else info.aliases))
    source, (result,) = arguments[0], layouts
    if type(source) is not Layout:
        return None
    if info.schema.name in _CASTS:
        return _cast(info, arguments, named, result)
    return views.predict(info.schema.name, source, arguments[1:], result)


def _is_dense_on_cpu(arguments: Sequence[Any], named: dict[str, Any]) -> bool:
    items = [it for given in arguments for it in (given if type(given) is list else [given])]
    return (
        not any(map(is_tensor, items))
        and all(_type_of(it) for it in items if type(it) is Layout)
        and named.get("layout") in (None, 0)
        and (named.get("device") is None or getattr(named["device"], "type", None) == "cpu")
    )


@lru_cache(maxsize=1024)
def _type_of(layout: Layout) -> TensorType | None:
    if not layout.is_array:
        return TensorType(from_torch_constant(layout.dtype), layout.shape)
    dtype = find_dtype(layout.dtype) if layout.dtype.isnative else None
    return None if dtype is None else TensorType(dtype, layout.shape)


def _abstract(value: Any) -> Any:
    if type(value) is list:
        return list(map(_abstract, value))
    return _type_of(value) if type(value) is Layout else value


def _layout_of(result: Any, tensors: Backend) -> Any:
    """Return the layout of a result, or those of its items, or None. Strides are left unknown."""
    if type(result) is list:
        items = [_layout_of(item, tensors) for item in result]
        return items if all(items) else None
    result = getattr(result, "type", result)  # that of a NumberTensor
    dtype, shape = getattr(result, "dtype", None), getattr(result, "shape", None)
    if dtype is None or dtype.category == "quantized" or shape is None:
        return None
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        return None
    return Layout(shape, dtype.numpy if tensors == "numpy" else to_torch_constant(dtype), None)


def _laid_out(
    info: OpInfo, arguments: Sequence[Any], named: dict[str, Any], result: Layout, position: int
) -> Layout:
    """Give a new array the strides that its kernel gives it, if the record tells them."""
    if (size := math.prod(result.shape)) == 1 or (
        size and named.get("memory_format") == _CONTIGUOUS
    ):
        return result.dense()
    if info.kernel_strides is None or named.get("memory_format") not in (None, _PRESERVE):
        return result
    involved = [result, *arrays_among(arguments)]
    if not all(it.dtype in _USUAL_DTYPES and all(it.shape) for it in involved):
        return result
    order = info.kernel_strides(arguments, result.shape, position)
    return result if order is None else result.dense(order)


def _cast(
    info: OpInfo, arguments: Sequence[Any], named: dict[str, Any], result: Layout
) -> Prediction:
    source = arguments[0]
    if source.dtype != result.dtype or named.get("copy") is True:
        made = _laid_out(info, arguments, named, result, 0) if result.is_array else result
        return Prediction([made], frozenset())
    is_asked = named.get("copy") or named.get("pin_memory")
    if is_asked or named.get("memory_format") not in (None, _PRESERVE):
        return Prediction([result], views.SOURCE)
    return Prediction([source], views.SOURCE, is_checked=True, is_identity=True)
