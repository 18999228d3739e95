"""Rounding floats as quantization would, in models that were trained for it but not converted."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.quantized.quantization import (
    SMALLEST_SCALE,
    check_zero_point,
    in_units,
    per_channel,
)
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import require, require_kind, require_shape, require_writable
from ivalue.kernels.support.memory import copy_in_format
from ivalue.kernels.support.strides import resize
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT32, FLOAT64
from ivalue.tensors.bridge import Array


@kernel(
    "aten::fake_quantize_per_tensor_affine", "aten::fake_quantize_per_tensor_affine.tensor_qparams"
)
def _fake_quantize(x: Array, scale: Any, zero_point: Any, least: int, most: int) -> Array:
    require_kind(x.dtype, "f")
    check_zero_point(zero_point, least, most)
    zero = np.asarray(zero_point, FLOAT32)
    integers = (np.rint(in_units(widen(x), scale)) + zero).clip(least, most)
    return cast((integers - zero) * np.asarray(scale, FLOAT32), x.dtype).reshape(x.shape)


@kernel("aten::fake_quantize_per_channel_affine")
def _fake_quantize_channels(
    x: Array, scales: Array, zeros: Array, dim: int, least: int, most: int
) -> Array:
    axis = wrap_dim(dim, x.ndim)
    require_shape(scales, "scales", (x.shape[axis],))
    require_shape(zeros, "zero points", scales.shape)
    return _fake_quantize(
        x, per_channel(scales, axis, x.ndim), per_channel(zeros, axis, x.ndim), least, most
    )


def observed_mappings(
    low: Array, high: Array, least: int, most: int, is_symmetric: bool
) -> tuple[Array, Array]:
    """Like `choose_mapping` for each range, but as FBGEMM rounds: from a float32 scale."""
    low, high, steps = np.minimum(low, 0), np.maximum(high, 0), most - least
    is_centred = (low < 0) & (high > 0) & is_symmetric
    below, above = -(steps // 2 + 1), steps // 2
    step = np.maximum(low / below, high / above)
    low, high = np.where(is_centred, [step * below, step * above], [low, high]).astype(FLOAT64)
    scales = ((high - low) / steps).astype(FLOAT32)
    scales[np.isinf(1 / scales)] = 0.1
    low, high = low / scales, high / scales
    zeros = np.where(abs(least) - low < abs(most) + high, least - low, most - high)
    zeros[is_centred] = (least + most) / 2
    return np.maximum(scales, SMALLEST_SCALE), np.rint(zeros).clip(least, most)


def _observe(rows: Array, low: Array, high: Array, rate: float) -> None:
    """Move the running range of each row towards its present one. Infinity stands for none yet."""
    require(rows.dtype == FLOAT32, "only float32 tensors can be observed")
    for running, present in (low, rows.min(1)), (high, rows.max(1)):
        require_writable(running)
        moved = np.where(np.isinf(running), present, running + rate * (present - running))
        running[...] = moved.reshape(running.shape)


@kernel("aten::fused_moving_avg_obs_fake_quant")
def _observe_and_fake_quantize(x: Array, observes: Array, quantizes: Array, *others: Any) -> Array:
    low, high, scales, zeros, rate, least, most, dim, by_channel, is_symmetric = others
    if not x.size:
        return x.copy()
    require(dim < x.ndim, f"a tensor of {x.ndim} dimensions has no axis {dim}")
    require(not (by_channel and observes.item() and dim), "only axis 0 can be observed by channel")
    count = x.shape[dim] if by_channel else 1
    if by_channel and not low.size:
        for array in scales, zeros, low, high:
            resize(array, [count])
        low[...], high[...] = np.inf, -np.inf
    sizes = [array.size for array in (low, high, scales, zeros)]
    if sizes != [count] * 4:
        raise OperatorError(f"expected ranges, scales and zero points of size {count}, got {sizes}")
    if observes.item():
        _observe(x.reshape(count, -1), low, high, rate)
    if not quantizes.item():
        return copy_in_format(x, None)
    chosen = observed_mappings(low.ravel(), high.ravel(), least, most, is_symmetric)
    for array, values in zip((scales, zeros), chosen, strict=True):
        if (array != values).any():  # a frozen model may be read-only
            require_writable(array)
            array[...] = values.reshape(array.shape)
    if by_channel:
        return _fake_quantize_channels(x, scales, zeros, dim, least, most)
    return _fake_quantize(x, scales, zeros, least, most)
