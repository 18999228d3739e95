"""Layers with packed weights, and the conversions to and from integers.

`expansions/quantized.py` brings every other operator on quantized tensors down to these.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Composite, Dims, Unsupported, Var
from ivalue.backends.onnx.writer import MOVING, Writer
from ivalue.kernels.quantized.dynamic import half_weight
from ivalue.kernels.quantized.quantization import SMALLEST_SCALE
from ivalue.kernels.support.packed import PackedConv, PackedLinear
from ivalue.passes.builder.handles import Tensor, is_known
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types.dtypes import DType

FLOAT32 = DType.float32
_BYTES = (DType.uint8, DType.int8)
_LARGEST_BIAS = 1 << 30
_TINY = 1e-37  # keeps a tensor of zeros from dividing by zero


class Quantized(Composite):
    def __init__(self, integers: Var, scale: float, zero_point: int) -> None:
        self.integers, self.scale, self.zero_point = integers, scale, zero_point

    def packed(self) -> Var:
        return self.integers

    def unpacked(self, var: Var) -> Quantized:
        return Quantized(var, self.scale, self.zero_point)

    def is_like(self, other: Any) -> bool:
        return isinstance(other, Quantized) and vars(other) == vars(self.unpacked(other.integers))

    def set_dims(self, dims: Dims) -> None:
        self.integers.dims = self.integers.dims or dims


rule("_make_per_tensor_quantized_tensor")(lambda g, *parts: Quantized(*parts))
rule("dequantize.self dequantize.tensor")(lambda g, x: g.cast(x, FLOAT32))
rule("size.int", of=Quantized)(lambda g, x, dim: g.size(x.integers, dim))
rule("int_repr", of=Quantized)(lambda g, x: x.integers)


@rule("dequantize.self dequantize.tensor", of=Quantized)
def dequantize(g: Writer, x: Quantized) -> Var:
    return dequantize_per_tensor(g, x.integers, x.scale, x.zero_point)


def _mapping(g: Writer, scale: Any, zero_point: Any, dtype: DType) -> tuple[Var, Var]:
    return g.cast(scale, FLOAT32), g.cast(zero_point, dtype)


def _rounded_with(g: Writer, x: Any) -> tuple[Var | None, ...] | None:
    """Return the scale and zero point of the pair of conversions that has made `x`, if one has."""
    for kind in "DequantizeLinear", "QuantizeLinear":
        while (made := g.makers.get(x)) is not None and made.kind in MOVING:
            x = made.inputs[0]
        if made is None or made.kind != kind:
            return None
        x, *mapping = made.inputs
    return tuple(mapping)


def _is_to_bytes(x: Tensor, *options: Any) -> bool:
    return x.dtype is FLOAT32 and is_known(options) and DType(options[-1]) in _BYTES


@rule("quantized_decomposed::quantize_per_tensor", when=_is_to_bytes)
def quantize_per_tensor(g: Writer, x: Var, scale: Any, zero_point: Any, *options: int) -> Var:
    low, high, dtype = options[0], options[1], DType(options[2])
    mapping = _mapping(g, scale, zero_point, dtype)
    if _rounded_with(g, x) not in (None, mapping):
        x = g.op("Max", x, -np.inf)  # or ONNX Runtime would round once in place of twice
    (integers,) = g.node("QuantizeLinear", [x, *mapping], [dtype], {})
    limits = np.iinfo(dtype.numpy)
    return (
        integers if (low, high) == (limits.min, limits.max) else g.op("Clip", integers, low, high)
    )


def _is_from_bytes(x: Tensor, *options: Any) -> bool:
    return x.dtype in _BYTES and is_known(options) and options[-1] in (None, FLOAT32.code)


@rule("quantized_decomposed::dequantize_per_tensor", when=_is_from_bytes)
def dequantize_per_tensor(g: Writer, x: Var, scale: Any, zero: Any, *_: Any, **axis: int) -> Var:
    return g.node("DequantizeLinear", [x, *_mapping(g, scale, zero, x.dtype)], [FLOAT32], axis)[0]


def _has_byte_channels(x: Tensor, scales: Tensor, zeros: Tensor | None, *options: Any) -> bool:
    if not _is_from_bytes(x, *options) or scales.rank != 1 or not is_known(scales.shape):
        return False
    if zeros is None or zeros.constant is None:
        return zeros is None
    return bool((zeros.constant.astype(x.dtype.numpy) == zeros.constant).all())


@rule("quantized_decomposed::dequantize_per_channel", when=_has_byte_channels)
def dequantize_per_channel(g: Writer, x: Var, scales: Var, zeros: Any, dim: int, *_: Any) -> Var:
    zeros = np.zeros(g.sizes(scales)) if zeros is None else zeros.constant
    scales = scales if scales.constant is None else g.var(scales.constant.astype(np.float32))
    zeros = zeros.astype(x.dtype.numpy)
    return dequantize_per_tensor(g, x, scales, zeros, axis=dim)


# Linear layers


def is_half(packed: PackedLinear) -> bool:
    return not isinstance(packed.state[0], QuantizedTensor)


def _weight_mapping(weight: QuantizedTensor) -> tuple[Any, Any]:
    """Return the scales and the zero points. Runtimes are quickest with one zero point for all."""
    if weight.axis or weight.dtype is not DType.qint8:
        raise Unsupported("expected weights of qint8, with a scale for all or for each output")
    zeros = np.asarray(weight.zero_point, np.int8)
    zeros = np.asarray(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else zeros
    return np.asarray(weight.scale, np.float32), zeros


def _transposed(packed: PackedLinear) -> Any:
    weight = packed.state[0]
    return half_weight(weight).T if is_half(packed) else weight.int_repr.T


def _with_bias(x: Var, bias: Any) -> Var:
    return x if bias is None else x + bias


def _integer_linear(g: Writer, x: Var, scale: Var, zero: Var, packed: PackedLinear) -> Var:
    scales, zeros = _weight_mapping(packed.state[0])
    sums = g.op("MatMulInteger", x, packed.prepared(_transposed), zero, zeros)
    return _with_bias(g.cast(sums, FLOAT32) * (scale * scales), packed.bias())


def _chosen_mapping(g: Writer, x: Var, most: int) -> tuple[Var, Var]:
    """Return torch's scale for `x`, and its zero point. ONNX's own choice knows only 255."""
    low = g.cast(g.op("Min", g.op("ReduceMin", x, keepdims=0), 0), DType.float64)
    high = g.cast(g.op("Max", g.op("ReduceMax", x, keepdims=0), _TINY), DType.float64)
    exact = (high - low) / most
    scale = g.op("Max", g.cast(exact, FLOAT32), SMALLEST_SCALE)
    return scale, g.cast(g.op("Round", -low / exact), FLOAT32)


@rule("quantized::linear_dynamic quantized::linear_dynamic_fp16")
def dynamic_linear(g: Writer, x: Var, packed: PackedLinear, reduces: bool = False) -> Var:
    if is_half(packed):
        return _with_bias(x @ packed.prepared(_transposed), packed.bias())
    scale, zero = _chosen_mapping(g, x, 127 if reduces else 255)
    # Torch rounds after adding the zero point, which decides ties.
    units = x * g.op("Reciprocal", scale) + zero
    integers = quantize_per_tensor(g, units, 1, 0, 0, 255, DType.uint8.code)
    return _integer_linear(g, integers, scale, g.cast(zero, DType.uint8), packed)


rule("quantized::linear_relu_dynamic quantized::linear_relu_dynamic_fp16")(
    lambda g, *arguments: g.op("Relu", dynamic_linear(g, *arguments))
)


@rule("quantized::linear", of=Quantized)
def linear(g: Writer, x: Quantized, packed: PackedLinear, scale: float, zero: int) -> Quantized:
    dtype = x.integers.dtype
    values = _integer_linear(g, x.integers, *_mapping(g, x.scale, x.zero_point, dtype), packed)
    limits = np.iinfo(dtype.numpy)
    integers = quantize_per_tensor(g, values, scale, zero, limits.min, limits.max, dtype.code)
    return Quantized(integers, scale, zero)


@rule("quantized::conv1d quantized::conv2d quantized::conv3d", of=Quantized)
def conv(g: Writer, x: Quantized, packed: PackedConv, *rest: Any) -> Quantized:
    """The bias becomes an integer, as on phones, so a rare output is one step from FBGEMM's."""
    (weight, bias), (scale, zero), dtype = packed.unpack(), rest[-2:], x.integers.dtype
    skipped = x.integers.rank == 3  # weights of one dimension are packed with a height of 1
    stride, padding, dilation = (it[skipped:] for it in packed.options()[:3])
    scales, zeros = _weight_mapping(weight)
    integers = weight.int_repr[:, :, 0] if skipped else weight.int_repr
    if bias is not None:
        # A dead channel can have so small a scale that its bias would overflow.
        least = abs(bias) / np.float32(x.scale * _LARGEST_BIAS)
        if (least > scales).any():
            wider, shape = np.maximum(scales, least), (-1, *[1] * (integers.ndim - 1))
            centre, shrink = zeros.reshape(shape).astype(int), (scales / wider).reshape(shape)
            integers, scales = np.rint((integers - centre) * shrink + centre).astype(np.int8), wider
        bias = np.rint(bias / (scales * np.float32(x.scale))).astype(np.int32)
    inputs = [x.integers, *_mapping(g, x.scale, x.zero_point, dtype), integers, scales]
    inputs += [np.broadcast_to(zeros, scales.shape), *_mapping(g, scale, zero, dtype)]
    inputs += [] if bias is None else [bias]
    attributes: dict[str, Any] = {"strides": stride, "pads": padding * 2, "dilations": dilation}
    attributes |= {"group": packed.options().groups, "kernel_shape": integers.shape[2:]}
    (result,) = g.node("QLinearConv", list(map(g.var, inputs)), [dtype], attributes)
    return Quantized(result, scale, zero)
