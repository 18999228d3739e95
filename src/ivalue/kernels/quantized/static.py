"""Layers from quantized tensors to quantized tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ivalue.kernels.math.products import plan_affine
from ivalue.kernels.nn import activations, normalization
from ivalue.kernels.nn.convolution import convolution
from ivalue.kernels.nn.softmax import softmax
from ivalue.kernels.quantized.dynamic import integer_matrix
from ivalue.kernels.quantized.quantization import (
    centred,
    clamped,
    per_tensor,
    quantize,
    quantized,
    rounded,
)
from ivalue.kernels.support.casting import integer_range
from ivalue.kernels.support.checks import require
from ivalue.kernels.support.layers import Layer
from ivalue.kernels.support.packed import (
    ConvOptions,
    PackedConv,
    PackedConv2d,
    PackedConv3d,
    PackedLinear,
)
from ivalue.operators.dims import per_dimension
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import FLOAT32
from ivalue.tensors.basics import clone
from ivalue.tensors.bridge import Array
from ivalue.tensors.quantized import QuantizedTensor


def _rectified(x: QuantizedTensor) -> QuantizedTensor:
    return clamped(x, x.zero_point, integer_range(x.int_repr.dtype)[1], x.int_repr)


def _register(name: str, run: Function, *overloads: str) -> None:
    """Register `name`, with "{}" as nothing and as "_relu", under each of the `overloads`."""
    for overload in overloads or ("",):
        kernel(f"quantized::{name.format('')}{overload}")(run)
        kernel(f"quantized::{name.format('_relu')}{overload}")(lambda *args: _rectified(run(*args)))


def _requantized(
    sums: Array,
    x: QuantizedTensor,
    weight_scales: Array,
    bias: Array | None,
    scale: float,
    zero_point: int,
) -> QuantizedTensor:
    """Turn sums of products of integers into the output. Scales and bias broadcast against them."""
    unit = weight_scales * np.float32(x.scale)
    if bias is not None:
        sums += bias / unit
    sums *= unit / np.float32(scale)
    return rounded(sums, scale, zero_point, x.dtype)


def _linear(x: Any, packed: PackedLinear, scale: float, zero_point: int) -> QuantizedTensor:
    matrix, weight_scales = packed.prepared(integer_matrix)
    sums = plan_affine(matrix, None, per_tensor(x).shape)(centred(x))
    return _requantized(sums, x, weight_scales, packed.bias(), scale, zero_point)


_register("linear{}", _linear)


def _prepare_convolution(packed: PackedConv) -> tuple[Layer, Array, Array | None]:
    (weight, bias), options = packed.unpack(), packed.options()
    stride, padding, dilation, extra, groups, transposed = options
    integers, along = centred(quantized(weight)), (-1, *[1] * packed.rank)
    require(weight.axis in (None, int(transposed)), "expected one scale for each output channel")
    layer = convolution(integers, None, stride, padding, dilation, transposed, extra, groups)
    scales = np.asarray(weight.scale, FLOAT32).reshape(along)
    return layer, scales, None if bias is None else bias.reshape(along)


def _convolve(rank: int, x: Any, packed: PackedConv, *rest: Any) -> QuantizedTensor:
    """Older overloads repeat the packed options before the output's scale and zero point."""
    layer, scales, bias = packed.prepared(_prepare_convolution)
    require(len(per_tensor(x).shape) == rank + 2, f"expected an input of {rank + 2} dimensions")
    values = centred(x)
    result = _requantized(
        layer(values[:, :, None] if rank == 1 else values), x, scales, bias, *rest[-2:]
    )
    return _with_integers(result, result.int_repr[:, :, 0]) if rank == 1 else result


def _with_integers(x: QuantizedTensor, integers: Array) -> QuantizedTensor:
    return QuantizedTensor(integers, x.dtype, x.scale, x.zero_point, x.axis)


def _pack_convolution(
    rank: int, transposed: bool, weight: Any, bias: Any, *options: Any
) -> PackedConv:
    stride, padding, *output_padding, dilation, groups = options
    lists = stride, padding, dilation, output_padding[0] if transposed else [0]
    stride, padding, dilation, extra = (
        list(per_dimension(each, rank, "an option")) for each in lists
    )
    weight = clone(quantized(weight))
    if rank == 1:
        stride, padding, dilation, extra = [1, *stride], [0, *padding], [1, *dilation], [0, *extra]
        weight = _with_integers(weight, weight.int_repr[:, :, None])
    settings = ConvOptions(stride, padding, dilation, extra, groups, transposed)
    return (PackedConv3d if rank == 3 else PackedConv2d).pack(weight, bias, settings)


def _unpack_convolution(rank: int, packed: PackedConv) -> tuple[Any, Any]:
    weight = clone(packed.weight())
    return _with_integers(weight, weight.int_repr[:, :, 0]) if rank == 1 else weight, packed.bias()


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Array, variance: Array, eps: float) -> Any:
    return normalization.batch_norm(weight, bias, mean, variance, False, 0, eps)(x)


def real_values(argument: Any) -> Any:
    """Dequantize an argument if it is a quantized tensor."""
    return argument.dequantize() if isinstance(argument, QuantizedTensor) else argument


def _in_float(function: Function) -> Function:
    """Make a kernel of a function of real values, whose last arguments map its output."""

    def run(x: Any, *options: Any) -> QuantizedTensor:
        values = map(real_values, (x, *options[:-2]))
        scale, zero_point = options[-2:]
        dtype = quantized(x).dtype
        return quantize(function(*values), scale, zero_point, dtype, shifts_first=False)

    return run


def _option(name: str, packed: PackedConv) -> Any:
    return getattr(packed.options(), name)


for _rank in (1, 2, 3):
    _register(f"conv{_rank}d{{}}", partial(_convolve, _rank), *(("", ".new") if _rank > 1 else ()))
    kernel(f"quantized::conv_transpose{_rank}d")(partial(_convolve, _rank))
    _register(f"batch_norm{_rank}d{{}}", _in_float(_batch_norm))
    for _name in (f"quantized::conv{_rank}d", f"quantized::conv_transpose{_rank}d"):
        kernel(f"{_name}_prepack")(partial(_pack_convolution, _rank, "transpose" in _name))
        kernel(f"{_name}_unpack")(partial(_unpack_convolution, _rank))
        for _field in ConvOptions._fields if _rank > 1 else ():
            kernel(f"{_name}_{_field}")(partial(_option, _field))

_register("batch_norm{}", _in_float(_batch_norm))
_register("add{}", _in_float(np.add))
_register("mul{}", _in_float(np.multiply))
_IN_FLOAT: dict[str, Callable[..., Any]] = {
    "matmul": np.matmul,
    "softmax": softmax,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hardswish": activations.hardswish,
    "leaky_relu": lambda x, slope, _in_place: activations.leaky_relu(x, slope),
    "prelu": lambda x, weight: activations.prelu(weight)(x),
    "layer_norm": lambda x, *options: normalization.layer_norm(*options)(x),
    "group_norm": lambda x, *options: normalization.group_norm(*options)(x),
    "instance_norm": lambda x, *options: normalization.group_norm(x.shape[1], *options)(x),
}
for _name, _function in _IN_FLOAT.items():
    kernel(f"quantized::{_name}")(_in_float(_function))
# The names that torch 1.3 had for two dimensions.
kernel("quantized::conv_prepack")(partial(_pack_convolution, 2, False))
kernel("quantized::conv_unpack")(partial(_unpack_convolution, 2))


@kernel("quantized::elu")
def _elu(x: Any, scale: float, zero_point: int, *options: Any) -> Any:
    return _in_float(activations.elu)(x, *options, scale, zero_point)


@kernel("quantized::relu6")
def _relu6(x: Any, in_place: bool) -> QuantizedTensor:
    six = quantize(np.array(6, FLOAT32), per_tensor(x).scale, x.zero_point, x.dtype).int_repr.item()
    result = clamped(x, x.zero_point, six, x.int_repr if in_place else None)
    return per_tensor(x) if in_place else result


def joined(
    join: Function, tensors: list[Any], scale: float | None = None, zero_point: int | None = None
) -> QuantizedTensor:
    """Join quantized tensors, by default under the first one's mapping."""
    first = per_tensor(tensors[0])
    values = join([per_tensor(x).dequantize() for x in tensors])
    zero_point = first.zero_point if zero_point is None else zero_point
    return quantize(values, first.scale if scale is None else scale, zero_point, first.dtype)


_register(
    "cat{}",
    lambda tensors, dim, *mapping: joined(partial(np.concatenate, axis=dim), tensors, *mapping),
)


def _add_number(x: Any, number: Any) -> QuantizedTensor:
    """Move the zero point, and widen the scale only if that leaves the dtype's range."""
    low, high = integer_range(per_tensor(x).int_repr.dtype)
    shift = round(float(np.asarray(number).item()) / x.scale)
    moved = x.zero_point - shift
    if low <= moved <= high:
        return QuantizedTensor(x.int_repr.copy(), x.dtype, x.scale, moved)
    zero_point, span = (low, high - moved) if moved < low else (high, moved - low)
    scale = span / (high - low) * x.scale
    return rounded((centred(x) + shift) * (x.scale / scale), scale, zero_point, x.dtype)


def _multiply_by_number(x: Any, number: Any) -> QuantizedTensor:
    factor, ends = (
        float(np.asarray(number).item()),
        sum(integer_range(per_tensor(x).int_repr.dtype)),
    )
    if factor == 0:
        return QuantizedTensor(np.zeros_like(x.int_repr), x.dtype, 1.0, 0)
    integers, zero_point = (
        (x.int_repr.copy(), x.zero_point)
        if factor > 0
        else (ends - x.int_repr, ends - x.zero_point)
    )
    return QuantizedTensor(integers, x.dtype, abs(factor) * x.scale, zero_point)


for _name, _function in (("add", _add_number), ("mul", _multiply_by_number)):
    _register(f"{_name}{{}}", _function, ".Scalar")
    _register(f"{_name}_scalar{{}}", _function, "", ".Tensor")
