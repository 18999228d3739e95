"""Add nodes to the graph that is being built, and read what is known of the source's values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ivalue.ir.constants import add_constant, constant_value, is_constant, is_shared
from ivalue.ir.graph import Graph
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import add_call
from ivalue.passes.node_effects import is_only_read
from ivalue.types.model import ListType, TensorType, Type


class Emitter:
    """Nodes go at the end of `block`."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.block: Block = self.graph
        self.location: Location | None = None

    def add(
        self, kind: str, inputs: Iterable[Value], types: Iterable[Type], overload: str | None = None
    ) -> Node:
        return self.block.add(kind, inputs, types, location=self.location, overload=overload)

    def copy(self, node: Node, inputs: Iterable[Value]) -> Node:
        """Add a node like `node`, with other inputs and without its blocks."""
        copy = self.add(node.kind, inputs, [it.type for it in node.outputs], node.overload)
        copy.copy_attributes(node)
        return copy

    def call(self, name: str, *arguments: Any) -> Value:
        """Add a call of an `aten` operator. Arguments that are no values become constants."""
        values = [it if isinstance(it, Value) else add_constant(self.block, it) for it in arguments]
        return add_call(self.block, f"aten::{name}", values, location=self.location).output


def known(value: Value) -> Any:
    """Return the constant that a value is, a list of what is known of its items, or its type."""
    is_list = isinstance(value.type, ListType)
    if is_constant(value) and (not is_list or is_shared(value.node) or is_only_read(value)):
        return constant_value(value)
    if value.node.kind == "prim::ListConstruct" and is_only_read(value):
        return list(map(known, value.node.inputs))
    return value.type


def tensor_type(value: Value) -> TensorType:
    """A flat program gives a tensor a new value when its shape changes, so its types hold."""
    return value.type if isinstance(value.type, TensorType) else TensorType()
