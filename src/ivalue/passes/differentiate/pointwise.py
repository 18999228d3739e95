"""Derivatives of pointwise operators. Where one is not unique or not finite, it is torch's.

A composite has a rule of its own where its decomposition would choose otherwise, or cost more.
In each rule `g` is the gradient of the result `r`.
"""

from __future__ import annotations

import math
from functools import partial

from ivalue.passes.builder.handles import Number, Tensor, call
from ivalue.passes.decompose.operands import cast, is_complex, number_of, where, zeros_like
from ivalue.passes.decompose.rules.pointwise import GELU_CUBIC, GELU_SCALE
from ivalue.passes.differentiate.table import derivatives
from ivalue.types.dtypes import DType

_broadcasting = partial(derivatives, broadcasts=True)
_ERF_SLOPE = 2 / math.sqrt(math.pi)

derivatives("alias clone to.dtype", lambda g, *_: g)
derivatives("detach")
derivatives("sign floor ceil round trunc", lambda g, r, x: zeros_like(x))
derivatives("neg", lambda g, r, x: -g)
derivatives("abs", lambda g, r, x: g * x.sign())
derivatives("reciprocal", lambda g, r, x: -g * (r * r))
derivatives("sqrt", lambda g, r, x: g / (r * 2))
derivatives("rsqrt", lambda g, r, x: g * -0.5 * r**3)
derivatives("exp", lambda g, r, x: g * r)
derivatives("expm1", lambda g, r, x: g * (r + 1))
derivatives("log", lambda g, r, x: g / x)
derivatives("log1p", lambda g, r, x: g / (x + 1))
derivatives("sin", lambda g, r, x: g * x.cos())
derivatives("cos", lambda g, r, x: g * -x.sin())
derivatives("tan", lambda g, r, x: g * (1 + r * r))
derivatives("asin", lambda g, r, x: g / (1 - x * x).sqrt())
derivatives("acos", lambda g, r, x: -g / (1 - x * x).sqrt())
derivatives("atan", lambda g, r, x: g / (1 + x * x))
derivatives("sinh", lambda g, r, x: g * x.cosh())
derivatives("cosh", lambda g, r, x: g * x.sinh())
derivatives("tanh", lambda g, r, x: g * (1 - r * r))
derivatives("asinh", lambda g, r, x: g / (x * x + 1).sqrt())
derivatives("acosh", lambda g, r, x: g / (r.sinh() if is_complex(x) else (x * x - 1).sqrt()))
derivatives("atanh", lambda g, r, x: g / (1 - x * x))
derivatives("erf", lambda g, r, x: g * (-x * x).exp() * _ERF_SLOPE)
derivatives("erfc", lambda g, r, x: g * (-x * x).exp() * -_ERF_SLOPE)
derivatives("erfinv", lambda g, r, x: g * (r * r).exp() / _ERF_SLOPE)
derivatives("special_ndtri", lambda g, r, x: g * (r * r * 0.5).exp() * math.sqrt(2 * math.pi))
derivatives("special_erfcx", lambda g, r, x: g * (x * r * 2 - _ERF_SLOPE))
derivatives(
    "special_log_ndtr", lambda g, r, x: g * (x * x * -0.5 - r).exp() / math.sqrt(2 * math.pi)
)
derivatives("i0 special_i0", lambda g, r, x: g * x.special_i1())
derivatives("special_i1", lambda g, r, x: g * where(x.eq(0), 0.5, x.i0() - r / x))
derivatives("lgamma", lambda g, r, x: g * x.digamma())
derivatives("digamma", lambda g, r, x: g * call("polygamma.", 1, x))
derivatives(
    "polygamma special_polygamma", None, lambda g, r, order, x: g * call("polygamma.", order + 1, x)
)
derivatives("special_entr", lambda g, r, x: g * (-1 - x.log()))
derivatives("sigmoid", lambda g, r, x: g * ((1 - r) * r))
derivatives("relu", lambda g, r, x: where(r <= 0, 0, g))
derivatives("hardtanh", lambda g, r, x, low, high: where((x <= low) | (x >= high), 0, g))
derivatives("log_sigmoid", lambda g, r, x: g * (-x).sigmoid())
derivatives("nan_to_num", lambda g, r, x, *_: g * cast(x.isfinite(), g.dtype))

_broadcasting("add.Tensor", lambda g, *_: g, lambda g, *_: g)
_broadcasting("sub.Tensor", lambda g, *_: g, lambda g, *_: -g)
_broadcasting("mul.Tensor", lambda g, r, x, y: g * y, lambda g, r, x, y: g * x)
_broadcasting("div.Tensor", lambda g, r, x, y, *_: g / y, lambda g, r, x, y, *_: g * (r / -y))
_broadcasting("remainder.Tensor", lambda g, *_: g, lambda g, r, x, y: -g * (x // y))
_broadcasting("fmod.Tensor", lambda g, *_: g, lambda g, r, x, y: -g * (x / y).trunc())
_broadcasting(
    "where.self",
    None,
    lambda g, r, chosen, *_: where(chosen, g, 0),
    lambda g, r, chosen, *_: where(chosen, 0, g),
)
_broadcasting("hypot", lambda g, r, x, y: g * (x / r), lambda g, r, x, y: g * (y / r))
_broadcasting(
    "logaddexp",
    lambda g, r, x, y: g * (x - y).sigmoid(),
    lambda g, r, x, y: g * (y - x).sigmoid(),
)
_broadcasting(
    "xlogy.Tensor",
    lambda g, r, x, y: where(x.eq(0) & (y <= 0), 0, g.xlogy(y)),
    lambda g, r, x, y: g * x / y,
)


def _over_squares(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    squares = x * x + y * y
    return g * where(squares.eq(0), 0, squares.reciprocal())


_broadcasting(
    "atan2",
    lambda g, r, y, x: _over_squares(g, y, x) * x,
    lambda g, r, y, x: _over_squares(g, y, x) * -y,
)


def _unless_smaller(g: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Equal operands share the gradient."""
    return where(own < other, 0, where(own.eq(other), g * 0.5, g))


_broadcasting(
    "maximum",
    lambda g, r, x, y: _unless_smaller(g, x, y),
    lambda g, r, x, y: _unless_smaller(g, y, x),
)
_broadcasting(
    "minimum",
    lambda g, r, x, y: _unless_smaller(g, y, x),
    lambda g, r, x, y: _unless_smaller(g, x, y),
)


def _within(g: Tensor, r: Tensor, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    if low is None:
        return g if high is None else where(x <= high, g, 0)
    return where(x >= low if high is None else (x >= low) & (x <= high), g, 0)


_broadcasting(
    "clamp.Tensor",
    _within,
    lambda g, r, x, low, high: where(x < low if high is None else (x < low) & (low < high), g, 0),
    lambda g, r, x, low, high: where(x > high if low is None else (x > high) | (high < low), g, 0),
)


def _by_base(g: Tensor, r: Tensor, x: Tensor, exponent: Tensor) -> Tensor:
    slope = g * (x ** (exponent - 1) * exponent)
    is_never_zero = exponent.constant is not None and exponent.constant.all()
    return slope if is_never_zero else where(exponent.eq(0), 0, slope)


def _by_exponent(g: Tensor, r: Tensor, x: Tensor, exponent: Tensor) -> Tensor:
    is_flat = x.eq(0) & (exponent.real() >= 0)
    is_flat = is_flat & exponent.imag().eq(0) if is_complex(exponent) else is_flat
    return g * where(is_flat, 0, r * x.log())


_broadcasting("pow.Tensor_Tensor", _by_base, _by_exponent)


def _elu(g: Tensor, r: Tensor, x: Tensor, alpha: Number, scale: Number, rate: Number) -> Tensor:
    below = (where(x > 0, 0, x) * rate).exp() * (cast(alpha, g.dtype) * rate)
    is_smooth = number_of(alpha * rate) == 1 if number_of(alpha) and number_of(rate) else False
    return g * (below if is_smooth else where(x > 0, 1, below)).mul(scale)


def _gelu(g: Tensor, r: Tensor, x: Tensor, approximate: str) -> Tensor:
    if approximate != "tanh":
        return g * (x.special_ndtr() + x * (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi)))
    level = ((x + x**3 * GELU_CUBIC) * GELU_SCALE).tanh()
    slope = (1 - level * level) * (x * x * (3 * GELU_CUBIC * GELU_SCALE) + GELU_SCALE)
    return g * ((1 + level + x * slope) * 0.5)


def _softplus(g: Tensor, r: Tensor, x: Tensor, beta: Number, threshold: Number) -> Tensor:
    slope = g * (x * beta).sigmoid()
    # Past such a threshold, float32 does not tell the curve's slope from the line's.
    is_smooth = g.dtype is DType.float32 and (number_of(threshold) or 0) >= 20
    return slope if is_smooth else where(x * beta > threshold, g, slope)


derivatives("softplus", _softplus)
derivatives("elu", _elu)
derivatives("gelu", _gelu)
derivatives("silu", lambda g, r, x: g * (x.sigmoid() * (1 + x - r)))
