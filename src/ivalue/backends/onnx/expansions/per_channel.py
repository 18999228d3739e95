"""Quantized tensors with a scale for each channel, or one that a run chooses.

Reference models make these only to dequantize them at once, which is all that is written here.
"""

from __future__ import annotations

from dataclasses import dataclass

from ivalue.backends.onnx.expansions.table import Record, add_size_queries, expansion
from ivalue.kernels.quantized.quantization import SMALLEST_SCALE
from ivalue.kernels.support.casting import integer_range
from ivalue.passes.builder.handles import Tensor, call
from ivalue.passes.decompose.operands import along, cast, dim_of, is_exact, where
from ivalue.types.dtypes import DType, find_dtype
from ivalue.types.sizes import UndecidedError

FLOAT32 = DType.float32


@dataclass
class Rounded(Record):
    integers: Tensor
    values: Tensor
    kind = "tensors of this quantization"

    def __post_init__(self) -> None:
        self.shape = self.values.shape


add_size_queries(Rounded)
expansion("dequantize.self dequantize.tensor", Rounded)(lambda x: x.values)
expansion("int_repr", Rounded)(lambda x: x.integers)


def rounded(x: Tensor, scale: Tensor, zero_point: Tensor, code: int) -> Rounded:
    plain = find_dtype(DType(code).numpy)
    if plain is None or DType(code) not in (DType.quint8, DType.qint8):
        raise UndecidedError("bytes")
    steps = (x * scale.reciprocal() + zero_point).round().clamp(*integer_range(plain.numpy))
    return Rounded(cast(steps, plain), (steps - zero_point) * scale)


def of_channels(integers: Tensor, scales: Tensor, zeros: Tensor, dim: int) -> Rounded:
    options = dim, *integer_range(integers.dtype.numpy), integers.dtype
    name = "quantized_decomposed::dequantize_per_channel."
    return Rounded(integers, call(name, integers, cast(scales, FLOAT32), zeros, *options))


@expansion("quantize_per_channel")
def by_channel(x: Tensor, scales: Tensor, zeros: Tensor, dim: int, code: int) -> Rounded:
    scale, zero_point = (along(cast(it, FLOAT32), dim, x.rank) for it in (scales, zeros))
    return of_channels(rounded(x, scale, zero_point, code).integers, scales, zeros, dim)


def byte_dtype(x: Tensor, low: int, high: int) -> DType:
    dtype = DType.int8 if low < 0 else DType.uint8
    least, most = integer_range(dtype.numpy)
    if x.dtype is not FLOAT32 or low < least or high > most:
        raise UndecidedError("a rounding of float32 to bytes")
    return dtype


@expansion("fake_quantize_per_channel_affine")
def fake_quantize(
    x: Tensor, scales: Tensor, zeros: Tensor, dim: int, low: int, high: int
) -> Tensor:
    if not is_exact(zeros):
        raise UndecidedError("whole zero points")
    options = scales, zeros, dim_of(x, dim), low, high, byte_dtype(x, low, high)
    integers = call("quantized_decomposed::quantize_per_channel.", x, *options)
    return of_channels(integers, scales, zeros, options[2]).values


@expansion("quantize_per_tensor_dynamic")
def dynamically(x: Tensor, code: int, reduces_range: bool) -> Rounded | Tensor:
    if DType(code) is DType.float16:
        return cast(x, DType.float16)
    least, most = (it // (1 + reduces_range) for it in integer_range(DType(code).numpy))
    padded = x.ravel().constant_pad_nd([0, 1])
    low, high = (cast(it([0]), DType.float64) for it in (padded.amin, padded.amax))
    exact = (high - low) / (most - least)
    zero_point = where(exact.eq(0), least, least - low / exact).round()
    return rounded(x, cast(exact.clamp(SMALLEST_SCALE), FLOAT32), cast(zero_point, FLOAT32), code)
