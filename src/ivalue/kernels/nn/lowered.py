"""The operators that layers come down to in a decomposed program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.kernels.nn.normalization import Maybe, native_batch_norm
from ivalue.kernels.support.casting import in_opmath
from ivalue.kernels.support.checks import require, require_same_dtype
from ivalue.kernels.support.layers import require_rank
from ivalue.operators.dims import wrap_dims
from ivalue.operators.kernel_table import find_kernel, kernel
from ivalue.tensors.bridge import Array

_LSTM = 2


@kernel("aten::_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Array, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> tuple[Array, ...]:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@kernel("aten::_native_batch_norm_legit_functional")
def batch_norm_functional(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, *options: Any
) -> tuple[Array, ...]:
    statistics = mean.copy(), variance.copy()
    return *native_batch_norm(x, weight, bias, *statistics, *options), *statistics


@kernel("aten::_batch_norm_with_update")
def batch_norm_with_update(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    results = native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    return *results, np.empty(0, np.uint8)  # the last is cuDNN's own space


@kernel("aten::_batch_norm_with_update_functional")
def batch_norm_with_update_functional(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    statistics = mean.copy(), variance.copy()
    return *batch_norm_with_update(x, weight, bias, *statistics, momentum, eps), *statistics


@kernel("aten::_prelu_kernel")
@in_opmath
def prelu_kernel(x: Array, weight: Array) -> Array:
    require_same_dtype(x, weight)
    return np.where(x > 0, x, x * weight)


@kernel("aten::mkldnn_rnn_layer")
def lstm_layer(x: Array, *arguments: Any) -> tuple[Array, ...]:
    """One direction of one layer. Time is the first dimension, whatever `batch_first` says."""
    *weights, hidden, cell, is_reversed, batch_sizes, mode, _, _, has_biases = arguments[:12]
    require(mode == _LSTM and not batch_sizes, "only an LSTM on a whole batch has this form")
    lstm = find_kernel("aten::lstm.input")
    assert lstm is not None
    order, weights = slice(None, None, -1 if is_reversed else 1), weights[: 4 if has_biases else 2]
    state = [each.reshape(1, *each.shape[-2:]) for each in (hidden, cell)]
    output, *last = lstm.run(x[order], state, weights, has_biases, 1, 0.0, False, False, False)
    last = [each.reshape(hidden.shape) for each in last]
    return np.ascontiguousarray(output[order]), *last, np.empty(0, np.uint8)


@kernel("aten::_trilinear")
@in_opmath
def trilinear(first: Array, second: Array, third: Array, *axes: Any) -> Array:
    *absent, summed, _unrolled = axes
    rank = first.ndim + len(absent[0])
    operands: list[Any] = []
    require_same_dtype(first, second, third)

    def others(dims: Sequence[int]) -> list[int]:
        return [axis for axis in range(rank) if axis not in wrap_dims(dims, rank)]

    for tensor, dims in zip((first, second, third), absent, strict=True):
        operands += [tensor, others(dims)]
    return np.array(np.einsum(*operands, others(summed), optimize=True), order="C")


@kernel("aten::_int_mm")
def integer_product(left: Array, right: Array) -> Array:
    for matrix in left, right:
        require_rank(matrix, "a matrix", 2)
        require(matrix.dtype.kind in "iu" and matrix.itemsize == 1, "expected matrices of bytes")
    # BLAS has no integer product, and doubles hold these sums exactly.
    return np.asarray(left.astype(np.float64) @ right.astype(np.float64)).astype(np.int32)


@kernel("aten::_weight_int8pack_mm")
@in_opmath
def product_with_int8_weight(x: Array, weight: Array, scales: Array) -> Array:
    require(weight.dtype == np.int8 and x.ndim == weight.ndim == 2, "expected an int8 matrix")
    return np.asarray(x @ weight.astype(x.dtype).T * scales)
