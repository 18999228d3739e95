"""Append the nodes for one call of an operator, with each argument in the type of its schema."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ivalue.errors import BindError, brief, describe
from ivalue.ir.constants import add_constant
from ivalue.ir.graph import Graph
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import add_call
from ivalue.operators.schemas import Schema
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import ListType, OptionalType, Type
from ivalue.types.relations import has_variables, is_subtype
from ivalue.types.schema import without_optional

Operand = Any
"""A Value, a constant, or a list of operands."""

_TYPES: dict[type, Type] = {
    bool: model.BOOL,
    int: model.INT,
    float: model.FLOAT,
    complex: model.COMPLEX,
    str: model.STR,
    Device: model.DEVICE,
    type(None): model.NONE,
}
_NUMBERS = (model.BOOL, model.INT, model.FLOAT, model.COMPLEX, model.SCALAR)
_CONVERSIONS: dict[tuple[Type, Type], tuple[str, ...]] = {
    (model.INT, model.FLOAT): ("aten::Float",),
    (model.INT, model.BOOL): ("aten::Bool",),
    (model.BOOL, model.INT): ("aten::Int",),
    (model.BOOL, model.FLOAT): ("aten::Float",),
    (model.FLOAT, model.INT): ("aten::Int",),
    (model.SCALAR, model.INT): ("aten::Int",),
    (model.SCALAR, model.FLOAT): ("aten::Float",),
    (model.SCALAR, model.BOOL): ("aten::Float", "aten::Bool"),
    (model.TENSOR, model.BOOL): ("aten::Bool",),
    (model.TENSOR, model.INT): ("aten::Int",),
    (model.TENSOR, model.FLOAT): ("aten::Float",),
    (model.TENSOR, model.SCALAR): ("aten::item",),
}


def type_of(operand: Operand) -> Type:
    if isinstance(operand, Value):
        return operand.type
    if not isinstance(operand, list | tuple):
        if type(operand) not in _TYPES:
            raise BindError(f"expected a value, got {describe(operand)}")
        return _TYPES[type(operand)]
    items = set(map(type_of, operand)) or {model.INT}
    if items == {model.TENSOR, model.NONE}:
        return ListType(OptionalType(model.TENSOR))
    return ListType(items.pop() if len(items) == 1 else model.ANY)


class Emitter:
    """Knows the block that is being filled, and the location of the node being lowered."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.block: Block = self.graph
        self.location: Location | None = None

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block, location = self.block, block, self.location
        try:
            yield block
        finally:
            self.block, self.location = outer, location

    def add(
        self, kind: str, inputs: Sequence[Operand], results: Sequence[Type], **attributes: Any
    ) -> Node:
        """Append a node that is no operator."""
        values = list(map(self.value, inputs))
        return self.block.add(kind, values, results, attributes, location=self.location)

    def call(self, name: str, *operands: Operand, **keywords: Operand) -> Value:
        """Call whichever overload of `name` fits, and return its one result."""
        named = {key: self.value(operand) for key, operand in keywords.items()}
        values = list(map(self.value, operands))
        return add_call(self.block, name, values, named, self.location).output

    def value(self, operand: Operand, wanted: Type | None = None) -> Value:
        """Return an operand as a Value, of the type `wanted` if there is one."""
        if wanted is None or wanted is model.ANY or has_variables(wanted):
            wanted = type_of(operand)
        plain = without_optional(wanted)
        if isinstance(operand, list | tuple):
            return self._list(operand, plain)
        found = type_of(operand)
        if not isinstance(operand, Value):
            if plain is model.FLOAT and found in (model.INT, model.BOOL):
                return add_constant(self.block, float(operand), plain)
            operand = add_constant(self.block, operand, found)
        value: Value = operand
        if found is wanted or is_subtype(found, wanted):
            return value
        if found is model.BOOL and plain is model.SCALAR:  # which stays a bool, for `full`
            return self.add("prim::unchecked_cast", [value], [plain]).output
        if isinstance(found, OptionalType) and found.item is plain:
            return self.call("aten::_unwrap_optional", value)
        if (found, plain) not in _CONVERSIONS:
            raise BindError(f"expected {wanted}, got {found}")
        for name in _CONVERSIONS[found, plain]:
            value = self.call(name, value)
        return value

    def _list(self, items: Sequence[Operand], wanted: Type) -> Value:
        if not isinstance(wanted, ListType):
            raise BindError(f"expected {wanted}, got a list")
        if items and all(_TYPES.get(type(item)) is wanted.item for item in items):
            return add_constant(self.block, list(items), wanted)
        values = [self.value(item, wanted.item) for item in items]
        return self.add("prim::ListConstruct", values, [wanted]).output

    def operator(
        self, schema: Schema, positional: Sequence[Operand], named: Mapping[str, Operand]
    ) -> Sequence[Value]:
        """Call one overload, and return its results."""
        given = {it.name: each for it, each in zip(schema.arguments, positional, strict=False)}
        given |= named
        if len(given) != len(positional) + len(named) or given.keys() - _names(schema):
            raise BindError(f"{schema} does not take the arguments {brief(list(named))}")
        numbers = [
            it.name
            for it in schema.arguments
            if it.type is model.TENSOR and it.name in given and type_of(given[it.name]) in _NUMBERS
        ]
        if numbers and (results := self._with_numbers(schema, given, numbers)) is not None:
            return results
        inputs = []
        for argument in schema.arguments:
            if argument.name not in given and not argument.has_default:
                raise BindError(f"{schema} lacks its argument {argument.name!r}")
            operand = given.get(argument.name, argument.default if argument.has_default else None)
            if argument.num_elements > 0 and type_of(operand) in _NUMBERS:
                operand = [operand] * argument.num_elements
            inputs.append(self.value(operand, argument.type))
        types = [result.type for result in schema.returns]
        if any(map(has_variables, types)):
            return add_call(self.block, schema.name, inputs, None, self.location).outputs
        return self.block.add(
            schema.name, inputs, types, location=self.location, overload=schema.full_name
        ).outputs

    def _with_numbers(
        self, schema: Schema, given: dict[str, Operand], numbers: list[str]
    ) -> Sequence[Value] | None:
        """Python lets a number stand for a tensor, as in `add.Tensor(x, 1)`. A graph does not.

        Call the overload for numbers, or else make them tensors in `given` and return None.
        """
        if numbers == ["other"] and _names(schema)[:2] == ["self", "other"]:
            other = self.value(given["other"], model.SCALAR)
            rest = {name: self.value(it) for name, it in given.items() if name != "other"}
            try:
                node = add_call(self.block, schema.name, [rest.pop("self"), other], rest)
            except BindError:
                pass
            else:
                node.location = self.location
                return node.outputs
        tensor = next((it for it in given.values() if type_of(it) is model.TENSOR), None)
        for name in numbers:
            number = self.value(given[name], model.SCALAR)
            if tensor is None:
                given[name] = self.call("aten::tensor", given[name])
            else:
                dtype = self.call("aten::result_type", tensor, number)
                given[name] = self.call("aten::new_full", tensor, [], number, dtype=dtype)
        return None


def _names(schema: Schema) -> list[str]:
    return [argument.name for argument in schema.arguments]
