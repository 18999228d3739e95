"""The quantization of exported programs, on plain integer tensors with their scales beside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ivalue.passes.builder.handles import Operand, Tensor
from ivalue.passes.decompose.operands import (
    along,
    cast,
    dim_of,
    dtype_or,
    float_limits,
    full,
    where,
    wide_dtype,
    widened,
)
from ivalue.passes.decompose.table import Rule, decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, minimum

FLOAT32 = DType.float32


def _rule(names: str) -> Callable[[Rule], Rule]:
    return decomposition(f"quantized_decomposed:: {names}")


def _wide(x: Tensor) -> Tensor:
    return cast(x, wide_dtype(x.dtype))


def _item(number: Operand) -> Operand:
    """Without dimensions, a tensor takes the dtype of the other operand, as a number does."""
    return number.reshape([]) if isinstance(number, Tensor) else number


def _steps(x: Tensor, scale: Operand, zero: Operand, low: Operand, high: Operand) -> Tensor:
    return x.mul(1.0 / scale).round().add(zero).clamp(low, high)


def _values(x: Tensor, scale: Tensor, zero: Tensor | None, code: int | None) -> Tensor:
    return cast((x if zero is None else x - zero) * scale, dtype_or(code, FLOAT32))


def _by_channel(x: Tensor, dim: int, *vectors: Tensor | None) -> list[Any]:
    return [None if it is None else along(it, dim_of(x, dim), x.rank) for it in vectors]


@_rule("quantize_per_tensor")
def quantize_per_tensor(x: Tensor, *options: Any) -> Tensor:
    scale, *numbers = map(_item, options[:4])
    inverse = cast(scale, DType.float64).reciprocal()
    zero, low, high = (cast(it, wide_dtype(x.dtype)) for it in numbers)
    steps = (_wide(x) * cast(inverse, zero.dtype)).round() + zero
    return cast(steps.clamp(low, high), DType(options[4]))


@_rule("dequantize_per_tensor")
def dequantize_per_tensor(x: Tensor, scale: Operand, zero: Operand, *options: Any) -> Tensor:
    dtype = dtype_or(options[-1], FLOAT32)
    scale, zero = (cast(_item(it), wide_dtype(dtype)) for it in (scale, zero))
    return cast(_wide(cast(_wide(cast(x, dtype)) - zero, dtype)) * scale, dtype)


@_rule("quantize_per_channel")
def quantize_per_channel(x: Tensor, scales: Tensor, zeros: Tensor, dim: int, *rest: int) -> Tensor:
    scales, zeros = _by_channel(x, dim, scales, zeros)
    return cast(_steps(_wide(x), scales, zeros, *rest[:2]), DType(rest[2]))


@_rule("dequantize_per_channel")
def dequantize_per_channel(x: Tensor, scales: Tensor, zeros: Any, dim: int, *rest: Any) -> Tensor:
    scales, zeros = _by_channel(x, dim, scales, zeros)
    return _values(x, scales, zeros, rest[-1])


@_rule("fake_quant_per_channel")
def fake_quantize(x: Tensor, scales: Tensor, zeros: Tensor, dim: int, *ends: int) -> Tensor:
    scales, zeros = _by_channel(x, dim, cast(scales, FLOAT32), cast(zeros, DType.int32))
    return _values(_steps(x, scales, zeros, *ends), scales, zeros, None)


@_rule("quantize_per_token")
def quantize_per_token(x: Tensor, scales: Tensor, zeros: Tensor, *options: int) -> Tensor:
    low, high, code = options
    return cast((x * (1.0 / scales) + zeros).round().clamp(low, high), DType(code))


_rule("dequantize_per_token")(lambda x, scales, zeros, *rest: _values(x, scales, zeros, rest[-1]))


def _grouped(x: Tensor, scales: Tensor, zeros: Tensor | None, size: Size) -> tuple[Tensor, ...]:
    size = minimum(size, x.shape[-1]) if scales.shape[-1] == 1 else size
    zeros = cast(0, DType.int32) if zeros is None else zeros.reshape([-1, 1])
    return x.reshape([-1, size]), scales.reshape([-1, 1]), zeros


@_rule("quantize_per_channel_group")
def quantize_per_group(x: Tensor, scales: Tensor, zeros: Tensor, *options: int) -> Any:
    return quantize_per_token(*_grouped(x, scales, zeros, options[3]), *options[:3]).view(x.shape)


@_rule("dequantize_per_channel_group")
def dequantize_per_group(x: Tensor, scales: Tensor, zeros: Tensor | None, *options: Any) -> Tensor:
    rows, scales, zeros = _grouped(x, scales, zeros, options[-2])
    return _values(rows, scales, zeros, options[-1]).reshape(x.shape)


def _range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest of each row, with zero between them."""
    return _wide(x).amin([-1], True).clamp(None, 0), _wide(x).amax([-1], True).clamp(0)


def _parameters(scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    return cast(scale, DType.float64), cast(zero, DType.int64)


@_rule("choose_qparams")
def choose(x: Tensor, low: int, high: int, eps: float, _: int) -> tuple[Tensor, Tensor]:
    least, most = _range(x.ravel())
    scale = ((most - least) / (high - low)).clamp(eps)
    return _parameters(scale, (low - (least / scale).round()).clamp(low, high))


@_rule("choose_qparams_symmetric")
def choose_symmetric(x: Tensor, low: int, high: int, eps: float, code: int) -> Any:
    scale = (_range(x.ravel().abs())[1] / ((high - low) / 2)).clamp(eps)
    return _parameters(scale, full([1], 128 * (DType(code) is DType.uint8), DType.int64))


@_rule("choose_qparams_per_token")
def choose_per_token(x: Tensor, _: int) -> tuple[Tensor, Tensor]:
    dtype = FLOAT32 if x.dtype is DType.float16 else x.dtype
    scales = cast(_range(x.abs())[1].clamp(1e-5) / 127, dtype)
    return scales, scales.zeros_like()


@_rule("choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl")
def choose_per_token_asymmetric(x: Tensor, _: int) -> tuple[Tensor, Tensor]:
    least, most = _range(x)
    scales = ((most - least) / 255).clamp(float(float_limits(FLOAT32).eps))
    least, most = least / scales, most / scales
    zeros = where((least - 128) + (most + 127) > 0, -128 - least, 127 - most)
    return _parameters(scales, zeros.clamp(-128, 127).round())


_rule("convert_element_type")(lambda x, code: cast(x, DType(code)))
decomposition("_int_mm")(lambda x, y: cast(x, DType.int32) @ cast(y, DType.int32))
decomposition("_weight_int8pack_mm")(
    widened(lambda x, weight, scales: x @ cast(weight, x.dtype).t() * scales)
)
