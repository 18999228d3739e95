"""Making quantized tensors and reading them."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, describe
from ivalue.kernels.support.casting import cast, integer_range
from ivalue.kernels.support.checks import extremes, require, unsupported
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT32, INT64, kind_of
from ivalue.tensors.bridge import Array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types.dtypes import DType, dtype_from_code

_BY_INTEGERS = {dtype.numpy: dtype for dtype in (DType.quint8, DType.qint8, DType.qint32)}
SMALLEST_SCALE = float(np.float32(6.1e-5))


def quantized(x: Any) -> QuantizedTensor:
    """Return `x`, refusing anything but a quantized tensor."""
    if not isinstance(x, QuantizedTensor):
        raise OperatorError(f"expected a quantized tensor, got {describe(x)}")
    return x


def per_tensor(x: Any) -> QuantizedTensor:
    """Return `x`, refusing anything but a tensor with one scale and whole-byte elements."""
    tensor = quantized(x)
    if tensor.axis is not None or tensor.dtype not in _BY_INTEGERS.values():
        raise unsupported(f"a {tensor.dtype} tensor with the scheme {tensor.qscheme}")
    return tensor


def per_channel(values: Any, axis: int | None, rank: int) -> Any:
    """Shape one value for each channel to broadcast along `axis`, if there is one."""
    return values if axis is None else values.reshape(-1, *[1] * (rank - axis - 1))


def centred(x: QuantizedTensor) -> Array:
    """Return the integers less their zero point, as float32: the values in units of the scale."""
    values: Array = x.int_repr.astype(FLOAT32, order="C")
    values -= per_channel(x.zero_point, x.axis, values.ndim)
    return values


def rounded(
    units: Array,
    scale: Any,
    zero_point: Any,
    dtype: DType,
    axis: int | None = None,
    *,
    shifts_first: bool = False,
) -> QuantizedTensor:
    """Return the tensor nearest to values given in units of `scale`, which are used up.

    Ties go to even, so it matters that torch adds the zero point after rounding what it has
    computed, but before rounding what it converts. That is `shifts_first`.
    """
    if dtype not in _BY_INTEGERS.values():
        raise unsupported(f"quantizing to {dtype}")
    low, high = integer_range(dtype.numpy)
    check_zero_point(zero_point, low, high)
    units = np.asarray(units, np.float64 if dtype is DType.qint32 else None)
    if not shifts_first:
        np.rint(units, units)
    units += per_channel(zero_point, axis, units.ndim)
    if shifts_first:
        np.rint(units, units)
    return QuantizedTensor(
        units.clip(low, high, units).astype(dtype.numpy), dtype, scale, zero_point, axis
    )


def clamped(x: QuantizedTensor, least: int, most: int, out: Array | None = None) -> QuantizedTensor:
    """Clamp the integers. NumPy does so many times faster between bounds of their own type."""
    number = x.int_repr.dtype.type
    integers = np.asarray(x.int_repr.clip(number(least), number(most), out))
    return QuantizedTensor(integers, x.dtype, x.scale, x.zero_point)


def check_zero_point(zero_point: Any, least: int, most: int) -> None:
    """Refuse a zero point, or any of several, outside the range of the integers."""
    low, high = (zero_point, zero_point) if type(zero_point) is int else extremes(zero_point)
    require(least <= low <= high <= most, "the zero point is out of range")


def in_units(x: Array, scale: Any) -> Array:
    """Divide by `scale` as torch does: multiply by its float32 inverse."""
    return np.asarray(x * (1 / np.asarray(scale, FLOAT32)))


def _require_float32(x: Array) -> None:
    if x.dtype != FLOAT32:
        raise OperatorError(f"expected a float32 tensor to quantize, got {x.dtype}")


def quantize(
    x: Array, scale: float, zero_point: int, dtype: DType, *, shifts_first: bool = True
) -> QuantizedTensor:
    """Quantize a float32 array with one scale. See `rounded` for ties."""
    _require_float32(x)
    return rounded(in_units(x, scale), scale, zero_point, dtype, shifts_first=shifts_first)


@kernel("aten::quantize_per_tensor", "aten::quantize_per_tensor.tensor_qparams")
def _quantize_per_tensor(x: Array, scale: Any, zero_point: Any, code: int) -> QuantizedTensor:
    numbers = float(np.asarray(scale).item()), int(np.asarray(zero_point).item())
    return quantize(x, *numbers, dtype_from_code(code))


@kernel("aten::quantize_per_channel")
def _quantize_per_channel(
    x: Array, scales: Array, zeros: Array, axis: int, code: int
) -> QuantizedTensor:
    _require_float32(x)
    require(0 <= axis < x.ndim, f"a tensor of {x.ndim} dimensions has no axis {axis}")
    units, dtype = in_units(x, per_channel(scales, axis, x.ndim)), dtype_from_code(code)
    if kind_of(zeros.dtype) != "f":
        mapping = scales.astype(np.float64), zeros.astype(INT64)
        return rounded(units, *mapping, dtype, axis, shifts_first=True)
    integers = rounded(units + per_channel(zeros, axis, x.ndim), 1.0, 0, dtype).int_repr
    return QuantizedTensor(integers, dtype, scales.astype(FLOAT32), zeros.astype(FLOAT32), axis)


def choose_mapping(x: Array, least: int, most: int) -> tuple[float, int]:
    """Return the scale and the zero point with which torch spans `x` from `least` to `most`."""
    low, high = extremes(x) if x.size else (0, 0)
    low, high = min(low, 0), max(high, 0)
    if not high - low < np.inf:
        raise OperatorError("cannot choose a scale for a tensor that holds NaN or infinity")
    exact = (high - low) / (most - least)
    if exact < 3e-39:  # its inverse would overflow float32
        return 0.1, least
    zero_point = round(least - low / exact)
    return max(exact, SMALLEST_SCALE), min(max(zero_point, least), most)


@kernel("aten::_choose_qparams_per_tensor")
def _choose_for_bytes(x: Array, reduce_range: bool) -> tuple[float, int]:
    return choose_mapping(x, 0, 127 if reduce_range else 255)


@kernel("aten::quantize_per_tensor_dynamic")
def _quantize_dynamically(x: Array, code: int, reduce_range: bool) -> Any:
    dtype = dtype_from_code(code)
    if dtype is DType.float16:
        return x.astype(np.float16)
    require(dtype in (DType.quint8, DType.qint8), f"cannot quantize dynamically to {dtype}")
    least, most = (bound // (1 + reduce_range) for bound in integer_range(dtype.numpy))
    return quantize(x, *choose_mapping(x, least, most), dtype)


@kernel("aten::dequantize.self", "aten::dequantize.tensor")
def dequantize(x: Any) -> Array:
    return x.dequantize() if isinstance(x, QuantizedTensor) else cast(x, FLOAT32)


@kernel("aten::dequantize.tensors", "aten::dequantize.list")
def _dequantize_each(tensors: list[Any]) -> list[Array]:
    return list(map(dequantize, tensors))


@kernel("aten::_make_per_tensor_quantized_tensor")
def _from_integers(x: Array, scale: float, zero_point: int) -> QuantizedTensor:
    require(x.dtype in _BY_INTEGERS, f"no quantized dtype has integers of {x.dtype}")
    return QuantizedTensor(x.copy(), _BY_INTEGERS[x.dtype], scale, zero_point)


def _register_reader(name: str, attribute: str, by_channel: bool | None = None) -> None:
    read = attrgetter(attribute)

    @kernel(f"aten::{name}")
    def run(x: Any) -> Any:
        require(by_channel in (None, quantized(x).axis is not None), f"this scheme has no {name}")
        return read(x)


kernel("aten::int_repr")(lambda x: quantized(x).int_repr.copy())
_register_reader("qscheme", "qscheme.code")
_register_reader("q_scale", "scale", False)
_register_reader("q_zero_point", "zero_point", False)
_register_reader("q_per_channel_scales", "scale", True)
_register_reader("q_per_channel_zero_points", "zero_point", True)
_register_reader("q_per_channel_axis", "axis", True)
