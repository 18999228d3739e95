"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from ivalue.kernels.math.reductions import amax
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import extremes, require, require_kind
from ivalue.kernels.support.layers import Layer, constant, widened
from ivalue.kernels.support.pieces import LONGEST_DOT, in_pieces
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import Call, Function, kernel
from ivalue.operators.promotion import Dtype, dtype_for
from ivalue.tensors.bridge import Array


def _total(values: Array, axis: int) -> Array:
    """Sum along `axis`, keeping it. BLAS adds short rows several times faster than `sum`."""
    shape = values.shape
    if axis != -1 or shape[-1] > LONGEST_DOT:
        return np.asarray(values.sum(axis, keepdims=True))
    totals: Array = values.reshape(-1, shape[-1]).dot(constant(1, values.dtype, shape[-1:]))
    return totals.reshape(*shape[:-1], 1)


def exponentiate(scores: Array, axis: int, out: Array, *, masked_is_zero: bool = False) -> Array:
    """Fill `out` with weights in proportion to `exp(scores)`, and return their sums along `axis`.

    A line of nothing but -inf gives NaN, or with `masked_is_zero` weights of 0 and a sum of 1.
    """
    totals = _total(np.exp(scores, out), axis)
    # Only scores that come near overflow or underflow need the costly shift by their maximum.
    least, greatest = extremes(totals)
    if least > 1e-18 and greatest < 1e18:
        return totals
    peaks = amax(scores, axis, True)
    is_masked = (peaks == -np.inf) & masked_is_zero
    peaks[is_masked] = 0
    totals = _total(np.exp(np.subtract(scores, peaks, out), out), axis)
    totals[is_masked] = 1
    return totals


def _softmax(scores: Array, axis: int, out: Array, masked_is_zero: bool = False) -> None:
    out /= exponentiate(scores, axis, out, masked_is_zero=masked_is_zero)


def _log_softmax(scores: Array, axis: int, out: Array) -> None:
    np.subtract(scores, amax(scores, axis, True), out)
    out -= np.log(_total(np.exp(out), axis))


@lru_cache(maxsize=128)
def _plan(
    fill: Function, full: tuple[int, ...], source: Dtype, dim: int, code: int | None = None
) -> Layer:
    dtype = source if code is None else dtype_for(code)
    require_kind(dtype, "f")
    at, size = wrap_dim(dim, len(full)), prod(full)
    lines, inner = prod(full[:at]), prod(full[at + 1 :])
    shape, axis = ((lines, -1), -1) if inner == 1 else ((lines, -1, inner), 1)
    if not size:
        return lambda _: np.empty(full, dtype)

    def run(x: Array) -> Array:
        scores = x.reshape(shape)
        out = np.empty(scores.shape, x.dtype)
        in_pieces(lambda piece: fill(scores[piece], axis, out[piece]), lines, size // lines)
        return out.reshape(full)

    layer = widened(run, dtype)
    return layer if source == dtype else lambda x: layer(cast(x, dtype))


def _register(names: str, fill: Function) -> Callable[..., Array]:
    def shaped(x: Array, *options: Any) -> Call:
        return Call(_plan(fill, x.shape, x.dtype, *options), (x,))

    register = kernel(*aten(names), shaped=shaped)
    return register(lambda x, *options: _plan(fill, x.shape, x.dtype, *options)(x))


softmax = _register("softmax.int special_softmax", _softmax)
log_softmax = _register("log_softmax.int special_log_softmax", _log_softmax)
_register("_safe_softmax", partial(_softmax, masked_is_zero=True))


def _native(function: Callable[..., Array], x: Array, dim: int, half_to_float: bool) -> Array:
    require(not half_to_float, "half_to_float is not supported on the CPU")
    return function(x, dim)


kernel("aten::_softmax")(partial(_native, softmax))
kernel("aten::_log_softmax")(partial(_native, log_softmax))
