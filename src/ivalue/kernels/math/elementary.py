"""Exponentials, logarithms, trigonometry, rounding and signs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.kernels.support.casting import cast, promoted, widen
from ivalue.kernels.support.checks import require_kind
from ivalue.kernels.support.memory import copy_in_format
from ivalue.kernels.support.pointwise import aten, binary, blockwise, nary, register, unary
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import INT32, kind_of, real_dtype
from ivalue.tensors.bridge import Array

_ONE = np.ones((), np.float32)  # NumPy takes longer to convert a Python number than to add it


def _logistic(x: Array, out: Any = ...) -> Any:
    result = np.negative(x, out=out)
    np.exp(result, result)
    np.add(result, _ONE, result)
    return np.divide(_ONE, result, result)


def _for_many_floats(ufunc: np.ufunc) -> Callable[[Function], Function]:
    """Let a formula stand in for a ufunc that NumPy seldom vectorises, on long float32 arrays."""

    def decorate(formula: Function) -> Function:
        return lambda x, out=...: (
            formula(x, out) if x.size >= 512 and x.dtype == _ONE.dtype else ufunc(x, out=out)
        )

    return decorate


@_for_many_floats(np.log1p)
def log1p(x: Array, out: Any) -> Any:
    """Correct log(1 + x) for the rounding of the sum."""
    rounded = x + _ONE
    error = rounded - _ONE
    error -= x
    error /= rounded
    np.fmin(error, _ONE, error)  # it is NaN where the logarithm is infinite
    return np.subtract(np.log(rounded, rounded), error, out=out)


@_for_many_floats(np.expm1)
def _expm1(x: Array, out: Any) -> Any:
    """Unlike exp(x) - 1, this product cancels no digits."""
    return np.multiply(np.tanh(x * 0.5), np.exp(x) + _ONE, out=out)


@_for_many_floats(np.tan)
def _tan(x: Array, out: Any) -> Any:
    return np.divide(np.sin(x), np.cos(x), out=out)


for _names, _ufunc in {
    "exp": np.exp,
    "exp2 special_exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sin": np.sin,
    "cos": np.cos,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asin arcsin": np.arcsin,
    "acos arccos": np.arccos,
    "atan arctan": np.arctan,
    "asinh arcsinh": np.arcsinh,
    "acosh arccosh": np.arccosh,
    "atanh arctanh": np.arctanh,
}.items():
    register(_names, unary(_ufunc, to_float=True))

sigmoid = register("sigmoid special_expit", unary(blockwise(_logistic), to_float=True))
register("log1p special_log1p", unary(blockwise(log1p), to_float=True))
register("expm1 special_expm1", unary(blockwise(_expm1), to_float=True))
register("tan", unary(blockwise(_tan), to_float=True))
register("sinc special_sinc", nary(np.sinc, to_float=True))
register("deg2rad", unary(np.deg2rad, "f", to_float=True))
register("rad2deg", unary(np.rad2deg, "f", to_float=True))
register("atan2 arctan2", binary(np.arctan2, "f", to_float=True))
register("hypot", binary(np.hypot, "f"))
register("copysign.Tensor copysign.Scalar", binary(np.copysign, "f", to_float=True))
register("logaddexp2", binary(np.logaddexp2, "f"))


def log_add_exp(a: Array, b: Array) -> Any:
    if kind_of(a.dtype) != "c":
        return np.logaddexp(a, b)
    larger = a.real >= b.real
    high, low = np.where(larger, a, b), np.where(larger, b, a)
    return high + np.log1p(np.exp(low - high))


register("logaddexp", nary(log_add_exp, "fc"))


def _weighted(logarithm: Function) -> Function:
    """A zero weight gives zero, even where the logarithm is infinite."""
    return nary(
        lambda x, y: np.where((x == 0) & ~np.isnan(y), 0, x * logarithm(y)), "f", to_float=True
    )


register(
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other "
    "special_xlogy special_xlogy.self_scalar special_xlogy.other_scalar",
    _weighted(np.log),
)
register(
    "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", _weighted(np.log1p)
)


@kernel(*aten("logit special_logit"))
def logit(x: Array, eps: float | None) -> Any:
    def log_odds(p: Array) -> Any:
        if eps is not None and eps >= 0:
            low = p.dtype.type(eps)
            p = np.where(p < low, low, np.minimum(p, 1 - low))
        return np.log(p / (1 - p))

    return nary(log_odds, "f", to_float=True)(x)


@kernel("aten::nextafter")
def nextafter(x: Array, towards: Array) -> Array:
    x, towards = promoted(x, towards)
    require_kind(x.dtype, "f")
    return np.nextafter(x, towards, out=...)


def _rounding(function: Function) -> Function:
    on_floats = unary(function, "f")
    return lambda x, out=...: (
        copy_in_format(x, None) if kind_of(x.dtype) == "i" else on_floats(x, out)
    )


register("floor", _rounding(np.floor))
register("ceil", _rounding(np.ceil))
register("trunc fix", _rounding(np.trunc))
_round = register("round", _rounding(np.rint))
register("frac", nary(lambda x: x - np.trunc(x), "f"))


@kernel(*aten("round.decimals special_round"))
def round_decimals(x: Array, decimals: int) -> Any:
    if not decimals:
        return _round(x)
    require_kind(x.dtype, "f")
    wide = widen(x)
    scale = cast(np.float64(10) ** abs(decimals), wide.dtype)
    rounded = np.rint(wide * scale) / scale if decimals > 0 else np.rint(wide / scale) * scale
    return cast(rounded, x.dtype)


def _sign(x: Array) -> Any:
    if kind_of(x.dtype) == "c":
        return np.where(x == 0, 0, x / abs(x))
    return x.copy() if kind_of(x.dtype) == "b" else (x > 0).astype(x.dtype) - (x < 0)


kernel("prim::abs", takes_out=True)(register("abs absolute", unary(np.absolute, "ifc")))
register("sign", nary(_sign, "bif"))
register("sgn", nary(_sign))


@kernel("aten::nan_to_num")
def nan_to_num(x: Array, nan: float | None, high: float | None, low: float | None) -> Array:
    if kind_of(x.dtype) in "bi" or np.isfinite(widen(x)).all():
        return copy_in_format(x, None)
    part = real_dtype(x.dtype)
    largest = float(np.nextafter(cast(np.inf, part), cast(0, part)))
    high, low = largest if high is None else high, -largest if low is None else low
    result = copy_in_format(widen(x), None)
    return cast(np.nan_to_num(result, False, nan or 0.0, high, low), x.dtype)


@kernel("aten::frexp.Tensor")
def frexp(x: Array) -> tuple[Array, Array]:
    require_kind(x.dtype, "f")
    mantissa, exponent = np.frexp(widen(x))
    return cast(mantissa, x.dtype), cast(exponent, INT32)
