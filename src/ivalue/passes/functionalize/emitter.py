"""Add nodes to the graph that is being built."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ivalue.ir.constants import add_constant
from ivalue.ir.graph import Graph
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.overloads import add_call
from ivalue.operators.abstract import Abstract
from ivalue.types.model import TensorType, Type


class Emitter:
    """Nodes go at the end of `block`. `known` has what is inferred of the source's values."""

    def __init__(self, known: Mapping[Value, Abstract]) -> None:
        self.graph = Graph()
        self.block: Block = self.graph
        self.location: Location | None = None
        self.known = known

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

    def tensor_type(self, value: Value) -> TensorType:
        """Return what is known of a tensor of the source."""
        known = getattr(self.known[value], "type", self.known[value])
        return known if isinstance(known, TensorType) else TensorType()
