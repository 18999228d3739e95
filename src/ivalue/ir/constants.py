"""Constant nodes: how a Python value is held in one, and read back."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ivalue.ir.attributes import AttributeKind
from ivalue.ir.nodes import Block, Node, Value
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import Type
from ivalue.types.schema import without_optional
from ivalue.values.box import IValue
from ivalue.values.inference import infer
from ivalue.values.objects import Box


def constant_node(value: Any, type: Type | None = None) -> Node:
    """Return a `prim::Constant`, in no block yet. A `type` that is given is taken on trust."""
    if type is None:
        type, value = infer(value)
    node = Node("prim::Constant", (), (type,))
    if value is None:
        return node
    plain = without_optional(type)
    if plain is model.DEVICE:
        return node.set_attribute("value", str(value))
    is_bool_alone = isinstance(value, bool) and plain is not model.BOOL
    if isinstance(value, (int, float, complex, str)) and not is_bool_alone:
        return node.set_attribute("value", int(bool(value)) if plain is model.BOOL else value)
    if isinstance(plain, model.TensorType):
        return node.set_attribute("value", value)
    return node.set_attribute("value", IValue.wrap(plain if plain.kind else infer(value)[0], value))


def shared_constant_node(payload: Any, type: Type) -> Node:
    """Return a `prim::Constant` that is `payload` itself in every run, so nothing may change it."""
    return Node("prim::Constant", (), (type,), {"value": Box.wrap(model.OPAQUE, payload)})


def add_constant(block: Block, value: Any, type: Type | None = None) -> Value:
    """Append a constant to `block` and return its output."""
    return block.append(constant_node(value, type)).output


def is_constant(value: Value) -> bool:
    return value.node.kind == "prim::Constant"


def constant_value(value: Value) -> Any:
    """Return the Python value of a constant's output. That of a function is its name."""
    node, type = value.node, value.type
    if not node.has_attribute("value"):
        return node.attribute("name", AttributeKind.STRING) if type is model.FUNCTION else None
    held = node.attribute("value")
    if isinstance(held, Box):
        return held._payload
    plain = without_optional(type)
    if plain is model.BOOL and isinstance(held, int):
        return bool(held)
    if plain is model.FLOAT and isinstance(held, int):
        return float(held)
    return Device(held) if plain is model.DEVICE else held


def is_shared(constant: Node) -> bool:
    """Whether every run may have the very payload of a constant, and not a copy."""
    held = constant.attributes.get("value")
    if not isinstance(held, Box):
        return not isinstance(held, list)
    return held._type is model.OPAQUE or is_immutable(held._type)


@lru_cache(maxsize=1024)
def is_immutable(type: Type) -> bool:
    """Whether values of a type can never change, and hold nothing that can."""
    if isinstance(type, model.TupleType | model.OptionalType | model.UnionType):
        return all(map(is_immutable, type.parts))
    return type in _PLAIN_TYPES or isinstance(type, model.EnumType)


_PLAIN_TYPES = frozenset(
    {
        *(model.NONE, model.INT, model.FLOAT, model.COMPLEX, model.BOOL, model.SCALAR, model.STR),
        *(model.DEVICE, model.FUNCTION, model.QSCHEME, *model.STANDS_FOR),
    }
)
