"""The gamma functions and the kin of erf, which distributions use. They compute in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from ivalue.passes.builder.handles import Tensor
from ivalue.passes.decompose.operands import cast, float_dtype, where
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType

_SHIFT = 10
"""From here on, the series in Bernoulli's numbers B2, B4, ... reach the precision of float64."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_WINITZKI = 0.147
_ERF_TAIL, _FRACTION_DEPTH = 2.5, 40
"""From there on, a continued fraction of that depth reaches the precision of float64."""


def _in_float64(names: str, rule: Callable[..., Tensor]) -> None:
    decomposition(names)(
        lambda x, *rest: cast(rule(cast(x, DType.float64), *rest), float_dtype(x.dtype))
    )


def _series(x: Tensor, divisor: Callable[[int], int]) -> Tensor:
    """Return the sum of B(n) / divisor(n) / x**n for the even n."""
    step, total = (x * x).reciprocal(), cast(0, x.dtype)
    for at, number in reversed(list(enumerate(_BERNOULLI, 1))):
        total = (total + number / divisor(2 * at)) * step
    return total


def _turns(x: Tensor) -> Tensor:
    return (x - x.round()) * math.pi


def _lgamma(x: Tensor) -> Tensor:
    right = where(x < 0, 1 - x, x)
    is_near = right < _SHIFT
    near, far = where(is_near, right, 1), where(is_near, right + _SHIFT, right)
    steps = where(is_near, reduce(Tensor.__mul__, [near + n for n in range(_SHIFT)]).log(), 0)
    stirling = (far - 0.5) * far.log() - far + far * _series(far, lambda n: n * (n - 1))
    result = stirling + math.log(2 * math.pi) / 2 - steps
    mirrored = math.log(math.pi) - _turns(where(x < 0, x, 0.5)).sin().abs().log() - result
    return where(x.isinf(), math.inf, where(x < 0, mirrored, result))


def _digamma(x: Tensor) -> Tensor:
    right = where(x < 0, 1 - x, x)
    far, steps = right + _SHIFT, sum((right + n).reciprocal() for n in range(1, _SHIFT))
    result = far.log() - 0.5 / far - _series(far, lambda n: n) - steps - right.reciprocal()
    mirrored = result - math.pi / _turns(where(x < 0, x, 0.25)).tan()
    return where(x < 0, where(x.eq(x.floor()), math.nan, mirrored), result)


def _erfinv(x: Tensor) -> Tensor:
    """Start from Winitzki's estimate, and take two steps of Halley's method."""
    log = ((1 - x) * (1 + x)).log()
    half = log * 0.5 + 2 / (math.pi * _WINITZKI)
    y = (x.sign() * ((half * half - log / _WINITZKI).sqrt() - half).abs().sqrt()).detach()
    for _ in range(2):
        step = (y.erf() - x) * (y * y).exp() * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return where(x.abs().eq(1), x * math.inf, y)


def _erfcx(x: Tensor) -> Tensor:
    """In the tail, where 1 - erf cancels, by Laplace's continued fraction."""
    is_far = x > _ERF_TAIL
    near, far = where(is_far, 0, x), where(is_far, x, _ERF_TAIL)
    fraction = reduce(lambda rest, n: far + n / 2 / rest, range(_FRACTION_DEPTH, 0, -1), far)
    return where(is_far, 1 / math.sqrt(math.pi) / fraction, (near * near).exp() * near.erfc())


def _log_ndtr(x: Tensor) -> Tensor:
    """Both sides follow from the mass of the smaller tail."""
    is_left = x < 0
    t = where(is_left, -x, x) * math.sqrt(0.5)
    tail = (_erfcx(t) / 2).log() - t * t
    return where(is_left, tail, (-tail.exp()).log1p())


_in_float64("special_erfcx", _erfcx)
_in_float64("special_log_ndtr", _log_ndtr)
_in_float64("lgamma special_gammaln", _lgamma)
_in_float64("digamma special_digamma special_psi", _digamma)
_in_float64("erfinv special_erfinv", _erfinv)
_in_float64("special_ndtri", lambda x: _erfinv(x * 2 - 1) * math.sqrt(2))
_in_float64(
    "mvlgamma special_multigammaln",
    lambda x, p: sum(
        (_lgamma(x - n / 2) for n in range(p)), cast(p * (p - 1) / 4 * math.log(math.pi), x.dtype)
    ),
)
