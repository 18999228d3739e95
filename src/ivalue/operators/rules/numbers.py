"""Queries of tensors, and the arithmetic, comparisons and lists that sizes pass through."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

from ivalue.operators.abstract import Abstract, NumberTensor
from ivalue.operators.rules.call import Call, Tensor, as_tensor
from ivalue.operators.rules.table import (
    BUILTIN_RULES,
    INT64,
    MOST_ITEMS,
    Rule,
    attempt,
    no_dimensions,
    promoted,
    rule,
    tensor,
)
from ivalue.types import model
from ivalue.types.model import ListType, Type
from ivalue.types.relations import alternatives
from ivalue.types.sizes import (
    Size,
    SymInt,
    UndecidedError,
    is_nonnegative,
    maximum,
    minimum,
    unknown,
)

_builtin = partial(rule, table=BUILTIN_RULES)
_ITEM_TYPES = {"bool": model.BOOL, "int": model.INT, "float": model.FLOAT, "complex": model.COMPLEX}


def _integer(value: Any) -> Size:
    """Return an int, or the one that a tensor is known to hold."""
    number = value.value if isinstance(value, Tensor) else value
    if type(number) is not int and not isinstance(number, SymInt):
        raise UndecidedError("an int")
    return number


def _in_range(number: Size) -> Size:
    if isinstance(number, int) and not -(1 << 63) <= number < 1 << 63:
        raise UndecidedError("an int that wraps around")
    return number


def _truncated(a: Size, b: Size) -> Size:
    if not (is_nonnegative(a) and is_nonnegative(b)):
        raise UndecidedError("a sign")
    return a // b


def _rounded(call: Call, a: Size, b: Size) -> Size:
    return a // b if call["rounding_mode"] == "floor" else _truncated(a, b)


_ON_NUMBER_TENSORS: dict[str, Callable[..., Size]] = {
    "add": lambda call, a, b, alpha: a + alpha * b,
    "sub": lambda call, a, b, alpha: a - alpha * b,
    "rsub": lambda call, a, b, alpha: b - alpha * a,
    "mul": lambda call, a, b: a * b,
    "floor_divide": lambda call, a, b: a // b,
    "remainder": lambda call, a, b: a % b,
    "neg": lambda call, a: -a,
    "div": _rounded,
}


def keeping_number(inner: Rule) -> Rule:
    """Also follow the element of a `NumberTensor`, through arithmetic or else unchanged."""

    def element(call: Call) -> Size:
        name = call.schema.name.removeprefix("aten::")
        if "other" not in call and not name.startswith("neg"):
            return _integer(call.raw(0))
        operands = [_integer(call.raw(key)) for key in ("self", "other", "alpha") if key in call]
        return _in_range(_ON_NUMBER_TENSORS[name](call, *operands))

    def result(call: Call) -> Abstract:
        found = inner(call)
        value = attempt(element, call) if found is NumberTensor.type else None
        return found if value is None else NumberTensor(value)

    return result


def _item(call: Call) -> Abstract:
    if (value := call.tensor(0).value) is not None:
        return value
    return _ITEM_TYPES[call.dtype.category]


def _count(inner: Rule) -> Rule:
    """A count that is not known is still not negative."""
    return lambda call: unknown() if (found := attempt(inner, call)) is None else found


def _is_of(category: str) -> Rule:
    return lambda call: call.dtype.category == category


rule("size sym_size", lambda call: call.shape)
rule("size.int sym_size.int", _count(lambda call: call.shape[call["dim"]]))
rule("stride sym_stride", lambda call: model.INT if "dim" in call else [model.INT] * call.rank)
rule("dim", _count(lambda call: call.rank))
rule("numel sym_numel", _count(lambda call: prod(call.shape)))
rule("len", _count(lambda call: call.shape[0]))
rule("element_size prim:: itemsize", lambda call: call.dtype.itemsize)
rule("prim:: dtype", lambda call: call.dtype.code)
rule("is_floating_point", _is_of("float"))
rule("is_complex", _is_of("complex"))
rule("prim:: is_quantized", _is_of("quantized"))
rule("result_type", lambda call: promoted(0, 1)(call).code)
rule("_shape_as_tensor", tensor(lambda call: [call.rank], INT64))
rule("Int IntImplicit", lambda call: _integer(call.raw(0)))
rule("item _local_scalar_dense ScalarImplicit", _item)
rule(
    "prim:: NumToTensor",
    keeping_number(tensor(no_dimensions, lambda call: as_tensor(call.raw(0)).dtype)),
)


def _on_ints(function: Callable[..., Size]) -> Rule:
    def result(call: Call) -> Abstract:
        return _in_range(function(*(_integer(call.raw(at)) for at in range(len(call.arguments)))))

    return result


def range_length(low: Size, high: Size, step: Size) -> Size:
    if not isinstance(step, int):
        raise UndecidedError("a sign")
    return maximum(-((low - high) // step), 0)


def _is_less(a: Size, b: Size) -> bool:
    if not (is_less := is_nonnegative(b - a - 1)) and not is_nonnegative(a - b):
        raise UndecidedError("an order")
    return is_less


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if type(a) is type(b) and isinstance(a, str | bool):
        return bool(a == b)
    a, b = _integer(a), _integer(b)
    if a != b and not (is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1)):
        raise UndecidedError("an equality")
    return bool(a == b)


def _comparing(test: Callable[[Size, Size], bool]) -> Rule:
    return lambda call: test(_integer(call.raw(0)), _integer(call.raw(1)))


def _is_none(value: Abstract) -> bool:
    if not isinstance(value, Type):
        return value is None
    if value is not model.NONE and {model.NONE, model.ANY} & set(alternatives(value)):
        raise UndecidedError("whether a value is None")
    return value is model.NONE


def _are_same(call: Call) -> bool:
    first, second = map(_is_none, call.arguments)
    if not (first or second):
        raise UndecidedError("an identity")
    return first and second


for _name, _function in {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "remainder": operator.mod,
    "prim:: min": minimum,
    "prim:: max": maximum,
}.items():
    _builtin(f"{_name} {_name}.int", _on_ints(_function))
_builtin("neg.int neg.Scalar", _on_ints(operator.neg))
_builtin("Int.int Int.Scalar floor.int ceil.int", _on_ints(lambda it: it))
_builtin("__round_to_zero_floordiv", _on_ints(_truncated))
_builtin("__range_length", _on_ints(range_length))
_builtin("__derive_index", _on_ints(lambda index, start, step: start + index * step))
_builtin("lt.int", _comparing(_is_less))
_builtin("gt.int", _comparing(lambda a, b: _is_less(b, a)))
_builtin("le.int", _comparing(lambda a, b: not _is_less(b, a)))
_builtin("ge.int", _comparing(lambda a, b: not _is_less(a, b)))
_builtin("eq.int eq.bool eq.str eq.int_list", lambda call: _are_equal(call.raw(0), call.raw(1)))
_builtin("ne.int ne.bool ne.str ne.int_list", lambda call: not _are_equal(call.raw(0), call.raw(1)))
_builtin("Bool.int", lambda call: not _are_equal(call.raw(0), 0))
_builtin("__not__", lambda call: not call[0])
_builtin("__and__.bool", lambda call: False not in call.arguments and call[0] and call[1])
_builtin("__or__.bool", lambda call: True in call.arguments or call[0] or call[1])
_builtin("__is__", _are_same)
_builtin("__isnot__", lambda call: not _are_same(call))


def _items(call: Call, at: int = 0) -> list[Abstract]:
    items = call.arguments[at]
    if not isinstance(items, list) or len(items) > MOST_ITEMS:
        raise UndecidedError("a length")
    return items


def _list_item(call: Call) -> Abstract:
    listed = call.arguments[0]
    return listed.item if isinstance(listed, ListType) else _items(call)[call[1]]


def _list_slice(call: Call) -> Abstract:
    listed = call.arguments[0]
    return listed if isinstance(listed, ListType) else _items(call)[call[1] : call[2] : call[3]]


def _repeated(items: list[Abstract], count: int) -> list[Abstract]:
    if len(items) * count > MOST_ITEMS:
        raise UndecidedError("a long list")
    return items * count


def _contains(call: Call) -> bool:
    return any(_are_equal(item, call.raw(1)) for item in call.tensors(0))


def _over_ints(function: Callable[[Size, Size], Size], *start: Size) -> Rule:
    return lambda call: _in_range(reduce(function, call.size(0), *start))


_builtin("len.t len.any", _count(lambda call: len(_items(call))))
_builtin("__getitem__.t select.t", _list_item)
_builtin("slice.t", _list_slice)
_builtin("list.t copy.t Size", lambda call: call.arguments[0])
_builtin("add.t", lambda call: _items(call) + _items(call, 1))
_builtin("mul.left_t", lambda call: _repeated(_items(call), call[1]))
_builtin("mul.right_", lambda call: _repeated(_items(call, 1), call[0]))
_builtin("__contains__.int_list __contains__.str_list", _contains)
_builtin("sum.int", _over_ints(operator.add, 0))
_builtin("prim:: min.self_int", _over_ints(minimum))
_builtin("prim:: max.self_int", _over_ints(maximum))
