"""Join abstract values where paths meet, edit abstract lists, and turn both into types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

from ivalue.operators.abstract import Abstract, NumberTensor
from ivalue.types import model
from ivalue.types.model import ListType, OptionalType, TensorType, TupleType, Type
from ivalue.types.relations import optional, unify, with_parts
from ivalue.types.sizes import Size, SymInt, symbols_of

NEVER: Any = object()
"""A value that no run reads."""


def are_same(a: Abstract, b: Abstract) -> bool:
    """Unlike `==`, it tells 1 from True and 0.0 from -0.0, and calls no object's own method."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(are_same, a, b))
    if isinstance(a, float):
        return bool(a.hex() == b.hex())
    return isinstance(a, int | str | SymInt | NumberTensor) and bool(a == b)


def join(values: Sequence[Abstract], declared: Type) -> Abstract:
    """Return what holds of each of `values`, which are all of the `declared` type."""
    values = [it for it in values if it is not NEVER]
    if not values or all(are_same(values[0], it) for it in values):
        return values[0] if values else NEVER
    match declared:
        case TensorType():
            return reduce(
                lambda a, b: unify(a, b) or declared, map(type_of, values, repeat(declared))
            )
        case OptionalType(item):
            present = [it.item if isinstance(it, OptionalType) else it for it in values]
            joined = join([it for it in present if it is not None], item)
            may_be_none = any(it is None or isinstance(it, OptionalType) for it in values)
            return optional(type_of(joined, item)) if may_be_none else joined
        case ListType(item) if all(isinstance(it, list | ListType) for it in values):
            if all(isinstance(it, list) and len(it) == len(values[0]) for it in values):
                return [join(column, item) for column in zip(*values, strict=True)]
            items = [part for it in values for part in parts_of(it)]
            return ListType(type_of(join(items, item), item))
        case TupleType(items) if all(isinstance(it, tuple | TupleType) for it in values):
            return tuple(map(join, zip(*map(parts_of, values), strict=True), items))
    return declared


def parts_of(value: Abstract) -> Sequence[Abstract]:
    parts: Sequence[Abstract] = value.parts if isinstance(value, Type) else value
    return parts


def type_of(value: Abstract, declared: Type) -> Type:
    """Return `declared` with what `value` knows of the tensors in it."""
    match declared, value:
        case TensorType(), TensorType():
            return value
        case TensorType(), NumberTensor():
            return NumberTensor.type
        case OptionalType(item), _:
            return optional(type_of(value.item if isinstance(value, OptionalType) else value, item))
        case ListType(item), list() | ListType():
            return ListType(type_of(join(parts_of(value), item), item))
        case TupleType(items), tuple() | TupleType() if len(parts_of(value)) == len(items):
            return with_parts(declared, list(map(type_of, parts_of(value), items)))
    return declared


def map_leaves(value: Abstract, change: Callable[[Abstract], Abstract]) -> Abstract:
    """Apply `change` to what lies inside lists, tuples and the types of containers."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    if isinstance(value, Type) and value.parts:
        return with_parts(value, [map_leaves(part, change) for part in value.parts])
    return change(value)


def keeping_sizes(value: Abstract, keeps: Callable[[Size | None], bool]) -> Abstract:
    """Forget the sizes and symbolic ints that `keeps` refuses."""

    def change(leaf: Abstract) -> Abstract:
        match leaf:
            case TensorType(dtype, tuple(shape)):
                return TensorType(dtype, tuple(it if keeps(it) else None for it in shape))
            case NumberTensor(number) if not keeps(number):
                return leaf.type
            case SymInt() if not keeps(leaf):
                return model.INT
        return leaf

    return map_leaves(value, change)


def symbols_in(value: Abstract) -> set[str]:
    names: set[str] = set()

    def note(size: Size | None) -> bool:
        names.update(symbols_of(size))
        return True

    keeping_sizes(value, note)
    return names


def after_edit(name: str, declared: Type, listed: Abstract, *given: Abstract) -> Abstract:
    """Return a list after an operator has changed it."""
    if not isinstance(declared, ListType) or not isinstance(listed, list | ListType):
        return declared
    match name.removeprefix("aten::"), listed, given:
        case "append", list(), [item]:
            return [*listed, item]
        case "extend" | "add_", list(), [list(items)]:
            return listed + items
        case "insert", list(), [int(at), item]:
            return [*listed[:at], item, *listed[at:]]
        case "_set_item", list(), [int(at), item] if -len(listed) <= at < len(listed):
            return [*listed[:at], item, *listed[at:][1:]]
        case "pop" | "Delete", list(), [int(at)] if -len(listed) <= at < len(listed):
            return [*listed[:at], *listed[at:][1:]]
        case "append" | "insert" | "_set_item", _, [*_, item]:
            added = [item]
        case "extend" | "add_", _, [list() | ListType() as items]:
            added = list(parts_of(items))
        case "pop" | "Delete" | "reverse" | "remove" | "clear", _, _:
            added = []
        case _:
            return declared
    return type_of([*parts_of(listed), *added], declared)
