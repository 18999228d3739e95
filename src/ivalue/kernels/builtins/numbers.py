"""TorchScript's built-ins on numbers.

They follow C where Python differs: an int wraps at 64 bits, and a float operation gives an
infinity or NaN where Python would raise. Where the two agree, the kernel is the function of the
`operator` module itself, which compiled code emits inline.
"""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.operators.kernel_table import F, Function, kernel

WRAPPING: dict[Function, Function] = {}
"""Kernels that equal an `operator` function whenever its result fits in 64 bits."""
DIVIDING: dict[Function, Function] = {}
"""Kernels that equal an `operator` function whenever the second argument is positive."""

_MIXED = "int_float float_int"
_FLOATS = f"float {_MIXED}"
_REALS = f"int {_FLOATS}"
_COMPLEX = "complex float_complex complex_float"
_UNARY = "int float Scalar"


def builtin(name: str, overloads: str = "-") -> Callable[[F], F]:
    """Register a kernel for both back ends. `overloads` are words; "-" is the one with no name."""
    qualified = name if "::" in name else f"aten::{name}"
    names = [f"{qualified}.{word}".removesuffix(".-") for word in overloads.split()]
    return kernel(*names, is_builtin=True)


def wrap_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _wrapping(function: Function) -> Function:
    def run(*numbers: Any) -> Any:
        result = function(*numbers)
        if type(result) is int and not -(2**63) <= result < 2**63:
            return wrap_int64(result)
        return result

    WRAPPING[run] = function
    return run


def _like_c(python: Function, numpy: Function) -> Function:
    """Use Python's function, and NumPy's answer at the poles and overflows where that raises."""

    def run(*numbers: Any) -> Any:
        try:
            return python(*numbers)
        except (ValueError, OverflowError, ZeroDivisionError):
            return numpy(*(number + 0.0 for number in numbers)).item()

    return run


for _name in ("add", "sub", "mul"):
    builtin(_name, "int -")(_wrapping(getattr(operator, _name)))
    builtin(_name, f"{_FLOATS} {_COMPLEX} int_complex complex_int")(getattr(operator, _name))
for _name in ("lt", "le", "gt", "ge"):
    builtin(_name, f"{_REALS} -")(getattr(operator, _name))
for _name in ("eq", "ne"):
    builtin(_name, f"{_REALS} {_COMPLEX} - bool")(getattr(operator, _name))
for _name in ("__and__", "__or__", "__xor__"):
    builtin(_name, "bool int")(getattr(operator, _name))
builtin("__not__")(operator.not_)
builtin("neg", "int Scalar")(_wrapping(operator.neg))
builtin("neg", "float complex")(operator.neg)
builtin("prim::abs", "int float complex Scalar")(_wrapping(_like_c(abs, np.abs)))
# The processor takes a shift count modulo 64.
builtin("__lshift__", "int")(lambda number, count: wrap_int64(number << (count & 63)))
builtin("__rshift__", "int")(lambda number, count: number >> (count & 63))

_divide = builtin("div", "int float complex -")(_like_c(operator.truediv, np.divide))
_power = builtin("pow", "Scalar_Scalar")(_like_c(math.pow, np.power))
_fmod = builtin("fmod", f"{_REALS} -")(_like_c(math.fmod, np.fmod))


@builtin("floordiv", f"{_FLOATS} -")
def _floor_divide(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return wrap_int64(a // b)
    return _rounded(math.floor, _divide(a, b))


@builtin("remainder", f"{_FLOATS} -")
def _remainder(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    return _fmod(b + _fmod(a, b), b)


DIVIDING[_divide] = operator.truediv
builtin("floordiv", "int")(_wrapping(operator.floordiv))
builtin("remainder", "int")(operator.mod)


@builtin("__round_to_zero_floordiv", "int")
def _divide_toward_zero(a: int, b: int) -> int:
    return wrap_int64(a // b if (a < 0) == (b < 0) else -(-a // b))


@builtin("divmod", _REALS)
def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    quotient, remainder = divmod(a, b)
    return wrap_int64(quotient) if isinstance(quotient, int) else quotient, remainder


@builtin("pow", f"{_REALS} {_COMPLEX}")
def _pow(base: Any, exponent: Any) -> Any:
    if isinstance(base, complex) or isinstance(exponent, complex):
        return _like_c(operator.pow, np.power)(complex(base), exponent)
    if not base and exponent < 0:
        raise OperatorError("0.0 cannot be raised to a negative power")
    return _power(base, exponent)


@builtin("pow", "int_to_int")
def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0 and not base:
        raise OperatorError("0 cannot be raised to a negative power")
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return wrap_int64(pow(base, exponent, 2**64))


def _rounded(rounding: Function, number: float) -> float:
    return math.copysign(rounding(number), number) if math.isfinite(number) else float(number)


def _to_integer(rounding: Function) -> Function:
    def run(number: Any) -> int:
        whole: int = rounding(number)
        if not -(2**63) <= whole < 2**63:
            raise OperatorError(f"cannot convert {number} to an integer: it is out of range")
        return whole

    return run


builtin("floor", _UNARY)(_to_integer(math.floor))
builtin("ceil", _UNARY)(_to_integer(math.ceil))
builtin("round", _UNARY)(lambda number: _rounded(round, number))


def _real_or_complex(name: str) -> Function:
    numpy = getattr(np, name)
    on_real, on_complex = (_like_c(getattr(module, name), numpy) for module in (math, cmath))
    return lambda number: (on_complex if type(number) is complex else on_real)(number)


for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "log10", "sqrt"):
    builtin(_name, f"{_UNARY} complex")(_real_or_complex(_name))
for _name in ("asin", "acos", "atan", "asinh", "acosh", "atanh"):
    builtin(_name, f"{_UNARY} complex")(_real_or_complex(_name))
for _name in ("log1p", "expm1"):
    builtin(_name, _UNARY)(_like_c(getattr(math, _name), getattr(np, _name)))
for _name in ("erf", "erfc", "fabs", "degrees", "radians"):
    builtin(_name, _UNARY)(getattr(math, _name))
for _name in ("isnan", "isinf", "isfinite"):
    builtin(_name, "float complex")(getattr(cmath, _name))
builtin("lgamma", _UNARY)(_like_c(math.lgamma, lambda pole: np.float64(np.inf)))
builtin("gamma", _UNARY)(
    _like_c(math.gamma, lambda x: np.copysign(np.inf, x) if x > -1 else np.float64(np.nan))
)
builtin("angle", f"{_UNARY} complex")(lambda number: math.atan2(number.imag, number.real))
builtin("atan2", f"{_REALS} Scalar_Scalar")(math.atan2)
builtin("copysign", f"{_REALS} -")(math.copysign)
builtin("mathremainder", f"{_REALS} -")(_like_c(math.remainder, np.fmod))
builtin("polar", f"{_REALS} Scalar_Scalar")(
    _like_c(cmath.rect, lambda size, angle: size * np.exp(1j * angle))
)
builtin("ldexp")(_like_c(math.ldexp, lambda number, _: np.copysign(np.inf, number)))
builtin("modf")(math.modf)
builtin("frexp")(math.frexp)
builtin("gcd", "int")(_wrapping(math.gcd))

_log = _real_or_complex("log")


@builtin("log", f"int_int float_float complex_complex {_MIXED} Scalar_Scalar")
@builtin("log", "int_complex complex_int float_complex complex_float")
def _log_to_base(number: Any, base: Any) -> Any:
    return _divide(_log(number), _log(base))


@builtin("factorial", "int")
def _factorial(number: int) -> int:
    # From 66 on, the product has 64 factors of two.
    return wrap_int64(math.factorial(min(number, 66)))


def _extreme(choose: Function) -> Function:
    def run(a: Any, b: Any) -> Any:
        chosen = a if choose(a, b) else b
        return float(chosen) if isinstance(a, float) or isinstance(b, float) else chosen

    return run


builtin("prim::min", f"{_REALS} -")(_extreme(operator.lt))
builtin("prim::max", f"{_REALS} -")(_extreme(operator.gt))

builtin("Bool", "int float")(bool)
builtin("Int", "bool float Scalar")(_to_integer(math.trunc))
builtin("Float", "int bool Scalar")(float)
builtin("Complex", f"Scalar int_int float_float bool_bool {_MIXED}")(complex)
builtin("Complex", "int_bool bool_int float_bool bool_float")(complex)


def _parser(parse: Function) -> Function:
    def run(text: str) -> Any:
        # Python would also take underscores, other scripts' digits and trailing space.
        if "_" in text or not text.isascii() or text[-1:].isspace():
            raise OperatorError(f"could not convert the string {brief(text)} to a number")
        return parse(text)

    return run


builtin("Int", "str")(_parser(_to_integer(int)))
builtin("Float", "str")(_parser(float))


@builtin("__range_length")
def _range_length(start: int, stop: int, step: int) -> int:
    if not step:
        raise OperatorError("range() arg 3 must not be zero")
    return max(0, -((start - stop) // step))


builtin("__derive_index")(_wrapping(lambda index, start, step: start + index * step))
