"""The tables that rules register in, and the pieces that most rules are made of."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from ivalue.errors import Error
from ivalue.operators import promotion
from ivalue.operators.abstract import Abstract
from ivalue.operators.rules.call import Call, Key, Shape, Tensor, number_class
from ivalue.types.dtypes import DType, dtype_from_code, find_dtype
from ivalue.types.model import ListType, TensorType
from ivalue.types.sizes import Size, UndecidedError, broadcast
from ivalue.types.symbols import qualified

T = TypeVar("T")
Rule = Callable[[Call], Abstract]
"""Gives the one result, or a tuple of several."""
ShapeRule = Callable[[Call], Shape]
DtypeRule = Callable[[Call], DType]

RULES: dict[str, Rule] = {}
"""By the name of an overload, or of an operator for all its other overloads."""
BUILTIN_RULES: dict[str, Rule] = {}
"""For the overloads on numbers and containers, which share names with those on tensors."""
MOST_ITEMS = 1024
"""A longer list counts as one of unknown length."""
_MOST_UNRANKED = 4


def rule(names: str, function: Rule, table: dict[str, Rule] = RULES) -> None:
    """Register a rule for some operators or overloads."""
    for name in qualified(names):
        assert name not in table, name
        table[name] = function


def attempt(function: Callable[[Call], T], call: Call) -> T | None:
    """Return what a rule gives, or None if too little is known or the call is bound to fail."""
    try:
        return function(call)
    except (UndecidedError, Error, LookupError, ArithmeticError, TypeError, ValueError):
        return None


def same_shape(call: Call) -> Shape:
    return call.shape


def no_dimensions(call: Call) -> Shape:
    return ()


def shape_of(key: Key) -> ShapeRule:
    return lambda call: call.tensor(key).shape


def given(key: Key) -> ShapeRule:
    """The shape that an argument spells out."""
    return lambda call: call.size(key)


def same_dtype(call: Call) -> DType:
    return call.dtype


def dtype_of(key: Key) -> DtypeRule:
    return lambda call: call.tensor(key).dtype


def always(dtype: DType) -> DtypeRule:
    return lambda call: dtype


BOOL, INT32, INT64 = always(DType.bool), always(DType.int32), always(DType.int64)
FLOAT32 = always(DType.float32)


def asked_or(default: DtypeRule, key: str = "dtype") -> DtypeRule:
    """The dtype that an argument names, if it does."""
    return lambda call: dtype_from_code(call[key]) if call.has(key) else default(call)


def _converted(convert: Callable[[Any], Any]) -> Callable[[DtypeRule], DtypeRule]:
    """Carry a function of NumPy's dtypes over to rules. Quantized dtypes stay as they are."""

    def apply(dtype: DType) -> DType:
        return dtype if dtype.category == "quantized" else _found(convert(dtype.numpy))

    return lambda inner: lambda call: apply(inner(call))


def _found(numpy: Any) -> DType:
    found = find_dtype(numpy)
    assert found is not None
    return found


floating = _converted(promotion.floating)
real = _converted(promotion.real_dtype)
complex_valued = _converted(lambda dtype: promotion.complex_dtype(promotion.floating(dtype)))
opmath = _converted(promotion.opmath)
accumulating = _converted(lambda dtype: promotion.accumulating_dtype(dtype, None))


def common_dtype(operands: Iterable[Any], *, by_rank: bool = True) -> DType:
    """Promote tensors and numbers. A rank need not be known where it makes no difference."""
    present = [it for it in operands if it is not None]
    dtypes = {it.dtype for it in present if isinstance(it, Tensor)}
    if any(dtype.category == "quantized" for dtype in dtypes):
        (only,) = dtypes
        return only
    choices = {_stand_ins(it, by_rank) for it in present}
    if sum(len(it) > 1 for it in choices) > _MOST_UNRANKED:
        raise UndecidedError("a rank")
    found = {
        promotion.result_type(*(np.empty(*it) if isinstance(it, tuple) else it() for it in chosen))
        for chosen in itertools.product(*choices)
    }
    if len(found) > 1:
        raise UndecidedError("a rank")
    return _found(found.pop())


def _stand_ins(operand: Any, by_rank: bool) -> tuple[Any, ...]:
    """Return the class of a number, or each shape and dtype that an array in its place may have."""
    if not isinstance(operand, Tensor):
        return (number_class(operand),)
    ranks = [1] if not by_rank else [0, 1] if operand.known_shape is None else [operand.rank > 0]
    return tuple(((0,) * rank, operand.dtype.numpy) for rank in ranks)


def promoted(*keys: Key) -> DtypeRule:
    return lambda call: common_dtype(map(call.raw, keys))


def shared_dtype(call: Call) -> DType:
    """For operators that treat a mix of dtypes in ways of their own: it is left open."""
    if call.tensor(1).dtype is not call.dtype:
        raise UndecidedError("how dtypes mix")
    return call.dtype


def broadcast_shapes(*shapes: Shape) -> list[Size]:
    rank = max(map(len, shapes), default=0)
    padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return [reduce(broadcast, column) for column in zip(*padded, strict=True)]


def broadcast_of(*keys: Key) -> ShapeRule:
    """The shape that these arguments broadcast to. Numbers and None do not count."""

    def shape(call: Call) -> Shape:
        return broadcast_shapes(*(call.tensor(key).shape for key in keys if call.has(key)))

    return shape


def replaced(shape: Shape, dim: int, *sizes: Size) -> list[Size]:
    """Return `shape` with `sizes` in place of the size at `dim`, which counts from the front."""
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def typed(dtype: DType | None, shape: Sequence[Size | None] | None) -> TensorType:
    return TensorType(dtype, None if shape is None else tuple(shape))


def tensor(shape: ShapeRule = same_shape, dtype: DtypeRule = same_dtype) -> Rule:
    """The rule of one tensor. Its shape and its dtype may each be known without the other."""
    return lambda call: typed(attempt(dtype, call), attempt(shape, call))


def several(*results: Rule) -> Rule:
    return lambda call: tuple(result(call) for result in results)


def with_indices(shape: ShapeRule) -> Rule:
    return several(tensor(shape), tensor(shape, INT64))


def pieces(shapes: Callable[[Call], list[Shape] | tuple[Size | None, ...]]) -> Rule:
    """The rule of a list of tensors. `shapes` lists them, or is a tuple: what they all share."""

    def result(call: Call) -> Abstract:
        dtype, found = attempt(same_dtype, call), attempt(shapes, call)
        if isinstance(found, list):
            return [typed(dtype, shape) for shape in found]
        return ListType(typed(dtype, found))

    return result
