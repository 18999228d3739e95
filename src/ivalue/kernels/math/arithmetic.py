"""Sums, products, quotients and powers of tensors and numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.comparisons import choose
from ivalue.kernels.support.casting import cast, checked_number, widen
from ivalue.kernels.support.checks import require, require_same_dtype
from ivalue.kernels.support.pointwise import (
    aten,
    binary,
    blockwise,
    direct_call,
    nary,
    register,
    unary,
)
from ivalue.operators.kernel_table import Call, Function, kernel
from ivalue.operators.promotion import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    Operand,
    can_cast,
    floating,
    kind_of,
    opmath,
    result_type,
)
from ivalue.tensors.bridge import Array

_ONE = 1  # compared by identity, since 1.0 and True are refused for some dtypes

plus = binary(np.add)
_minus = binary(np.subtract, "ifc")
_plus_scaled = nary(lambda a, b, alpha: a + b * alpha)
multiply = register("mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar", binary(np.multiply))
divide = register(
    "div.Tensor div.Scalar divide.Tensor divide.Scalar true_divide.Tensor true_divide.Scalar",
    binary(np.divide, to_float=True),
)


def _check_alpha(a: Operand, b: Operand, alpha: Any) -> None:
    dtype = result_type(a, b)
    fits = dtype == BOOL if type(alpha) is bool else can_cast(result_type(alpha), dtype)
    require(fits or type(alpha) is int, f"alpha={alpha} does not suit a result of dtype {dtype}")


def _is_bool(operand: Operand) -> bool:
    return type(operand) is bool or getattr(operand, "dtype", None) is BOOL


def _shaped_sum(a: Operand, b: Operand, alpha: Any) -> Call | None:
    return direct_call(plus, a, b) if alpha is _ONE else None


def _shaped_difference(a: Operand, b: Operand, alpha: Any) -> Call | None:
    return direct_call(_minus, a, b) if alpha is _ONE and not (_is_bool(a) or _is_bool(b)) else None


@kernel("aten::add.Tensor", "aten::add.Scalar", takes_out=True, shaped=_shaped_sum)
def add(a: Operand, b: Operand, alpha: Any, out: Any = ...) -> Any:
    if alpha is _ONE:
        return plus(a, b, out)
    _check_alpha(a, b, alpha)
    return _plus_scaled(a, b, bool(alpha) if result_type(a, b) == BOOL else alpha)


@kernel(
    *aten("sub.Tensor sub.Scalar subtract.Tensor subtract.Scalar"),
    takes_out=True,
    shaped=_shaped_difference,
)
def subtract(a: Operand, b: Operand, alpha: Any, out: Any = ...) -> Any:
    if _is_bool(a) or _is_bool(b):
        raise OperatorError("cannot subtract with bool tensors; use logical_xor or logical_not")
    if alpha is _ONE:
        return _minus(a, b, out)
    _check_alpha(a, b, alpha)
    return _plus_scaled(a, b, -alpha)


@kernel(
    "aten::rsub.Tensor",
    "aten::rsub.Scalar",
    takes_out=True,
    shaped=lambda a, b, alpha: _shaped_difference(b, a, alpha),
)
def subtract_from(a: Operand, b: Operand, alpha: Any, out: Any = ...) -> Any:
    return subtract(b, a, alpha, out)


def _dividing(function: Function) -> Function:
    """Refuse an integer division by zero, which NumPy answers with zero."""

    def run(a: Operand, b: Operand, out: Any = ...) -> Any:
        has_zero = not (b.all() if isinstance(b, np.ndarray) else b)
        if has_zero and kind_of(result_type(a, b)) == "i" and np.size(a):
            raise OperatorError("ZeroDivisionError: integer division by zero")
        return function(a, b, out=out)

    return run


def _truncated_quotient(a: Operand, b: Operand, out: Any = ...) -> Any:
    if np.result_type(a, b).kind == "f":
        return np.trunc(np.divide(a, b), out=out)
    return np.floor_divide(a - np.fmod(a, b), b, out=out)


_ROUNDED_DIVISIONS = {
    None: divide,
    "floor": binary(_dividing(np.floor_divide), "if"),
    "trunc": binary(_dividing(_truncated_quotient), "if"),
}
register("floor_divide floor_divide.Scalar", _ROUNDED_DIVISIONS["floor"])
register("fmod.Tensor fmod.Scalar", binary(_dividing(np.fmod), "if", compares=True))
register(
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    binary(_dividing(np.remainder), "if", compares=True),
)


@kernel(
    *aten("div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode"),
    takes_out=True,
    shaped=lambda a, b, mode: direct_call(_ROUNDED_DIVISIONS[mode], a, b),
)
def divide_rounding(a: Operand, b: Operand, mode: str | None, out: Any = ...) -> Any:
    if mode not in _ROUNDED_DIVISIONS:
        raise OperatorError(f"expected rounding_mode None, 'trunc' or 'floor', got {mode!r}")
    if mode == "trunc" and np.ndim(b) and opmath(dtype := result_type(a, b)) != dtype:
        return cast(np.trunc(widen(divide(a, b))), dtype)  # torch rounds the quotient first
    return _ROUNDED_DIVISIONS[mode](a, b, out)


def _raised(base: Array, exponent: Array) -> Any:
    if kind_of(base.dtype) != "i":
        return np.power(base, exponent)
    # A negative power of an integer truncates to zero, unless the base is 1 or -1.
    inverse = np.where((base == 1) | (base == -1), base ** (exponent & 1), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


def _reciprocal_root(x: Array, out: Any = ...) -> Any:
    root = np.sqrt(x, out=out)
    return np.divide(1, root, out=root)


def _squared(power: Array, _base: Array, out: Any) -> Any:
    return np.square(power, out=out)


def _times(power: Array, base: Array, out: Any) -> Any:
    return np.multiply(power, base, out=out)


def _by_squaring(exponent: int) -> Function:
    """Return a kernel for a whole exponent other than -1, 0 or 1. `np.power` is far slower."""
    bits = f"{abs(exponent):b}"[1:]
    *steps, last = [step for bit in bits for step in (_squared, _times)[: 1 + int(bit)]]

    def run(x: Array, out: Any = ...) -> Any:
        # The steps read `x` again, so only the last may overwrite it.
        held: Any = ... if out is ... or np.may_share_memory(x, out) else out
        result = x
        for step in steps:
            held = result = step(result, x, held)
        final = held if out is ... else out
        result = last(result, x, final)
        return result if exponent > 0 else np.divide(1, result, out=result)

    return unary(blockwise(run, 1 << 22))  # pieces help only if x exceeds the last cache


_power = register("pow.Tensor_Tensor pow.Scalar", nary(_raised, "ifc", compares=True))
_POWERS: dict[float, Function] = {
    1: unary(np.positive),
    2: unary(np.square),
    0.5: register("sqrt", unary(np.sqrt, to_float=True)),
    -0.5: register("rsqrt", unary(_reciprocal_root, to_float=True)),
    -1: register("reciprocal", unary(lambda x, out=...: np.divide(1, x, out=out), to_float=True)),
    # Each product rounds, so higher powers would lose more than a few of the last bits.
    **{exponent: _by_squaring(exponent) for exponent in (*range(-8, -1), *range(3, 9))},
}


def _is_simple_power(x: Array, exponent: Any) -> bool:
    if exponent not in _POWERS or type(exponent) is complex:
        return False
    kind = kind_of(x.dtype)
    return kind == "f" or (kind == "i" and type(exponent) is int and exponent > 0)


def _shaped_power(x: Array, exponent: Any = 2) -> Call | None:
    return direct_call(_POWERS[exponent], x) if _is_simple_power(x, exponent) else None


@kernel("aten::pow.Tensor_Scalar", takes_out=True, shaped=_shaped_power)
def power(x: Array, exponent: Any, out: Any = ...) -> Any:
    if _is_simple_power(x, exponent):
        return _POWERS[exponent](x, out)
    kind = kind_of(x.dtype)
    if kind in "bi" and type(exponent) is int and exponent < 0:
        raise OperatorError("integers cannot be raised to negative integer powers")
    if kind == "b" and type(exponent) is bool:
        return np.logical_or(x, not exponent, out=...)
    return _power(x, exponent)


@kernel("aten::square", takes_out=True, shaped=_shaped_power)
def square(x: Array, out: Any = ...) -> Any:
    return power(x, 2, out)


@kernel(*aten("float_power.Tensor_Tensor float_power.Tensor_Scalar float_power.Scalar"))
def float_power(base: Operand, exponent: Operand) -> Any:
    dtype = COMPLEX128 if kind_of(result_type(base, exponent)) == "c" else FLOAT64
    return np.power(cast(base, dtype), cast(exponent, dtype), out=...)


def _added_term(combine: np.ufunc, kinds: str) -> Function:
    fused = nary(lambda x, a, b, value: x + combine(value * a, b), kinds)

    def run(x: Array, a: Array, b: Array, value: Any) -> Any:
        require(kind_of(result_type(a, b)) in kinds or combine is np.multiply, "integer addcdiv")
        return fused(x, a, b, checked_number(value, opmath(result_type(x, a, b))).item())

    return run


kernel("aten::addcmul")(_added_term(np.multiply, "ifc"))
kernel("aten::addcdiv")(_added_term(np.divide, "fc"))


def interpolated(start: Array, end: Array, weight: Array) -> Any:
    """Go from the nearer end, so that both ends are met exactly."""
    gap = end - start
    is_near_start = abs(weight) < 0.5
    if not weight.ndim:
        return start + weight * gap if is_near_start else end - gap * (1 - weight)
    return choose(is_near_start, start + weight * gap, end - gap * (1 - weight))


_interpolate = nary(interpolated, "fc")


@kernel("aten::lerp.Scalar", "aten::lerp.Tensor")
def lerp(start: Array, end: Array, weight: Operand) -> Any:
    require_same_dtype(start, end, weight if np.ndim(weight) else None)
    return _interpolate(start, end, weight)


@kernel("aten::ldexp.Tensor")
def ldexp(x: Array, exponent: Array) -> Any:
    if kind_of(x.dtype) == "f" and kind_of(exponent.dtype) in "bi":
        return cast(np.ldexp(cast(x, opmath(x.dtype)), cast(exponent, np.dtype("i8"))), x.dtype)
    return multiply(x, _power(2.0, cast(exponent, floating(exponent.dtype))))


register("neg negative", unary(np.negative, "ifc"))
register("gcd", binary(np.gcd, "i"))
register("lcm", nary(lambda a, b: abs(np.lcm(a, b)), "i"))
