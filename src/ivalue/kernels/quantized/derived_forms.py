"""What torch's ordinary operators do with quantized tensors, derived from their float kernels."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.kernels.quantized.quantization import centred, clamped, per_tensor, quantize, rounded
from ivalue.kernels.quantized.static import joined, real_values
from ivalue.kernels.support.casting import integer_range
from ivalue.kernels.support.checks import unsupported
from ivalue.operators.kernel_table import Function, Kernel, find_kernel
from ivalue.operators.promotion import FLOAT32
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types.dtypes import DType

# These move or pick elements, so they run on the integers.
MOVING = frozenset(
    """
    alias as_strided channel_shuffle chunk clone contiguous detach dropout expand feature_dropout
    flatten flip index index_select max max_pool1d max_pool2d max_pool3d min moveaxis movedim mT
    narrow numpy_T permute pixel_shuffle pixel_unshuffle ravel reflection_pad1d reflection_pad2d
    repeat repeat_interleave reshape select slice sort split split_with_sizes squeeze t tensor_split
    tile topk transpose unbind unflatten unfold unsqueeze upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d view
    """.split()  # noqa: SIM905
)
# These read only the shape of their second tensor.
SHAPED_LIKE = frozenset(("expand_as", "reshape_as", "view_as"))
JOINING = frozenset(("cat", "concat", "hstack", "stack", "vstack"))
COMPARING = frozenset(("eq", "ge", "gt", "le", "lt", "ne"))
# These commute with scaling, so they run on the centred integers, in which ties are exact.
SCALING = frozenset(
    [
        "__interpolate",
        "adaptive_avg_pool1d",
        "adaptive_avg_pool2d",
        "adaptive_avg_pool3d",
        "avg_pool1d",
        "avg_pool2d",
        "avg_pool3d",
        "leaky_relu",
        "mean",
        "upsample_bilinear2d",
    ]
)
# Torch converts the numbers that these are given, and computes nothing.
CONVERTING = frozenset(("clamp", "constant_pad_nd", "pad"))
KEEPING_SCALE = CONVERTING | {"gelu", "threshold"}
CLAMPING = frozenset(("hardtanh", "relu", "relu6"))
# The scale of a bounded function's output, and its zero point counted from the least integer.
BOUNDED = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
_MEASURING = frozenset(("dim", "size", "len", "numel"))
KNOWN = _MEASURING.union(
    MOVING, SHAPED_LIKE, JOINING, COMPARING, SCALING, KEEPING_SCALE, CLAMPING, BOUNDED
)


def _rewrap(result: Any, x: QuantizedTensor) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_rewrap(item, x) for item in result)
    if isinstance(result, np.ndarray) and result.dtype == x.int_repr.dtype:
        return (
            x if result is x.int_repr else QuantizedTensor(result, x.dtype, x.scale, x.zero_point)
        )
    return result


@lru_cache(maxsize=256)
def clamp_limits(
    run: Function, dtype: DType, scale: float, zero_point: int, *options: Any
) -> list[int]:
    """Return what a clamp makes of the least and the greatest integer."""
    ends = (np.array(integer_range(dtype.numpy), FLOAT32) - zero_point) * scale
    return list(quantize(run(ends, *options), scale, zero_point, dtype).int_repr)


def _apply(operator: str, run: Function, x: QuantizedTensor, options: list[Any]) -> Any:
    if operator in MOVING:
        return _rewrap(run(x.int_repr, *options), x)
    if operator in SCALING:
        return rounded(run(centred(x), *options), x.scale, x.zero_point, x.dtype)
    scale, zero_point = x.scale, x.zero_point
    if operator in CLAMPING:
        least, most = clamp_limits(run, x.dtype, scale, zero_point, *options)
        return clamped(x, least, most)
    if operator in BOUNDED:
        scale, above_least = BOUNDED[operator]
        zero_point = integer_range(x.int_repr.dtype)[0] + above_least
    values = run(x.dequantize(), *options)
    return quantize(values, scale, zero_point, x.dtype, shifts_first=operator in CONVERTING)


def accepting_quantized(name: str) -> Kernel | None:
    """Return a kernel of the overload `name` that takes quantized tensors as well as arrays.

    None means that the ordinary kernel is all there is. Testing for them costs time, so callers
    ask for this form only where quantized tensors can occur.
    """
    written = name.removeprefix("aten::").partition(".")[0]
    operator, plain = written.removesuffix("_"), find_kernel(name)
    if plain is None or operator not in KNOWN:
        return None
    if plain.is_builtin and operator not in _MEASURING:
        return None  # a namesake on numbers or lists

    def run(*arguments: Any) -> Any:
        x, *options = arguments
        if operator in JOINING and x and isinstance(x[0], QuantizedTensor):
            return joined(lambda values: plain.run(values, *options), x)
        if not isinstance(x, QuantizedTensor):
            return plain.run(*arguments)
        if operator in COMPARING:
            return plain.run(*map(real_values, arguments))
        if operator in SHAPED_LIKE:
            return _rewrap(plain.run(x.int_repr, np.broadcast_to(0, options[0].shape)), x)
        if any(isinstance(option, QuantizedTensor) for option in options):
            raise unsupported(f"{name} of two quantized tensors")
        if operator in _MEASURING:
            return plain.run(np.broadcast_to(0, x.shape), *options)
        result = _apply(operator, plain.run, per_tensor(x), options)
        if written == operator or result is x:
            return result
        if (result.scale, result.zero_point) != (x.scale, x.zero_point):
            return result
        x.int_repr[...] = result.int_repr
        return x

    return Kernel(run)
