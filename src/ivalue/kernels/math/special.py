"""The gamma, zeta and modified Bessel functions, computed in double precision."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.kernels.math.error_function import register_in_double
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_kind
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.tabulated import each_element
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT64, floating
from ivalue.tensors.bridge import Array

_EVEN_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_ASYMPTOTIC = 12
"""From here on the asymptotic series of the gamma family are exact in double precision."""
_MOST_TERMS = 20_000
_NEARLY_NORMAL = 1e6
"""From this shape on a series loses more digits than an approximation of the gamma law."""


def _is_pole(x: Array) -> Any:
    return (x <= 0) & (x == np.floor(x))


def log_gamma(x: Array) -> Array:
    is_infinite = _is_pole(x) | (x > 1e305)
    return np.where(is_infinite, np.inf, each_element(math.lgamma, np.where(is_infinite, 1, x)))


def _digamma(x: Array) -> Any:
    z = np.where(x < 0, 1 - x, x)
    far = z + _ASYMPTOTIC
    result = np.log(far) - 0.5 / far - sum(1 / (z + k) for k in range(_ASYMPTOTIC))
    terms = [bernoulli / (2 * k) for k, bernoulli in enumerate(_EVEN_BERNOULLI, 1)]
    result -= np.polyval([*reversed(terms), 0], 1 / (far * far))
    reflected = np.where(_is_pole(x), np.nan, result - np.pi / np.tan(np.pi * np.modf(x)[0]))
    return np.select([x < 0, x == 0], [reflected, -1 / x], result)


def _zeta(s: Array, q: Array) -> Any:
    """Return the Hurwitz zeta function, by the Euler-Maclaurin formula."""
    # Terms from a negative q are summed directly, which needs them to be few.
    is_far = (q < -_MOST_TERMS) & ~_is_pole(q)
    require(not np.any(is_far & (s == np.floor(s)) & (s > 1)), "q is too far below zero for zeta")
    terms = _ASYMPTOTIC + int(np.max(-q, initial=0, where=q >= -_MOST_TERMS))
    far = q + terms
    result = sum((q + k) ** -s for k in range(terms)) + far ** (1 - s) / (s - 1) + far**-s / 2
    factor = s * far ** (-s - 1) / 2
    for k, bernoulli in enumerate(_EVEN_BERNOULLI, 1):
        result += bernoulli * factor
        factor = factor * (s + 2 * k - 1) * (s + 2 * k) / (far * far * (2 * k + 1) * (2 * k + 2))
    return np.select([s == 1, s < 1, _is_pole(q)], [np.inf, np.nan, np.inf], result)


def _trigamma(x: Array) -> Any:
    direct = _zeta(np.array(2.0), np.where(x < 0.5, 1 - x, x))
    return np.where(x < 0.5, (np.pi / np.sin(np.pi * np.modf(x)[0])) ** 2 - direct, direct)


@kernel(*aten("polygamma special_polygamma"))
def polygamma(order: int, x: Array) -> Array:
    require(order >= 0, f"expected an order from 0 up, got {order}")
    require_kind(x.dtype, "bif")
    wide = cast(x, FLOAT64)
    if order < 2:
        return cast(_trigamma(wide) if order else _digamma(wide), floating(x.dtype))
    scale = (-1) ** (order + 1) * np.exp(math.lgamma(order + 1))
    return cast(scale * _zeta(np.array(order + 1.0), wide), floating(x.dtype))


kernel("aten::polygamma_")(lambda x, order: _overwritten(x, polygamma(order, x)))


def _overwritten(x: Array, result: Array) -> Array:
    np.copyto(x, result, casting="equiv")
    return x


@kernel(*aten("mvlgamma special_multigammaln"))
def multivariate_log_gamma(x: Array, dimension: int) -> Array:
    require(dimension >= 1, f"expected p from 1 up, got {dimension}")
    require_kind(x.dtype, "if")
    total = log_gamma(cast(x, FLOAT64)[..., None] - np.arange(dimension) / 2).sum(-1)
    return cast(total + dimension * (dimension - 1) / 4 * math.log(math.pi), floating(x.dtype))


def _incomplete_gamma(a: Array, x: Array) -> tuple[Any, Any]:
    """Return the regularised lower and upper functions, each from where it converges."""
    a, x = np.broadcast_arrays(a, x)
    by_series = x < a + 1
    is_normal = a > _NEARLY_NORMAL
    terms = 100 + int(10 * math.sqrt(np.max(a, initial=0, where=a <= _NEARLY_NORMAL)))
    series, fraction = np.ones_like(x), x + 2 * terms + 1 - a
    for k in range(terms, 0, -1):
        series = 1 + series * x / (a + k)
        fraction = x + 2 * k - 1 - a - k * (k - a) / fraction
    scale = np.exp(a * np.log(x) - x - log_gamma(a))
    found = np.where(by_series, scale * series / a, scale / fraction)
    if is_normal.any():  # Wilson and Hilferty: the cube root of x / a is normally distributed
        score = (np.expm1(np.log1p((x - a) / a) / 3) + 1 / (9 * a)) * np.sqrt(4.5 * a)
        found = np.where(
            is_normal, each_element(math.erfc, np.where(by_series, -score, score)) / 2, found
        )
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | np.isinf(a)))
    cases = [is_undefined, (a == 0) | np.isinf(x), np.isinf(a)]
    return (
        np.select(cases, [np.nan, 1, 0], np.where(by_series, found, 1 - found)),
        np.select(cases, [np.nan, 0, 1], np.where(by_series, 1 - found, found)),
    )


def scaled_bessel(order: int, x: Array) -> Any:
    """Return exp(-|x|) times the modified Bessel function of order 0 or 1."""
    size = abs(x)
    series = asymptotic = np.ones_like(x)
    for k in range(45, 0, -1):
        series = 1 + series * size * size / (4 * k * (k + order))
    for k in range(20, 0, -1):
        asymptotic = 1 + asymptotic * ((2 * k - 1) ** 2 - 4 * order) / (8 * k * size)
    near = series * (size / 2) ** order * np.exp(-size)
    result = np.where(size < 20, near, asymptotic / np.sqrt(2 * np.pi * size))
    return np.copysign(result, x) if order else result


register_in_double("lgamma special_gammaln", log_gamma)
register_in_double("digamma special_digamma special_psi", _digamma)
register_in_double("special_zeta special_zeta.self_scalar special_zeta.other_scalar", _zeta)
register_in_double("igamma special_gammainc", lambda a, x: _incomplete_gamma(a, x)[0])
register_in_double("igammac special_gammaincc", lambda a, x: _incomplete_gamma(a, x)[1])
register_in_double(
    "special_spherical_bessel_j0", lambda x: np.select([x == 0, np.isinf(x)], [1, 0], np.sin(x) / x)
)
register_in_double("special_i0e", lambda x: scaled_bessel(0, x))
register_in_double("special_i1e", lambda x: scaled_bessel(1, x))
register_in_double(
    "i0 special_i0 special_modified_bessel_i0", lambda x: scaled_bessel(0, x) * np.exp(abs(x))
)
register_in_double(
    "special_i1 special_modified_bessel_i1", lambda x: scaled_bessel(1, x) * np.exp(abs(x))
)
register_in_double(
    "special_entr", lambda x: np.select([x == 0, x < 0], [0, -np.inf], -x * np.log(x))
)
