"""Activation functions.

Each is written as a maker: from a dtype and the operator's options to a function that takes
`out=` as a ufunc does. They avoid `np.where`, which costs as much as twenty multiplications.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from math import erfc, inf, pi, sqrt
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.math.comparisons import choose, clamping
from ivalue.kernels.math.elementary import log1p
from ivalue.kernels.math.error_function import erf
from ivalue.kernels.shape.views import along
from ivalue.kernels.support.casting import cast, checked_number, in_opmath, widen
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.kernels.support.half_precision import astype
from ivalue.kernels.support.layers import Layer, constant, planned_for
from ivalue.kernels.support.pointwise import aten, blockwise
from ivalue.kernels.support.seeding import generator
from ivalue.kernels.support.tabulated import tabulated
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import Call, Function, kernel, staged_kernel
from ivalue.operators.promotion import FLOAT32, Dtype, opmath
from ivalue.tensors.bridge import Array

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# Its whole first line is zero, since GELU multiplies it by numbers of any size.
_normal_cdf = tabulated(lambda x: erfc(-x * sqrt(0.5)) / 2 if x > -5.999 else 0, -6, 6, 512)
_SOFTPLUS_IS_LINEAR = 17
"""From here on softplus is its argument in float32."""
_SMALL = 4096
"""Up to this size the cost of a call exceeds that of its work."""


def _activation(names: str, kinds: str = "f") -> Callable[[Function], Function]:
    """Register a maker, which takes `(dtype, is_small, *options)`, and return its kernel."""

    def register(make: Function) -> Function:
        @lru_cache(maxsize=64, typed=True)
        def function_for(dtype: Dtype, is_small: bool, *options: Any) -> Function:
            require_kind(dtype, kinds)
            wide = opmath(dtype)
            function: Function = make(wide, is_small, *options)
            function = function if is_small else blockwise(function)
            if wide == dtype:
                return function
            return lambda x, out=...: astype(function(astype(x, wide)), dtype)

        def run(x: Array, *options: Any, out: Any = ...) -> Any:
            return function_for(x.dtype, x.size <= _SMALL, *options)(x, out=out)

        def shaped(x: Array, *options: Any) -> Call:
            function = function_for(x.dtype, x.size <= _SMALL, *options)
            return Call(function, (x,), opmath(x.dtype) == x.dtype)

        return kernel(*aten(names), takes_out=True, shaped=shaped)(run)

    return register


relu = _activation("relu", "if")(partial(clamping, low=0, high=None))
_activation("relu6", "if")(partial(clamping, low=0, high=6))


@_activation("hardtanh", "if")
def hardtanh(dtype: Dtype, is_small: bool, low: Any, high: Any) -> Function:
    bounds = (checked_number(bound, dtype).item() for bound in (low, high))  # it never promotes
    return clamping(dtype, is_small, *bounds)


def _leak(x: Array, slope: Array, is_gentle: bool, out: Any = ...) -> Any:
    if is_gentle:  # a slope in (0, 1] shrinks what is positive and raises what is negative
        return np.maximum(x, x * slope, out=out)
    below = x.clip(-inf, 0)
    return np.add(x.clip(0, inf), below * slope, out=out)


@_activation("leaky_relu")
def leaky_relu(dtype: Dtype, _is_small: bool, slope: float) -> Function:
    return partial(_leak, slope=constant(slope, dtype), is_gentle=0 < slope <= 1)


@staged_kernel("aten::prelu")
def prelu(weight: Array) -> Layer:
    require_kind(weight.dtype, "f")
    require(weight.ndim < 2, "expected one weight, or one for each channel")
    slopes = widen(weight)
    is_gentle = bool(((slopes > 0) & (slopes <= 1)).all())

    def plan(shape: tuple[int, ...]) -> Layer:
        if weight.size == 1:
            return blockwise(partial(_leak, slope=slopes.reshape(()), is_gentle=is_gentle))
        if shape[1:2] != weight.shape:
            raise OperatorError(f"expected {weight.size} channels, got shape {list(shape)}")
        return partial(
            _leak, slope=slopes.reshape(-1, *[1] * (len(shape) - 2)), is_gentle=is_gentle
        )

    return planned_for(weight.dtype, plan)


@kernel("aten::rrelu")
@in_opmath
def rrelu(x: Array, lower: float, upper: float, training: bool, source: Any) -> Any:
    require_kind(x.dtype, "f")
    require(lower <= upper, f"the lower bound {lower} exceeds the upper bound {upper}")
    slopes = generator(source).uniform(lower, upper, x.shape) if training else (lower + upper) / 2
    return _leak(x, cast(slopes, x.dtype), False)


def _exponential_unit(
    dtype: Dtype, is_small: bool, alpha: float, scale: float, rate: float
) -> Function:
    zero, one = constant(0, dtype), constant(1, dtype)
    add, exp, maximum = np.add, np.exp, np.maximum
    negative_part: Function = np.minimum if is_small else lambda x, top, out: x.clip(-inf, top)
    positive_part = clamping(dtype, is_small, 0, None)
    is_single = dtype == FLOAT32
    is_plain = 0 < alpha <= 1 and scale == rate == 1

    def function(x: Array, out: Any = ...) -> Any:
        curve = negative_part(x, zero, out=...)
        if rate != 1:
            curve *= rate
        if is_single:  # expm1 takes ten times as long, to gain less than 1e-7
            exp(curve, curve)
            curve -= one
        else:
            np.expm1(curve, curve)
        if alpha * scale != 1:
            curve *= alpha * scale
        if is_plain:  # this curve lies above x exactly where x is negative
            return maximum(x, curve, out=out)
        return add(positive_part(x) * scale, curve, out=out)

    return function


elu = _activation("elu")(_exponential_unit)
_activation("selu")(partial(_exponential_unit, alpha=_SELU_ALPHA, scale=_SELU_SCALE, rate=1))


@_activation("celu")
def celu(dtype: Dtype, is_small: bool, alpha: float) -> Function:
    require(alpha, "alpha must not be zero")
    return _exponential_unit(dtype, is_small, alpha, 1, 1 / alpha)


def _gated(x: Array, negated_gate: Array, out: Any = ...) -> Any:
    """Return `x * sigmoid(gate)`, using up `negated_gate`."""
    np.exp(negated_gate, negated_gate)
    negated_gate += constant(1, x.dtype)
    return np.divide(x, negated_gate, out=out)


@_activation("silu", "fc")
def silu(_dtype: Dtype, _is_small: bool) -> Function:
    return lambda x, out=...: _gated(x, np.negative(x, out=...), out)


@_activation("gelu")
def gelu(dtype: Dtype, _is_small: bool, approximate: str) -> Function:
    if approximate == "tanh":
        return _tanh_gelu(dtype)
    if approximate != "none":
        raise OperatorError(f"expected approximate 'none' or 'tanh', got {brief(approximate)}")
    if dtype != FLOAT32:
        return lambda x, out=...: np.multiply(x * 0.5, 1 + erf(np.asarray(x * sqrt(0.5))), out=out)
    return lambda x, out=...: np.multiply(x, _normal_cdf(x), out=out)


def _tanh_gelu(dtype: Dtype) -> Function:
    """Half of 1 + tanh(y) is the sigmoid of 2y, which takes less time."""
    linear, cubic = (constant(-sqrt(8 / pi) * term, dtype) for term in (1, 0.044715))

    def function(x: Array, out: Any = ...) -> Any:
        gate = np.multiply(x, x, out=...)
        gate *= cubic
        gate += linear
        gate *= x
        return _gated(x, gate, out)

    return function


@kernel("aten::glu")
@in_opmath
def glu(x: Array, dim: int) -> Any:
    require_kind(x.dtype, "f")
    axis = wrap_dim(dim, x.ndim)
    require(x.ndim and not x.shape[axis] % 2, "expected a dimension of even size to halve")
    half = x.shape[axis] // 2
    return _gated(x[along(axis, slice(half))], -x[along(axis, slice(half, None))])


def _ramp(dtype: Dtype, is_small: bool) -> Function:
    clip = clamping(dtype, is_small, 0, 6)
    three, sixth = constant(3, dtype), constant(1 / 6, dtype)

    def ramp(x: Array, out: Any = ...) -> Array:
        shifted: Array = np.add(x, three, out=out)
        clip(shifted, out=shifted)
        shifted *= sixth
        return shifted

    return ramp


_activation("hardsigmoid")(_ramp)


@_activation("hardswish")
def hardswish(dtype: Dtype, is_small: bool) -> Function:
    ramp = _ramp(dtype, is_small)
    return lambda x, out=...: np.multiply(x, ramp(x), out=out)


@_activation("mish")
def mish(_dtype: Dtype, _is_small: bool) -> Function:
    def function(x: Array, out: Any = ...) -> Any:
        # tanh(softplus(x)) is n / (n + 2) with n = e * (e + 2), and is 1 long before e overflows.
        grown = np.exp(x.clip(-inf, 30))
        grown *= grown + 2
        grown /= grown + 2
        return np.multiply(x, grown, out=out)

    return function


def _softplus(dtype: Dtype, is_small: bool) -> Function:
    positive_part = clamping(dtype, is_small, 0, None)

    def function(x: Array, out: Any = ...) -> Any:
        bend = np.absolute(x, out=...)
        np.exp(np.negative(bend, bend), bend)
        return np.add(positive_part(x), log1p(bend, bend), out=out)

    return function


@_activation("softplus")
def softplus(dtype: Dtype, is_small: bool, beta: float, threshold: float) -> Function:
    plain = _softplus(dtype, is_small)
    if beta == 1 and threshold >= _SOFTPLUS_IS_LINEAR and dtype == FLOAT32:
        return plain

    def function(x: Array, out: Any = ...) -> Any:
        scaled = x * beta
        return np.positive(choose(scaled > threshold, x, plain(scaled) / beta), out=out)

    return function


@_activation("log_sigmoid")
def log_sigmoid(dtype: Dtype, is_small: bool) -> Function:
    plain = _softplus(dtype, is_small)
    return lambda x, out=...: np.negative(plain(np.negative(x, out=...)), out=out)


@_activation("softshrink")
def softshrink(dtype: Dtype, _is_small: bool, width: float) -> Function:
    require(0 <= width <= np.finfo(dtype).max, f"expected a lambda from 0 up, got {width}")
    return lambda x, out=...: np.subtract(x, x.clip(-width, width), out=out)


@kernel("aten::hardshrink")
def hardshrink(x: Array, width: float) -> Array:
    require_kind(x.dtype, "f")
    return choose(np.abs(x) <= cast(width, x.dtype), constant(0, x.dtype), x)


@kernel("aten::threshold")
def threshold(x: Array, limit: Any, value: Any) -> Array:
    require_kind(x.dtype, "if")
    return choose(widen(x) <= cast(limit, opmath(x.dtype)), checked_number(value, x.dtype), x)


@kernel("aten::_prelu_kernel")
@in_opmath
def prelu_kernel(x: Array, weight: Array) -> Array:
    require_same_dtype(x, weight)
    return np.where(x > 0, x, x * weight)
