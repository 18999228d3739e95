"""The error function and its kin, which NumPy lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.memory import blank_like
from ivalue.kernels.support.pointwise import blockwise, nary, register, unary
from ivalue.kernels.support.tabulated import each_element, tabulated
from ivalue.operators.promotion import FLOAT32, FLOAT64
from ivalue.tensors.bridge import Array

_WORTH_MANY_PASSES = {FLOAT32: 48, FLOAT64: 160}
_NODES_PER_UNIT, _LAST_NODE = 256, 6
_ROOT_HALF = math.sqrt(0.5)


_single_erf = tabulated(math.erf, -5, 5, 1024)
# From 11 on, the factor that this leaves out is zero in float32.
_single_erfcx = tabulated(lambda x: math.erfc(x) * math.exp(x * x), 0, 11, 1024)


@cache
def _taylor_tables() -> list[Array]:
    """Return the Taylor coefficients of erf at each node, in node steps, highest power first."""
    nodes = np.arange(_LAST_NODE * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    # The derivatives follow the recurrence of Hermite's polynomials.
    derivatives = [each_element(math.erf, nodes), np.exp(-nodes * nodes) * 2 / math.sqrt(math.pi)]
    for order in range(1, 5):
        derivatives.append(-2 * (nodes * derivatives[order] + (order - 1) * derivatives[order - 1]))
    return [derivatives[n] / (math.factorial(n) * _NODES_PER_UNIT**n) for n in range(5, -1, -1)]


def _double_erf(x: Array, result: Array) -> Any:
    """Expand around the nearest node, which is so near that six terms give every digit."""
    gap = np.absolute(x, order="C")
    gap.clip(0, _LAST_NODE, gap)
    gap *= _NODES_PER_UNIT
    term = np.rint(gap)
    gap -= term
    places, (leading, *tables) = term.astype(np.intp), _taylor_tables()
    total = leading.take(places, mode="clip")  # NaN has no place
    for table in tables:
        total *= gap
        total += table.take(places, out=term, mode="clip")
    return np.copysign(total, x, result)


def _erf(x: Array, out: Any = ...) -> Any:
    result = blank_like(x) if out is ... else out
    if x.size < _WORTH_MANY_PASSES[x.dtype]:
        result[...] = each_element(math.erf, x)
        return result
    return (_single_erf if x.dtype == FLOAT32 else _double_erf)(x, result)


def _erfc(x: Array, out: Any = ...) -> Any:
    if x.dtype != FLOAT32 or x.size < 2 * _WORTH_MANY_PASSES[FLOAT32]:
        result = blank_like(x) if out is ... else out
        result[...] = each_element(math.erfc, x)
        return result
    size = abs(x)
    tail = _single_erfcx(size)
    size *= size
    tail *= np.exp(np.negative(size, size), size)
    tail -= (x < 0) * np.float32(2)
    return np.absolute(tail, out=out)


erf = register("erf special_erf", unary(blockwise(_erf), "f", to_float=True))
register("erfc special_erfc", unary(blockwise(_erfc), "f", to_float=True))
register("special_ndtr", nary(lambda x: _erfc(np.asarray(x * -_ROOT_HALF)) / 2, "f", to_float=True))


def register_in_double(names: str, function: Callable[..., Any]) -> None:
    """Register a function of float64 arrays for real operands of any dtype."""
    register(
        names,
        nary(lambda *xs: function(*[cast(x, FLOAT64) for x in xs]), "f", to_float=True),
    )


def _erfcx(x: Array) -> Any:
    """Return exp(x²) erfc(x), by its continued fraction where the factors would overflow."""
    fraction = x
    for depth in range(16, 0, -1):
        fraction = x + depth / 2 / fraction
    return np.where(x < 8, np.exp(x * x) * _erfc(x), 1 / (math.sqrt(math.pi) * fraction))


def _log_ndtr(x: Array) -> Any:
    t = x * _ROOT_HALF
    return np.where(x < -1, np.log(_erfcx(-t) / 2) - t * t, np.log1p(-_erfc(t) / 2))


def _ndtri(p: Array) -> Any:
    from statistics import NormalDist

    is_inside = (p > 0) & (p < 1)
    inside = each_element(NormalDist().inv_cdf, np.where(is_inside, p, 0.5))
    return np.select([is_inside, p == 0, p == 1], [inside, -np.inf, np.inf], np.nan)


def _erfinv_ratio(depth: float) -> float:
    """Return erfinv(y) / y where 1 - y² is exp(-depth²). It is smooth, and even, in `depth`."""
    from statistics import NormalDist

    square = max(depth * depth, 1e-12)
    y = math.sqrt(-math.expm1(-square))
    return -NormalDist().inv_cdf(math.exp(-square) / (1 + y) / 2) * _ROOT_HALF / y


# The last float32 below 1 has a depth just under 4.
_single_erfinv_ratio = tabulated(_erfinv_ratio, 0, 4, 1024)


def _erfinv(y: Array, out: Any = ...) -> Any:
    if y.dtype != FLOAT32:
        return np.positive(_double_erfinv(y), out=out)
    size = abs(y)
    depth = np.sqrt(-np.log(np.minimum((1 - size) * (1 + size), 1)), out=...)
    ratio = _single_erfinv_ratio(depth, depth)
    ratio[size == 1] = np.inf
    return np.multiply(y, ratio, out=out)


def _double_erfinv(y: Array) -> Any:
    x = np.copysign(_ndtri((1 - abs(y)) / 2) * _ROOT_HALF, y)
    # A step of Newton's method restores the digits of a small y that 1 - y has lost.
    step = (_erf(np.asarray(x)) - y) * np.exp(x * x) * math.sqrt(math.pi) / 2
    return np.where(abs(y) < 0.5, x - step, x)


register_in_double("special_erfcx", _erfcx)
register("erfinv special_erfinv", unary(blockwise(_erfinv), "f", to_float=True))
register_in_double("special_log_ndtr", _log_ndtr)
register_in_double("special_ndtri", _ndtri)
