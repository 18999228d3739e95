"""The quantization of exported programs, on plain integer tensors with their scales beside them.

Each step rounds in the dtype that torch's own does, so that the integers come out the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.kernels.support.casting import cast, promoted, widen
from ivalue.kernels.support.checks import require, require_kind
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT32, dtype_for
from ivalue.tensors.bridge import Array

_EPSILON = np.finfo(np.float32).eps


def _kernel(names: str) -> Callable[[Any], Any]:
    return kernel(*(f"quantized_decomposed::{name}" for name in names.split()))


def _apply(function: Any, first: Any, second: Any) -> Array:
    return np.asarray(function(*promoted(first, second)))


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) else value


def _quantized(x: Array, scale: Any, zero_point: Any, low: int, high: int) -> Array:
    steps = np.rint(_apply(np.multiply, x, 1.0 / scale))
    return np.asarray(np.clip(_apply(np.add, steps, zero_point), low, high))


def _dequantized(x: Array, scale: Any, zero_point: Any, code: int | None) -> Array:
    centred = x if zero_point is None else _apply(np.subtract, x, zero_point)
    return cast(_apply(np.multiply, centred, scale), FLOAT32 if code is None else dtype_for(code))


@_kernel("quantize_per_tensor quantize_per_tensor.tensor quantize_per_tensor.tensor2")
def quantize_per_tensor(x: Array, scale: Any, zero: Any, low: Any, high: Any, code: int) -> Array:
    require_kind(x.dtype, "f")
    return cast(_quantized(widen(x), *map(_number, (scale, zero, low, high))), dtype_for(code))


@_kernel("dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_tensor.tensor2")
def dequantize_per_tensor(
    x: Array, scale: Any, zero: Any, _low: Any, _high: Any, code: int, result: int | None
) -> Array:
    require(x.dtype == dtype_for(code), f"expected a tensor of {dtype_for(code)}, got {x.dtype}")
    dtype = FLOAT32 if result is None else dtype_for(result)
    centred = cast(widen(cast(x, dtype)) - _number(zero), dtype)
    return cast(np.asarray(widen(centred) * _number(scale)), dtype)


def _along(values: Any, x: Array, axis: int) -> Any:
    shape = [-1] + [1] * (x.ndim - 1 - wrap_dim(axis, x.ndim))
    return None if values is None else values.reshape(shape)


@_kernel("quantize_per_channel")
def quantize_per_channel(
    x: Array, scales: Array, zeros: Array, axis: int, low: int, high: int, code: int
) -> Array:
    require_kind(x.dtype, "f")
    steps = _quantized(widen(x), _along(scales, x, axis), _along(zeros, x, axis), low, high)
    return cast(steps, dtype_for(code))


@_kernel("dequantize_per_channel")
def dequantize_per_channel(
    x: Array, scales: Array, zeros: Array | None, axis: int, *options: Any
) -> Array:
    return _dequantized(x, _along(scales, x, axis), _along(zeros, x, axis), options[-1])


@_kernel("fake_quant_per_channel")
def fake_quantize(x: Array, scales: Array, zeros: Array, axis: int, low: int, high: int) -> Array:
    scales, zeros = _along(cast(scales, FLOAT32), x, axis), _along(zeros.astype(np.int32), x, axis)
    return _dequantized(_quantized(x, scales, zeros, low, high), scales, zeros, None)


@_kernel("quantize_per_token")
def quantize_per_token(
    x: Array, scales: Array, zeros: Array, low: int, high: int, code: int
) -> Array:
    steps = _apply(np.add, _apply(np.multiply, x, 1.0 / scales), zeros)
    return cast(np.clip(np.rint(steps), low, high), dtype_for(code))


@_kernel("dequantize_per_token")
def dequantize_per_token(x: Array, scales: Array, zeros: Array, *options: Any) -> Array:
    return _dequantized(x, scales, zeros, options[-1])


def _grouped(x: Array, scales: Array, zeros: Array | None, size: int) -> tuple[Array, Array, Array]:
    require(size > 1 and x.ndim == 2, "expected a matrix, in groups of more than one element")
    size = min(size, x.shape[-1]) if scales.shape[-1] == 1 else size
    require(not x.shape[-1] % size, f"rows of {x.shape[-1]} have no groups of {size}")
    zeros = np.zeros((), np.int32) if zeros is None else zeros.reshape(-1, 1)
    return x.reshape(-1, size), scales.reshape(-1, 1), zeros


@_kernel("quantize_per_channel_group")
def quantize_per_group(
    x: Array, scales: Array, zeros: Array, low: int, high: int, code: int, size: int
) -> Array:
    steps: Array = quantize_per_token(*_grouped(x, scales, zeros, size), low, high, code)
    return steps.reshape(x.shape)


@_kernel("dequantize_per_channel_group")
def dequantize_per_group(x: Array, scales: Array, zeros: Array | None, *options: Any) -> Array:
    size: int = options[-2]
    return _dequantized(*_grouped(x, scales, zeros, size), options[-1]).reshape(x.shape)


def _as_parameters(scale: Any, zero_point: Any) -> tuple[Array, Array]:
    return np.array(scale, np.float64, ndmin=1), np.array(zero_point, np.int64, ndmin=1)


@_kernel("choose_qparams.tensor")
def choose_parameters(x: Array, low: int, high: int, eps: float, _code: int) -> tuple[Array, Array]:
    least, most = widen(x).min(initial=0), widen(x).max(initial=0)
    scale = np.maximum((most - least) / (high - low), np.float32(eps))
    return _as_parameters(scale, np.clip(low - np.rint(least / scale), low, high))


@_kernel("choose_qparams_symmetric.tensor")
def choose_symmetric(x: Array, low: int, high: int, eps: float, code: int) -> tuple[Array, Array]:
    scale = np.maximum(np.abs(widen(x)).max() / ((high - low) / 2), np.float32(eps))
    return _as_parameters(scale, 128 * (dtype_for(code) == np.uint8))


@_kernel("choose_qparams_per_token")
def choose_per_token(x: Array, code: int) -> tuple[Array, Array]:
    require(dtype_for(code) == np.int8, "only int8 has parameters for each token")
    dtype = FLOAT32 if x.dtype == np.float16 else x.dtype
    scales = cast(np.maximum(np.abs(widen(x)).max(-1, keepdims=True), 1e-5) / 127, dtype)
    return scales, np.zeros_like(scales)


@_kernel("choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl")
def choose_per_token_asymmetric(x: Array, _code: int) -> tuple[Array, Array]:
    least, most = (reduce(widen(x), -1, keepdims=True, initial=0) for reduce in (np.min, np.max))
    scales = np.maximum((most - least) / 255, _EPSILON)
    least, most = least / scales, most / scales
    zeros = np.where((least - 128) + (most + 127) > 0, -128 - least, 127 - most)
    return _as_parameters(scales, np.rint(np.clip(zeros, -128, 127)))


@_kernel("convert_element_type.no_fuse")
def convert_element_type(x: Array, code: int) -> Array:
    return cast(x, dtype_for(code)).copy()
