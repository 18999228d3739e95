"""Comparisons, logic and bit operations, and the operators that choose between values."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import (
    cast,
    checked_number,
    integer_range,
    promoted,
    scalar_tensor,
    widen,
)
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.kernels.support.pointwise import aten, binary, nary, register, unary
from ivalue.operators.kernel_table import Call, Function, kernel
from ivalue.operators.promotion import BOOL, Dtype, Operand, kind_of, opmath, result_type
from ivalue.tensors.bridge import Array

_SMALL = 2048

for _names, _ufunc, _kinds in (
    ("eq", np.equal, "bifc"),
    ("ne not_equal", np.not_equal, "bifc"),
    ("lt less", np.less, "bif"),
    ("le less_equal", np.less_equal, "bif"),
    ("gt greater", np.greater, "bif"),
    ("ge greater_equal", np.greater_equal, "bif"),
):
    for _name in _names.split():
        register(f"{_name}.Tensor {_name}.Scalar", binary(_ufunc, _kinds, compares=True))

for _name in ("and", "or", "xor"):
    register(f"logical_{_name}", binary(getattr(np, f"logical_{_name}"), compares=True))
    register(
        f"__{_name}__.Tensor __{_name}__.Scalar bitwise_{_name}.Tensor bitwise_{_name}.Scalar "
        f"bitwise_{_name}.Scalar_Tensor",
        binary(getattr(np, f"bitwise_{_name}"), "bi"),
    )

for _name in ("left", "right"):
    register(
        f"__{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar bitwise_{_name}_shift.Tensor "
        f"bitwise_{_name}_shift.Tensor_Scalar bitwise_{_name}_shift.Scalar_Tensor",
        binary(getattr(np, f"{_name}_shift"), "i"),
    )

register("bitwise_not", unary(np.invert, "bi"))


def _test(function: Function, kinds: str = "bifc") -> Function:
    def run(x: Array, out: Any = ...) -> Array:
        require_kind(x.dtype, kinds)
        return np.asarray(function(widen(x)))

    return run


register("logical_not", _test(np.logical_not))
register("isnan", _test(np.isnan))
register("isinf", _test(np.isinf))
register("isfinite", _test(np.isfinite))
register("isposinf", _test(np.isposinf, "bif"))
register("isneginf", _test(np.isneginf, "bif"))
register("isreal", _test(np.isreal))
register("signbit", _test(np.signbit, "bif"))

maximum = register("maximum max.other clamp_min.Tensor", binary(np.maximum, "bif"))
minimum = register("minimum min.other clamp_max.Tensor", binary(np.minimum, "bif"))
register("fmax", binary(np.fmax, "bif"))
register("fmin", binary(np.fmin, "bif"))


@lru_cache(256, typed=True)
def clamping(source: Dtype, is_small: bool, low: Any, high: Any) -> Function:
    """Return a function, which takes `out=`, that clamps arrays of dtype `source`."""
    if low is None and high is None:
        raise OperatorError("at least one of min and max must be given")
    dtype = result_type(np.empty(1, source), *[bound for bound in (low, high) if bound is not None])
    require_kind(dtype, "bif")
    work = opmath(dtype)
    least, greatest = (-np.inf, np.inf) if kind_of(dtype) == "f" else integer_range(dtype)
    floor = cast(checked_number(least if low is None else low, dtype), work)
    ceiling = cast(checked_number(greatest if high is None else high, dtype), work)

    def clip(x: Array, out: Any = ...) -> Any:
        # Against a number `clip` is vectorised and `maximum` is not, but it is slower to start.
        if is_small and high is None:
            return np.maximum(x, floor, out=out)
        return x.clip(floor, ceiling, out)

    return clip if source == work else lambda x, out=...: cast(clip(cast(x, work)), dtype)


def _register_clamp(names: str, bounds: Function) -> Function:
    def plan(x: Array, *given: Any) -> Function:
        return clamping(x.dtype, x.size < _SMALL, *bounds(*given))

    return kernel(
        *aten(names),
        takes_out=True,
        shaped=lambda x, *given: Call(plan(x, *given), (x,), x.dtype.char in "fd"),
    )(lambda x, *given, out=...: plan(x, *given)(x, out))


clamp = _register_clamp("clamp clip", lambda low, high: (low, high))
_register_clamp("clamp_min", lambda low: (low, None))
_register_clamp("clamp_max", lambda high: (None, high))


@kernel(*aten("clamp.Tensor clip.Tensor"))
def clamp_between_tensors(x: Array, low: Array | None, high: Array | None) -> Any:
    require(low is not None or high is not None, "at least one of min and max must be given")
    if low is None or high is None:
        return minimum(x, high) if low is None else maximum(x, low)
    x, low, high = promoted(x, low, high)
    return minimum(maximum(x, low), high)


def choose(condition: Array, a: Array, b: Array) -> Array:
    """Return `np.where` for arrays of one dtype, if they are large without branching."""
    if max(condition.size, a.size, b.size) < 2 * _SMALL or a.itemsize > 4:
        return np.where(condition, a, b)
    bits = np.dtype(f"i{a.itemsize}")
    keeps_a = np.negative(cast(condition, BOOL), dtype=bits, out=...)
    from_a, from_b = a.view(bits) & keeps_a, b.view(bits) & np.invert(keeps_a, keeps_a)
    shape = np.broadcast_shapes(from_a.shape, from_b.shape)
    spare = next((part for part in (from_a, from_b) if part.shape == shape), ...)
    chosen: Array = np.bitwise_or(from_a, from_b, out=spare)
    return chosen.view(a.dtype)


@kernel(*aten("where.self where.ScalarSelf where.ScalarOther where.Scalar"))
def where(condition: Array, a: Operand, b: Operand) -> Array:
    if condition.dtype != BOOL and condition.dtype != np.uint8:
        raise OperatorError(f"expected a bool condition, got dtype {condition.dtype}")
    dtype = result_type(a, b)
    a = cast(a, dtype) if isinstance(a, np.ndarray) else scalar_tensor(a, dtype)
    b = cast(b, dtype) if isinstance(b, np.ndarray) else scalar_tensor(b, dtype)
    return choose(condition, a, b)


_step = nary(lambda x, at_zero: np.where(x == 0, at_zero, x > 0), "bif")


@kernel("aten::heaviside")
def heaviside(x: Array, at_zero: Array) -> Any:
    require_same_dtype(x, at_zero)
    return _step(x, at_zero)


@kernel("aten::isclose")
def isclose(a: Array, b: Array, rtol: float, atol: float, equal_nan: bool) -> Array:
    require_same_dtype(a, b)
    require(rtol >= 0 and atol >= 0, f"rtol and atol must not be negative, got {rtol} and {atol}")
    work = opmath(result_type(a, 1.0))
    same, a, b = widen(a) == widen(b), cast(a, work), cast(b, work)
    if equal_nan:
        same = same | np.isnan(a) & np.isnan(b)
    gap = abs(a - b)
    return np.asarray(same | np.isfinite(gap) & (gap <= atol + abs(rtol * b)))


@kernel("aten::allclose")
def allclose(*arguments: Any) -> bool:
    return bool(isclose(*arguments).all())


@kernel("aten::equal")
def equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(np.equal(*map(widen, promoted(a, b))).all())


@kernel(*aten("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor"))
def isin(elements: Operand, tests: Operand, assume_unique: bool, invert: bool) -> Array:
    for operand in (elements, tests):
        require(kind_of(result_type(operand)) in "if", "isin takes integers and real numbers")
    elements, tests = map(widen, promoted(elements, tests))
    return np.asarray(np.isin(elements, tests, invert=invert))
