"""Ints, floats and bools that only a run knows, and their passage to and from tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ivalue.backends.onnx.lists import NUMBER_DTYPES
from ivalue.backends.onnx.rules import pointwise
from ivalue.backends.onnx.table import AnyForm, Builtin, rule
from ivalue.backends.onnx.values import Complex, Unsupported, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types.dtypes import DType

INT64, FLOAT64, BOOL = DType.int64, DType.float64, DType.bool
Number = Any


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Var) and value.dims == ())


def _numbers(g: Writer, *operands: Number, least: DType = INT64) -> list[Var]:
    """Return the operands in the widest of their dtypes."""
    if not all(map(is_number, operands)):
        raise Unsupported("it has a rule for real numbers only")
    found = list(map(g.var, operands))
    dtype = max([least, *[it.dtype for it in found]], key=[BOOL, INT64, FLOAT64].index)
    return [g.cast(it, dtype) for it in found]


def _declared(g: Writer, result: Var) -> Var:
    return g.cast(result, NUMBER_DTYPES.get(g.results[0], result.dtype))


def _register(names: str, compute: Callable[..., Var], least: DType = INT64) -> None:
    rule(names, of=Builtin)(lambda g, *it: _declared(g, compute(g, *_numbers(g, *it, least=least))))


def _divisor(g: Writer, y: Var) -> Var:
    if y.constant is None or not y.constant:
        g.require(~y.eq(0), "division by zero")
        return g.where(y.eq(0), 1, y)
    return y


def _floor_divided(g: Writer, x: Var, y: Var) -> Var:
    return x // _divisor(g, y) if x.dtype is INT64 else g.op("Floor", x / y)


def _remainder(g: Writer, x: Var, y: Var) -> Var:
    return pointwise.remainder(g, x, _divisor(g, y))


def _common_divisor(g: Writer, x: Var, y: Var) -> Var:
    x, y = g.op("Abs", x), g.op("Abs", y)
    return g.loop(None, y > 0, [x, y], lambda _, x, y: [x % y > 0, y, x % y])[0]


def _logical(name: str, g: Writer, x: Var, y: Var) -> Var:
    return g.op(name if x.dtype is BOOL else f"Bitwise{name}", x, y)


def _range_length(g: Writer, start: Var, end: Var, step: Var) -> Var:
    return g.op("Max", -((start - end) // _divisor(g, step)), 0)


for _name, _kind in {
    "add": "Add",
    "sub": "Sub",
    "neg": "Neg",
    "prim::abs fabs": "Abs",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}.items():
    _register(_name, lambda g, *it, kind=_kind: g.op(kind, *it))
for _name, _kind in {"floor": "Floor", "ceil": "Ceil", "round": "Round"}.items():
    _register(_name, lambda g, x, kind=_kind: g.op(kind, x) if x.dtype is FLOAT64 else x)
for _name in "and", "or", "xor":
    _register(f"__{_name}__", partial(_logical, _name.title()), BOOL)
for _name, _write in pointwise.FUNCTIONS.items():
    if _name != "log":
        _register(_name, _write, FLOAT64)

_register("mul", lambda g, x, y: x * y)
_register("div", lambda g, x, y: x / y, FLOAT64)
_register("floordiv", _floor_divided)
_register("__round_to_zero_floordiv", lambda g, x, y: x / _divisor(g, y))
_register("remainder", _remainder)
_register("gcd", _common_divisor)
rule("divmod.int", of=Builtin)(
    lambda g, x, y: (_floor_divided(g, *_numbers(g, x, y)), _remainder(g, *_numbers(g, x, y)))
)
_register("fmod", lambda g, x, y: g.op("Mod", x, y, fmod=1), FLOAT64)
_register("pow", lambda g, x, y: g.op("Pow", x, y), FLOAT64)
_register(
    "log", lambda g, x, *b: g.op("Log", x) / g.op("Log", *b) if b else g.op("Log", x), FLOAT64
)
_register("log10", lambda g, x: g.op("Log", x) / math.log(10), FLOAT64)
_register("log1p", pointwise.log1p, FLOAT64)
_register("radians", lambda g, x: x * (math.pi / 180), FLOAT64)
_register("degrees", lambda g, x: x * (180 / math.pi), FLOAT64)
_register("isfinite", lambda g, x: g.op("Abs", x) < math.inf, FLOAT64)
_register("__lshift__", pointwise.shift_left)
_register("__rshift__", pointwise.shift_right)
_register("__not__", lambda g, x: ~x, BOOL)
_register("Int Float Bool", lambda g, x: x, BOOL)
_register("__range_length", _range_length)
_register("__derive_index", lambda g, index, start, step: start + index * step)


def _extreme(kind: str, g: Writer, x: Any, y: Any = None) -> Var:
    if y is None:
        items = g.vector(x, NUMBER_DTYPES[g.results[0]]) if isinstance(x, list) else x
        return g.op(f"Reduce{kind}", items, keepdims=0)
    first, second = _numbers(g, x, y)
    if first.dtype is FLOAT64:  # a comparison with NaN chooses the second
        is_first = first > second if kind == "Max" else first < second
        return _declared(g, g.where(is_first, first, second))
    result = _declared(g, g.op(kind, first, second))
    result.is_nonnegative |= kind == "Max" and (first.is_nonnegative or second.is_nonnegative)
    return result


rule("prim::max", of=Builtin)(partial(_extreme, "Max"))
rule("prim::min", of=Builtin)(partial(_extreme, "Min"))
_register("eq", lambda g, x, y: x.eq(y), BOOL)
_register("ne", lambda g, x, y: ~x.eq(y), BOOL)


@rule("__is__", of=Builtin)
def is_same(g: Writer, x: Any, y: Any) -> bool:
    if x is not None and y is not None:
        raise Unsupported("it has a rule for None only")
    return x is y


rule("__isnot__", of=Builtin)(lambda g, x, y: not is_same(g, x, y))
rule("_unwrap_optional", of=Builtin)(lambda g, x: x)
rule("profiler::_record_function_enter profiler::_record_function_enter_new")(lambda g, *_: None)
rule("profiler::_record_function_exit", of=Builtin)(lambda g, *_: None)


@rule("Int.Tensor Float.Tensor Bool.Tensor")
def only_element(g: Writer, x: Var) -> Var:
    return _declared(g, x if x.dims == () else g.reshape(x, []))


@rule("size.int")
def size(g: Writer, x: Var | Complex, dim: int | Var) -> Number:
    x = x.real if isinstance(x, Complex) else x
    return g.op("Gather", g.op("Shape", x), dim) if isinstance(dim, Var) else g.size(x, dim)


rule("size.int", of=AnyForm)(rule("size.int", of=Complex)(size))
rule("Int.Tensor Float.Tensor Bool.Tensor", of=AnyForm)(only_element)
rule("_assert_scalar")(lambda g, holds, message: g.require(g.cast(holds, BOOL), message))
